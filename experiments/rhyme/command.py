"""`scanlens study rhyme`: runs the parts on a model, or scores and compares stored results."""

import dataclasses
import hashlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import convert
from analysis.rhymes import Rule
from convert import sources
from experiments.cli import loading, terminal
from experiments.output import files, folders
from experiments.output.folders import Manifest
from experiments.rhyme import comparison, cost, couplets, stored, synthetic
from experiments.rhyme.bench import MOST_TOKENS, TEMPERATURE, Bench
from experiments.rhyme.flags import RhymeFlags
from experiments.rhyme.protocol import FULL, PAPER, QUICK, STANDARD
from experiments.rhyme.suite import RhymeSuite
from experiments.study import runner
from interventions import InputError, suggest


def run(command: RhymeFlags) -> int:
    """Returns 1 if any part failed."""
    rule = Rule(paper=command.paper)
    if command.rescore:
        return _rescore(command.rescore, rule, command.out)
    if command.compare:
        return _compare_stored(command.compare, rule, command.out)
    with tempfile.TemporaryDirectory() as scratch:
        if command.dry_run:
            for name in synthetic.MODELS if command.model == "bundled" else [command.model]:
                cost.show(_bench(command, name, rule, Path(scratch)), _parts(command), name)
            return 0
        if command.model == "bundled":
            return _both_synthetic(command, rule, Path(scratch))
        bench = _bench(command, command.model, rule, Path(scratch))
        manifest = _describe(command, command.model, bench)
        with folders.claimed(command.out, "rhyme", manifest) as folder:
            outcome = _run_parts(RhymeSuite(command.model, rule), bench, folder, manifest)
    files.announce(folder, outcome.report)
    return int(outcome.failed)


def _run_parts(suite: RhymeSuite, bench: Bench, folder: Path, manifest: Manifest) -> runner.Outcome:
    parts = manifest["job"]["parts"]
    # The folder holds this very job, so what it has is kept and not run again.
    return runner.run(suite, parts, bench, folder, manifest, stored.to_resume(folder))


def _rescore(source: Path, rule: Rule, out: Path | None) -> int:
    found = stored.load(source)
    job = found.manifest["job"] | {"rule": dataclasses.asdict(rule), "rescored": True}
    manifest = folders.describe(job, found.manifest["sources"])
    suite = RhymeSuite(found.model, rule)
    with folders.claimed(out, "rhyme-rescored", manifest) as folder:
        parts = suite.stored_in(found.datasets)
        outcome = runner.run(suite, parts, None, folder, manifest, found.datasets)
    files.announce(folder, outcome.report)
    return int(outcome.failed)


def _compare_stored(places: Sequence[Path], rule: Rule, out: Path | None) -> int:
    found = [stored.load(place) for place in places]
    models = [own.model for own in found]
    job = {"compared_sha256": _digest([own.manifest["job"] for own in found])}
    manifest = _manifest(job, rule, ", ".join(models), "stored results")
    names = models if len(set(models)) == len(models) else map(str, places)
    with folders.claimed(out, "rhyme-compared", manifest) as folder:
        views, reports = {}, {}
        for name, own in zip(names, found, strict=True):
            suite = RhymeSuite(own.model, rule)
            views[name] = suite.view(own.datasets)
            reports[name] = runner.report_again(suite, own.datasets)
        _publish(folder, manifest, comparison.report(views, reports, with_parts=False))
    return 0


def _both_synthetic(command: RhymeFlags, rule: Rule, scratch: Path) -> int:
    benches = {name: _bench(command, name, rule, scratch) for name in synthetic.MODELS}
    manifests = {name: _describe(command, name, bench) for name, bench in benches.items()}
    job = {"compared_sha256": _digest([own["job"] for own in manifests.values()])}
    data = manifests["synthetic:direct"]["sources"]["data"]
    manifest = _manifest(job, rule, "two synthetic decoders", data)
    with folders.claimed(command.out, "rhyme", manifest) as folder:
        views, reports, failed = {}, {}, False
        for name, route in synthetic.MODELS.items():
            terminal.say(name)
            suite = RhymeSuite(name, rule)
            with folders.claimed(folder / route, name, manifests[name], anywhere=True) as own:
                outcome = _run_parts(suite, benches[name], own, manifests[name])
            views[name], reports[name] = suite.view(outcome.datasets), outcome.report
            failed |= outcome.failed
        _publish(folder, manifest, comparison.report(views, reports, with_parts=True))
    return int(failed)


def _publish(folder: Path, manifest: Manifest, compared: comparison.Comparison) -> None:
    with files.staged(folder) as scratch:
        files.write_summary(scratch / "summary.csv", compared.numbers)
    files.write_report(folder, manifest, compared.report)
    files.announce(folder, compared.report)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _bench(command: RhymeFlags, source: str, rule: Rule, scratch: Path) -> Bench:
    asked = {QUICK: command.quick, PAPER: command.paper, FULL: command.full}
    protocol = next((size for size, is_asked in asked.items() if is_asked), STANDARD)
    if command.samples is not None:
        protocol = dataclasses.replace(protocol, samples=command.samples)

    def most(size: int | None) -> int | None:
        return min((n for n in (size, command.limit) if n is not None), default=None)

    lines = couplets.read_lines(command.data, most(protocol.lines))
    pairs = couplets.read_pairs(command.pairs, most(protocol.pairs))
    passages = couplets.read_passages(command.text, most(protocol.passages))
    if (
        source.startswith("synthetic")
        and source not in synthetic.MODELS
        and not Path(source).exists()
    ):
        raise InputError(f"There is no model {source}. {suggest(source, synthetic.MODELS)}")
    route = synthetic.MODELS.get(source)
    place = synthetic.write(scratch / route, route) if route else source
    if not sources.holds_decoder(checkpoint := sources.locate(place, weights=False)):
        raise InputError(
            f"The rhyme study needs a decoder, such as GPT-2, and {source} is not one."
        )
    loading.use_cores_for_decoders([checkpoint], command.mesh)
    with terminal.spinner("Loading"):
        read = convert.outline if command.dry_run else convert.load
        model: Any = read(place, dtype=command.dtype, mesh=command.mesh)
    loading.require_plain("study rhyme", source, model)
    return Bench(model, lines, pairs, passages, protocol, rule, command.seed)


def _manifest(job: Mapping[str, Any], rule: Rule, model: str, data: str) -> dict[str, Any]:
    return folders.describe(
        {"command": "rhyme", **job, "rule": dataclasses.asdict(rule)},
        {"model": model, "data": data},
    )


def _parts(command: RhymeFlags) -> list[str]:
    known = RhymeSuite.studies
    return [name for name in known if name in ("baseline", *(command.part or known))]


def _describe(command: RhymeFlags, source: str, bench: Bench) -> dict[str, Any]:
    job = {
        **loading.fingerprint(bench.model),
        "data_sha256": _digest([bench.lines, bench.given, bench.passages]),
        "examples": {
            "lines": len(bench.lines),
            "pairs": len(bench.given),
            "passages": len(bench.passages),
        },
        "parts": _parts(command),
        "protocol": bench.protocol.name,
        "sampling": {
            "samples": bench.protocol.samples,
            "temperature": TEMPERATURE,
            "most_tokens": MOST_TOKENS,
            "top_k": "off",
            "top_p": "off",
        },
        "dtype": command.dtype,
        "seed": command.seed,
    }
    paths = {"lines": command.data, "pairs": command.pairs, "passages": command.text}
    named = ", ".join(f"{path or 'model-written'} {kind}" for kind, path in paths.items())
    return _manifest(job, bench.rule, source, named)
