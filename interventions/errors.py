"""The error raised for a user's mistake, and help with wording it."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Something the caller supplied is wrong. The message gives the cause and the way out."""


def suggest(name: str, options: Iterable[str]) -> str:
    """Returns "Did you mean ...?" for the nearest option, or else lists them all."""
    by_lower = {option.lower(): option for option in options}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower, n=1)
    if nearest:
        return f"Did you mean {by_lower[nearest[0]]!r}?"
    return f"Choose from: {', '.join(by_lower.values())}."
