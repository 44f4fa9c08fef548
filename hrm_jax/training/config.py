"""The settings of a training run. The defaults are upstream's recipe for Sudoku."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from hrm_jax.config import Config
from interventions.extend import Settings

Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class Data(Settings):
    """Where puzzles come from: a file, or else the generator.

    Attributes:
        path: A puzzle file or built folder, relative to the config file.
        puzzles: How many to generate, or to draw from the file (all of it if left out).
        givens: The range to generate.
        augment: Apply a fresh random symmetry each time that a puzzle is drawn.
        variants: For raw ARC tasks: the most variants of each, beside itself, that get a row.
    """

    path: Path | None = None
    puzzles: PositiveInt | None = None
    givens: tuple[int, int] = (30, 35)
    augment: bool = True
    variants: NonNegativeInt = 1000


class Optimizer(Settings):
    """The optimisers and their shared schedule.

    Attributes:
        lr: Adam-atan2's rate.
        muon_lr: If set, the blocks' matrices use Muon at this rate.
        table_lr: The rate of the puzzle table's sign-SGD.
        warmup: Updates of linear warm-up.
        hold: The share of the remaining updates before the half-cosine decay starts.
        final_ratio: Where the decay ends, as a share of the rate. 1 keeps it constant.
        clip: If set, the largest gradient norm.
        ema: If set, the saved model is this moving average of the weights.
    """

    lr: PositiveFloat = 1e-4
    muon_lr: PositiveFloat | None = None
    table_lr: NonNegativeFloat = 1e-4
    betas: tuple[Decay, Decay] = (0.9, 0.95)
    weight_decay: NonNegativeFloat = 1.0
    table_weight_decay: NonNegativeFloat = 1.0
    warmup: NonNegativeInt = 2000
    hold: Decay = 0.0
    final_ratio: Share = 1.0
    clip: PositiveFloat | None = None
    ema: Decay | None = None


class Objective(Settings):
    """The loss, and when a batch slot moves on to a new puzzle.

    Attributes:
        gradient: How far back it flows in a step: through the last update of each state
            ("one_step", HRM's), the last H cycle ("last_cycle", TRM's default), or all ("full").
        span: The steps in an update. Each has a loss, and a full gradient flows through them all.
        sparsity: The weight of a penalty on how evenly a cell spreads z_H over its channels.
        halt_weight: The weight of the halting losses.
        exploration: The chance that a slot must run a random minimum number of steps.
        max_steps: The most steps spent on a puzzle; the model's `steps` if left out.
        ramp: Over this many updates, that limit grows from 1.
        never_halt: The share of slots that always run to the limit. They teach the model to
            keep an answer once it is right.
    """

    loss: Literal["stablemax", "softmax"] = "stablemax"
    gradient: Literal["one_step", "last_cycle", "full"] = "one_step"
    span: Annotated[int, Field(ge=1, le=1024)] = 1
    sparsity: NonNegativeFloat = 0.0
    halt_weight: NonNegativeFloat = 0.5
    exploration: Share = 0.1
    max_steps: PositiveInt | None = None
    ramp: NonNegativeInt = 0
    never_halt: Share = 0.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.span > 1 and self.gradient != "full":
            raise ValueError('a span of several steps needs gradient = "full"')
        return self


class Run(Settings):
    """A whole training run, as a TOML file gives it.

    Attributes:
        updates: Optimiser steps. Each runs one step of the model on the batch, or one span.
        batch: Slots over all devices.
        microbatch: If set, a device works on this many slots at a time. It bounds memory
            and changes the result only by rounding.
        init: "sudoku" starts the learned positions and the attention heads so that a cell
            attends to its row, column and box; "neighbours", to the four cells beside it.
        save_every: Updates between checkpoints.
    """

    updates: PositiveInt = 26_041
    batch: PositiveInt = 768
    microbatch: PositiveInt | None = None
    seed: NonNegativeInt = 0
    init: Literal["random", "sudoku", "neighbours"] = "random"
    save_every: PositiveInt = 2000
    model: Config = Config()
    data: Data = Data()
    objective: Objective = Objective()
    optimizer: Optimizer = Optimizer()

    @model_validator(mode="before")
    @classmethod
    def _trm_defaults(cls, given: Any) -> Any:
        match given:
            case {"model": {"arch": "trm"} | Config(arch="trm")}:
                if isinstance(objective := given.get("objective", {}), dict):
                    return {**given, "objective": {"gradient": "last_cycle", **objective}}
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        model = self.model
        learned = (model.positions, model.mixer) == ("learned", "attention")
        learned &= model.arch != "gru"
        if self.init == "sudoku" and not (learned and model.width >= 27 and model.head_width >= 9):
            raise ValueError(
                'init = "sudoku" needs attention, positions = "learned", a width of at least 27 '
                "and heads of at least 9 channels"
            )
        if self.init == "sudoku" and model.cells != 81:
            raise ValueError('init = "sudoku" needs 81 cells')
        is_square = math.isqrt(model.cells or 2) ** 2 == model.cells
        if self.init == "neighbours" and not (learned and is_square and model.head_width >= 12):
            raise ValueError(
                'init = "neighbours" needs attention, positions = "learned", a square of cells and '
                "heads of at least 12 channels"
            )
        return self
