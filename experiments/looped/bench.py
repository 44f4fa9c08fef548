"""The model, the prompts and the measure that the studies of loops share."""

import dataclasses
import functools
from typing import Any

import xarray as xr

import interventions as iv
import llm_jax
from analysis.statistics import UNBOUNDED
from experiments.cli import terminal
from experiments.study.cache import Cache
from experiments.study.suite import CannotRunError, Datasets
from llm_jax import scoring

# A smaller change in the answer's log-probability, a tenth of its probability, counts as none.
MARGIN = 0.1
NATS: dict[str, Any] = {"within": UNBOUNDED, "digits": 2}
HURTS: dict[str, Any] = {"below": -MARGIN, **NATS}
HELPS: dict[str, Any] = {"above": MARGIN, **NATS}
HARMLESS: dict[str, Any] = {"above": -MARGIN, "below": MARGIN, **NATS}
CHANGE = "Change in log-probability"
_TWINS_SHARE, _FEWEST_FOR_A_TWIN = 8, 16


def _is_right(output: llm_jax.Output, example: Any, unedited: Any) -> dict[str, Any]:
    return {"right": scoring.gives_answer(output, example)}


@dataclasses.dataclass
class Bench:
    """What the studies run on."""

    model: llm_jax.Decoder
    prompts: llm_jax.Prompts
    seed: int
    cache: Cache = dataclasses.field(default_factory=Cache)

    @property
    def states(self) -> list[str]:
        """The sites where a state enters a loop. The first is the one that is read."""
        sites = self.model.sites.items()
        return [name for name, site in sites if site.state and site.state.entry == name]

    @functools.cached_property
    def twin(self) -> "Bench":
        """The same with random weights, and fewer prompts."""
        count = max(len(self.prompts) // _TWINS_SHARE, _FEWEST_FOR_A_TWIN)
        return Bench(self.model.untrained(self.seed), self.prompts[:count], self.seed, self.cache)

    def sweep(self, edits: Any = None, **options: Any) -> xr.Dataset:
        """Runs a sweep that resumes, and also scores whether greedy decoding gives the answer."""
        if self.model.num_steps < 2:
            raise CannotRunError("It needs at least two loops.")
        options |= {"metrics": dataclasses.replace(self.prompts.metrics, extra=_is_right)}
        options |= {"seed": self.seed, "out": self.cache.shelf}
        with terminal.progress_bar(f"Running {len(self.prompts):,} prompts") as progress:
            return iv.sweep(self.model, self.prompts, edits, progress=progress, **options)

    def inputs(self, study: str) -> Datasets:
        """Returns the prompts, to store with a study's results."""
        texts = {"prompt": ("example", list(self.prompts.strings))}
        return {"prompts": xr.Dataset(coords=texts)}


def change(result: xr.Dataset) -> xr.DataArray:
    """Returns what each edit does to the answer's log-probability."""
    return result.log_prob.astype(float) - result.baseline_log_prob


def headline(result: xr.Dataset) -> str:
    """Says how well the unedited model does."""
    right = result.baseline_right
    return (
        f"Unedited, the model would write the answer to {int(right.sum()):,} of {right.size:,} "
        f"prompts. Its mean log-probability is {float(result.baseline_log_prob.mean()):.2f}."
    )
