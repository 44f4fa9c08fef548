"""Patching grids over pairs of prompts: exact, by paths, or estimated from gradients."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
import xarray as xr

import interventions as iv
from interventions.each import Each
from interventions.positions import Positions
from llm_jax.model import Decoder
from llm_jax.pairs import Pair
from llm_jax.prompts import Prompts, encode

Direction = Literal["denoise", "noise"]
Receiver = Literal["logits", "q", "k", "v"]
# A smaller gap between a pair's logit differences is rounding, and cannot be divided by.
_SMALLEST_GAP = 1e-3
_OPTIONS = ("record", "seed", "precision", "lanes", "devices", "progress", "out")


def patch(
    model: Decoder,
    pairs: Sequence[Pair],
    site: str | Sequence[str] = "resid_pre",
    *,
    direction: Direction = "denoise",
    metrics: Callable[..., Mapping[str, Any]] | None = None,
    chat: bool = False,
    mid_word: bool = False,
    **where: Any,
) -> xr.Dataset:
    """Patches one prompt's activations into the other's run, a cell of a grid at a time.

    The grid is layer by head at a site that has heads, and otherwise layer by position.

    Args:
        model: A decoder.
        pairs: From `read_pairs`, or a list of `Pair`.
        site: Where to patch; a list adds a dimension.
        direction: "denoise" puts clean activations into the corrupt run; "noise" is the reverse.
        metrics: `fn(output, example, unedited_output)`, whose dict joins the standard metrics.
        chat: As for `encode`.
        mid_word: As for `encode`.
        **where: Selectors that replace the grid's, such as `position=each([-2, -1])` or
            `head="all"`; and the options of `sweep`.
    """
    run, donor = pair_prompts(model, pairs, direction, chat, mid_word)
    options = _take_options(where)
    where = _grid(model, site, where)
    result = _exact(model, run, donor, iv.patch(site, donor=donor, **where), metrics, options)
    return _with_tokens(result, run, donor, where["position"]).assign_attrs(direction=direction)


def path_patch(
    model: Decoder,
    pairs: Sequence[Pair],
    receiver: Receiver = "logits",
    *,
    receiver_layer: int | None = None,
    receiver_head: int | Sequence[int] | None = None,
    through_mlps: bool = False,
    direction: Direction = "denoise",
    metrics: Callable[..., Mapping[str, Any]] | None = None,
    chat: bool = False,
    mid_word: bool = False,
    **where: Any,
) -> xr.Dataset:
    """Patches each head's output along its direct path to a receiver, and along no other.

    While the sender is patched, all other heads and the MLPs keep their unedited outputs. What
    the receiver then gets is put into a run that is otherwise unedited. The grid is the sender's
    layer by head, and the other arguments are those of `patch`.

    Args:
        model: A decoder.
        pairs: From `read_pairs`, or a list of `Pair`.
        receiver: The logits; or the query, key or value input of a later head.
        receiver_layer: That head's layer.
        receiver_head: That query head, or several. Others that share its KV head are untouched.
        through_mlps: Let the MLPs on the way respond, as the study of IOI in GPT-2 did.
    """
    _choose("receiver", receiver, get_args(Receiver))
    run, donor = pair_prompts(model, pairs, direction, chat, mid_word)
    options, layers = _take_options(where), range(model.config.layers)
    given = [value is not None for value in (receiver_layer, receiver_head)]
    if given != [receiver != "logits"] * 2:
        raise iv.InputError(
            "A q, k or v receiver needs a layer and a head; the logits take neither."
        )
    if receiver_layer is not None:
        if not 0 < abs(receiver_layer) < len(layers):
            raise iv.InputError(f"The receiver's layer must be from 1 to {layers[-1]}.")
        receiver_layer = layers[receiver_layer]
        where = {"layer": iv.each(range(receiver_layer)), **where}
    frozen = map(iv.restore, ["z"] if through_mlps else ["z", "mlp_out"])
    where = _grid(model, "z", where)
    edit = sent = iv.compose(*frozen, iv.patch("z", donor=donor, **where))
    if receiver_layer is not None:
        received = iv.patch(receiver, under=sent, layer=receiver_layer)
        edit = iv.patch("z", under=received, layer=receiver_layer, head=receiver_head)
    result = _exact(model, run, donor, iv.compose(edit, name="path_patch"), metrics, options)

    # Describe the sender, not the edits that carry out the method.
    labels: dict[str, Any] = {"site": "z", "receiver": receiver}
    labels |= {axis: _label(v) for axis, v in where.items() if not isinstance(v, Each)}
    if receiver_layer is not None:
        labels |= {"receiver_layer": receiver_layer, "receiver_head": _label(receiver_head)}
    stale = [a for a, v in where.items() if isinstance(v, Each) and v.name not in (None, a)]
    result = result.drop_vars(stale, errors="ignore").assign_coords(labels)
    return _with_tokens(result, run, donor, where["position"]).assign_attrs(direction=direction)


def attribution_patch(
    model: Decoder,
    pairs: Sequence[Pair],
    site: str | Sequence[str] = "resid_pre",
    *,
    integrate: int = 0,
    direction: Direction = "denoise",
    chat: bool = False,
    mid_word: bool = False,
    **where: Any,
) -> xr.Dataset:
    """Estimates the `logit_diff` grid of `patch` from gradients. See `interventions.attribute`."""
    run, donor = pair_prompts(model, pairs, direction, chat, mid_word)
    options = _take_options(where)
    where = _grid(model, site, where)
    edit = iv.compose(iv.patch(site, donor=donor, **where), name="attribution_patch")
    result = iv.attribute(model, run, edit, integrate=integrate, **options)
    return _with_tokens(result, run, donor, where["position"]).assign_attrs(direction=direction)


def pair_prompts(
    model: Decoder, pairs: Sequence[Pair], direction: str, chat: bool, mid_word: bool
) -> tuple[Prompts, Prompts]:
    """Returns the prompts that are run, and their donors."""
    _choose("direction", direction, get_args(Direction))
    if not isinstance(model, Decoder):
        raise iv.InputError("Patching pairs of prompts needs a Llama, Qwen or Gemma model.")
    pairs = [pairs] if isinstance(pairs, Pair) else pairs
    if not pairs or not all(isinstance(pair, Pair) for pair in pairs):
        raise iv.InputError("Give pairs as a list of Pair(clean, corrupt, answer, foil).")
    cleans, corrupts, answer, foil = zip(*pairs, strict=True)
    clean, corrupt = (
        encode(model, prompts, answer=answer, foil=foil, chat=chat, mid_word=mid_word)
        for prompts in (cleans, corrupts)
    )
    for number, (one, other) in enumerate(zip(clean.texts, corrupt.texts, strict=True)):
        if (one.answer, one.foil) != (other.answer, other.foil):
            raise iv.InputError(
                f"Example {number}: the answer or foil has other tokens after the clean prompt "
                "than after the corrupt one. End both prompts the same way."
            )
    return (corrupt, clean) if direction == "denoise" else (clean, corrupt)


def _choose(name: str, value: str, options: Sequence[str]) -> None:
    if value not in options:
        raise iv.InputError(f"There is no {name} {value!r}. {iv.suggest(value, options)}")


def _take_options(where: dict[str, Any]) -> dict[str, Any]:
    return {name: where.pop(name) for name in _OPTIONS if name in where}


def _grid(model: Decoder, site: Any, where: Mapping[str, Any]) -> dict[str, Any]:
    first = site[0] if isinstance(site, list | tuple) and site else site
    axes = model.sites[first].axes if first in model.sites else ()
    if axes and "position" not in axes:
        raise iv.InputError(f"{first!r} is outside the layers, so it has no grid. Use sweep.")
    across = next((axis for axis in axes if axis.endswith("head")), "position")
    return {"layer": iv.each, "position": "all", across: iv.each, **where}


def _exact(
    model: Decoder, run: Prompts, donor: Prompts, edit: iv.Edit, extra: Any, options: dict[str, Any]
) -> xr.Dataset:
    metrics = dataclasses.replace(run.metrics, extra=extra)
    return normalised(iv.sweep(model, run, edit, reference=donor, metrics=metrics, **options))


def normalised(result: xr.Dataset) -> xr.Dataset:
    """Adds the logit difference on a scale from the run's own, 0, to its reference's, 1."""
    gap = result.reference_logit_diff - result.baseline_logit_diff
    gap = gap.where(abs(gap) > _SMALLEST_GAP)
    for prefix in ("", "baseline_", "reference_"):
        moved = result[f"{prefix}logit_diff"] - result.baseline_logit_diff
        result[f"{prefix}normalised_logit_diff"] = moved / gap
    return result


def _label(selector: Any) -> int | str:
    if isinstance(selector, list | tuple | range):
        return " ".join(str(_label(member)) for member in selector)
    return selector if isinstance(selector, int) else getattr(selector, "__name__", str(selector))


def _with_tokens(result: xr.Dataset, run: Prompts, donor: Prompts, selector: Any) -> xr.Dataset:
    """Where a selection is one token of a prompt, names it, its index, and the donor's token."""
    swept = isinstance(selector, Each)
    selectors = selector.values or range(max(map(len, run.ids))) if swept else [selector]
    positions, count = Positions([run, donor]), len(run)
    masks = np.stack([positions.select(each, swept=swept).mask for each in selectors], axis=1)
    single = (masks.sum(-1) == 1) & (masks.argmax(-1) < positions.lengths[:, None])
    indices = np.where(single, masks.argmax(-1), -1)
    pieces = [[*each.tokens(i), ""] for each in (run, donor) for i in range(count)]
    tokens = np.array([[own[i] for i in row] for own, row in zip(pieces, indices, strict=True)])
    named = {"token": tokens[:count], "donor_token": tokens[count:], "token_index": indices[:count]}
    axes = ("example", selector.name or "position") if swept else ("example",)
    return result.assign_coords({n: (axes, x if swept else x[:, 0]) for n, x in named.items()})
