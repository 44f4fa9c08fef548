"""From a sweep file and a model to the arguments of `sweep`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import interventions as iv
import llm_jax
from experiments.cli.flags import FlagError
from experiments.commands.sweep.spec import Spec
from experiments.commands.sweep.tables import Reader
from hrm_jax import tasks
from interventions.extend import digest
from llm_jax import alignment, pairs
from llm_jax.encoder import Encoder

_FOR_PAIRS = ("direction", "skip_unaligned")
_FOR_DECODERS = (*_FOR_PAIRS, "chat", "mid_word", "bos", "fields", "ids")


@dataclasses.dataclass(frozen=True)
class Chosen:
    """Some of the standard metrics."""

    standard: Any
    names: tuple[str, ...]

    @property
    def fingerprint(self) -> str:
        """Its name in a stored sweep."""
        return f"{self.standard.fingerprint}: {', '.join(self.names)}"

    @property
    def condense(self) -> Any:
        """As for the standard metrics."""
        return getattr(self.standard, "condense", None)

    def __call__(self, *arguments: Any) -> dict[str, Any]:
        scores = self.standard(*arguments)
        for name in self.names:
            if name not in scores:
                raise iv.InputError(f"There is no metric {name!r} here. {iv.suggest(name, scores)}")
        return {name: scores[name] for name in self.names}


class Inputs(NamedTuple):
    """What a sweep file decides.

    Attributes:
        given: The arguments of `sweep`.
        job: Their part of a manifest.
        pairs: For the report: which prompt of each pair runs, and which pairs were skipped.
            None if the data is not pairs.
    """

    given: dict[str, Any]
    job: dict[str, Any]
    pairs: dict[str, Any] | None


def arguments(spec: Spec, file: Path, model: Any) -> Inputs:
    """Reads the data, and checks the conditions and records against a model's sites."""
    data, paired, read = _examples(spec, model)
    donors = {alignment.prompt_names(paired.direction)[1]: paired.donor} if paired else {}
    reader = Reader(model.sites, len(data), file.parent, read, donors)
    edits = _each_table(reader.edit, spec.conditions, f"{file}, condition")
    if paired:
        paired.require_aligned(model, edits)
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
    if paired and paired.skipped is not None:
        job["skipped_rows"] = [pair["row"] for pair in paired.skipped]
    about = {"direction": paired.direction, "skipped": paired.skipped} if paired else None
    return Inputs(given | plain | {"lanes": spec.lanes}, job, about)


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


def _examples(spec: Spec, model: Any) -> tuple[Any, alignment.Paired | None, Callable[[Path], Any]]:
    """Returns the examples; their pairs, if they have any; and a way to read a file of donors."""
    if not isinstance(model, llm_jax.Decoder):
        if stray := [name for name in _FOR_DECODERS if name in spec.model_fields_set]:
            raise iv.InputError(
                f"{stray[0]} is a setting for decoders, and {spec.model} is not one."
            )
        read = functools.partial(tasks.read, model.config, limit=spec.limit)
        return read(spec.data), None, read
    if spec.data == "bundled":
        raise iv.InputError("A decoder needs data: a file of pairs, or of prompts.")
    text = {"chat": spec.chat, "mid_word": spec.mid_word, "bos": spec.bos}
    reading: dict[str, Any] = {"limit": spec.limit, "fields": spec.fields, "ids": spec.ids}
    rows, paired = pairs.read_either(spec.data, **reading), None

    def encoded(rows: Sequence[Any]) -> llm_jax.Prompts:
        prompts, *columns = zip(*rows, strict=True)
        answer, foil = (None if all(x is None for x in each) else each for each in columns)
        return llm_jax.encode(model, prompts, answer=answer, foil=foil, **text)

    def read_donors(path: Path) -> llm_jax.Prompts:
        donors = pairs.read_donors(path, **reading)
        if not paired or not paired.skipped or len(donors) == 1:
            return encoded(donors)
        if len(donors) != len(rows):
            raise iv.InputError(
                f"{path} has {len(donors)} donors for {len(rows)} pairs. Give one for all, or one "
                "for each, also for those that are skipped."
            )
        return encoded([donors[n] for n in alignment.kept_rows(len(paired.run), paired.skipped)])

    if isinstance(rows[0], llm_jax.Pair):
        encoder = Encoder(model, **text)
        paired = alignment.pair_up(encoder, rows, spec.direction, spec.skip_unaligned)
        return paired.run, paired, read_donors
    if stray := [name for name in _FOR_PAIRS if name in spec.model_fields_set]:
        raise iv.InputError(f"{stray[0]} is a setting for pairs, and {spec.data} holds prompts.")
    return encoded(rows), None, read_donors
