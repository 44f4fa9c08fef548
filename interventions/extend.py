"""What models, studies and new kinds of run may use of the engine, beyond its public names.

No other package imports any other module of `interventions`, and `make lint` holds them to that.
These names may change between releases.
"""

import importlib
from typing import TYPE_CHECKING, Any

from interventions.calls.by_model import Deferred, about_model, over_models
from interventions.calls.generation import continue_sequences
from interventions.calls.minibatches import Minibatches, SiteShape, site_shape
from interventions.calls.sweep import RUN_OPTIONS
from interventions.circuits.evaluation import with_faithfulness
from interventions.circuits.graph import EMBED, LOGITS, Graph, require_few_edges
from interventions.circuits.wiring import make_wiring
from interventions.devices import budget, cards, hosts, meshes
from interventions.devices.host_memory import host_memory
from interventions.devices.hosts import Hosts, fetch
from interventions.devices.meshes import Split
from interventions.devices.sizing import cpu_count_is_set, size_in_bytes
from interventions.language.by_example import FromField, PerExample, subset
from interventions.language.each import Each, for_each
from interventions.language.edits import Term, finite_number
from interventions.language.fields import Fields, from_cells
from interventions.language.records import Record
from interventions.planning.costs import Estimate
from interventions.planning.examples import Examples
from interventions.planning.job import Job, check_number, prepare
from interventions.planning.positions import (
    STRETCHES,
    Absent,
    Positions,
    Sequences,
    names_first_token,
)
from interventions.planning.recordings import resolve_all
from interventions.results.dataset import describe, scalar_metrics, swept, tables, tidy, to_rows
from interventions.results.frame import BASELINE, TOKEN_INDEX, storable
from interventions.rounding import ceil_div, round_up
from interventions.running.driver import Progress, drive
from interventions.running.forward import Forward, from_banks
from interventions.running.generation.worker import Writing
from interventions.running.gradients.parameters import parameter_gradients
from interventions.running.program import (
    BY_LANE,
    UNEDITED,
    WHOLE,
    Lane,
    Program,
    Rows,
    Scores,
    Shared,
)
from interventions.running.rows.worker import lanes_of, shared_of
from interventions.settings import Settings
from interventions.sites import Causal, Sites, overview, require_model, step_axis
from interventions.store import Out, hub_ids, sealed
from interventions.store.by_model import MODELS
from interventions.store.chunks import FORMAT_VERSION
from interventions.store.folders import CHUNKS, write_whole
from interventions.store.functions import known_as, traced
from interventions.store.identity import Identity, declare_built_in, is_built_in, without_defaults
from interventions.store.locks import LEASES, LOCK, has_file_locks, locked, require_still_locked
from interventions.store.resumable import resumable
from interventions.store.streams import RECORDS
from interventions.store.trees import digest, flatten
from interventions.tap import Window

if TYPE_CHECKING:
    from interventions.store import hub as hub

__all__ = [
    "BASELINE",
    "BY_LANE",
    "CHUNKS",
    "EMBED",
    "FORMAT_VERSION",
    "LEASES",
    "LOCK",
    "LOGITS",
    "MODELS",
    "RECORDS",
    "RUN_OPTIONS",
    "STRETCHES",
    "TOKEN_INDEX",
    "UNEDITED",
    "WHOLE",
    "Absent",
    "Causal",
    "Deferred",
    "Each",
    "Estimate",
    "Examples",
    "Fields",
    "Forward",
    "FromField",
    "Graph",
    "Hosts",
    "Identity",
    "Job",
    "Lane",
    "Minibatches",
    "Out",
    "PerExample",
    "Positions",
    "Program",
    "Progress",
    "Record",
    "Rows",
    "Scores",
    "Sequences",
    "Settings",
    "Shared",
    "SiteShape",
    "Sites",
    "Split",
    "Term",
    "Window",
    "Writing",
    "about_model",
    "budget",
    "cards",
    "ceil_div",
    "check_number",
    "continue_sequences",
    "cpu_count_is_set",
    "declare_built_in",
    "describe",
    "digest",
    "drive",
    "fetch",
    "finite_number",
    "flatten",
    "for_each",
    "from_banks",
    "from_cells",
    "has_file_locks",
    "host_memory",
    "hosts",
    "hub_ids",
    "is_built_in",
    "known_as",
    "lanes_of",
    "locked",
    "make_wiring",
    "meshes",
    "names_first_token",
    "over_models",
    "overview",
    "parameter_gradients",
    "prepare",
    "require_few_edges",
    "require_model",
    "require_still_locked",
    "resolve_all",
    "resumable",
    "round_up",
    "scalar_metrics",
    "sealed",
    "shared_of",
    "site_shape",
    "size_in_bytes",
    "step_axis",
    "storable",
    "subset",
    "swept",
    "tables",
    "tidy",
    "to_rows",
    "traced",
    "with_faithfulness",
    "without_defaults",
    "write_whole",
]


def __getattr__(name: str) -> Any:
    # The hub's client is slow to import, so `hub` waits for its first use.
    if name != "hub":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("interventions.store.hub")
