"""Patching grids over pairs of prompts: exact, by paths, or estimated from gradients."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
import xarray as xr

import interventions as iv
from interventions.extend import RUN_OPTIONS, Each, Positions, over_models
from llm_jax import receivers
from llm_jax.alignment import Direction, Paired, pair_up
from llm_jax.encoder import Encoder
from llm_jax.model import Decoder
from llm_jax.pairs import Pair
from llm_jax.prompts import Prompts

Receiver = Literal["logits", "q", "k", "v"]
# A smaller mean gap between the prompts' scores is rounding, and cannot be divided by.
_SMALLEST_GAP = 1e-3
_SOURCES = ("source_layer", "source_step", "source_loop", "source_position")
_SWEEPING = ("record", "by_step", "pack", *RUN_OPTIONS)
_ATTRIBUTING = ("objective", *RUN_OPTIONS)
_OF_READING = "It belongs to read_pairs."
_OF_PATHS = "It belongs to path_patch."
_OF_SWEEPS = "The pairs decide what is read and compared. For anything else, use iv.sweep."
# What to do about a keyword that another function takes.
_ELSEWHERE = {
    "objective": "It belongs to attribution_patch; here, add a score of your own with metrics=.",
    "integrate": "It belongs to attribution_patch.",
    "metrics": "Attribution explains one number: pass it as objective=fn(output, example).",
    "record": "Attribution makes no edited run to record. Use patch.",
    "site": "The sender is always a head's output, z.",
    "answer": "Each Pair has its own.",
    "foil": "Each Pair has its own.",
    **dict.fromkeys(("fields", "ids", "limit"), _OF_READING),
    **dict.fromkeys(("receiver", "receiver_layer", "receiver_head", "through_mlps"), _OF_PATHS),
    **dict.fromkeys(("donor", "under", "reference", "baseline", "shard"), _OF_SWEEPS),
}
_OF_PAIRS = ("direction", "chat", "mid_word", "bos", "skip_unaligned")


@over_models
def patch(
    model: Decoder,
    pairs: Sequence[Pair],
    site: str | Sequence[str] = "resid_pre",
    *,
    direction: Direction = "denoise",
    metrics: Callable[..., Mapping[str, Any]] | None = None,
    chat: bool = False,
    mid_word: bool = False,
    bos: bool = False,
    skip_unaligned: bool = False,
    **where: Any,
) -> xr.Dataset:
    """Patches one prompt's activations into the other's run, a cell of a grid at a time.

    The grid is layer by head at a site that has heads, and otherwise layer by position. In a
    looped model it is that for each loop.

    Args:
        model: A decoder.
        pairs: From `read_pairs`, or a list of `Pair`.
        site: Where to patch; a list adds a dimension.
        direction: "denoise" puts clean activations into the corrupt run; "noise" is the reverse.
        metrics: `fn(output, example, unedited_output)`, whose dict joins the standard metrics.
        chat: As for `encode`.
        mid_word: As for `encode`.
        bos: As for `encode`.
        skip_unaligned: Leave out pairs whose tokens do not line up. The result's `row` then has
            each example's place in `pairs`, and its `skipped` attribute lists the others.
        **where: Selectors that replace the grid's, such as `position=each([-2, -1])` or
            `head="all"`; and the options of `sweep`.
    """
    paired = pair_up(Encoder(model, chat, mid_word, bos), pairs, direction, skip_unaligned)
    options = _take_options("patch", model, where, _SWEEPING)
    where = _grid(model, site, where)
    result = _exact(model, paired, iv.patch(site, donor=paired.donor, **where), metrics, options)
    return _described(result, paired, where["position"])


@over_models
def path_patch(
    model: Decoder,
    pairs: Sequence[Pair],
    receiver: Receiver | str | Sequence[str] = "logits",
    *,
    receiver_layer: int | Each | None = None,
    receiver_head: int | Sequence[int] | Each | None = None,
    through_mlps: bool = False,
    direction: Direction = "denoise",
    metrics: Callable[..., Mapping[str, Any]] | None = None,
    chat: bool = False,
    mid_word: bool = False,
    bos: bool = False,
    skip_unaligned: bool = False,
    **where: Any,
) -> xr.Dataset:
    """Patches each head's output along its direct path to a receiver, and along no other.

    While the sender is patched, all other heads and the MLPs keep their unedited outputs. What
    the receiver then gets is put into a run that is otherwise unedited. The grid is the sender's
    layer by head, and the other arguments are those of `patch`.

    Args:
        model: A decoder.
        pairs: From `read_pairs`, or a list of `Pair`.
        receiver: The logits; or the query, key or value input of a later head. Or several inputs
            that receive together, by name: `["a9.h9.q", "a9.h6.q", "a10.h0.q"]`.
        receiver_layer: That head's layer. `each` adds a dimension.
        receiver_head: That query head, or several together. `each` adds a dimension. Heads that
            only share its KV head are untouched.
        through_mlps: Let the MLPs on the way respond, as the study of IOI in GPT-2 did.
    """
    if model.config.looping:
        raise iv.InputError("path_patch is for layers that run once. For loops, use score_edges.")
    named = receivers.parsed(receiver, model.config) if receivers.is_named(receiver) else []
    if not named and receiver not in (kinds := get_args(Receiver)):
        raise iv.InputError(
            f"There is no receiver {receiver!r}. {iv.suggest(str(receiver), kinds)}"
        )
    paired = pair_up(Encoder(model, chat, mid_word, bos), pairs, direction, skip_unaligned)
    options = _take_options("path_patch", model, where, _SWEEPING)
    given = [value is not None for value in (receiver_layer, receiver_head)]
    if given != [receiver in ("q", "k", "v")] * 2:
        raise iv.InputError(
            "A q, k or v receiver needs a layer and a head; the logits, and receivers that are "
            "given by name, take neither."
        )
    into: dict[str, Any] = {}
    if named:
        where = {"layer": iv.each(range(named[-1].layer)), **where}
        receiver = " ".join(map(str, named))
    elif receiver != "logits":
        layer, last = _receiver_layer(receiver_layer, model.config.layers)
        into = {"layer": layer, "head": _own_dimension(receiver_head, "receiver_head")}
        where = {"layer": iv.each(range(last)), **where}
    parts = ["z"] if through_mlps else ["z", "mlp_out", "layer_input_out"]
    frozen = [iv.restore(site) for site in model.sites if site.rpartition(".")[2] in parts]
    where = _grid(model, "z", where)
    edit = sent = iv.compose(*frozen, iv.patch("z", donor=paired.donor, **where))
    if named:
        edit = receivers.receiving(named, sent, model.config)
    elif into:
        edit = iv.patch("z", under=iv.patch(receiver, under=sent, layer=into["layer"]), **into)
    edit = iv.compose(edit, name="path_patch").labelled(**_path_labels(where, receiver, into))
    result = _exact(model, paired, edit, metrics, options)
    return _described(result, paired, where["position"])


@over_models
def attribution_patch(
    model: Decoder,
    pairs: Sequence[Pair],
    site: str | Sequence[str] = "resid_pre",
    *,
    integrate: int = 0,
    direction: Direction = "denoise",
    chat: bool = False,
    mid_word: bool = False,
    bos: bool = False,
    skip_unaligned: bool = False,
    **where: Any,
) -> xr.Dataset:
    """Estimates a grid of `patch` from gradients. See `interventions.attribute`.

    It explains `logit_diff`, or `log_prob` if there is no foil, or `objective=fn(output, example)`.
    """
    paired = pair_up(Encoder(model, chat, mid_word, bos), pairs, direction, skip_unaligned)
    options = _take_options("attribution_patch", model, where, _ATTRIBUTING)
    where = _grid(model, site, where)
    edit = iv.compose(iv.patch(site, donor=paired.donor, **where), name="attribution_patch")
    paired.require_aligned(model, [edit])
    result = iv.attribute(model, paired.run, edit, integrate=integrate, **options)
    return _described(result, paired, where["position"])


def normalised(result: xr.Dataset) -> xr.Dataset:
    """Adds the main metric on a scale from the run's own mean, 0, to its reference's, 1.

    `normalised_<m>` is (m - baseline_m) / mean(reference_m - baseline_m), where m is `logit_diff`,
    or else `log_prob`. The mean is over the examples that have the cell. So its own mean over
    examples is a ratio of means, which one pair with a small gap cannot decide.
    """
    metric = next((m for m in ("logit_diff", "log_prob") if f"reference_{m}" in result), None)
    if metric is None:
        raise iv.InputError(
            "normalised needs logit_diff or log_prob, and its value in a reference. Give the "
            "prompts their answers, and pass reference= to the sweep."
        )
    baseline = result[f"baseline_{metric}"]
    gap = result[f"reference_{metric}"] - baseline
    for prefix in ("", "baseline_", "reference_"):
        moved = (result[prefix + metric] - baseline).where(gap.notnull())
        gaps = gap.astype(float).where(moved.notnull())
        scale = gaps.mean("example") if "example" in gaps.dims else gaps
        scaled = moved / scale.where(abs(scale) > _SMALLEST_GAP)
        result[f"{prefix}normalised_{metric}"] = scaled.astype(moved.dtype)
    return result


def _take_options(
    function: str, model: Decoder, where: dict[str, Any], options: Sequence[str]
) -> dict[str, Any]:
    """Takes the engine's options out of some keywords, and refuses any that is no selector."""
    axes = [axis for site in model.sites.values() for axis in (*site.loops, *site.axes)]
    known = [*axes, *_SOURCES, *options, *_OF_PAIRS]
    if stray := [name for name in where if name not in known]:
        advice = _ELSEWHERE.get(stray[0]) or iv.suggest(stray[0], known)
        raise iv.InputError(f"{function} does not take {stray[0]}=. {advice}")
    return {name: where.pop(name) for name in options if name in where}


def _receiver_layer(given: Any, layers: int) -> tuple[int | Each, int]:
    """Returns the receiver's layer, or those to take in turn, counted from 0; and the last one."""
    if isinstance(given, Each):
        values = [_receiver_layer(x, layers)[1] for x in given.values or range(1, layers)]
        swept = dataclasses.replace(given, values=tuple(values))
        return _own_dimension(swept, "receiver_layer"), max(values)
    if isinstance(given, list | tuple | range | np.ndarray):
        if len(listed := np.ravel(given).tolist()) == 1:
            return _receiver_layer(listed[0], layers)
        raise iv.InputError(
            "receiver_layer takes one layer. To take them in turn, write "
            f"receiver_layer=each({listed}). For receivers in several layers together, name them: "
            "['a9.h9.q', 'a10.h0.q']."
        )
    if not isinstance(given, int | np.integer) or not 0 < abs(int(given)) < layers:
        raise iv.InputError(f"The receiver's layer must be from 1 to {layers - 1}, not {given!r}.")
    return (int(given) % layers,) * 2


def _own_dimension(selector: Any, name: str) -> Any:
    """Names a swept selector, which would otherwise vary together with the sender's."""
    unnamed = isinstance(selector, Each) and selector.name is None
    return dataclasses.replace(selector, name=name) if unnamed else selector


def _grid(model: Decoder, site: Any, where: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in the selectors that were not given, to sweep layers by heads or by positions."""
    sites = site.values if isinstance(site, Each) else site
    first: Any = sites[0] if isinstance(sites, list | tuple) and sites else sites
    axes = model.sites[first].axes if first in model.sites else ()
    loops = model.sites[first].loops if axes else ("layer",)
    if axes and "position" not in axes:
        raise iv.InputError(f"{first!r} is outside the layers, so it has no grid. Use sweep.")
    across = next((axis for axis in axes if axis.endswith(("head", "expert"))), "position")
    return {**dict.fromkeys(loops, iv.each), "position": "all", across: iv.each, **where}


def _exact(
    model: Decoder, paired: Paired, edit: iv.Edit, extra: Any, options: dict[str, Any]
) -> xr.Dataset:
    """Sweeps an edit with the donors as references. `extra` is the user's own metrics."""
    paired.require_aligned(model, [edit])
    metrics = dataclasses.replace(paired.run.metrics, extra=extra)
    result = iv.sweep(model, paired.run, edit, reference=paired.donor, metrics=metrics, **options)
    return normalised(result)


def _described(result: xr.Dataset, paired: Paired, position: Any) -> xr.Dataset:
    """Adds the coordinates and attributes that say which pairs and tokens were patched."""
    return paired.labelled(_with_tokens(result, paired.run, paired.donor, position))


def _path_labels(
    sender: Mapping[str, Any], receiver: Any, into: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns labels that describe a path, in place of the edits that carry out the method."""
    chosen = {**sender, **{f"receiver_{axis}": selector for axis, selector in into.items()}}
    dimensions = {x.name or axis for axis, x in chosen.items() if isinstance(x, Each)}
    labels: dict[str, Any] = {"site": "z", "receiver": receiver}
    for axis, selector in chosen.items():
        if not isinstance(selector, Each):
            labels[axis] = _label(selector)
        elif axis not in dimensions:
            # It is swept under another name, whose coordinate describes it.
            labels[axis] = None
    return labels


def _label(selector: Any) -> int | str:
    """Returns a selector as it was written: a number, a name, or its members with spaces."""
    if isinstance(selector, list | tuple | range):
        return " ".join(str(_label(member)) for member in selector)
    return selector if isinstance(selector, int) else getattr(selector, "__name__", str(selector))


def _with_tokens(result: xr.Dataset, run: Prompts, donor: Prompts, selector: Any) -> xr.Dataset:
    """Where a selection is one token of a prompt, names it, its index, and the donor's token."""
    swept = isinstance(selector, Each)
    selectors = selector.values or range(max(map(len, run.ids))) if swept else [selector]
    positions, count = Positions([run, donor]), len(run)
    masks = np.stack([positions.select(one, swept=swept).mask for one in selectors], axis=1)
    single = (masks.sum(-1) == 1) & (masks.argmax(-1) < positions.lengths[:, None])
    indices = np.where(single, masks.argmax(-1), -1)
    pieces = [[*prompts.tokens(i), ""] for prompts in (run, donor) for i in range(count)]
    tokens = np.array([[own[i] for i in row] for own, row in zip(pieces, indices, strict=True)])
    named = {"token": tokens[:count], "donor_token": tokens[count:], "token_index": indices[:count]}
    axes = ("example", selector.name or "position") if swept else ("example",)
    return result.assign_coords({n: (axes, x if swept else x[:, 0]) for n, x in named.items()})
