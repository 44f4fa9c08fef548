"""A corpus: documents of any lengths, cut into windows and packed into rows for a decoder.

A window starts with a token that is only context: the BOS if there is one, and otherwise the token
before. So every other token of a document is counted, and predicted, in exactly one window.
"""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Float, Int

from interventions import Edit, InputError
from interventions.extend import ceil_div, check_number, round_up
from llm_jax import corpus_labels
from llm_jax.batch import Batch, Target, prompt_branch
from llm_jax.corpus_files import Source, Unit, documents_in
from llm_jax.documents import Document, Documents
from llm_jax.encoder import Encoder
from llm_jax.looks.next_token import loss
from llm_jax.model import Decoder

Windows = Int[np.ndarray, "window"]
_USUAL_CONTEXT = 128
# A row holds two of the longest windows, so that few gaps are left, unless attention over so
# many keys would cost more than the gaps.
_LONGEST_DOUBLED = 256
_OPEN_ROWS = 32
_SHORTEST_ROW, _TOKENS_IN_A_LOSS = 32, 1 << 18


class Corpus:
    """Tokenised text for `analysis.stream`. Get one from `read_corpus` or `Corpus.of`.

    Its length is the number of documents, and `corpus[i]` is one of them. Tokens are numbered
    through all the documents, without any BOS.

    Attributes:
        bos: The token that each window starts with, if any.
        context: The most tokens in a window, with its first.
        offsets: The number of each document's first token, and then the count of all tokens.
        window_documents: For each window, its document.
        window_starts: The number of its first counted token.
        window_counts: How many counted tokens it has, which is all but its first.
    """

    def __init__(
        self,
        model: Decoder,
        sources: Iterable[Source],
        *,
        context: int | None,
        bos: bool,
        max_tokens: int | None,
    ) -> None:
        start = Encoder(model, bos=bos)("a", None, None).text.prompt[0]
        self.vocabulary, most = model.vocabulary, model.config.context
        self.bos = start if start == self.vocabulary.quick_tokenizer.bos_token_id else None
        self.context = min(_USUAL_CONTEXT, most) if context is None else context
        check_number("context", self.context, 2, most)
        check_number("max_tokens", 1 if max_tokens is None else max_tokens, 1, 10**12)
        self._documents = Documents(sources, self.vocabulary, self.bos, max_tokens)
        self._piece = functools.cache(self.vocabulary.piece)
        self.offsets = self._documents.offsets

        stride, firsts = self.context - 1, self.offsets[:-1] + (self.bos is None)
        windows = np.ceil(np.maximum(self.offsets[1:] - firsts, 0) / stride).astype(int)
        owners = self.window_documents = np.repeat(np.arange(len(self)), windows)
        if not len(owners):
            raise InputError("There is no text: no document has a token after its first.")
        within = np.arange(len(owners)) - (np.cumsum(windows) - windows)[owners]
        self.window_starts = firsts[owners] + stride * within
        self.window_counts = np.minimum(self.offsets[owners + 1] - self.window_starts, stride)

    @classmethod
    def of(
        cls,
        model: Decoder,
        texts: Iterable[str],
        *,
        context: int | None = None,
        bos: bool = False,
        max_tokens: int | None = None,
    ) -> "Corpus":
        """Makes a document of each string. They are read once, so they may come from a generator.

        The other arguments are those of `read_corpus`.
        """
        if isinstance(texts, str | os.PathLike):
            raise InputError("Corpus.of takes a list of texts. For a file, use read_corpus.")
        sources = (Source(text, {}, f"document {n}") for n, text in enumerate(texts))
        return cls(model, sources, context=context, bos=bos, max_tokens=max_tokens)

    def __len__(self) -> int:
        return len(self._documents)

    def __getitem__(self, number: int) -> Document:
        if not isinstance(number, int | np.integer):
            raise InputError("A corpus is indexed by one document's number. Fits take a mask.")
        return self._documents.document(range(len(self))[number], self._piece)

    def __iter__(self) -> Iterator[Document]:
        return (self[number] for number in range(len(self)))

    def __repr__(self) -> str:
        return (
            f"Corpus of {len(self):,} documents: {self.offsets[-1]:,} tokens in "
            f"{len(self.window_starts):,} windows of up to {self.context}"
        )

    def classes(self, field: str) -> list[Any]:
        """Returns the values that a kept column takes, in the order that `labels` numbers them."""
        return corpus_labels.classes_of(self._column(field), field)

    def labels(
        self, of: str | Callable[[Document], Any], *, at: Literal["all", "last"] = "all"
    ) -> Int[np.ndarray, "document"] | Int[np.ndarray, "token"]:
        """Returns a probe's target: a class for each document, or for each token.

        Args:
            of: A kept column, whose values are numbered as in `classes`. Or a function of a
                `Document`, which returns one class, or one for each of its tokens. -1 is none.
            at: "last" labels only the last token of each document.
        """
        if isinstance(of, str):
            found = corpus_labels.numbered(self._column(of), of)
        else:
            found = corpus_labels.from_function(self, of)
        return corpus_labels.placed(found, self.offsets, at)

    def _column(self, field: str) -> list[Any]:
        if field not in self._documents.fields(0):
            raise InputError(f"The corpus has no {field!r}. Read it with keep=[{field!r}].")
        return [self._documents.fields(number)[field] for number in range(len(self))]

    def ids(self, window: int) -> Int[np.ndarray, "position"]:
        """Returns the tokens that the model reads in a window."""
        start, count = int(self.window_starts[window]), int(self.window_counts[window])
        if self.bos is None:
            return self._documents.ids(start - 1, count + 1)
        return np.insert(self._documents.ids(start, count), 0, self.bos)

    def spell(self, window: int) -> list[str]:
        """Returns a window's tokens as text.

        Of several tokens that share a character, the last has the text and the others are "".
        """
        ids, texts, start = self.ids(window).tolist(), [], 0
        for end, token in enumerate(ids, 1):
            text = (
                self._piece(token) if end == start + 1 else self.vocabulary.decode(ids[start:end])
            )
            # A character has at most four bytes.
            unfinished = text.endswith("\ufffd") and end - start < 4 and end < len(ids)
            unfinished = unfinished and self._piece(ids[end]).startswith("\ufffd")
            texts.append("" if unfinished else text)
            start = start if unfinished else end
        return texts

    def require_tokens_of(self, model: Any) -> None:
        """Refuses a model that cannot take these windows, or would read them as other text."""
        if not isinstance(model, Decoder):
            raise InputError(f"Text needs a decoder, not {type(model).__name__}.")
        if (longest := self.window_counts.max() + 1) > model.config.context:
            raise InputError(
                f"The corpus has windows of {longest:,} tokens, and this model takes "
                f"{model.config.context:,}. Read it again for this model."
            )
        used = self._used_tokens
        token = self.vocabulary.disagreement(model.vocabulary, used)
        if token is not None or used[-1] >= model.config.vocab:
            token = used[-1] if token is None else token
            raise InputError(
                f"The corpus was read with another tokenizer: this model's token {token} is not "
                f"{self._piece(token)!r}. Read it again for this model."
            )

    @functools.cached_property
    def _used_tokens(self) -> list[int]:
        used, size = {self.bos or 0}, 1 << 20
        for first in range(0, self.offsets[-1], size):
            used.update(np.unique(self._documents.ids(first, size)).tolist())
        return sorted(used)

    @property
    def row_size(self) -> int:
        """The positions in a row of `packed`."""
        longest = round_up(int(self.window_counts.max()) + 1, 32)
        return 2 * longest if longest <= _LONGEST_DOUBLED else longest

    def packed(
        self, windows: Windows, rows: int
    ) -> Iterator[tuple[Batch, Int[np.ndarray, "row position"]]]:
        """Yields batches of one shape, with windows laid end to end in their rows.

        Each window is a branch of its own, so it sees no other. Beside a batch comes the number of
        the token at each position, or -1 at padding and at a window's first.
        """
        filled, size = _fill_rows(windows, self.window_counts + 1, self.row_size), self.row_size
        unscored = np.zeros((rows, 1), np.int32)
        nothing = Target(unscored, unscored, unscored.astype(bool))
        while group := list(itertools.islice(filled, rows)):
            tokens, places = np.zeros((2, rows, size), np.int32)
            branches, numbers = np.full((rows, size), -1, np.int32), np.full((rows, size), -1)
            for row, members in enumerate(group):
                end = 0
                for number, window in enumerate(members):
                    ids = self.ids(window)
                    start, end = end, end + len(ids)
                    tokens[row, start:end], places[row, start:end] = ids, np.arange(len(ids))
                    branches[row, start:end] = prompt_branch(number)
                    numbers[row, start + 1 : end] = self.window_starts[window] + np.arange(
                        len(ids) - 1
                    )
            yield Batch(tokens, places, branches, unscored, nothing, nothing), numbers  # type: ignore[arg-type]

    def losses(
        self, model: Decoder, windows: Windows, edits: Sequence[Edit]
    ) -> Float[np.ndarray, "window run"]:
        """Returns each window's summed loss: unedited, and then under each edit."""
        sums = np.zeros((len(windows), 1 + len(edits)))
        # Windows run beside others of about their length, so that little of a row is padding.
        lengths = np.maximum(self.window_counts[windows] + 1, _SHORTEST_ROW)
        sizes = 2 ** np.ceil(np.log2(lengths)).astype(int)
        for size in np.unique(sizes):
            alike = np.flatnonzero(sizes == size)
            for part in np.array_split(alike, ceil_div(len(alike) * size, _TOKENS_IN_A_LOSS)):
                found = loss(model, [self.ids(window) for window in windows[part]], list(edits))
                runs = np.concatenate([found.baseline_loss.values[:, None], found.loss.values], 1)
                # Only padding is left out, so a loss that is NaN stays so.
                real = np.arange(runs.shape[-1]) < self.window_counts[windows[part], None, None]
                sums[part] = runs.sum(-1, dtype=float, where=real)
        return sums


def _fill_rows(windows: Windows, lengths: Windows, size: int) -> Iterator[list[int]]:
    """Yields the windows of each row. Each goes where it leaves the least room."""
    rows, rooms = list[list[int]](), list[int]()
    for window in map(int, windows):
        length = int(lengths[window])
        if not any(room >= length for room in rooms):
            if len(rows) == _OPEN_ROWS:
                fullest = rooms.index(min(rooms))
                del rooms[fullest]
                yield rows.pop(fullest)
            rows.append([])
            rooms.append(size)
        best = rooms.index(min(room for room in rooms if room >= length))
        rows[best].append(window)
        rooms[best] -= length
    yield from rows


def read_corpus(
    model: Decoder,
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    documents: Unit = "line",
    column: str = "text",
    keep: str | Sequence[str] = (),
    context: int | None = None,
    bos: bool = False,
    max_tokens: int | None = None,
) -> Corpus:
    """Reads and tokenises UTF-8 text, a document at a time. The tokens go to a temporary file.

    Args:
        model: Whose tokenizer to use.
        path: One file, or several. Plain text and JSON Lines may be of any size, and gzipped. CSV
            and a JSON list go by their suffix, and are read whole.
        documents: What a document is in plain text. Blank lines part paragraphs.
        column: The key or column that holds the text.
        keep: Other keys or columns to keep, such as a label.
        context: The most tokens in a window; by default 128. A longer document has several.
        bos: Start each window with the tokenizer's BOS, even if it adds none itself.
        max_tokens: Stop after this many.
    """
    paths = [path] if isinstance(path, str | os.PathLike) else path
    keep = [keep] if isinstance(keep, str) else list(keep)
    sources = (
        source._replace(where=f"{source.where} of {file}")
        for file in paths
        for source in documents_in(file, documents, column, keep)
    )
    return Corpus(model, sources, context=context, bos=bos, max_tokens=max_tokens)
