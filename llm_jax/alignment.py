"""Tokenises pairs of prompts, and finds those whose tokens do not line up."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal, get_args

import numpy as np
import xarray as xr

import interventions as iv
from interventions.extend import Each, Fields, Positions, Term
from llm_jax.encoder import Encoded, Encoder
from llm_jax.messages import is_chat
from llm_jax.model import Decoder
from llm_jax.pairs import Pair
from llm_jax.prompts import Prompts
from llm_jax.refusals import for_every_row

Direction = Literal["denoise", "noise"]
_MOST_LISTED = 10
_SKIP = "leave such pairs out with skip_unaligned (--skip-unaligned)"
_OTHER_ANSWER = "the answer or foil has other tokens after the clean prompt than after the corrupt"


@dataclasses.dataclass(frozen=True)
class Paired:
    """Pairs as tokens.

    Attributes:
        run: The prompts that are edited.
        donor: The other prompt of each pair.
        skipped: The `row`, `clean`, `corrupt` and `why` of each pair that was left out. None if
            skipping was not asked for.
    """

    run: Prompts
    donor: Prompts
    direction: str
    skipped: list[dict[str, Any]] | None

    def labelled(self, result: xr.Dataset) -> xr.Dataset:
        """Notes in a result which prompt ran, and which pairs."""
        return labelled(result, self.direction, self.skipped)

    def require_aligned(self, model: Decoder, edits: Sequence[iv.Edit]) -> None:
        """Refuses pairs of unequal length, if a patch counts their positions from the start."""
        lengths = [(len(a), len(b)) for a, b in zip(self.run.ids, self.donor.ids, strict=True)]
        if not (unequal := [n for n, (ours, theirs) in enumerate(lengths) if ours != theirs]):
            return
        positions = Positions([self.run, self.donor])
        if all(
            positions.select(selector, swept=True).anchored
            for edit in edits
            for selector in self._patched_positions(model, edit)
        ):
            return
        listed = ", ".join(map(str, unequal[:_MOST_LISTED])) + ", ..." * (
            len(unequal) > _MOST_LISTED
        )
        first, names = unequal[0], prompt_names(self.direction)
        raise iv.InputError(
            f"In {len(unequal):,} of {len(lengths):,} pairs ({listed}, counting from 0) the "
            "prompts differ in length, so the same position is not the same place in both. "
            f"Example {first} is:\n  {names[0] + ':':9}{self.run.show(first)}"
            f"\n  {names[1] + ':':9}{self.donor.show(first)}\n"
            f"Reword them until the lengths match; or {_SKIP}; or count positions from the end "
            "(--last); or choose them by text (--holding), or by name."
        )

    def _patched_positions(self, model: Decoder, edit: iv.Edit) -> Iterator[Any]:
        """Yields each selector of positions that is read in the donor as it is in the run."""
        for term in edit.terms:
            if under := term.arguments.get("under"):
                yield from self._patched_positions(model, under)
            if self._reads_donor(model, term):
                yield from _values(term.where.get("position"))

    def _reads_donor(self, model: Decoder, term: Term) -> bool:
        sites = [model.sites[name] for name in _values(term.site) if name in model.sites]
        return (
            any(donor is self.donor for donor in _values(term.arguments.get("donor")))
            and term.arguments.get("source_position") is None
            and any("position" in site.axes for site in sites)
        )


def _values(argument: Any) -> Sequence[Any]:
    return (argument.values or [None]) if isinstance(argument, Each) else [argument]


def prompt_names(direction: str) -> tuple[str, str]:
    """Returns the names of the prompt that is run and of its donor."""
    return ("corrupt", "clean") if direction == "denoise" else ("clean", "corrupt")


def shown_prompt(prompt: Any) -> str:
    """Returns a prompt as a report lists it."""
    if is_chat(prompt):
        return "  ".join(f"{message['role']}: {message['content']!r}" for message in prompt)
    return repr(prompt)


def kept_rows(kept: int, skipped: Sequence[dict[str, Any]]) -> np.ndarray:
    """Returns the place of each example among the pairs that were given."""
    return np.setdiff1d(np.arange(kept + len(skipped)), [pair["row"] for pair in skipped])


def labelled(
    result: xr.Dataset, direction: str, skipped: list[dict[str, Any]] | None
) -> xr.Dataset:
    """Adds `direction`; and after skipping, `skipped` as JSON and each example's `row`."""
    result = result.assign_attrs(direction=direction)
    if skipped is None:
        return result
    rows = kept_rows(result.sizes["example"], skipped)
    return result.assign_coords(row=("example", rows)).assign_attrs(skipped=json.dumps(skipped))


def encode_pairs(
    model: Decoder,
    pairs: Sequence[Pair],
    *,
    chat: bool = False,
    mid_word: bool = False,
    bos: bool = False,
    skip_unaligned: bool = False,
) -> tuple[Prompts, Prompts]:
    """Returns the clean prompts and the corrupt ones, both with the pairs' answers and foils.

    The options are those of `patch`.
    """
    paired = pair_up(Encoder(model, chat, mid_word, bos), pairs, "noise", skip_unaligned)
    return paired.run, paired.donor


def pair_up(
    encoder: Encoder,
    pairs: Sequence[Pair],
    direction: str,
    skip_unaligned: bool,
    skipped_elsewhere: Sequence[dict[str, Any]] = (),
) -> Paired:
    """Tokenises pairs, all of which have a foil or none.

    `skipped_elsewhere` lists pairs that other models' tokenizers do not align, to leave out too.
    """
    if direction not in (directions := get_args(Direction)):
        raise iv.InputError(
            f"There is no direction {direction!r}. {iv.suggest(direction, directions)}"
        )
    pairs = [pairs] if isinstance(pairs, Pair) else pairs
    if not isinstance(pairs, Sequence) or not pairs or not all(isinstance(x, Pair) for x in pairs):
        raise iv.InputError("Give pairs as a list of Pair(clean, corrupt, answer, foil).")
    has_foils = any(pair.foil is not None for pair in pairs)

    def encoded(number: int, pair: Pair) -> tuple[Encoded, Encoded]:
        try:
            if pair.answer is None:
                raise iv.InputError("it has no answer.")
            if has_foils and pair.foil is None:
                raise iv.InputError("it has no foil. Give every pair one, or none.")
            clean, corrupt = (encoder(x, pair.answer, pair.foil) for x in pair[:2])
            if not skip_unaligned and _misalignment(clean, corrupt) == _OTHER_ANSWER:
                raise iv.InputError(f"{_OTHER_ANSWER}. End both the same way, or {_SKIP}.")
        except iv.InputError as error:
            raise iv.InputError(f"Example {number}: {error}") from None
        return clean, corrupt

    rows, skipped = for_every_row(encoded, enumerate(pairs), "pair"), None
    if skip_unaligned:
        elsewhere = {pair["row"]: pair["why"] for pair in skipped_elsewhere}
        faults = [elsewhere.get(number) or _misalignment(*row) for number, row in enumerate(rows)]
        if all(faults):
            raise iv.InputError(
                f"None of the {len(rows):,} pairs lines up: in the first, {faults[0]}. Reword "
                "them; or, without skip_unaligned, count positions from the end (--last)."
            )
        skipped = [
            {
                "row": row,
                "clean": shown_prompt(pair.clean),
                "corrupt": shown_prompt(pair.corrupt),
                "why": why,
            }
            for row, (pair, why) in enumerate(zip(pairs, faults, strict=True))
            if why
        ]

    def prompts(side: str, tokenised: Sequence[Encoded]) -> Prompts:
        fields = Fields.from_rows([pair.fields_of(side) for pair in pairs])
        whole = Prompts.of(tokenised, encoder.model.vocabulary).with_fields(**fields)
        return whole[kept_rows(len(rows) - len(skipped), skipped)] if skipped else whole

    clean, corrupt = map(prompts, ("clean", "corrupt"), zip(*rows, strict=True))
    run, donor = (corrupt, clean) if direction == "denoise" else (clean, corrupt)
    return Paired(run, donor, direction, skipped)


def _misalignment(clean: Encoded, corrupt: Encoded) -> str:
    """Says why a pair's tokens cannot be patched one for one, or "" if they can."""
    ours, theirs = clean.text, corrupt.text
    if (ours.answers, ours.foils) != (theirs.answers, theirs.foils):
        return _OTHER_ANSWER
    if len(ours.prompt) != len(theirs.prompt):
        return f"the prompts have {len(ours.prompt)} and {len(theirs.prompt)} tokens"
    return ""
