"""What a stream asks of a corpus, and the checks of splits and labels that go with one.

`llm_jax.Corpus` has these members. This package may not import it, and needs no more of it.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Bool, Float, Int, PyTree

import interventions as iv

Windows = Int[np.ndarray, "window"]
Documents = Bool[np.ndarray, "document"]


@runtime_checkable
class Corpus(Protocol):
    """Documents that are cut into windows. A window's first token is only context.

    Attributes:
        bos: The token that each window starts with, if any.
        offsets: The number of each document's first token, and then the count of all tokens.
        window_documents: For each window, its document.
        window_starts: The number of its first counted token.
        window_counts: How many counted tokens it has.
    """

    bos: int | None
    offsets: Int[np.ndarray, "document+1"]
    window_documents: Windows
    window_starts: Windows
    window_counts: Windows

    def __len__(self) -> int:
        """The number of documents."""

    @property
    def row_size(self) -> int:
        """The positions in a row of `packed`."""

    def packed(
        self, windows: Windows, rows: int
    ) -> Iterator[tuple[PyTree, Int[np.ndarray, "row position"]]]:
        """Yields rows of whole windows, and the number of each position's counted token, or -1."""

    def spell(self, window: int) -> list[str]:
        """Returns a window's tokens as text, with "" for one that leaves a character unfinished."""

    def losses(
        self, model: Any, windows: Windows, edits: Sequence[iv.Edit]
    ) -> Float[np.ndarray, "window run"]:
        """Returns each window's summed loss: unedited, and then under each edit."""

    def require_tokens_of(self, model: Any) -> None:
        """Refuses a model that cannot read it."""


def windows_in(corpus: Corpus, documents: Documents | None) -> Windows:
    """Returns the windows of all or some documents, and refuses any other kind of split."""
    chosen = np.ones(len(corpus), bool) if documents is None else np.asarray(documents)
    if chosen.dtype != bool or chosen.shape != (len(corpus),):
        raise iv.InputError(
            f"Text is split by document, so that none is on both sides. Give a boolean for each of "
            f"the {len(corpus):,}, such as held_out(len(corpus)); got "
            f"{chosen.dtype}{list(chosen.shape)}."
        )
    if not len(windows := np.flatnonzero(chosen[corpus.window_documents])):
        raise iv.InputError("The split has no document with a token after its first.")
    return windows


def tokens_in(corpus: Corpus, windows: Windows) -> Int[np.ndarray, "token"]:
    """Returns the numbers of the tokens that count in some windows."""
    counts = corpus.window_counts[windows]
    shifts = corpus.window_starts[windows] - (np.cumsum(counts) - counts)
    return np.repeat(shifts, counts) + np.arange(counts.sum())


def documents_of(corpus: Corpus, tokens: Int[np.ndarray, "token"]) -> Int[np.ndarray, "token"]:
    """Returns the document that each token is in."""
    return np.searchsorted(corpus.offsets, tokens, "right") - 1


def windows_of(corpus: Corpus, tokens: Int[np.ndarray, "token"]) -> Int[np.ndarray, "token"]:
    """Returns the window in which each token counts."""
    return np.searchsorted(corpus.window_starts, tokens, "right") - 1


def by_token(corpus: Corpus, name: str, given: Any) -> Int[np.ndarray, "token"]:
    """Returns a target's class at each token, given one for each document or for each token."""
    lengths = np.diff(corpus.offsets)
    if isinstance(given, list | tuple) and len(given) == len(corpus) and any(map(np.ndim, given)):
        for number, (own, length) in enumerate(zip(given, lengths, strict=True)):
            if np.shape(own) != (length,):
                raise iv.InputError(
                    f"Document {number} has {length:,} tokens, and {name!r} gives it "
                    f"{np.size(own):,} labels. corpus.labels(function) lines them up."
                )
        given = np.concatenate([own for own in given if len(own)])
    elif isinstance(given, list | tuple) and any(map(np.ndim, given)):
        raise iv.InputError(f"{name!r} has labels for {len(given):,} of {len(corpus):,} documents.")
    labels = np.asarray(given)
    if labels.shape not in ((len(corpus),), (lengths.sum(),)) or labels.dtype.kind not in "biu":
        raise iv.InputError(
            f"The labels of {name!r} must be a whole number for each of the {len(corpus):,} "
            f"documents, or of their {lengths.sum():,} tokens; they are "
            f"{labels.dtype}{list(labels.shape)}. corpus.labels makes them."
        )
    labels = labels.astype(np.int32)
    return np.repeat(labels, lengths) if len(labels) == len(corpus) else labels
