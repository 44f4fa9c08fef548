"""Reads and checks flags before JAX is imported, so that a mistake in them is refused at once."""

import re
from pathlib import Path
from typing import Any

from experiments.cli import arguments
from experiments.cli.shared_flags import typed

_MOST_INDICES = 1_000_000
# The least and the most that a flag may be, in any command that has it.
_RANGES = {
    "seed": (0, 2**32 - 1),
    "steps": (1, 100_000),
    "samples": (1, 10_000),
    "last": (1, _MOST_INDICES),
    "device_memory": (0, 100_000),
    "cards": (1, 1024),
    "updates": (1, 1_000_000),
    "random": (0, 1000),
    "draw": (1, 2000),
}
_AT_LEAST = {"limit": 1, "until": 1, "processes": 1, "show": 0, "top": 1, "variants": 0}
_FILES = ("spec", "data", "test")


class FlagError(ValueError):
    """A flag, or a value typed like one, is wrong. It is `InputError` without its imports."""


def check(command: arguments.Command) -> None:
    """Raises the first mistake that shows without a model."""
    for name, value in vars(command).items():
        if value is None:
            continue
        flag = typed(name)
        low, high = _RANGES.get(name, (None, None))
        if low is not None and not low <= value <= high:
            raise FlagError(f"{flag} must be from {low} to {high:,}, not {value}.")
        if name in _AT_LEAST and value < _AT_LEAST[name]:
            raise FlagError(f"{flag} must be at least {_AT_LEAST[name]}, not {value}.")
        if name in _FILES and value != "bundled":
            _require_file(value)
    if isinstance(command, arguments.Distributed):
        _check_cluster(command)
    match command:
        case arguments.Study():
            _check_study(command)
        case arguments.Patch():
            _check_patch(command)
        case arguments.Circuit():
            _check_circuit(command)
        case arguments.Puzzles():
            givens(command.givens)
        case arguments.Sweep():
            shard(command.shard)
            fields(command.fields)
            _check_planned_devices(command)


def indices(text: str, what: str) -> list[int]:
    """Reads numbers and ranges like `0,5,10-15`. A range includes its end."""
    found: list[int] = []
    for part in text.split(","):
        if not (match := re.fullmatch(r"\s*(?:(-?\d{1,6})|(\d{1,6})\s*-\s*(\d{1,6}))\s*", part)):
            raise FlagError(f"{what} takes each, all, or numbers like 0,5,10-15; not {text!r}.")
        low, high = int(match[1] or match[2]), int(match[1] or match[3])
        if high < low:
            raise FlagError(f"{what} has the range {part.strip()}, which runs backwards.")
        found += range(low, high + 1)
        if len(found) > _MOST_INDICES:
            raise FlagError(f"{what} lists more than {_MOST_INDICES:,} numbers.")
    return found


def selections(command: arguments.Patch) -> dict[str, str | list[int]]:
    """Returns "each", "all" or some indices, for each axis that has a flag."""
    given = {"layer": command.layer, "position": command.position, "head": command.head}
    words = {axis: text.strip().lower() for axis, text in given.items() if text is not None}
    return {a: w if w in ("each", "all") else indices(w, f"--{a}") for a, w in words.items()}


def receiver(text: str | None) -> dict[str, Any]:
    """Returns the arguments of `path_patch` that name its receiver."""
    if (word := (text or "logits").strip().lower()) == "logits":
        return {}
    matches = [re.fullmatch(r"\s*([qkv]):(\d{1,6})\.(\d{1,6})\s*", x) for x in word.split(",")]
    if not all(matches):
        raise FlagError(f"--receiver takes logits, or a form like q:12.3,k:13.0; not {word!r}.")
    heads = [(match[1], int(match[2]), int(match[3])) for match in matches if match]
    if len(heads) > 1:
        return {"receiver": [f"a{layer}.h{head}.{kind}" for kind, layer, head in heads]}
    return dict(zip(("receiver", "receiver_layer", "receiver_head"), heads[0], strict=True))


def fields(text: str | None) -> dict[str, str]:
    """Reads `clean=A,corrupt=B`: each field, and the file's own name for it."""
    found: dict[str, str] = {}
    for part in [] if text is None else text.split(","):
        field, _, name = (piece.strip() for piece in part.partition("="))
        if not field or not name:
            raise FlagError(f"--fields takes a form like corrupt=corrupted,foil=bad; not {text!r}.")
        if field.lower() in found:
            raise FlagError(f"--fields names {field} twice.")
        found[field.lower()] = name
    return found


def shard(text: str | None) -> tuple[int, int]:
    """Returns a shard's number and the count of them."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", "0/1" if text is None else text)
    if not match or int(match[1]) >= int(match[2]):
        raise FlagError(f"--shard takes i/n, with i from 0 to n - 1, like 0/4; not {text!r}.")
    return int(match[1]), int(match[2])


def givens(text: str) -> tuple[int, int]:
    """Returns the fewest and the most givens."""
    if not (match := re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", text)):
        raise FlagError(f"--givens takes a number or a range like 30-35, not {text!r}.")
    return int(match[1]), int(match[2] or match[1])


def _check_cluster(command: arguments.Distributed) -> None:
    address, count, number = command.coordinator, command.processes, command.process
    if address in (None, "auto") and count is None and number is None:
        return
    if not re.fullmatch(r".+:\d{1,5}", address or "") or count is None or number is None:
        raise FlagError(
            "Give --coordinator HOST:PORT with --processes and --process, or under srun or on a "
            "Cloud TPU just --coordinator auto."
        )
    if not 0 <= number < count:
        raise FlagError(f"--process counts from 0 to {count - 1}, and is {number}.")


def _check_planned_devices(command: arguments.Sweep) -> None:
    if command.device_memory is not None and not (command.dry_run and command.device_memory):
        raise FlagError("--device-memory is a size in GB, for --dry-run.")
    if command.device and not command.dry_run:
        raise FlagError("--device is for --dry-run. A real run uses the devices that JAX finds.")
    if command.device and command.device_memory:
        raise FlagError("Give --device or --device-memory, not both.")
    if command.cards and not command.device:
        raise FlagError("--cards needs their kind: --device h100.")


def _require_file(path: str | Path) -> None:
    if not Path(path).expanduser().exists():
        raise FlagError(f"Cannot read {path}: No such file or directory.")


def _check_study(command: arguments.Study) -> None:
    """Refuses other studies' flags, which this one would ignore, and files that are missing."""
    own = command.own_flags()
    if foreign := [name for name in command.given if name not in vars(own)]:
        raise FlagError(f"{typed(foreign[0])} does not apply to study {command.name}.")
    if conflict := own.conflict():
        raise FlagError(conflict)
    for name, value in vars(own).items():
        if isinstance(value, Path) and name != "out":
            _require_file(value)


def _check_circuit(command: arguments.Circuit) -> None:
    fields(command.fields)
    for name, method in {"top": "exact", "aim": "mask", "updates": "mask"}.items():
        if getattr(command, name) is not None and command.method != method:
            raise FlagError(f"{typed(name)} needs --method {method}.")
    if command.integrate is not None and command.method != "eap-ig" and not command.top:
        raise FlagError("--integrate needs --method eap-ig.")


def _check_patch(command: arguments.Patch) -> None:
    selections(command)
    receiver(command.receiver)
    fields(command.fields)
    ways = [command.position, command.last, command.holding or None, command.named or None]
    if sum(way is not None for way in ways) > 1:
        raise FlagError("Give one of --position, --last, --holding and --named.")
    if command.occurrence is not None and not command.holding:
        raise FlagError("--occurrence needs --holding.")
    if command.integrate and command.method != "attribution":
        raise FlagError("--integrate needs --method attribution.")
    if command.method != "path" and (command.receiver or command.through_mlps):
        raise FlagError("--receiver and --through-mlps need --method path.")
    if command.method == "path" and command.site not in (None, "z"):
        raise FlagError("--method path patches the heads' outputs, which is --site z.")
