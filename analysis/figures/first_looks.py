"""Chooses the figure for what a decoder's first looks return: `tokens`, `predict` and the rest.

A result is known by its variables and coordinates, which outlast selections and means.
"""

from typing import Any

import numpy as np
import xarray as xr

from analysis.effects import measures
from analysis.effects.measures import Measure
from analysis.figures import heatmaps, of_attention, of_parts, of_tokens
from analysis.figures.by_axes import by_axes, curves, dots, is_edited
from analysis.figures.display import Plot
from analysis.figures.of_attention import HEAD_SCORES
from analysis.figures.of_tokens import Ranked, Strip
from analysis.figures.text import ending, printable
from interventions.extend import BASELINE, describe

_MOST_TEXTS, _MOST_TOKENS, _MOST_RANKED, _MOST_RANKS, _MOST_PARTS = 8, 1200, 4, 10, 24


def plot(result: xr.Dataset, name: str | None) -> Plot | None:
    """Returns a figure, or None if this is no first look or the general figures suit it."""

    def wants(variable: str, *coords: str) -> bool:
        is_there = variable in result.data_vars and set(coords) <= set(result.coords)
        return is_there and name in (None, variable)

    if wants("token_id") and "token" in result.data_vars:
        return _tokens(result)
    if wants("top_token", "token") and "top_text" in result:
        return _likeliest(result, _predicted, "probability")
    if wants("logits", "token", "text") and "token_id" in result.dims:
        return _likeliest(result, _largest_logits, "logit")
    if wants("loss", "token", "target") and "position" in result.dims:
        return _loss(result)
    if wants("pattern", "token", "key_token"):
        first, note = _first_examples(result, 1)
        first = first.squeeze("example")
        title = _joined(note, _edit(result, "layer", "head", "position"))
        return of_attention.patterns(first.pattern, title)
    if wants("by_part") and "part" in result.dims:
        return _parts(result)
    if wants("by_neuron", "layer") and "neuron" in result.dims:
        return _neurons(result)
    scores = [score for score in HEAD_SCORES if wants(score, "layer", "head")]
    if scores and not _changes(result, scores[0]) and _axes(result[scores[0]]) == ["layer", "head"]:
        return of_attention.head_scores(result[scores])
    return None


def _axes(values: xr.DataArray, *apart: str) -> list[str]:
    """Returns the dimensions that vary, other than the examples and some named ones."""
    return [str(a) for a, n in values.sizes.items() if n > 1 and a not in ("example", *apart)]


def _without_single(result: xr.Dataset, *apart: str) -> xr.Dataset:
    return result.squeeze([a for a, n in result.sizes.items() if n == 1 and a not in apart])


def _changes(result: xr.Dataset, name: str) -> bool:
    return BASELINE + name in result and is_edited(result)


def _measure(result: xr.Dataset, name: str) -> Measure:
    return (measures.change if _changes(result, name) else measures.level)(result, name)


def _edit(result: xr.Dataset, *own: str) -> str:
    """Describes what all of a result's conditions share. `own` are the axes of the look itself."""
    if "edit" not in result.coords or result.edit.ndim or not is_edited(result):
        return ""
    labels: dict[str, Any] = {}
    for name in ("edit", "site", "layer", "head", "position"):
        label = result.coords.get(f"edit_{name}" if name in own else name)
        if label is not None and not label.ndim and label.item() != "all":
            labels[name] = label.item()
    return printable(f"under {describe(labels)}")


def _joined(*notes: str) -> str:
    return ", ".join(filter(None, notes))


def _first_examples(result: xr.Dataset, count: int) -> tuple[xr.Dataset, str]:
    """Returns the first few examples, and words that say so if there are more."""
    if "example" not in result.dims:
        return result.expand_dims("example"), ""
    first, total = result.isel(example=slice(count)), result.sizes["example"]
    which = f"example {first.example.item(0)}" if count == 1 else f"the first {count} examples"
    return first, f"{which} of {total:,}" if total > count else ""


def _tokens(result: xr.Dataset) -> Plot:
    result = result if "position" in result.dims else result.expand_dims("position")
    first, note = _first_examples(result, _MOST_TEXTS)
    texts, most = {}, _MOST_TOKENS // first.sizes["example"]
    for number in range(first.sizes["example"]):
        text = first.isel(example=number)
        text = text.isel(position=text.token_id.values >= 0)
        heading = f"example {text.example.item()}: {text.sizes['position']:,} tokens"
        heading += f", of which these are the first {most}" * (text.sizes["position"] > most)
        text = text.isel(position=slice(most))
        notes = map("{}:{}".format, text.position.values, text.token_id.values)
        texts[heading] = Strip(text.token.values.tolist(), list(notes))
    return of_tokens.strips(texts, "its position and its id" + f" ({note})" * bool(note))


def _predicted(result: xr.Dataset, run: str) -> tuple[xr.DataArray, xr.DataArray]:
    result = result if "rank" in result.dims else result.expand_dims("rank")
    result = result.isel(rank=slice(2 * _MOST_RANKS))
    return result[f"{run}top_text"], np.exp(result[f"{run}top_log_prob"])  # type: ignore[return-value]


def _largest_logits(result: xr.Dataset, run: str) -> tuple[xr.DataArray, xr.DataArray]:
    logits = result[f"{run}logits"].transpose(..., "token_id")
    order = np.argsort(-logits.values, kind="stable")[..., :_MOST_RANKS]
    like = logits.isel(token_id=slice(_MOST_RANKS)).drop_vars(["token_id", "text"])
    like = like.rename(token_id="rank")
    texts = result.text.variable.set_dims(dict(logits.sizes)).values
    words, values = (np.take_along_axis(x, order, -1) for x in (texts, logits.values))
    return like.copy(data=words), like.copy(data=values)


def _likeliest(result: xr.Dataset, ranked: Any, label: str) -> Plot:
    """Plots bars for a few texts; or if conditions or positions vary, a grid for the first."""
    name, own = ("logits", "token_id") if label == "logit" else ("top_token", "rank")
    result = _without_single(result, "example", own)
    edit = _edit(result) if "prompt" in result.coords else _edit(result, "position")
    if varying := _axes(result[name], own):
        first, note = _first_examples(result, 1)
        words, values = (x.squeeze("example") for x in ranked(first, ""))
        if "position" in varying:
            present = values.notnull().any([axis for axis in values.dims if axis != "position"])
            words, values = (x.isel(position=present.values) for x in (words, values))
        if len(varying) > 1:
            words, values = words.isel(rank=0), values.isel(rank=0)
        span = (0, 1) if label == "probability" else (values.min().item(), values.max().item())
        figure = of_tokens.written_grid(words, values, label, span)
        prompt = [ending(first.prompt.values.item(0), 70)] if "prompt" in first.coords else []
        figure.suptitle(
            "\n".join([*prompt, _joined(note, edit)]).strip(), size=10, parse_math=False
        )
        return figure
    first, note = _first_examples(result, _MOST_RANKED)
    runs = {"": ""}
    if _changes(result, name):
        runs = {BASELINE: "baseline", "": edit or "edited"}
    rows = {}
    for number in range(first.sizes["example"]):
        text = first.isel(example=number)
        heading = text.example.item(), text.get("prompt", text.token).item()
        found = {title: ranked(text, run) for run, title in runs.items()}
        rows[heading] = {t: Ranked(words.values, x.values) for t, (words, x) in found.items()}
    figure = of_tokens.bars(rows, label, from_zero=label == "probability")
    if note:
        figure.supxlabel(note.capitalize(), size=9, color="#555555")
    return figure


def _loss(result: xr.Dataset) -> Plot:
    """Shades a few texts by their loss; plots many by position, and swept edits by condition."""
    result, changes = _without_single(result, "example", "position"), _changes(result, "loss")
    measure, label = _measure(result, "loss"), "change in loss" if changes else "loss"
    if _axes(measure.values, "position"):
        by_text = Measure(measure.values.mean("position"), measure.within)
        return by_axes(by_text, f"{label}, mean of each text", changes)
    values = measure.values.transpose("example", "position")
    if len(values) > _MOST_TEXTS or values.count() > _MOST_TOKENS:
        by_position = Measure(values.dropna("position", how="all"), measure.within)
        return curves(by_position, "position", None, label, changes)
    texts = {}
    for number, row in enumerate(values.values):
        text = _first_examples(result, _MOST_TEXTS)[0].isel(example=number)
        scored = ~np.isnan(row)
        # A token is shaded by the loss of predicting it, which lies at the position before.
        tokens = [text.token.values[scored.argmax()], *text.target.values[scored]]
        mean = f"mean {label} {row[scored].mean():.3f}" if scored.any() else "nothing to predict"
        texts[_joined(f"example {text.example.item()}: {mean}", _edit(result, "position"))] = Strip(
            tokens, ["", *(f"{x:z.2f}" for x in row[scored])], np.r_[np.nan, row[scored]]
        )
    return of_tokens.strips(texts, f"the {label} of predicting it, in nats", signed=changes)


def _parts(result: xr.Dataset) -> Plot:
    result, changes = (
        _without_single(result, "example", "part", "layer", "head"),
        _changes(result, "by_part"),
    )
    label = "change in attribution" if changes else "direct attribution"
    parts = _measure(result, "by_part")
    total = next((name for name in ("logit_diff", "centred_logit") if name in result), None)
    is_whole = (
        total and {"by_head", "by_mlp"} <= set(result) and {"layer", "head"} <= set(result.dims)
    )
    if _axes(parts.values, "part") or not is_whole:
        return _largest(parts, label, changes)
    heads, mlps, whole = (_measure(result, name) for name in ("by_head", "by_mlp", str(total)))
    title = f"{'change in ' * changes}{total}: {whole.values.mean().item():.3f}"
    title = _joined(title, _edit(result, "layer", "head"))
    return of_parts.overview(heads, mlps, parts, label, title)


def _neurons(result: xr.Dataset) -> Plot:
    changes = _changes(result, "by_neuron")
    label = "change in attribution" if changes else "direct attribution"
    return _largest(of_parts.by_name(_measure(result, "by_neuron")), label, changes)


def _largest(parts: Measure, label: str, changes: bool) -> Plot:
    count = parts.values.sizes["part"]
    kept = of_parts.largest(parts, "part", _MOST_PARTS)
    others = _axes(kept.values, "part")
    kept = kept.squeezed() if count > 1 else kept
    # A dot's correction would count only the parts that were kept for being large.
    changes = changes and count <= _MOST_PARTS
    if len(others) == 1:
        figure = heatmaps.heatmaps(kept, [*others, "part"], label, changes=changes)
    else:
        figure = by_axes(kept, label, changes) if others else dots(kept, ["part"], label)
    if count > _MOST_PARTS:
        figure.suptitle(f"The largest {_MOST_PARTS} of {count:,}", size=11)
    return figure
