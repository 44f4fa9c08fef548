"""The architecture of a reasoner. The defaults are those of the released Sudoku HRM."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from interventions.settings import Settings

DType = Literal["float32", "bfloat16"]


class Config(Settings):
    """Sizes and variants of an HRM or TRM.

    Attributes:
        arch: "hrm" has a stack for each state. "trm" updates both with the L stack.
        cells: Tokens in an example, or None where the weights do not fix it.
        identifiers: Rows of the puzzle table.
        puzzle_width: Columns of the puzzle table; 0 for no table.
        prefix: Positions before the cells. 0 means as few as hold a row of the puzzle table.
        mixer: What mixes positions: attention, or TRM's MLP along the sequence.
        halting: Halt when q_halt exceeds q_continue ("compare"), or exceeds 0 ("threshold").
        dtype: The type of activations. Weights stay in float32 and are cast at use.
    """

    arch: Literal["hrm", "trm"] = "hrm"
    vocab: PositiveInt = 11
    cells: PositiveInt | None = 81
    identifiers: PositiveInt = 1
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

    @model_validator(mode="before")
    @classmethod
    def _trm_defaults(cls, given: Any) -> Any:
        is_trm = isinstance(given, dict) and given.get("arch") == "trm"
        return {"H_layers": 0, "halting": "threshold", **given} if is_trm else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.mixer == "attention" and self.width % self.heads:
            raise ValueError(f"width {self.width} does not divide into {self.heads} heads")
        if self.mixer == "attention" and self.positions == "rope" and self.head_width % 2:
            raise ValueError(f"RoPE needs heads of even width, not {self.head_width}")
        if (self.arch == "hrm") != (self.H_layers > 0):
            raise ValueError("H_layers must be 0 for a TRM, and at least 1 for an HRM")
        if self.arch == "hrm" and (self.mixer, self.prefix) != ("attention", 0):
            raise ValueError("only a TRM can set mixer or prefix")
        if self.prefix and not 0 < self.puzzle_width <= self.prefix * self.width:
            raise ValueError(f"a prefix of {self.prefix} needs a puzzle table whose rows fit in it")
        if self.cells is None and (self.positions == "learned" or self.mixer == "mlp"):
            raise ValueError("learned positions and the MLP mixer need the number of cells")
        return self

    @property
    def head_width(self) -> int:
        """Channels in one attention head."""
        return self.width // self.heads

    @property
    def first_cell(self) -> int:
        """The position of cell 0, which is the length of the prefix."""
        return self.prefix or -(-self.puzzle_width // self.width)

    @property
    def length(self) -> int:
        """Prefix plus cells, where the weights fix it."""
        return self.first_cell + (self.cells or 0)

    def neurons(self, width: int) -> int:
        """The inner width of a gated MLP on `width` channels, a multiple of 256."""
        return -(-round(self.expansion * width * 2 / 3) // 256) * 256
