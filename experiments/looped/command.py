"""`scanlens study`, for a looped language model: does it refine as the puzzle HRM does?"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, ClassVar

import llm_jax
from experiments.cli import loading, terminal
from experiments.cli.shared_flags import typed
from experiments.hrm.flags import HrmFlags
from experiments.ioi import sentences
from experiments.looped import ablation, freeze, time_shift, trajectories
from experiments.looped.bench import MARGIN, Bench
from experiments.output import files, folders
from experiments.output.report import Report, Section
from experiments.study import runner, twin
from experiments.study.suite import Datasets, Suite
from experiments.study.verdicts import stated_rule
from interventions import InputError
from llm_jax.pairs import PromptRow, read_either

_PARTS: dict[str, Any] = {
    "ablation": ablation,
    "freeze": freeze,
    "time-shift": time_shift,
    "trajectories": trajectories,
}
_FOR_PUZZLES = ("config", "identifiers", "baselines", "probes", "sae", "paper")
_QUICK, _USUAL = 16, 128


class LoopedSuite(Suite):
    """The four studies that need no puzzle."""

    title = "Does a looped language model refine its answer?"
    studies: ClassVar = {n: twin.with_twin(n, x.run, x.report) for n, x in _PARTS.items()}
    noun = "study"
    subfolders = True

    def notes(self) -> list[str]:
        about = (
            "These follow 'Dissecting Hierarchical Reasoning Models: A Mechanistic Study' "
            "(Rodrigues and Kang). The column Paper says what it found in the released HRM on "
            "Sudoku, which predicts nothing for a language model."
        )
        margin = (
            "Changes are in the answer's log-probability, in nats, and one of under "
            f"{MARGIN:g} counts as none."
        )
        return [about, stated_rule("prompt", margin), twin.RULE]

    def introduce(
        self, datasets: Datasets, reports: Mapping[str, Report]
    ) -> tuple[list[str], list[Section]]:
        if (frozen := reports.get("freeze")) is None or frozen.verdicts is None:
            return [], []
        refined = frozen.table.iloc[0]
        return [frozen.findings[0], f"'{refined.Claim}' Verdict: {refined.Verdict}."], []

    def describe(self, name: str, report: Report) -> dict[str, str]:
        if report.verdicts is None:
            return {"Verdicts": report.findings[0]}
        counts = report.verdicts[report.verdicts.decides].verdict.value_counts()
        return {"Verdicts": ", ".join(f"{verdict} ({n})" for verdict, n in counts.items())}


def run(command: HrmFlags) -> int:
    """Runs one study, or all four. Returns 1 if any of all failed."""
    if command.name not in ("all", *_PARTS):
        raise InputError(
            f"study {command.name} needs an HRM or a TRM, and {command.model} is a decoder. A "
            f"looped one takes: all, {', '.join(_PARTS)}."
        )
    if stray := [name for name in _FOR_PUZZLES if name in command.given]:
        raise InputError(
            f"{typed(stray[0])} is for puzzle models, and {command.model} is a decoder."
        )
    with terminal.spinner("Loading"):
        model = loading.decoder(f"study {command.name}", command.model, command.dtype, command.mesh)
    if not (model.config.looping or command.repeat):
        raise InputError(
            f"{command.model} runs its layers once. Name some to loop, as in --repeat 4-7; or "
            "give a looped model, an HRM or a TRM."
        )
    model = loading.looped(model, command.repeat, command.steps)
    prompts = llm_jax.encode(model, _rows(command, model))
    job = {"command": command.name, **loading.fingerprint(model), "examples": len(prompts)}
    job["data_sha256"] = hashlib.sha256(json.dumps(prompts.texts).encode()).hexdigest()
    job |= {"dtype": command.dtype, "seed": command.seed}
    sources = {"model": command.model, "data": command.data or "model-written sentences"}
    manifest, names = folders.describe(job, sources), [command.name]
    names = list(_PARTS) if command.name == "all" else names
    with folders.claimed(command.out, command.name, manifest) as folder:
        bench = Bench(model, prompts, command.seed)
        outcome = runner.run(LoopedSuite(), names, bench, folder, manifest)
    files.announce(folder, outcome.report)
    return int(outcome.failed)


def _rows(command: HrmFlags, model: llm_jax.Decoder) -> list[PromptRow]:
    """Returns the file's prompts, or its pairs' clean ones, or else indirect-object sentences."""
    limit = command.limit or (_QUICK if command.quick else None)
    rows: list[Any]
    if command.data:
        rows = read_either(command.data, limit)
    else:

        def is_one_token(word: str) -> bool:
            return len(model.vocabulary.tokenizer.encode(word, add_special_tokens=False)) == 1

        drawn = sentences.draw(limit or _USUAL, "held out", command.seed, is_one_token)
        rows = [sentence.pair("abc") for sentence in drawn]
    if rows[0].answer is None:
        raise InputError(f"The studies score each prompt's answer, and {command.data} has none.")
    return [
        PromptRow(x.clean, x.answer, x.foil) if isinstance(x, llm_jax.Pair) else x for x in rows
    ]
