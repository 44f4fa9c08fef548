"""What all tasks share: a set of questions with solutions, and the plain scores."""

import dataclasses
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from hrm_jax.base import Output
from interventions import InputError
from interventions.extend import Fields, known_as

MOST_PUZZLES = 10_000_000


@known_as("solution_log_prob")
def solution_log_prob(output: Output, puzzle: "Grids") -> Float[Array, ""]:
    """Returns the mean log-probability of the right token over the cells."""
    return jnp.take_along_axis(output.log_probs, puzzle.labels[:, None], -1).mean()


def gives_solution(output: Output, puzzle: "Grids") -> Bool[Array, ""]:
    """Says whether the right token is the likeliest in every cell."""
    return (output.logits.argmax(-1) == puzzle.labels).all()


@dataclasses.dataclass(frozen=True, eq=False)
class Grids:
    """Square puzzles and their solutions, in row order. Index it like an array; `+` joins two."""

    question: UInt8[np.ndarray, "*example cell"]
    solution: UInt8[np.ndarray, "*example cell"]
    fields: Fields = dataclasses.field(default_factory=Fields, kw_only=True)

    vocab: ClassVar[int]
    # What is added to a cell's value to make its token. Token 0 is padding.
    token_offset: ClassVar[int]
    metrics: ClassVar[Any]
    objective: ClassVar[Any] = staticmethod(solution_log_prob)
    # What a learned edit raises by default, and when it has succeeded.
    likelihood: ClassVar[Any] = staticmethod(solution_log_prob)
    success: ClassVar[Any] = staticmethod(gives_solution)

    @property
    def tokens(self) -> Int[np.ndarray, "*example cell"]:
        """The puzzles as the model reads them."""
        return self.question.astype(np.int32) + self.token_offset

    @property
    def labels(self) -> Int[np.ndarray, "*example cell"]:
        """The solutions as tokens."""
        return self.solution.astype(np.int32) + self.token_offset

    @property
    def identifier(self) -> Int[np.ndarray, "*example"]:
        """Each puzzle's row of the puzzle table. Unless a task has others, all share row 0."""
        return np.zeros(self.question.shape[:-1], np.int32)

    def caption(self, example: int) -> str:
        """Names one of the puzzles, under its board."""
        return f"Puzzle {example}"

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns all that the set holds but its fields, by name."""
        names = (field.name for field in dataclasses.fields(self) if field.name != "fields")
        return {name: getattr(self, name) for name in names}

    def with_fields(self, /, **fields: Any) -> Self:
        """Returns the puzzles with values of your own: for each name, one value for each puzzle.

        A metric reads them as `example.fields[name]`, and an edit or a record as `field(name)`.
        """
        added = Fields.of(fields, len(self))
        return dataclasses.replace(self, fields=Fields(self.fields | added))

    def __add__(self, other: Self) -> Self:
        if type(other) is not type(self) or other.question.shape[1] != self.question.shape[1]:
            raise InputError(f"{self!r} joins only puzzles of its kind and size, not {other!r}.")
        both = {n: np.concatenate([x, getattr(other, n)]) for n, x in self.arrays().items()}
        return type(self)(**both, fields=self.fields.joined(other.fields))

    def __len__(self) -> int:
        return len(self.question)

    def __getitem__(self, index: int | slice | list[int] | np.ndarray) -> Self:
        """Returns a subset. One index gives a set of one."""
        picked: Any = index if isinstance(index, slice) or np.ndim(index) else [index]
        some = {name: array[picked] for name, array in self.arrays().items()}
        return type(self)(**some, fields=self.fields.take(picked))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, self.question.shape[:-1]))})"


def share_right(wrong: Bool[Array, "cell"], among: Bool[Array, "cell"] | None = None) -> Array:
    """Returns the share of all or some cells that are right; 1 if there are none."""
    among = jnp.ones_like(wrong) if among is None else among
    errors, total = (wrong & among).sum(), among.sum()
    # Spelled out at the ends, since XLA may divide by multiplying with a rounded reciprocal.
    return jnp.where(errors == 0, 1.0, (total - errors) / jnp.maximum(total, 1))
