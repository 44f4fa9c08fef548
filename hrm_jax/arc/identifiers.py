"""Which row of a model's puzzle table belongs to which variant of which task.

A model never sees a task's demonstrations. All that it knows of the task is in that row, so with a
wrong one it fails without a sign.
"""

import dataclasses
import functools
import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from hrm_jax import files
from hrm_jax.arc.variants import RawTask, Variant
from hrm_jax.config import Config
from hrm_jax.task import Progress
from interventions import InputError
from interventions.extend import check_number

FILE, BLANK = "identifiers.json", "<blank>"
# TRM's way to name a variant, and HRM's.
_VARIANT = re.compile(r"(.+?)(?:\|\|\||_)t([0-7])(?:\|\|\||_)(0[1-9]{9})")
# By their rows, the digests that ARC Prize's two TRMs were trained with.
_PUBLISHED = {
    876_406: "9f42efad9afc8796ba45dafa973e19484bc7d9006a847eba632453ff397b1ac9",
    1_191_730: "d7ff9bada1e1b449013a475ea6cd83d4dfda6c38ad40ca58940c2c7e6ad3aca3",
}
_RELEASED_HRM_ROWS = 1_045_829
_SEED, _DRAWS_FOR_EACH, MOST_VARIANTS = 42, 5, 10_000
_MOST_BYTES = 500_000_000


@dataclasses.dataclass(frozen=True, repr=False)
class Identifiers:
    """The name of each row, as in upstream's `identifiers.json`. Row 0 belongs to no task."""

    names: tuple[str, ...]

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """Reads an `identifiers.json`."""
        with files.reading(path, None):
            names = files.json_in(Path(path).expanduser(), _MOST_BYTES)
            is_list = isinstance(names, list) and all(isinstance(name, str) for name in names)
            if not is_list or names[:1] != [BLANK]:
                raise InputError(f'it is not a list of names that starts with "{BLANK}".')
        return cls(tuple(names))

    @classmethod
    def build(
        cls,
        subsets: Sequence[Mapping[str, RawTask]],
        variants: int = 1000,
        progress: Progress = None,
    ) -> Self:
        """Draws the rows as TRM's builder does, which takes each subset's tasks in shuffled order.

        A task gets a row for itself, and one for each of up to `variants` that differ from it and
        from each other. Every row depends on all the tasks before it.
        """
        check_number("variants", variants, 0, MOST_VARIANTS)
        rng, names = np.random.RandomState(_SEED), [BLANK]
        done, total = 0, sum(map(len, subsets))
        for subset in subsets:
            order = list(subset)
            rng.shuffle(order)
            for name in order:
                drawn = _distinct_variants(subset[name], variants, rng)
                names += [name, *(f"{name}|||t{x.symmetry}|||{x.colours}" for x in drawn)]
                done += 1
                if progress:
                    progress(done, total)
        return cls(tuple(names))

    def json(self) -> bytes:
        """Returns the file, byte for byte as upstream writes it."""
        return json.dumps(self.names).encode()

    @functools.cached_property
    def sha256(self) -> str:
        """The digest of that file."""
        return hashlib.sha256(self.json()).hexdigest()

    def rows(self, task: str) -> list[int]:
        """Returns a task's rows. The first is for the task as it is."""
        if task not in self._rows:
            raise InputError(
                f"The task {task!r} has no row in this model's puzzle table. A model can try only "
                "tasks whose demonstrations it was trained on."
            )
        return self._rows[task]

    def variant(self, row: int) -> tuple[str, Variant]:
        """Returns a row's task, and which variant of it the row is for."""
        if match := _VARIANT.fullmatch(self.names[row]):
            return match[1], Variant(int(match[2]), match[3])
        return self.names[row], Variant()

    def require_for(self, config: Config) -> None:
        """Refuses a model whose table was not trained with these rows."""
        if config.identifiers == _RELEASED_HRM_ROWS and not config.identifiers_sha256:
            raise InputError(
                "This is the released HRM for ARC-2. Its rows followed the order of a directory "
                "listing that was not published, so no task can be matched to its row."
            )
        if not config.puzzle_width or config.identifiers != len(self):
            raise InputError(
                f"This model's puzzle table has {config.identifiers * bool(config.puzzle_width):,} "
                f"rows, and the identifiers name {len(self):,}. Use those that it was trained with."
            )
        known = config.identifiers_sha256 or _PUBLISHED.get(len(self))
        if known not in (None, self.sha256):
            raise InputError(
                "These identifiers are as many as the model's rows, but are not those that it was "
                f"trained with, whose SHA-256 is {known}."
            )

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"Identifiers({len(self):,} rows, {len(self._rows):,} tasks)"

    @functools.cached_property
    def _rows(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for row, name in enumerate(self.names[1:], 1):
            if match := _VARIANT.fullmatch(name):
                found.setdefault(match[1], []).append(row)
            else:
                found.setdefault(name, []).insert(0, row)
        return found


def _distinct_variants(task: RawTask, most: int, rng: np.random.RandomState) -> list[Variant]:
    """Draws variants, and keeps those whose pairs, in any order, have not been seen."""
    turned = [
        [[Variant(symmetry).apply(grid) for grid in pair] for pair in (*task.train, *task.test)]
        for symmetry in range(8)
    ]
    # Bytes are recoloured far more quickly than arrays.
    packed = [[(a.shape, b.shape, a.tobytes() + b.tobytes()) for a, b in own] for own in turned]

    def content(symmetry: int, colours: list[int]) -> tuple[object, ...]:
        table = bytes(colours).ljust(256)
        return tuple(sorted((a, b, cells.translate(table)) for a, b, cells in packed[symmetry]))

    seen, kept = {content(0, list(range(10)))}, list[Variant]()
    for _ in range(_DRAWS_FOR_EACH * most):
        symmetry, colours = rng.randint(8), [0, *rng.permutation(np.arange(1, 10)).tolist()]
        if (key := content(symmetry, colours)) not in seen:
            seen.add(key)
            kept.append(Variant(symmetry, "".join(map(str, colours))))
        if len(kept) == most:
            break
    return kept
