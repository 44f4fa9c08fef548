"""From a sweep file and a model to the arguments of `sweep`."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import interventions as iv
import llm_jax
from experiments.cli.flags import FlagError
from experiments.commands.sweep.data import Data
from experiments.commands.sweep.spec import Spec
from experiments.commands.sweep.tables import Reader
from interventions.extend import Fields, digest

NO_ANSWERS = (
    "The data has no answers, so only kl can be measured. If a column holds them, name it, as in "
    'fields = { answer = "target" }.'
)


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
                advice = NO_ANSWERS if list(scores) == ["kl"] else iv.suggest(name, scores)
                raise iv.InputError(f"There is no metric {name!r} here. {advice}")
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


def arguments(spec: Spec, file: Path, model: Any, data: Data) -> Inputs:
    """Checks the conditions, the baseline and the records against a model's sites."""
    examples, paired = data.examples, data.paired
    reader = Reader(model.sites, data, file.parent)
    edits = _read_tables(reader.edit, spec.conditions, f"{file}, condition")
    listed = [] if spec.baseline is None else [spec.baseline]
    baselines = [_read_table(reader.edit, table, f"{file}, baseline") for table in listed]
    if paired:
        paired.require_aligned(model, [*edits, *baselines])
    names = [name.strip().lower().removeprefix("normalised_") for name in spec.metrics or ()]
    given = {
        "data": examples,
        "edits": edits[0] if len(edits) == 1 else edits or None,
        "record": _read_tables(reader.record, spec.records, f"{file}, record"),
        "metrics": Chosen(examples.metrics, tuple(dict.fromkeys(names))) if names else None,
        "reference": paired.donor if paired else None,
    }
    plain = spec.model_dump(include={"steps", "by_step", "halt", "seed", "precision"})
    job = {
        "data_sha256": digest([_arrays(part) for part in (examples, *data.named_donors.values())]),
        "examples": len(examples),
        "edits": spec.conditions,
        "edit_files_sha256": digest({name: _arrays(x) for name, x in reader.loaded.items()}),
        "metrics": spec.metrics or "standard",
        "records": spec.records,
        "dtype": spec.dtype,
        **plain,
        "steps": spec.steps or model.num_steps,
    }
    # What follows enters the job only if it is used, so that older folders still resume.
    if baselines:
        given["baseline"], job["baseline"] = baselines[0], spec.baseline
        # The unedited run then says how much there is to restore.
        if isinstance(examples, llm_jax.Prompts) and not paired:
            given["reference"] = np.arange(len(examples))
    if paired and paired.skipped is not None:
        job["skipped_rows"] = [pair["row"] for pair in paired.skipped]
    about = {"direction": paired.direction, "skipped": paired.skipped} if paired else None
    return Inputs(given | plain | {"lanes": spec.lanes}, job, about)


def _arrays(loaded: Any) -> Any:
    """Returns examples with their fields, or an array, as a tree of arrays to take a digest of."""
    if isinstance(loaded, np.ndarray):
        return loaded
    if isinstance(loaded, llm_jax.Prompts):
        arrays: Any = loaded.arrays(int(loaded.extents.max()))
    else:
        arrays = dataclasses.replace(loaded, fields=Fields())
    if not loaded.fields:
        return arrays
    values = {name: [x.tolist() for x in column] for name, column in loaded.fields.items()}
    return arrays, np.array(json.dumps(values, sort_keys=True))


def _read_tables(read: Callable[[Any], Any], tables: Sequence[Any], kind: str) -> list[Any]:
    return [_read_table(read, table, f"{kind} {number}") for number, table in enumerate(tables, 1)]


def _read_table(read: Callable[[Any], Any], table: Any, where: str) -> Any:
    try:
        return read(table)
    except (iv.InputError, FlagError) as error:
        raise iv.InputError(f"{where}: {error}") from None
