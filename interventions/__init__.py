"""Sites, edits and records, and the engine that sweeps them. It knows no model."""

from interventions.attribution import attribute
from interventions.by_example import per_example
from interventions.devices import use_cpu_cores
from interventions.each import each
from interventions.edits import (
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
from interventions.errors import InputError, suggest
from interventions.lens import lens
from interventions.places import places
from interventions.pure import advance, run
from interventions.records import Labelled, record
from interventions.results import table
from interventions.sites import Model, Site, State
from interventions.store import Shelf
from interventions.store.reading import merge, open_results
from interventions.sweep import estimate, sweep
from interventions.tap import Tap

__all__ = [
    "Edit",
    "InputError",
    "Labelled",
    "Model",
    "Shelf",
    "Site",
    "State",
    "Tap",
    "add",
    "advance",
    "apply",
    "attribute",
    "compose",
    "each",
    "estimate",
    "freeze",
    "knock_out",
    "lens",
    "mean",
    "merge",
    "noise",
    "open_results",
    "patch",
    "per_example",
    "places",
    "project_out",
    "record",
    "resample",
    "reset",
    "restore",
    "run",
    "suggest",
    "sweep",
    "table",
    "use_cpu_cores",
    "zero",
]
