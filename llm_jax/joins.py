"""Refuses an answer whose spaces would have it scored as other text than was meant.

A space belongs to the token after it, so " Paris" and "Paris" are different tokens, and a model
gives the wrong one almost no probability.
"""

import re
import unicodedata

from interventions import InputError

# Scripts that put a space between words.
_SPACED = ("LATIN", "GREEK", "CYRILLIC", "ARABIC", "HEBREW", "DEVANAGARI", "DIGIT")
_CLAUSE_ENDS = ",.:;!?"
_IF_MEANT = "or, if that is meant, allow it with mid_word (--mid-word)."


def check_text(prompt: str, given: str, name: str) -> None:
    """Checks how an answer or foil joins plain text. `mid_word` turns this off."""
    if given.startswith(("Ġ", "▁")):
        raise InputError(
            f"the {name} {given!r} is spelled as in a tokenizer's files. Write it as text, as "
            f"{' ' + given[1:]!r}; {_IF_MEANT}"
        )
    ends_clause = prompt[-1] in _CLAUSE_ENDS and prompt[-2:-1].isalpha() and in_word(prompt[-2])
    if (in_word(prompt[-1]) or ends_clause) and in_word(given[0]):
        raise InputError(
            f"the {name} {given!r} would join the prompt's last word, as "
            f"{prompt.split()[-1] + given!r}. Write it with its space, as {' ' + given!r}, or "
            "read the file with add_space; "
            f"{_IF_MEANT}{' If it is a token id, read it with ids (--ids).' * given.isdigit()}"
        )
    if re.fullmatch(r"\S  \S", prompt[-2:] + given[:2]) and prompt[-1] == " ":
        raise InputError(
            f"the prompt ends in a space and the {name} {given!r} starts with one, which makes "
            f"two. Remove the prompt's; {_IF_MEANT}"
        )
    if given.strip() and given[-1] == " ":
        raise InputError(
            f"the {name} {given!r} ends in a space, which would be scored as a token of its own. "
            f"Remove it; {_IF_MEANT}"
        )


def check_reply(space_before_reply: bool, given: str, name: str) -> None:
    """Checks that an answer or foil starts as the chat template starts a reply."""
    if given.startswith(" ") != space_before_reply:
        how, right = ("with", f" {given}") if space_before_reply else ("without", given.lstrip(" "))
        raise InputError(
            f"in this chat template a reply starts {how} a space, so the {name} {given!r} is not "
            f"what the model would write. Write it as {right!r}; or, if that is meant, as token "
            "ids."
        )
    if given.strip() and given[-1] == " ":
        raise InputError(f"the {name} {given!r} ends in a space. Remove it, or give token ids.")


def in_word(character: str) -> bool:
    """Says whether a character is a letter or digit of a script that has spaces between words."""
    return character.isalnum() and unicodedata.name(character, "").startswith(_SPACED)
