"""Sites, edits and records, and the engine that sweeps them. It knows no model."""

from interventions.calls.attribution import attribute
from interventions.calls.lens import lens
from interventions.calls.pure import advance, run
from interventions.calls.screening import screen
from interventions.calls.sweep import estimate, sweep
from interventions.circuits.circuit import Circuit
from interventions.circuits.evaluation import faithfulness, run_circuit
from interventions.circuits.mask import MaskRecipe
from interventions.circuits.scores import score_edges
from interventions.devices.cards import virtual_devices
from interventions.devices.joining import join_processes
from interventions.devices.sizing import use_cpu_cores
from interventions.errors import InputError, suggest
from interventions.language.by_example import field, per_example
from interventions.language.each import each
from interventions.language.edits import (
    Edit,
    add,
    apply,
    compose,
    freeze,
    knock_out,
    mean,
    noise,
    patch,
    project_out,
    resample,
    reset,
    restore,
    zero,
)
from interventions.language.places import places
from interventions.language.records import Labelled, record
from interventions.results.conditions import grid_of, pick
from interventions.results.dataset import table
from interventions.sites import Model, Site, Span, State
from interventions.store import Shelf
from interventions.store.reading import merge, open_results
from interventions.tap import Tap

__all__ = [
    "Circuit",
    "Edit",
    "InputError",
    "Labelled",
    "MaskRecipe",
    "Model",
    "Shelf",
    "Site",
    "Span",
    "State",
    "Tap",
    "add",
    "advance",
    "apply",
    "attribute",
    "compose",
    "each",
    "estimate",
    "faithfulness",
    "field",
    "freeze",
    "grid_of",
    "join_processes",
    "knock_out",
    "lens",
    "mean",
    "merge",
    "noise",
    "open_results",
    "patch",
    "per_example",
    "pick",
    "places",
    "project_out",
    "record",
    "resample",
    "reset",
    "restore",
    "run",
    "run_circuit",
    "score_edges",
    "screen",
    "suggest",
    "sweep",
    "table",
    "use_cpu_cores",
    "virtual_devices",
    "zero",
]
