"""The architecture of a reasoner. The defaults are those of the released Sudoku HRM."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from interventions.extend import Settings, ceil_div, round_up

DType = Literal["float32", "bfloat16"]
_ONE_PASS = {"H_cycles": 1, "L_cycles": 1, "steps": 1}
# How each built-in task's tokens are written. Token 0 is padding.
MARKS = {"sudoku": "?.123456789", "maze": "?# SGo", "arc": "?|0123456789"}


class Config(Settings):
    """Sizes and variants of an HRM, a TRM or a baseline.

    Attributes:
        arch: "hrm" has a stack for each state. "trm" updates both with the L stack. The
            baselines have one state and one stack of `L_layers`. "recurrent" and "universal"
            apply it `H_cycles * L_cycles` times a step; "transformer" and "gru" apply it once.
        task: What reads, draws and scores its puzzles: "sudoku", "maze", "arc", or one of your own.
            A built-in one brings its `vocab`, and upstream's `cells`. Upstream's files name no
            task, so if only `vocab` is given, it is the built-in one with so many tokens, if any.
        cells: Tokens in an example, or None where the weights do not fix it.
        identifiers: Rows of the puzzle table.
        identifiers_sha256: The digest of the file that names those rows, if it is known.
        held_rows: If only some of the rows were loaded, how many.
        puzzle_width: Columns of the puzzle table; 0 for no table.
        prefix: Positions before the cells. 0 means as few as hold a row of the puzzle table.
        mixer: What mixes positions: attention, or TRM's MLP along the sequence.
        halting: Halt when q_halt exceeds q_continue ("compare"), or exceeds 0 ("threshold").
        dtype: The type of activations. Weights stay in float32 and are cast at use.
    """

    arch: Literal["hrm", "trm", "recurrent", "universal", "transformer", "gru"] = "hrm"
    task: str = "sudoku"
    vocab: PositiveInt = 11
    cells: PositiveInt | None = 81
    identifiers: PositiveInt = 1
    identifiers_sha256: str = ""
    held_rows: NonNegativeInt = 0
    width: Annotated[int, Field(ge=1, le=65_536)] = 512
    heads: PositiveInt = 8
    expansion: Annotated[float, Field(gt=0, le=256)] = 4.0
    H_layers: Annotated[int, Field(ge=0, le=1024)] = 4
    L_layers: Annotated[int, Field(ge=1, le=1024)] = 4
    H_cycles: PositiveInt = 2
    L_cycles: PositiveInt = 2
    steps: PositiveInt = 16
    puzzle_width: NonNegativeInt = 512
    prefix: NonNegativeInt = 0
    positions: Literal["rope", "learned", "none"] = "rope"
    mixer: Literal["attention", "mlp"] = "attention"
    halting: Literal["compare", "threshold"] = "compare"
    norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 10000.0
    dtype: DType = "float32"

    outside_identity: ClassVar = frozenset({"dtype", "task"})

    @model_validator(mode="before")
    @classmethod
    def _task_defaults(cls, given: Any) -> Any:
        match given:
            case {"task": "maze" | "arc" as task}:
                return {"vocab": len(MARKS[task]), "cells": 900, **given}
            case {"vocab": vocab} if "task" not in given:
                return {"task": next((t for t in MARKS if len(MARKS[t]) == vocab), ""), **given}
        return given

    @model_validator(mode="before")
    @classmethod
    def _arch_defaults(cls, given: Any) -> Any:
        match given:
            case {"arch": "trm"}:
                return {"H_layers": 0, "halting": "threshold", **given}
            case {"arch": "recurrent" | "universal"}:
                return {"H_layers": 0, **given}
            case {"arch": "transformer"}:
                return {"H_layers": 0, **_ONE_PASS, **given}
            case {"arch": "gru"}:
                return {"H_layers": 0, "heads": 1, "positions": "none", **_ONE_PASS, **given}
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.task in MARKS and self.vocab != (tokens := len(MARKS[self.task])):
            raise ValueError(f"the task {self.task} has {tokens} tokens, not {self.vocab}")
        if self.mixer == "attention" and self.width % self.heads:
            raise ValueError(f"width {self.width} does not divide into {self.heads} heads")
        if self.mixer == "attention" and self.positions == "rope" and self.head_width % 2:
            raise ValueError(f"RoPE needs heads of even width, not {self.head_width}")
        if (self.arch == "hrm") != (self.H_layers > 0):
            raise ValueError("H_layers must be at least 1 for an HRM, and 0 for any other")
        if self.is_one_pass and any(getattr(self, name) != 1 for name in _ONE_PASS):
            raise ValueError(f"a {self.arch} makes one pass, so {', '.join(_ONE_PASS)} must be 1")
        if self.arch == "gru" and self.positions == "rope":
            raise ValueError("a GRU has no attention, so it cannot use RoPE")
        if self.arch != "trm" and (self.mixer, self.prefix) != ("attention", 0):
            raise ValueError("only a TRM can set mixer or prefix")
        if self.prefix and not 0 < self.puzzle_width <= self.prefix * self.width:
            raise ValueError(f"a prefix of {self.prefix} needs a puzzle table whose rows fit in it")
        if self.cells is None and (self.positions == "learned" or self.mixer == "mlp"):
            raise ValueError("learned positions and the MLP mixer need the number of cells")
        return self

    @property
    def is_baseline(self) -> bool:
        """Whether there is one state, not two."""
        return self.arch not in ("hrm", "trm")

    @property
    def is_one_pass(self) -> bool:
        """Whether the answer comes from one pass over the input."""
        return self.arch in ("transformer", "gru")

    @property
    def head_width(self) -> int:
        """Channels in one attention head."""
        return self.width // self.heads

    @property
    def first_cell(self) -> int:
        """The position of cell 0, which is the length of the prefix."""
        return self.prefix or ceil_div(self.puzzle_width, self.width)

    @property
    def length(self) -> int:
        """Prefix plus cells, where the weights fix it."""
        return self.first_cell + (self.cells or 0)

    def neurons(self, width: int) -> int:
        """The inner width of a gated MLP on `width` channels, a multiple of 256."""
        return round_up(round(self.expansion * width * 2 / 3), 256)
