"""How many parts of z_H a model's next answer depends on, and how sparse that state is."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float

import analysis
import interventions as iv
from analysis import features, geometry
from experiments.hrm.protocol import Protocol
from experiments.study.cache import Cache
from hrm_jax import Output, Reasoner
from hrm_jax.grids import Grids
from hrm_jax.sudoku.task import VIOLATIONS, Sudoku
from hrm_jax.training.losses import density

# Parts are removed as z_H enters this step, and the answer is read after it. By then the state
# holds work, and there is no time for the recurrence to amplify or repair the damage.
STEP = 2


def effective_count(effects: Float[np.ndarray, "part"]) -> float:
    """Returns (sum)² / sum of squares: n if n parts matter equally, and the rest not at all."""
    return float(effects.sum() ** 2 / (effects**2).sum()) if effects.any() else np.nan


def _metrics(output: Output, puzzle: Grids, unedited: Output) -> dict[str, Array]:
    return {
        "kl": (jnp.exp(unedited.log_probs) * (unedited.log_probs - output.log_probs)).sum(-1).mean()
    }


def _to_mean(x: Array, params: dict[str, Array]) -> Array:
    direction = params["direction"]
    return x - jnp.outer((x - params["mean"]) @ direction, direction)


def measure(
    model: Reasoner, fitting: Grids, testing: Grids, protocol: Protocol, cache: Cache, seed: int
) -> xr.Dataset:
    """Finds features, components and probes on some puzzles, and removes each in others."""
    where: dict[str, Any] = {"step": STEP, "cell": "all"}
    both = fitting + testing
    train, width = np.arange(len(both)) < len(fitting), model.config.width
    found = analysis.collect(model, both, "z_H", where=where, steps=STEP + 1, by_step=True)
    states = found.activations["z_H"]
    recipe = protocol.autoencoder(width, train.sum() * 81)
    autoencoder = cache.autoencoder("z_H", states, recipe, train, seed=seed)
    moments, rng = states[: len(fitting)].moments().pooled(), np.random.default_rng(seed)

    def effects(edit: iv.Edit) -> np.ndarray:
        ran = iv.sweep(model, testing, edit, steps=STEP + 1, metrics=_metrics, out=cache.shelf)
        return ran.kl.mean("example").values.clip(0)

    def of_directions(rows: Any) -> np.ndarray:
        params = {
            "direction": iv.each(np.array(rows, np.float32)),
            "mean": np.float32(moments.mean),
        }
        return effects(iv.apply("z_H", _to_mean, params, **where))

    singly = iv.each(range(autoencoder.features), name="feature")
    counted = {
        "features": effects(autoencoder.remove(model, "z_H", singly, **where)),
        "channels": of_directions(np.eye(width)),
        "components": of_directions(geometry.components(moments.covariance).directions),
    }
    scores = {f"causal_{name}": effective_count(x) for name, x in counted.items()}

    targets = Sudoku.targets(both, found.result.answer_by_step.values[:, [STEP - 1]])
    labels = {name: targets[name].classes for name in VIOLATIONS}
    probes = cache.probes("z_H", states, labels, train, protocol.linear, seed=seed)
    read = [probes.direction(name, STEP) for name in labels if probes.learned(name, STEP)]
    scores["probe_effect"] = np.nan
    if read:
        draws = range(protocol.controls)
        matched = [
            geometry.matched_directions(x, moments.covariance, rng)[0] for x in read for _ in draws
        ]
        own, others = np.split(of_directions([*read, *matched]), [len(read)])
        scores["probe_effect"] = own.mean() / others.mean() if others.any() else np.nan

    explained = features.reconstruction(autoencoder, states, ~train).variance_explained
    scores["variance_explained"] = 100 * float(explained.mean())
    tested = jnp.asarray(states.read(np.flatnonzero(~train))[:, 0])
    scores["density"] = float(jax.vmap(density)(tested).mean())
    return xr.Dataset(scores)
