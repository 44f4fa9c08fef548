"""Attention patterns, labelled with their tokens."""

from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Int

import interventions as iv
from interventions.extend import TOKEN_INDEX, over_models
from llm_jax.looks.inputs import Edits, Texts, chosen_in, in_stack, prompts_of, sweep_options
from llm_jax.looks.labels import RUNS, at_places, ids_at, spelled, with_names_free
from llm_jax.model import Decoder

_AXES = ("loop", "cycle", "layer", "head", "position", "key")


@over_models
def attention(
    model: Decoder,
    texts: Texts,
    edits: Edits = None,
    *,
    layer: Any = None,
    head: Any = None,
    position: Any = "prompt",
    loop: Any = None,
    stack: str | None = None,
    **options: Any,
) -> xr.Dataset:
    """Returns how much each token attends to each earlier one.

    Args:
        model: A decoder, or several as for `sweep`.
        texts: As for `predict`.
        edits: As for `sweep`. An edit's own `layer` or `head` is labelled `edit_layer` or
            `edit_head`.
        layer: Which to keep; by default all. One number drops the dimension.
        head: The same for heads.
        position: The same for the tokens that attend.
        loop: The same for the loops of a looped model.
        stack: For HRM-Text, "L" or "H". The first has the dimension `cycle` too.
        **options: As for `predict`.

    Returns:
        `pattern` and `baseline_pattern` over `layer`, `head`, `position` and `key`, with NaN past
        a text's end. The coordinates `token` and `key_token` spell the last two.
    """
    prompts = prompts_of(model, texts, options)
    options = sweep_options("attention", prompts, edits, options)
    queries, keys = chosen_in(prompts, position), chosen_in(prompts, "prompt")
    selectors = {"layer": layer, "head": head} | ({} if loop is None else {"loop": loop})
    single = [axis for axis, x in selectors.items() if isinstance(x, int | np.integer)]
    selectors |= {axis: [selectors[axis]] for axis in single}
    own = iv.per_example([row[row >= 0].tolist() for row in queries.indices])
    site = in_stack(model, "pattern", stack)
    axes = (*model.sites[site].loops, *_AXES[-3:])
    record = iv.record(site, name="pattern", position=own, **selectors)
    result = iv.sweep(model, prompts, edits, record=record, metrics=False, **options)

    result = result.drop_vars(f"pattern{TOKEN_INDEX}", errors="ignore")
    result = with_names_free(result, prompts, [*axes, "token", "key_token"])
    result = result.rename({f"at_{axis}": axis for axis in axes if f"at_{axis}" in result.dims})
    places = np.where(queries.indices < 0, -1, (queries.indices >= 0).cumsum(1) - 1)
    has_gaps = (places != np.arange(places.shape[1]))[places >= 0].any()
    is_edited = edits is not None or options.get("baseline") is not None
    patterns = {}
    for name in (f"{run}pattern" for run in RUNS):
        found = result[name].variable
        order = [*(axis for axis in found.dims if axis not in axes), *axes]
        found = found if "position" in found.dims else found.set_dims(order)
        found = at_places(found, "position", places) if has_gaps else found
        if is_edited:
            # An edit may write weights where the model then masks them.
            unseen = _unseen(model, result.layer.values, queries.indices, result.key.values)
            found = found.where(~unseen | found.isnull(), 0)
        patterns[name] = found.transpose(*order)
    result = result.drop_vars([*patterns, "position"], errors="ignore").assign(patterns)
    for name, axis, chosen in (("token", "position", queries), ("key_token", "key", keys)):
        pieces = spelled(model.vocabulary, ids_at(prompts, chosen.indices))
        result.coords[name] = ("example", axis), pieces
    if queries.labels is None:
        return result.squeeze([*single, "position"])
    return result.assign_coords(position=queries.labels).squeeze(single)


def _unseen(
    model: Decoder,
    layers: Int[np.ndarray, "layer"],
    queries: Int[np.ndarray, "example position"],
    keys: Int[np.ndarray, "key"],
) -> xr.Variable:
    """Marks the keys that come after a query, or before its layer's window."""
    back = xr.Variable(("example", "position"), queries) - xr.Variable("key", keys)
    windows = xr.Variable("layer", np.array(model.config.windows)[layers])
    return ((back < 0) & (not model.config.both_ways)) | ((windows > 0) & (back >= windows))
