"""The base of every model's config, and of all other settings that are read from a file."""

import reprlib
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from interventions.errors import InputError, suggest


class Settings(BaseModel):
    """Checked, hashable settings: an unknown key or a value of the wrong kind is refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def checked(cls, values: Any, source: object) -> Self:
        """Builds settings from a file's values, or says all that is wrong with them."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            faults = "".join(f"\n  {cls._explain(fault)}" for fault in error.errors())
            raise InputError(f"{source} has settings that cannot be used:{faults}") from None

    @classmethod
    def _explain(cls, fault: Any) -> str:
        where = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            table: Any = cls
            for name in fault["loc"][:-1]:
                table = table.model_fields[name].annotation
            return f"{where} is not a setting. {suggest(fault['loc'][-1], table.model_fields)}"
        if fault["type"] == "value_error":
            return f"{where}: {fault['ctx']['error']}".removeprefix(": ")
        return f"{where} = {reprlib.repr(fault['input'])}: {fault['msg']}"
