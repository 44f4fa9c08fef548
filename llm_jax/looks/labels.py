"""Labels the result of a first look: plain names for its own axes, and tokens as text."""

import json
from collections.abc import Iterable

import numpy as np
import xarray as xr
from jaxtyping import Int, Shaped

from interventions.extend import BASELINE
from llm_jax.prompts import Prompts
from llm_jax.vocabulary import Vocabulary

# Every value comes twice, as in a sweep: under the edits, and in the baseline.
RUNS = ("", BASELINE)


def with_names_free(result: xr.Dataset, prompts: Prompts, names: Iterable[str]) -> xr.Dataset:
    """Moves aside what a sweep already calls by these names: `layer` becomes `edit_layer`.

    A field of the prompts becomes `field_layer`, as it does in a sweep.
    """

    def aside(name: str) -> str:
        is_a_field = name in prompts.fields and result[name].dims == ("example",)
        return f"field_{name}" if is_a_field else f"edit_{name}"

    taken = (prefix + name for name in names for prefix in RUNS)
    moved = {name: aside(name) for name in taken if name in result.coords}
    grid = [moved.get(axis, axis) for axis in json.loads(result.attrs["grid"])]
    return result.rename(moved).assign_attrs(grid=json.dumps(grid))


def at_places(
    values: xr.Variable, axis: str, places: Int[np.ndarray, "example place"]
) -> xr.Variable:
    """Picks each example's own places along an axis. The place -1 gives NaN."""
    own = xr.Variable(("example", axis), places)
    picked = values.isel({"example": xr.Variable("example", np.arange(len(places))), axis: own})
    return picked.where(own >= 0).transpose(*values.dims)


def ids_at(prompts: Prompts, indices: Int[np.ndarray, "example place"]) -> Int[np.ndarray, "..."]:
    """Returns each prompt's tokens at its own positions. One that it lacks gives -1."""
    rows = zip(prompts.ids, indices.tolist(), strict=True)
    return np.array([[ids[i] if 0 <= i < len(ids) else -1 for i in row] for ids, row in rows])


def spelled(vocabulary: Vocabulary, ids: Int[np.ndarray, "*place"]) -> Shaped[np.ndarray, "*place"]:
    """Returns tokens as text, and -1 as no text.

    They are Python's strings, since NumPy's own drop a trailing NUL, which is a token too.
    """
    distinct, places = np.unique(ids, return_inverse=True)
    pieces = [vocabulary.piece(token) if token >= 0 else "" for token in distinct.tolist()]
    return np.array(pieces, object)[places].reshape(ids.shape)


def whole_texts(prompts: Prompts) -> Shaped[np.ndarray, "example"]:
    """Returns each prompt as the model reads it."""
    return np.array(list(map(prompts.vocabulary.decode, prompts.ids)), object)
