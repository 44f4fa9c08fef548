"""Tokenised documents in temporary files, so that any of them can be read again in any order."""

import array
import dataclasses
import json
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from jaxtyping import Int

from interventions import InputError
from llm_jax.corpus_files import Source, require_short
from llm_jax.vocabulary import Vocabulary

_CHARACTERS_AT_ONCE = 100_000


@dataclasses.dataclass(frozen=True, eq=False)
class Document:
    """One document of a corpus, whole. It has no BOS.

    Attributes:
        ids: Its tokens.
        tokens: The same as text, with any leading space.
        spans: The characters of `text` that each token covers.
        fields: Its values in the columns that were kept.
    """

    text: str
    ids: Int[np.ndarray, "token"]
    tokens: list[str]
    spans: Int[np.ndarray, "token 2"]
    fields: Mapping[str, Any]

    def mark(self, spans: Iterable[Any], *, elsewhere: int = 0) -> Int[np.ndarray, "token"]:
        """Returns a label for each token, given stretches of characters as (start, end, class).

        A token gets the class of the last stretch that it holds a part of. Without a class, as in
        a regular expression's `span()`, that is 1. `elsewhere=-1` leaves the other tokens out.
        """
        labels = np.full(len(self.ids), elsewhere, np.int32)
        for span in spans:
            numbers = np.asarray(span if isinstance(span, list | tuple | np.ndarray) else ())
            whole = numbers.dtype.kind in "iu" and numbers.shape in ((2,), (3,))
            if not (whole and 0 <= numbers[0] <= numbers[1] <= len(self.text)):
                raise InputError(
                    f"A stretch is (start, end) or (start, end, class), in whole numbers, within "
                    f"the document's {len(self.text):,} characters; {span!r} is not."
                )
            start, end, label = [*numbers, 1][:3]
            if start < end:
                first = np.searchsorted(self.spans[:, 1], start, "right")
                labels[first : np.searchsorted(self.spans[:, 0], end)] = label
        return labels

    def __repr__(self) -> str:
        return f"Document({len(self.ids):,} tokens, {self.text[:60]!r})"


class Documents:
    """Tokenises documents as they come. Memory holds only where each one starts.

    Attributes:
        offsets: How many tokens come before each document, and then how many there are in all.
    """

    def __init__(
        self, sources: Iterable[Source], vocabulary: Vocabulary, bos: int | None, most: int | None
    ) -> None:
        self._vocabulary, self._bos = vocabulary, bos
        self._ids, self._records = _Spool(), _Spool()
        offsets, self._ends = array.array("q", [0]), array.array("q", [0])
        for source, ids, spans in self._tokenised(sources):
            text = source.text
            if most is not None and len(ids) > (room := most - offsets[-1]):
                ids, text = ids[:room], text[: spans[room - 1][1]]
            self._ids.append(np.array(ids, np.int32).tobytes())
            offsets.append(offsets[-1] + len(ids))
            # The whole text is kept, since a part of it could be tokenised in another way.
            record = json.dumps([source.text, len(text), source.fields], default=_plain)
            self._ends.append(self._records.append(record.encode()))
            if offsets[-1] == most:
                break
        self.offsets: Int[np.ndarray, "document+1"] = np.array(offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def ids(self, first: int, count: int) -> Int[np.ndarray, "count"]:
        """Returns some tokens. They are numbered through all the documents."""
        return np.frombuffer(self._ids.read(4 * first, 4 * (first + count)), np.int32)

    def fields(self, number: int) -> dict[str, Any]:
        """Returns a document's own values."""
        return self._record(number)[2]

    def document(self, number: int, spell: Callable[[int], str]) -> Document:
        """Returns a document, with its text and the characters of each token."""
        (text, shown, fields), count = self._record(number), np.diff(self.offsets[number:][:2])[0]
        ids, spans = (np.array(x[:count], np.int32) for x in self._encode([text])[0])
        tokens = list(map(spell, ids.tolist()))
        return Document(text[:shown], ids, tokens, spans.reshape(-1, 2), fields)

    def _record(self, number: int) -> Any:
        return json.loads(self._records.read(self._ends[number], self._ends[number + 1]))

    def _tokenised(self, sources: Iterable[Source]) -> Iterator[tuple[Source, Any, Any]]:
        """Yields each document with its tokens and their spans."""
        for group in _groups(sources):
            found = self._encode([source.text for source in group])
            yield from ((source, *own) for source, own in zip(group, found, strict=True))

    def _encode(self, texts: list[str]) -> list[tuple[Any, Any]]:
        found = self._vocabulary.quick_tokenizer(
            texts,
            add_special_tokens=False,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        both = zip(found["input_ids"], found["offset_mapping"], strict=True)
        # Every window is given its BOS later, so one that the text starts with would be a second.
        return [(x[1:], spans[1:]) if x[:1] == [self._bos] else (x, spans) for x, spans in both]


def _groups(sources: Iterable[Source]) -> Iterator[list[Source]]:
    """Checks documents, and yields them in groups that are worth a call of the tokenizer."""
    group, characters = [], 0
    for source in sources:
        if not isinstance(source.text, str):
            raise InputError(f"The text of {source.where} is {source.text!r:.60}, not a string.")
        require_short(len(source.text), f"The text of {source.where}")
        try:
            source.text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The text of {source.where} holds {source.text[error.start]!a}, which is half a "
                "character. Remove it."
            ) from None
        group.append(source)
        if (characters := characters + len(source.text) + 1) >= _CHARACTERS_AT_ONCE:
            yield group
            group, characters = [], 0
    if group:
        yield group


def _plain(value: Any) -> Any:
    """Returns a NumPy value as JSON can hold it."""
    return np.asarray(value).tolist()


class _Spool:
    """Bytes in a temporary file, which goes when this does. Unlike a map, it takes no memory."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, content: bytes) -> int:
        """Adds bytes, and returns how many there are now. All of them come before any `read`."""
        try:
            self._file.write(content)
        except OSError as error:
            raise InputError(
                f"Cannot keep the tokens in {tempfile.gettempdir()}: {error.strerror}. Read less "
                "with max_tokens=, or set TMPDIR to a larger disk."
            ) from None
        return self._file.tell()

    def read(self, start: int, end: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(end - start)
