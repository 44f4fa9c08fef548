"""From a sweep file and a model to the arguments of `sweep`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import interventions as iv
import llm_jax
from experiments.flags import FlagError
from experiments.sweep.spec import Spec
from experiments.sweep.tables import Reader
from hrm_jax import tasks
from interventions.trees import digest
from llm_jax import pairs, patching

_FOR_DECODERS = ("direction", "chat", "mid_word")


@dataclasses.dataclass(frozen=True)
class Chosen:
    """Some of the standard metrics."""

    standard: Any
    names: tuple[str, ...]

    @property
    def fingerprint(self) -> str:
        """Its name in a stored sweep."""
        return f"{self.standard.fingerprint}: {', '.join(self.names)}"

    def __call__(self, *arguments: Any) -> dict[str, Any]:
        scores = self.standard(*arguments)
        for name in self.names:
            if name not in scores:
                raise iv.InputError(f"There is no metric {name!r} here. {iv.suggest(name, scores)}")
        return {name: scores[name] for name in self.names}


def arguments(spec: Spec, file: Path, model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the arguments of `sweep` that a file decides, and their part of a manifest."""
    data, donors, read = _examples(spec, model)
    reader = Reader(model.sites, len(data), file.parent, read, donors)
    edits = _each_table(reader.edit, spec.conditions, f"{file}, condition")
    names = [name.strip().lower().removeprefix("normalised_") for name in spec.metrics or ()]
    given = {
        "data": data,
        "edits": edits[0] if len(edits) == 1 else edits or None,
        "record": _each_table(reader.record, spec.records, f"{file}, record"),
        "metrics": Chosen(data.metrics, tuple(dict.fromkeys(names))) if names else None,
        "reference": next(iter(donors.values()), None),
    }
    plain = spec.model_dump(include={"steps", "by_step", "halt", "seed", "precision"})
    job = {
        "data_sha256": digest([_arrays(each) for each in (data, *donors.values())]),
        "examples": len(data),
        "edits": spec.conditions,
        "edit_files_sha256": digest({name: _arrays(x) for name, x in reader.loaded.items()}),
        "metrics": spec.metrics or "standard",
        "records": spec.records,
        "dtype": spec.dtype,
        **plain,
        "steps": spec.steps or model.num_steps,
    }
    return given | plain | {"lanes": spec.lanes}, job


def _arrays(examples: Any) -> Any:
    is_text = isinstance(examples, llm_jax.Prompts)
    return examples.arrays(int(examples.extents.max())) if is_text else examples


def _each_table(read: Callable[[Any], Any], tables: Sequence[Any], where: str) -> list[Any]:
    found = []
    for number, table in enumerate(tables, 1):
        try:
            found.append(read(table))
        except (iv.InputError, FlagError) as error:
            raise iv.InputError(f"{where} {number}: {error}") from None
    return found


def _examples(spec: Spec, model: Any) -> tuple[Any, Mapping[str, Any], Callable[[Path], Any]]:
    """Returns the examples, the donors that have names, and a way to read more."""
    if not isinstance(model, llm_jax.Decoder):
        if stray := [name for name in _FOR_DECODERS if name in spec.model_fields_set]:
            raise iv.InputError(
                f"{stray[0]} is a setting for decoders, and {spec.model} is not one."
            )
        read = functools.partial(tasks.read, model.config, limit=spec.limit)
        return read(spec.data), {}, read
    if spec.data == "bundled":
        raise iv.InputError("A decoder needs data: a file of pairs, or of prompts.")
    text = {"chat": spec.chat, "mid_word": spec.mid_word}

    def encoded(rows: Sequence[Any]) -> llm_jax.Prompts:
        prompts, *columns = zip(*rows, strict=True)
        answer, foil = (None if all(x is None for x in each) else each for each in columns)
        return llm_jax.encode(model, prompts, answer=answer, foil=foil, **text)

    def read_donors(path: Path) -> llm_jax.Prompts:
        return encoded(pairs.read_prompts(path, spec.limit))

    rows = pairs.read_either(spec.data, spec.limit)
    if not isinstance(rows[0], llm_jax.Pair):
        if "direction" in spec.model_fields_set:
            raise iv.InputError(f"direction is a setting for pairs, and {spec.data} holds prompts.")
        return encoded(rows), {}, read_donors
    run, donor = patching.pair_prompts(model, rows, spec.direction, **text)
    return run, {"clean" if spec.direction == "denoise" else "corrupt": donor}, read_donors
