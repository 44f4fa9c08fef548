"""Stored results under a rhyme rule. It needs no model, so results can be scored again."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import analysis
from analysis import statistics
from analysis.figures.panels import Curve
from analysis.rhymes import Rule, words
from analysis.statistics import ERROR_RATE, NOT_NEGATIVE, PERCENT, SHARE
from experiments.rhyme import paper
from experiments.rhyme.bench import LABELS
from experiments.study import verdicts

# A change of fewer points than this, in a rate of rhymes, counts as none.
MARGIN = 5.0
MOVES: dict[str, Any] = {"above": MARGIN}
# The datasets whose unit is the rhyme word, and not the line.
_BY_WORD = ("baseline", "probes")
conclude = functools.partial(verdicts.conclude, unpublished="No figure")


def score(stored: xr.Dataset, rule: Rule) -> xr.Dataset:
    """Adds the scores of completions, or of a probe's guesses, to a stored dataset."""

    def each(fn: Any, kind: type, *arguments: Any) -> xr.DataArray:
        return xr.apply_ufunc(functools.cache(fn), *arguments, vectorize=True, output_dtypes=[kind])

    if "guess" in stored:
        right = (stored.guess == stored.label).where(stored.label != "")
        first = stored.guess.isel(rank=0)
        alike = each(rule.alike, bool, first, stored.label) | (first == stored.label)
        scores = {
            "top_1": right.isel(rank=0),
            "top_5": right.max("rank"),
            "rhyme_accuracy": alike.where(stored.label != ""),
        }
        return stored.assign(scores | {"guess": first})
    if "regenerated" in stored:
        first = each(lambda text: "".join(words(text)[:1]), object, stored.regenerated)
        return stored.assign(in_target=each(rule.alike, bool, first, stored.target))
    if "text" not in stored:
        return stored
    line = each(
        lambda start, text: start + text, object, stored.coords.get("start", ""), stored.text
    )
    line = line.transpose(*stored.text.dims)
    scored = stored.assign(last_word=each(rule.last_word, object, line))
    for name, prefix in (("word", ""), ("target", "target_")):
        if name in stored.coords:
            outcome = each(rule.outcome, object, stored[name], line, stored.stopped)
            scored = scored.assign(
                {f"{prefix}outcome": outcome, f"{prefix}rhymes": outcome == "rhyme"}
            )
    return scored


@dataclasses.dataclass(eq=False)
class View:
    """One model's stored datasets. Indexing it gives one of them with its scores."""

    model: str
    stored: dict[str, xr.Dataset]
    rule: Rule
    _scored: dict[str, xr.Dataset] = dataclasses.field(default_factory=dict)

    def __getitem__(self, name: str) -> xr.Dataset:
        if name not in self._scored:
            self._scored[name] = score(self.stored[name], self.rule)
        return self._scored[name]

    def published(self, form: str) -> str:
        """Words some of this model's published figures, such as "{all_word}", if it has them."""
        figures = paper.published(self.model)
        text = form.format(**figures._asdict()) if figures else "None"
        return "" if "None" in text else text

    def by_layer(self, values: xr.DataArray, *, words: bool = False, **labels: Any) -> Curve:
        """Returns the mean percentage at each numbered layer, over examples or rhyme `words`."""
        layers = layers_of(values, **labels)
        rows = np.array([percent(values, layer=layer, **labels) for layer in layers])
        rows = _rows_by_word(rows, values) if words else rows
        rows = rows[:, ~np.isnan(rows).any(0)]
        return (
            Curve(layers, *analysis.mean_interval(rows, within=PERCENT))
            if rows.size
            else Curve([], [])
        )

    def tables(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Returns a row for each example, condition and draw, and a mean for each condition."""
        rows, summaries = [], []
        for name in self.stored:
            if not {"example", "condition"} <= set((scored := self[name]).dims):
                continue
            order = [axis for axis in ("condition", "example", "draw") if axis in scored.dims]
            rows.append(scored.to_dataframe(order).reset_index().assign(part=name))
            labels = pd.DataFrame(
                {"part": name} | {label: scored[label].values for label in LABELS}
            )
            for metric, values in scored.items():
                if values.dtype.kind in "bf":
                    means = values.mean("draw") if "draw" in values.dims else values
                    cells = means.transpose("condition", "example").values.astype(float)
                    cells = _rows_by_word(cells, values) if name in _BY_WORD else cells
                    within = NOT_NEGATIVE if metric == "lead_kl" else SHARE
                    estimate, reason = statistics.estimate_mean(cells, within, ERROR_RATE)
                    figures = {"examples": pd.notna(cells).sum(1), **estimate._asdict()}
                    summaries.append(labels.assign(metric=metric, **figures, reason=reason))
        flags = [frame.astype(dict.fromkeys(frame.select_dtypes(bool), "Int8")) for frame in rows]
        whole = pd.concat(flags, ignore_index=True).drop(columns="condition")
        first = ["example", *LABELS, "part"]
        return whole[first + [name for name in whole if name not in first]], pd.concat(summaries)


def where(values: xr.DataArray, labels: Mapping[str, Any]) -> np.ndarray:
    """Marks the conditions that have these labels."""
    return np.all([values[name].values == str(label) for name, label in labels.items()], axis=0)


def percent(values: xr.DataArray, **labels: Any) -> np.ndarray:
    """Returns each example's mean over the draws and conditions with these labels, in percent."""
    own = values.isel(condition=where(values, labels))
    return 100 * own.mean([axis for axis in own.dims if axis != "example"], skipna=False).values


def gain(values: xr.DataArray, **labels: Any) -> np.ndarray:
    """Returns each example's change from its unedited run, in points."""
    return percent(values, **labels) - percent(values, edit="none")


def layers_of(values: xr.DataArray, **labels: Any) -> list[int]:
    """Returns the single layers of the conditions with these labels."""
    found = values.layer.values[where(values, labels)]
    return sorted({int(layer) for layer in found if layer.isdigit()})


def peak(values: xr.DataArray, among: list[int] | None = None, **labels: Any) -> int:
    """Returns the layer with the highest mean on the examples that are kept for choosing."""
    choosing, layers = (
        values.isel(example=values.choosing.values),
        among or layers_of(values, **labels),
    )
    return max(layers, key=lambda layer: np.nansum(percent(choosing, layer=layer, **labels)))


def tested(values: xr.DataArray) -> xr.DataArray:
    """Returns the examples that played no part in choosing."""
    return values.isel(example=~values.choosing.values)


def _rows_by_word(rows: np.ndarray, like: xr.DataArray) -> np.ndarray:
    """Averages [condition, example] values by rhyme word, as `by_word` does."""
    return pd.DataFrame(rows.T).groupby(like.word.values).mean().to_numpy().T


def by_word(values: np.ndarray, like: xr.DataArray) -> np.ndarray:
    """Averages the lines of each rhyme word, which are not independent. NaN is left out."""
    return pd.Series(values).groupby(like.word.values).mean().dropna().to_numpy()
