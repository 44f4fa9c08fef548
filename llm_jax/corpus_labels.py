"""Labels for a corpus: a class for each document, or for each token. -1 is no class."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from interventions import InputError
from llm_jax.documents import Document

Labels = Int[np.ndarray, "document_or_token"]


def classes_of(values: Sequence[Any], field: str) -> list[Any]:
    """Returns a column's distinct values, in order."""
    return sorted(set(_tidy(values, field)) - {None})


def numbered(values: Sequence[Any], field: str) -> Labels:
    """Returns each value's place among `classes_of`, or -1 where it is missing."""
    places = {value: number for number, value in enumerate(classes_of(values, field))}
    return np.array([places.get(value, -1) for value in _tidy(values, field)], np.int32)


def _tidy(values: Sequence[Any], field: str) -> list[Any]:
    """Returns values without spaces around them, and None for those that are missing."""
    tidy = [(x.strip() or None) if isinstance(x, str) else x if x == x else None for x in values]
    kinds, spellings = dict[bool, Any](), dict[str, str]()
    for number, value in enumerate(tidy):
        if value is None:
            continue
        if not isinstance(value, str | int | float) or (isinstance(value, float) and value % 1):
            raise InputError(
                f"Document {number} has {value!r:.60} as its {field!r}, which is not a name or a "
                "whole number. Give labels a function that makes classes of such values."
            )
        if len(kinds := {isinstance(value, str): value} | kinds) > 1:
            raise InputError(
                f"{field!r} mixes text and numbers, such as {kinds[True]!r} and {kinds[False]!r}. "
                "Write them all in one way."
            )
        if isinstance(value, str):
            first = spellings.setdefault(unicodedata.normalize("NFKC", value).casefold(), value)
            if first != value:
                raise InputError(
                    f"{field!r} has both {first!a} and {value!a}. If they are one class, spell "
                    "them alike; if they are two, give labels a function that numbers them."
                )
    return tidy


def from_function(documents: Iterable[Document], label: Callable[[Document], Any]) -> Labels:
    """Calls a user's function on each document, and checks that its labels line up."""
    found, counts = [], []
    for number, document in enumerate(documents):
        labels, count = np.asarray(label(document)), len(document.ids)
        if labels.shape not in ((), (count,)) or (labels.size and labels.dtype.kind not in "biu"):
            raise InputError(
                f"Document {number} needs one whole number as its label, or one for each of its "
                f"{count:,} tokens; it got {labels.dtype}{list(labels.shape)}. document.mark turns "
                "stretches of characters into labels by token."
            )
        found.append(labels.astype(np.int32))
        counts.append(count)
    if not any(labels.ndim for labels in found):
        return np.array(found)
    return np.concatenate(list(map(np.broadcast_to, found, counts)))


def placed(labels: Labels, offsets: Int[np.ndarray, "document+1"], at: str) -> Labels:
    """Returns the labels as they are, or with only the last token of each document labelled."""
    if at not in ("all", "last"):
        raise InputError(f"Labels go at 'all' tokens or the 'last' of each document, not {at!r}.")
    if at == "all":
        return labels
    filled = np.diff(offsets) > 0
    lasts, by_token = offsets[1:][filled] - 1, np.full(offsets[-1], -1, np.int32)
    by_token[lasts] = labels[filled] if len(labels) == len(filled) else labels[lasts]
    return by_token
