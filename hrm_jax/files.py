"""The parts of reading puzzles that are the same for every task."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8

from hrm_jax.grids import MOST_PUZZLES
from interventions import InputError

LONGEST_LINE = 100_000
_LISTED = 12


class LineError(InputError):
    """A line that cannot be read."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


@contextlib.contextmanager
def reading(path: str | os.PathLike[str], limit: int | None) -> Iterator[int]:
    """Yields the most puzzles to read, and puts the path in any error."""
    if limit is not None and limit < 1:
        raise InputError(f"The limit must be at least 1, not {limit}.")
    try:
        yield min(limit or MOST_PUZZLES + 1, MOST_PUZZLES + 1)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as plain text or CSV UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def check_count(count: int) -> None:
    """Refuses a file with no puzzles, or too many."""
    if not count:
        raise InputError("there are no puzzles in it.")
    if count > MOST_PUZZLES:
        raise InputError(f"it has more than {MOST_PUZZLES:,} puzzles. Set a limit.")


def lines_of(path: Path) -> Iterator[tuple[int, str]]:
    """Yields a text file's lines, with their numbers."""
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(
            iter(functools.partial(file.readline, LONGEST_LINE + 1), ""), 1
        ):
            if len(line) > LONGEST_LINE:
                raise LineError(number, f"it is longer than {LONGEST_LINE:,} characters.")
            yield number, line


def json_in(path: Path, most_bytes: int) -> Any:
    """Reads a JSON file."""
    if path.stat().st_size > most_bytes:
        raise InputError(f"it is over {most_bytes // 10**6} MB.")
    try:
        return json.loads(path.read_bytes())
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"it is not JSON: {error}.") from None


def mapped_array(path: Path) -> np.ndarray:
    """Opens a file of `numpy.save`. One that holds objects is refused, and nothing in it runs."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    # NumPy reads the header as a Python literal, which can fail in many ways.
    except Exception as error:
        cause = f"is cut short, or is not a plain array from numpy.save ({error})"
        raise InputError(f"{path.name} {cause}.") from None


def built_tokens(
    folder: Path, split: str, most: int, *, lowest: tuple[int, int], highest: int, cells: int | None
) -> list[UInt8[np.ndarray, "example cell"]]:
    """Returns the inputs and labels of a folder that upstream's builder made, or of its split."""
    folder, found = folder / split if (folder / split).is_dir() else folder, []
    for field, low in zip(("inputs", "labels"), lowest, strict=True):
        name = f"all__{field}.npy"
        tokens = mapped_array(folder / name)
        if (
            tokens.ndim != 2
            or cells not in (None, tokens.shape[1])
            or tokens.dtype.kind not in "iu"
        ):
            wanted = f"{cells} tokens a row" if cells else "rows of tokens"
            raise InputError(f"{name} is {tokens.dtype}{list(tokens.shape)}, not {wanted}.")
        cells, tokens = tokens.shape[1], tokens[:most]
        if len(bad := np.flatnonzero(((tokens < low) | (tokens > highest)).any(axis=1))):
            raise InputError(f"example {bad[0]} of {name} has a token outside {low} to {highest}.")
        found.append(np.array(tokens, np.uint8))
    if len(found[0]) != len(found[1]):
        raise InputError(f"it has {len(found[0])} inputs but {len(found[1])} labels.")
    return found


def refuse_faults(rule: str, noun: str, numbers: np.ndarray, faults: dict[str, np.ndarray]) -> None:
    """Raises one error that lists, for each fault, the lines or examples that have it."""
    if found := [(numbers[where], fault) for fault, where in faults.items() if where.any()]:
        found.sort(key=lambda fault: fault[0][0])
        listed = "".join(f"\n  {_places(noun, where)}: {fault}" for where, fault in found)
        raise InputError(f"{rule}. Mend or remove:{listed}")


def _places(noun: str, numbers: Sequence[int] | np.ndarray) -> str:
    more = f" and {len(numbers) - _LISTED:,} more" if len(numbers) > _LISTED else ""
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_LISTED]))}{more}"
