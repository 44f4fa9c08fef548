"""Stored results under a rhyme rule. It needs no model, so results can be scored again."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float

import interventions as iv
from analysis.figures.panels import Curve
from analysis.rhymes import Rule, words
from analysis.statistics import NOT_NEGATIVE, PERCENT, SHARE
from experiments.rhyme import paper
from experiments.study import verdicts
from experiments.study.points import percent
from experiments.study.suite import Datasets
from interventions.extend import BASELINE

# A change of fewer points than this, in a rate of rhymes, counts as none.
MARGIN = 5.0
MOVES: dict[str, Any] = {"above": MARGIN}
# The datasets whose unit is the rhyme word, and not the line.
_BY_WORD = ("baseline", "probes")
conclude = functools.partial(verdicts.conclude, unpublished="No figure")
Result = TypeVar("Result", xr.Dataset, xr.DataArray)


def score(stored: xr.Dataset, rule: Rule) -> xr.Dataset:
    """Adds the scores of any text in a stored dataset, edited and unedited, or of any guesses."""
    if "guess" in stored:
        return stored.assign(_score_guesses(stored, rule))
    scores = {}
    for prefix in ("", BASELINE):
        if "regenerated" in stored:
            first = _mapped(_first_word, object, stored[f"{prefix}regenerated"])
            scores[f"{prefix}in_target"] = _mapped(rule.alike, bool, first, stored.target)
        if "text" in stored:
            found = _score_lines(stored[f"{prefix}text"], stored[f"{prefix}stopped"], rule)
            scores |= {prefix + name: values for name, values in found.items()}
    return stored.assign(scores)


def _score_guesses(stored: xr.Dataset, rule: Rule) -> dict[str, xr.DataArray]:
    """Scores a probe's five guesses at a word. They are NaN where there was none to guess."""
    has_label, first = stored.label != "", stored.guess.isel(rank=0)
    right = (stored.guess == stored.label).where(has_label)
    alike = _mapped(rule.alike, bool, first, stored.label) | (first == stored.label)
    return {
        "top_1": right.isel(rank=0),
        "top_5": right.max("rank"),
        "rhyme_accuracy": alike.where(has_label),
        "guess": first,
    }


def _score_lines(text: xr.DataArray, stopped: xr.DataArray, rule: Rule) -> dict[str, xr.DataArray]:
    """Scores second lines against their own rhyme `word`, and against any `target` word."""
    line = _mapped(lambda own, start: start + own, object, text, text.coords.get("start", ""))
    scores = {"last_word": _mapped(rule.last_word, object, line)}
    for name, prefix in (("word", ""), ("target", "target_")):
        if name in text.coords:
            outcome = _mapped(rule.outcome, object, text[name], line, stopped)
            scores |= {f"{prefix}outcome": outcome, f"{prefix}rhymes": outcome == "rhyme"}
    return scores


def _first_word(text: str) -> str:
    return "".join(words(text)[:1])


def _mapped(fn: Callable[..., Any], kind: type, *arrays: Any) -> xr.DataArray:
    """Applies a function to every cell of some arrays, once for each distinct set of values."""
    return xr.apply_ufunc(functools.cache(fn), *arrays, vectorize=True, output_dtypes=[kind])


@dataclasses.dataclass(eq=False)
class View:
    """One model's stored datasets. Indexing it gives one of them with its scores."""

    model: str
    rule: Rule
    stored: Datasets = dataclasses.field(default_factory=dict)
    _scored: dict[str, xr.Dataset] = dataclasses.field(default_factory=dict)

    def __getitem__(self, name: str) -> xr.Dataset:
        if name not in self._scored:
            self._scored[name] = score(self.stored[name], self.rule)
        return self._scored[name]

    def tabulated(self, name: str) -> xr.Dataset:
        """Returns a scored dataset with the ranges and the unit that its intervals need."""
        scored = self[name].copy()
        for metric, values in scored.items():
            values.attrs["valid_range"] = NOT_NEGATIVE if "lead_kl" in str(metric) else SHARE
        return scored.assign_attrs(unit="word") if name in _BY_WORD else scored

    def published(self, form: str) -> str:
        """Words some of this model's published figures, such as "{all_word}", if it has them."""
        figures = paper.published(self.model)
        text = form.format(**figures._asdict()) if figures else "None"
        return "" if "None" in text else text


def by_layer(shares: xr.DataArray, *, words: bool = False, **labels: Any) -> Curve:
    """Returns the mean percentage at each single layer, over examples or over rhyme `words`."""
    layers = layers_of(shares, **labels)
    rows = xr.concat([percent(shares, layer=n, **labels) for n in layers], "layer")
    rows = rows.groupby("word").mean().rename(word="example") if words else rows
    rows = rows.assign_coords(layer=layers).dropna("example")
    return Curve.of(rows, PERCENT) if rows.size else Curve([], [])


def layers_of(result: xr.Dataset | xr.DataArray, **labels: Any) -> list[int]:
    """Returns the single layers of the conditions with these labels, so not "all"."""
    found = iv.pick(result.layer, **labels).values.tolist()
    return sorted({layer for layer in found if not isinstance(layer, str)})


def for_choosing(result: Result) -> Result:
    """Returns the examples on which layers and heads are chosen."""
    return result.isel(example=result.choosing.values)


def peak(shares: xr.DataArray, among: list[int] | None = None, **labels: Any) -> int:
    """Returns the layer with the highest mean on the examples that are kept for choosing."""
    choosing = for_choosing(shares)
    layers = among or layers_of(shares, **labels)
    return max(layers, key=lambda layer: np.nansum(percent(choosing, layer=layer, **labels)))


def has(result: xr.Dataset, **labels: Any) -> bool:
    """Says whether any condition has all these labels."""
    return bool(np.all([result[name].values == x for name, x in labels.items()], 0).any())


def only_confirms(sampled: xr.Dataset) -> bool:
    """Says whether lines were sampled only where exact scores had shown something."""
    return not sampled.choosing.any()


def tested(result: Result) -> Result:
    """Returns the examples that played no part in choosing."""
    return result.isel(example=~result.choosing.values)


def by_word(values: xr.DataArray) -> Float[np.ndarray, "word"]:
    """Averages the lines of each rhyme word, which are not independent. NaN is left out."""
    return pd.Series(values.values).groupby(values.word.values).mean().dropna().to_numpy()
