"""The examples of a sweep file, and the other files of examples that its edits name."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

import convert
import interventions as iv
import llm_jax
from experiments.commands.sweep.selectors import columns_in
from experiments.commands.sweep.spec import Spec
from hrm_jax import tasks
from llm_jax import alignment, pairs
from llm_jax.encoder import Encoder
from llm_jax.own_columns import OwnColumnError

_FOR_PAIRS = ("direction", "skip_unaligned")
_FOR_DECODERS = (*_FOR_PAIRS, "chat", "mid_word", "bos", "fields", "ids", "add_space")


@dataclasses.dataclass(frozen=True)
class Data:
    """A sweep file's data, as one model reads it.

    Attributes:
        examples: What the sweep runs.
        rows: How many rows were read from the file, with those that were then skipped.
        is_limited: Whether `limit` may have left more rows unread.
        read_donors: Reads a file with one donor for each row, or one for all.
        read_whole: Reads a file of any number of examples, whatever the limit.
        paired: The pairs, if the data is pairs.
        has_ids: Whether any text was given as token ids.
    """

    examples: Any
    rows: int
    is_limited: bool
    read_donors: Callable[[Path], Any]
    read_whole: Callable[[Path], Any]
    paired: alignment.Paired | None = None
    has_ids: bool = False

    @property
    def named_donors(self) -> Mapping[str, Any]:
        """The other prompt of each pair, as "clean" or "corrupt"."""
        paired = self.paired
        return {alignment.prompt_names(paired.direction)[1]: paired.donor} if paired else {}

    def kept(self, key: str, values: int) -> Int[np.ndarray, "example"]:
        """Says which of a list's values, one for each row of the file, each example takes."""
        if values < self.rows or (values > self.rows and not self.is_limited):
            raise iv.InputError(f"{key} has {values} values for {self.rows} rows of data.")
        return alignment.kept_rows(len(self.examples), (self.paired and self.paired.skipped) or [])


def read(spec: Spec, model: Any, skip: Sequence[dict[str, Any]] = ()) -> Data:
    """Reads the data, with the columns that the file uses. `skip` lists more pairs to leave out."""
    used = list(columns_in([spec.conditions, spec.records, spec.baseline]))
    keep = [*spec.keep, *(name for name, is_position in used if not is_position)]
    if isinstance(model, llm_jax.Decoder):
        if for_arc := spec.model_fields_set & {"identifiers", "variants"}:
            raise iv.InputError(f"{min(for_arc)} is a setting for ARC, not for a decoder.")
        positions = [name for name, is_position in used if is_position]
        return _prompts(spec, model, {"keep": keep, "positions": positions}, skip)
    if stray := [name for name in _FOR_DECODERS if name in spec.model_fields_set]:
        raise iv.InputError(f"{stray[0]} is a setting for decoders, and this model is not one.")
    # Models that differ in their rows are each checked against the first one's identifiers.
    task = dataclasses.replace(
        task_of(spec, next(iter(spec.models().values()))), config=model.config
    )
    whole = functools.partial(tasks.read, task)
    puzzles = whole(spec.data, spec.limit, keep=list(dict.fromkeys(keep)))
    donors = functools.partial(whole, limit=spec.limit)
    return Data(puzzles, len(puzzles), len(puzzles) == spec.limit, donors, whole)


def task_of(spec: Spec, source: Any) -> tasks.Task:
    """Returns the task of one of the file's reasoners."""
    how: dict[str, Any] = spec.model_dump(include={"config", "identifiers", "variants"})
    return convert.task_of(source, **how)


def _prompts(
    spec: Spec, model: llm_jax.Decoder, columns: dict[str, Any], skip: Sequence[dict[str, Any]]
) -> Data:
    if spec.data == "bundled":
        raise iv.InputError("A decoder needs data: a file of pairs, or of prompts.")
    text: dict[str, Any] = {"chat": spec.chat, "mid_word": spec.mid_word, "bos": spec.bos}
    reading: dict[str, Any] = {"fields": spec.fields, "ids": spec.ids, "add_space": spec.add_space}
    try:
        rows = pairs.read_either(spec.data, spec.limit, **reading, **columns)
    except OwnColumnError as error:
        about = " A position that is not a number, prompt, continuation, after_first, all or each "
        about += "names a column."
        raise iv.InputError(f"{error}{about * bool(columns['positions'])}") from None
    paired = None
    if isinstance(rows[0], llm_jax.Pair):
        encoder = Encoder(model, **text)
        paired = alignment.pair_up(encoder, rows, spec.direction, spec.skip_unaligned, skip)
    elif stray := [name for name in _FOR_PAIRS if name in spec.model_fields_set]:
        raise iv.InputError(f"{stray[0]} is a setting for pairs, and {spec.data} holds prompts.")

    def other_file(path: Path, limit: int | None) -> list[pairs.PromptRow]:
        found = pairs.read_donors(path, limit, **reading, **columns)
        if spec.several and not all(_is_text(row.prompt) for row in found):
            raise iv.InputError(f"{path} has token ids. For several models, write them as text.")
        return found

    def read_donors(path: Path) -> llm_jax.Prompts:
        donors = other_file(path, spec.limit)
        if paired and paired.skipped and len(donors) > 1:
            if len(donors) != len(rows):
                raise iv.InputError(
                    f"{path} has {len(donors)} donors for {len(rows)} pairs. Give one for all, or "
                    "one for each, also for those that are skipped."
                )
            donors = [donors[n] for n in alignment.kept_rows(len(paired.run), paired.skipped)]
        return llm_jax.encode(model, donors, **text)

    def read_whole(path: Path) -> llm_jax.Prompts:
        return llm_jax.encode(model, [row.prompt for row in other_file(path, None)], **text)

    examples = paired.run if paired else llm_jax.encode(model, rows, **text)
    has_ids = not all(map(_is_text, rows))
    return Data(
        examples, len(rows), len(rows) == spec.limit, read_donors, read_whole, paired, has_ids
    )


def _is_text(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_text, value))
    # A mapping is a message of a chat.
    return value is None or isinstance(value, str | Mapping)
