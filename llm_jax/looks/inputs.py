"""What all the first looks take: texts, positions in them, and the options of a sweep."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from interventions import Edit, InputError, suggest
from interventions.extend import RUN_OPTIONS, STRETCHES, Each, Positions, require_model
from llm_jax.model import Decoder
from llm_jax.prompts import Prompts, encode

Texts = str | Sequence[Any] | Prompts
Edits = Edit | Sequence[Edit] | None

_OF_ENCODE = ("bos", "chat")
_OF_SWEEP = (*RUN_OPTIONS, "baseline", "pack")
# A sweep runs at least this many rows side by side, even if the others are only padding.
_FEWEST_LANES = 4


class Chosen(NamedTuple):
    """The positions that a selector picks in each prompt.

    Attributes:
        indices: For each place of the result's `position`, the token of each prompt, or -1.
        labels: Of those places. None if the selector means one token, which needs no dimension.
    """

    indices: Int[np.ndarray, "example place"]
    labels: Int[np.ndarray, "place"] | None


def require_decoder(model: Any) -> None:
    """Refuses any other kind of model."""
    require_model(model)
    if not isinstance(model, Decoder):
        raise InputError(
            f"This takes a decoder, such as GPT-2 or Llama, not {type(model).__name__}. "
            "For other models, use iv.sweep or iv.lens."
        )


def prompts_of(model: Decoder, texts: Texts, options: dict[str, Any], **targets: Any) -> Prompts:
    """Returns texts as prompts, taking the options of `encode` out of a call's keywords."""
    require_decoder(model)
    given = {name: options.pop(name) for name in _OF_ENCODE if name in options} | targets
    given = {name: x for name, x in given.items() if x is not None and x is not False}
    if not isinstance(texts, Prompts):
        if not np.iterable(texts):
            raise InputError(f"Give a text, a list of texts, or encoded prompts; not {texts!r}.")
        return encode(model, texts, **given)
    if given:
        raise InputError(
            f"These prompts are encoded already. Give {next(iter(given))}= to llm_jax.encode."
        )
    if not len(texts):
        raise InputError("There are no prompts.")
    texts.require_tokens_of(model)
    return texts


def in_stack(model: Decoder, site: str, stack: str | None) -> str:
    """Returns the name of a block's site, in one stack of a model that has two."""
    has_two = model.config.features.between_loops == "two_states"
    if stack not in (("L", "H") if has_two else (None,)):
        raise InputError(
            "This model has two stacks of layers. Give stack='L' or stack='H'."
            if has_two
            else "stack= is for HRM-Text. This model has one stack of layers."
        )
    return f"{stack}.{site}" if stack else site


def sweep_options(
    call: str, prompts: Prompts, edits: Edits, options: dict[str, Any]
) -> dict[str, Any]:
    """Refuses keywords that are not a sweep's, and spares a few unedited texts any idle lanes."""
    if stray := [name for name in options if name not in _OF_SWEEP]:
        advice = suggest(stray[0], [*_OF_ENCODE, *_OF_SWEEP])
        raise InputError(f"{call} does not take {stray[0]}=. {advice}")
    is_small = edits is None and len(prompts) < _FEWEST_LANES
    return {"lanes": len(prompts), **options} if is_small else options


def within_prompts(sets: Sequence[Prompts], selector: Any) -> list[list[int]]:
    """Returns the positions that a selector picks in each prompt, without any in its answer."""
    positions = Positions(sets)
    selection = positions.select(selector.values if isinstance(selector, Each) else selector)
    rows = zip(selection.indices.tolist(), positions.lengths.tolist(), strict=True)
    return [[index for index in row if 0 <= index < length] for row, length in rows]


def chosen_in(prompts: Prompts, selector: Any) -> Chosen:
    """Resolves a selector. A list of numbers labels its own places; others go by token index."""
    selector = selector.values if isinstance(selector, Each) else selector
    selector = selector.tolist() if isinstance(selector, np.ndarray | np.generic) else selector
    rows = within_prompts([prompts], selector)
    if not all(rows):
        raise InputError(
            f"position={selector!r} selects no token of prompt {rows.index([])}. Only the prompt "
            "is read here, so put any text that follows it into the prompt."
        )
    is_a_list = isinstance(selector, list | tuple | range)
    if is_a_list and all(isinstance(x, int | np.integer) for x in selector):
        return Chosen(np.array(rows), np.array(selector))
    is_a_stretch = selector is None or isinstance(selector, slice) or selector in STRETCHES
    if not is_a_stretch and max(map(len, rows)) == 1:
        return Chosen(np.array(rows), None)
    labels = np.unique(np.concatenate(rows))
    return Chosen(np.array([np.where(np.isin(labels, row), labels, -1) for row in rows]), labels)
