"""The base of every model's config, and of all other settings that are read from a file."""

import io
import re
import reprlib
import tomllib
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from interventions.errors import InputError, suggest

_MOST_BYTES = 10_000_000
_SLIPS = {
    rb"\xe2\x80[\x98\x99\x9c\x9d]": " It has curly quotes: type straight ones.",
    rb"\xc2\xa0": " It has no-break spaces: type plain ones.",
    rb"```": " It has a Markdown fence: delete the lines of backticks.",
    rb"\0": " It seems to be UTF-16: save it as UTF-8.",
    rb'"[^"\n]*\\\\?[A-Za-z]': " Write a Windows path with / or in 'single quotes'.",
}


def _hint(content: bytes) -> str:
    return next((hint for slip, hint in _SLIPS.items() if re.search(slip, content)), "")


class Settings(BaseModel):
    """Checked, hashable settings: an unknown key or a value of the wrong kind is refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    # The fields of a model's config that do not make it another model.
    outside_identity: ClassVar[frozenset[str]] = frozenset({"dtype"})

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads a TOML file."""
        try:
            with path.open("rb") as file:
                if len(content := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
                    raise InputError(
                        f"{path} is over {_MOST_BYTES // 10**6} MB, too large for settings."
                    )
            values = tomllib.loads(io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read())
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not valid TOML: {error}.{_hint(content)}") from None
        return cls.checked(values, path)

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
        if fault["type"] == "literal_error" and isinstance(fault["input"], str):
            options = re.findall(r"'(.*?)'", fault["ctx"]["expected"])
            return f"{where} cannot be {fault['input']!r}. {suggest(fault['input'], options)}"
        return f"{where} = {reprlib.repr(fault['input'])}: {fault['msg']}"
