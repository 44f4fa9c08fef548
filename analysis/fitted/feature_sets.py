"""Checks the features that an edit names: one, a set, `each` of those, or `per_example`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Int

import interventions as iv
from analysis.fitted.feature_ops import NO_FEATURE
from interventions.extend import Each, PerExample, for_each

Features = int | Iterable[int] | Each | PerExample | None


def numbers(features: Any, count: int) -> Int[np.ndarray, "listed"]:
    """Returns one feature or some as an array, in their order."""
    chosen = np.array(list(features) if np.iterable(features) else [features])
    whole = chosen.dtype.kind in "iu" and chosen.ndim == 1
    if chosen.size and not (whole and chosen.min() >= 0 and chosen.max() < count):
        raise iv.InputError(f"Features are numbered 0 to {count - 1}; got {features}.")
    return chosen.astype(np.int32).ravel()


def labelled(features: Features, count: int) -> Any:
    """Spells out a bare `each`, and labels single features' conditions by their numbers."""
    if features is None:
        raise iv.InputError("Name the features, as in features=3, [3, 8] or each([3, 8]).")
    if not isinstance(features, Each) or features.labels is not None:
        return features
    chosen = features.values or range(count)
    singly = all(isinstance(entry, int | np.integer) for entry in chosen)
    swept = {int(feature): feature for feature in chosen} if singly else chosen
    return iv.each(swept, name=features.name)


def as_masks(features: Features, count: int) -> Any:
    """Returns each set as a mask over all the features."""
    every = np.arange(count)
    return for_each(labelled(features, count), lambda own: np.isin(every, numbers(own, count)))


def as_lists(features: Features, count: int) -> Any:
    """Returns each set as its numbers, padded to one length so that all share a program."""
    lengths = [1]

    def listed(own: Any) -> Int[np.ndarray, "listed"]:
        lengths.append(len(found := np.unique(numbers(own, count))))
        return found

    def padded(own: Int[np.ndarray, "listed"]) -> Int[np.ndarray, "longest"]:
        return np.append(own, np.full(longest - len(own), NO_FEATURE, np.int32))

    sets = for_each(labelled(features, count), listed)
    longest = max(lengths)
    # A field's sets are read only later, and must be of one length already.
    return for_each(sets, lambda own: own if len(own) >= longest else padded(own))
