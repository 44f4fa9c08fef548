"""Compares the Flax port of a decoder with transformers, one layer at a time."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from convert import huggingface, transformers_reference
from convert.limits import limit
from convert.native import DESCRIPTION
from convert.transformers_reference import Trace
from interventions import Tap
from interventions.extend import check_number
from llm_jax import Decoder
from llm_jax.batch import Batch, Text, batch
from llm_jax.layers import stream_of

_LEAST_LIMIT = 1e-5
_LENGTH, _SCORED = 96, 16

Vectors = Float[np.ndarray, "position width"]


def compare(model: Decoder, folder: Path, length: int | None, seed: int) -> pd.DataFrame:
    """Returns the differences in the embedding, in each layer's output and in the logits."""
    config = model.config
    length = min(_LENGTH, config.context) if length is None else length
    check_number("length", length, 1, config.context)
    ids = np.random.default_rng(seed).integers(config.vocab, size=length)
    theirs, exact = _reference(model, folder, ids)

    example = jax.tree.map(lambda x: x[0], batch([Text(tuple(ids.tolist()))], length))
    turns, sizes = _turns(model), _lengths(exact.stream)
    with jax.default_matmul_precision("highest"):
        found, logits = _from_their_stream(model, example, theirs.stream.astype(config.dtype))
    parts = {}
    for number, turn in enumerate(turns):
        entering, leaving = 2 * number, 2 * number + 1
        if turn.at[-1] == 0:
            name = f"input of {turn.name}" if number else "embedding"
            ours = found[f"{turn.scope}resid_pre"][turn.at]
            parts[name] = (ours, theirs.stream[entering], exact.stream[entering], sizes[entering])
        # A layer that cancels most of its input still rounds at the size of that input.
        size, ours = sizes[entering : leaving + 1].max(0), found[f"{turn.scope}resid_post"][turn.at]
        parts[turn.name] = (ours, theirs.stream[leaving], exact.stream[leaving], size)
    # What all logits share changes no probability, and can be a thousand times their spread.
    spread = _lengths(exact.logits - exact.logits.mean(-1, keepdims=True))
    parts["logits"] = (logits, theirs.logits, exact.logits, spread)
    rows = {name: _judged(*part, config.dtype) for name, part in parts.items()}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("layer")


def _reference(model: Decoder, folder: Path, ids: np.ndarray) -> tuple[Trace, Trace]:
    if not (folder / DESCRIPTION).is_file():
        return transformers_reference.run(folder, model.config.dtype, ids, _SCORED)
    with tempfile.TemporaryDirectory() as scratch:
        huggingface.write(Path(scratch), model)
        return transformers_reference.run(Path(scratch), model.config.dtype, ids, _SCORED)


class _Turn(NamedTuple):
    """One run of a block: what its sites' names start with, their loop indices, and its name."""

    scope: str
    at: tuple[int, ...]
    name: str


def _turns(model: Decoder) -> list[_Turn]:
    """Returns the runs of blocks, in order."""
    config, loops = model.config, range(model.num_steps)
    if not (looping := config.looping):
        return [_Turn("", (layer,), str(layer)) for layer in range(config.layers)]
    stacks: list[tuple[str, tuple[int, ...]]] = [("", ())]
    if config.features.between_loops == "two_states":
        stacks = [*(("L.", (cycle,)) for cycle in range(looping.low_cycles)), ("H.", ())]
    layers = range(config.layers // len({scope for scope, _ in stacks}))
    places = [(scope, (n, *cycle, m)) for n in loops for scope, cycle in stacks for m in layers]
    return [_Turn(scope, at, scope + ".".join(map(str, at))) for scope, at in places]


@jax.jit
def _from_their_stream(model: Decoder, example: Batch, theirs: Array) -> tuple[Any, Array]:
    """Runs the port, replacing each block's input and output by transformers' own.

    Returns what the port had in their place, by site, and the last positions' logits.
    """
    numbers: dict[str, np.ndarray] = {}
    for number, turn in reversed(list(enumerate(_turns(model)))):
        for offset, site in enumerate(("resid_pre", "resid_post")):
            table = numbers.setdefault(turn.scope + site, np.zeros(np.add(turn.at, 1), int))
            table[turn.at] = 2 * number + offset

    def visit(site: str, x: Array, at: Any) -> tuple[Array, dict[str, Array]]:
        if site not in numbers:
            return x, {}
        return theirs[jnp.asarray(numbers[site])[tuple(at.values())]], {site: x}

    def step(carry: Any, index: Array, tap: Tap) -> Any:
        return model.step(carry, example, index, tap)

    tap = Tap(visit, watched=frozenset(numbers))
    carry = tap.scan("step", step, model.init(example), jnp.arange(model.num_steps))
    return tap.kept, model.read(stream_of(carry)[-_SCORED:], Tap()).logits


def _judged(
    ours: Array, theirs: Vectors, exact: Vectors, sizes: Float[np.ndarray, "position"], dtype: str
) -> dict[str, Any]:
    """Measures both sides against float64, at the token that is furthest off for its size."""
    with np.errstate(invalid="ignore"):
        errors = np.stack([np.asarray(ours, float), theirs]) - exact
        relative, rounding = (_lengths(errors) / sizes.clip(np.finfo(np.float32).tiny)).max(-1)
    allowed = limit(rounding, dtype, _LEAST_LIMIT)
    found = {"difference": np.abs(errors[0]).max(), "relative": relative, "rounding": rounding}
    return found | {"limit": allowed, "ok": relative <= allowed}


def _lengths(x: Float[np.ndarray, "*place width"]) -> Float[np.ndarray, "*place"]:
    return np.linalg.norm(x, axis=-1)
