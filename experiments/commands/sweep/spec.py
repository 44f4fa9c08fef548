"""The settings of a sweep file."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, PositiveInt, field_validator, model_validator

from convert.several import labelled
from experiments.cli import flags
from interventions import InputError
from interventions.extend import Settings
from llm_jax.alignment import Direction
from llm_jax.config import DType

# OWNER/NAME, then perhaps @REVISION, then perhaps :FILE.
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+(@[^:]+)?(:.+)?")


class Spec(Settings):
    """A sweep file. Its conditions and records are checked later, against the model's sites."""

    model_config = ConfigDict(strict=True)

    model: str | dict[str, str] = "bundled"
    checkpoints: bool | Annotated[list[int], Field(min_length=1)] = False
    config: str | None = None
    data: str = "bundled"
    identifiers: str | None = None
    variants: PositiveInt = 1
    limit: PositiveInt | None = None
    keep: list[str] = Field(default_factory=list)
    out: str | None = None

    conditions: list[dict[str, Any]] = Field(default_factory=list)
    baseline: dict[str, Any] | None = None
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
    add_space: bool = False
    skip_unaligned: bool = False

    dtype: DType = "float32"
    precision: Literal["highest", "high", "default"] = "highest"
    mesh: str | None = None
    lanes: PositiveInt | None = None

    @field_validator("conditions", "records", "metrics", "keep", mode="before")
    @classmethod
    def _one_as_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | dict) else value

    @field_validator("model", mode="before")
    @classmethod
    def _labelled(cls, value: Any) -> Any:
        names = list(value.values()) if isinstance(value, dict) else value
        names = names if isinstance(names, list) else [names]
        if not names or not all(isinstance(name, str) and name for name in names):
            raise ValueError("give one model, a list of them, or a table of labels and models")
        return labelled(value) if isinstance(value, list) else value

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

    @property
    def several(self) -> bool:
        """Whether the results have the dimension `model`."""
        return bool(self.checkpoints) or isinstance(self.model, dict)

    def models(self) -> dict[int | str, Any]:
        """Returns where each model is, by its label. Labels that are all digits become numbers."""
        if isinstance(self.model, dict):
            if self.checkpoints:
                raise InputError("checkpoints needs one training run as its model, not several.")
            are_numbers = all(re.fullmatch(r"0|[1-9][0-9]{0,17}", label) for label in self.model)
            return {int(x) if are_numbers else x: source for x, source in self.model.items()}
        if not self.checkpoints:
            return {self.model: self.model}
        found = labelled(self.model)
        steps = self.checkpoints if isinstance(self.checkpoints, list) else found
        if lacking := [step for step in steps if step not in found]:
            raise InputError(
                f"{self.model} has no checkpoint at step {lacking[0]}. It has: "
                f"{', '.join(map(str, found))}."
            )
        return {step: found[step] for step in steps}

    def beside(self, file: Path) -> "Spec":
        """Returns the settings with paths that start from the file's folder."""

        def located(name: str, value: Any) -> Any:
            if isinstance(value, dict):
                return {label: located(name, source) for label, source in value.items()}
            if value.partition(":")[0] == "bundled":
                return value
            path = file.parent / Path(value).expanduser()
            # A model that is not there may be a hub id.
            could_be_hub = name == "model" and _HUB_ID.fullmatch(value)
            return str(path) if path.exists() or path.parent.exists() or not could_be_hub else value

        given = self.model_dump(
            include={"model", "config", "data", "identifiers", "out"}, exclude_none=True
        )
        return self.model_copy(update={name: located(name, x) for name, x in given.items()})
