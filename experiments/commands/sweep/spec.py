"""The settings of a sweep file."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, PositiveInt, field_validator, model_validator

from experiments.cli import flags
from interventions.extend import Settings
from llm_jax.alignment import Direction
from llm_jax.config import DType

# OWNER/NAME, then perhaps @REVISION, then perhaps :FILE.
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(@[^:]+)?(:.+)?")


class Spec(Settings):
    """A sweep file. Its conditions and records are checked later, against the model's sites."""

    model_config = ConfigDict(strict=True)

    model: str = "bundled"
    config: str | None = None
    data: str = "bundled"
    limit: PositiveInt | None = None
    out: str | None = None

    conditions: list[dict[str, Any]] = Field(default_factory=list)
    records: list[Any] = Field(default_factory=list)
    metrics: Annotated[list[str], Field(min_length=1)] | None = None
    steps: PositiveInt | None = None
    by_step: bool = False
    halt: bool = False
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    direction: Direction = "denoise"
    chat: bool = False
    mid_word: bool = False
    bos: bool = False
    fields: dict[str, str] = Field(default_factory=dict)
    ids: bool = False
    skip_unaligned: bool = False

    dtype: DType = "float32"
    precision: Literal["highest", "high", "default"] = "highest"
    mesh: str | None = None
    lanes: PositiveInt | None = None

    @field_validator("conditions", "records", "metrics", mode="before")
    @classmethod
    def _one_as_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | dict) else value

    @field_validator("fields", mode="before")
    @classmethod
    def _as_the_flag(cls, value: Any) -> Any:
        return flags.fields(value) if isinstance(value, str) else value

    @model_validator(mode="before")
    @classmethod
    def _not_empty(cls, values: Any) -> Any:
        if values == {}:
            raise ValueError("it is empty")
        if blank := [name for name, value in values.items() if value == ""]:
            raise ValueError(f"{blank[0]} is empty")
        return values

    def beside(self, file: Path) -> "Spec":
        """Returns the settings with paths that start from the file's folder."""
        paths = {}
        for name in ("model", "config", "data", "out"):
            if (value := getattr(self, name)) is None or value.partition(":")[0] == "bundled":
                continue
            path = file.parent / Path(value).expanduser()
            # A model that is not there may be a hub id.
            could_be_hub = name == "model" and _HUB_ID.fullmatch(value)
            if path.exists() or path.parent.exists() or not could_be_hub:
                paths[name] = str(path)
        return self.model_copy(update=paths)
