"""Indices as people type them, in flags and in sweep files."""

import re

from interventions import InputError

_MOST_INDICES = 1_000_000


def indices(text: str, what: str) -> list[int]:
    """Reads numbers and ranges like `0,5,10-15`. A range includes its end."""
    found: list[int] = []
    for part in text.split(","):
        if not (match := re.fullmatch(r"\s*(?:(-?\d{1,6})|(\d{1,6})\s*-\s*(\d{1,6}))\s*", part)):
            raise InputError(f"{what} takes each, all, or numbers like 0,5,10-15; not {text!r}.")
        low, high = int(match[1] or match[2]), int(match[1] or match[3])
        if high < low:
            raise InputError(f"{what} has the range {part.strip()}, which runs backwards.")
        found += range(low, high + 1)
        if len(found) > _MOST_INDICES:
            raise InputError(f"{what} lists more than {_MOST_INDICES:,} numbers.")
    return found
