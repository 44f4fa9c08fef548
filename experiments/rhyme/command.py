"""`scanlens study rhyme`: runs the parts on a model, or scores and compares stored results."""

import dataclasses
import hashlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import xarray as xr

import convert
import llm_jax
from analysis.rhymes import Rule
from experiments.cli import arguments, loading, terminal
from experiments.output import files, folders
from experiments.output.report import Report
from experiments.rhyme import comparison, couplets, parts, synthetic
from experiments.rhyme.bench import DEFAULT, MOST_TOKENS, PAPER, QUICK, TEMPERATURE, Bench
from experiments.rhyme.parts import PARTS, SYNTHETIC
from experiments.rhyme.view import View
from experiments.study.cache import Workshop
from experiments.study.verdicts import CannotRunError, failure
from interventions import InputError, suggest


class Done(NamedTuple):
    """One model's results, its report, and whether any part failed."""

    view: View
    report: Report
    failed: bool = False


def run(command: arguments.Study) -> int:
    """Returns 1 if any part failed."""
    rule = Rule(paper=command.paper)
    if command.rescore:
        return _rescore(command.rescore, rule, command.out)
    if command.compare:
        return _compare_stored(command.compare, rule, command.out)
    with tempfile.TemporaryDirectory() as scratch:
        if command.model == "bundled":
            return _both_synthetic(command, rule, Path(scratch))
        bench = _bench(command, command.model, rule, Path(scratch))
        manifest = _describe(command, command.model, bench)
        with folders.claimed(command.out, "rhyme", manifest) as folder:
            done = _study(command.model, bench, folder, manifest)
    files.announce(folder, done.report)
    return int(done.failed)


def _rescore(source: Path, rule: Rule, out: Path | None) -> int:
    stored, view = _load(source, rule)
    job = stored["job"] | {"rule": dataclasses.asdict(rule), "rescored": True}
    manifest = folders.describe(job, stored["sources"])
    with folders.claimed(out, "rhyme-rescored", manifest) as folder:
        _write(folder, manifest, view, report := parts.gather(view, parts.part_reports(view)))
    files.announce(folder, report)
    return 0


def _compare_stored(sources: Sequence[Path], rule: Rule, out: Path | None) -> int:
    manifests, views = zip(*(_load(source, rule) for source in sources), strict=True)
    models = [view.model for view in views]
    job = {"compared_sha256": _digest([each["job"] for each in manifests])}
    manifest = _manifest(job, rule, ", ".join(models), "stored results")
    names = models if len(set(models)) == len(models) else map(str, sources)
    done = (Done(view, parts.gather(view, parts.part_reports(view))) for view in views)
    with folders.claimed(out, "rhyme-compared", manifest) as folder:
        return _compare(folder, manifest, dict(zip(names, done, strict=True)), whole=False)


def _both_synthetic(command: arguments.Study, rule: Rule, scratch: Path) -> int:
    benches = {name: _bench(command, name, rule, scratch) for name in SYNTHETIC}
    own = {name: _describe(command, name, bench) for name, bench in benches.items()}
    job = {"compared_sha256": _digest([each["job"] for each in own.values()])}
    data = own["synthetic:direct"]["sources"]["data"]
    manifest = _manifest(job, rule, "two synthetic decoders", data)
    with folders.claimed(command.out, "rhyme", manifest) as folder:
        done = {}
        for name, bench in benches.items():
            with folders.claimed(folder / SYNTHETIC[name], name, own[name], anywhere=True) as part:
                done[name] = _study(name, bench, part, own[name])
        return _compare(folder, manifest, done, whole=True)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _bench(command: arguments.Study, source: str, rule: Rule, scratch: Path) -> Bench:
    protocol = QUICK if command.quick else PAPER if command.paper else DEFAULT
    if command.samples is not None:
        protocol = dataclasses.replace(protocol, samples=command.samples)

    def most(size: int | None) -> int | None:
        return min((n for n in (size, command.limit) if n is not None), default=None)

    lines = couplets.read_lines(command.data, most(protocol.lines))
    pairs = couplets.read_pairs(command.pairs, most(protocol.pairs))
    passages = couplets.read_passages(command.text, most(protocol.passages))
    if source.startswith("synthetic") and source not in SYNTHETIC and not Path(source).exists():
        raise InputError(f"There is no model {source}. {suggest(source, SYNTHETIC)}")
    with terminal.spinner("Loading"):
        route = SYNTHETIC.get(source)
        model = convert.load(
            synthetic.write(scratch / route, route) if route else source,
            dtype=command.dtype,
            mesh=command.mesh,
        )
    if not isinstance(model, llm_jax.Decoder):
        raise InputError(
            f"The rhyme study needs a decoder, such as GPT-2, and {source} is not one."
        )
    return Bench(model, lines, pairs, passages, protocol, rule, command.seed)


def _manifest(job: Mapping[str, Any], rule: Rule, model: str, data: str) -> dict[str, Any]:
    return folders.describe(
        {"command": "rhyme", **job, "rule": dataclasses.asdict(rule)},
        {"model": model, "data": data},
    )


def _describe(command: arguments.Study, source: str, bench: Bench) -> dict[str, Any]:
    job = {
        **loading.fingerprint(bench.model),
        "data_sha256": _digest([bench.lines, bench.given, bench.passages]),
        "examples": {
            "lines": len(bench.lines),
            "pairs": len(bench.given),
            "passages": len(bench.passages),
        },
        "parts": [name for name in PARTS if name in ("baseline", *(command.part or PARTS))],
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
    sources = {"lines": command.data, "pairs": command.pairs, "passages": command.text}
    named = ", ".join(f"{path or 'model-written'} {kind}" for kind, path in sources.items())
    return _manifest(job, bench.rule, source, named)


def _study(source: str, bench: Bench, folder: Path, manifest: Mapping[str, Any]) -> Done:
    """Runs each part, and writes all that there is so far after each."""
    bench.workshop = Workshop(folder)
    faults = [
        (pair.clean.where, pair.clean.text, pair.corrupt.word, fault)
        for pair, fault in zip(bench.given, bench.faults, strict=True)
    ]
    pairs = (
        pd.DataFrame(faults, columns=["place", "line", "target", "fault"])
        .rename_axis("pair")
        .to_xarray()
    )
    view, reports, failed = View(source, {}, bench.rule), dict[str, Report](), False
    # The folder holds this very job, so what it has is kept and not run again.
    if (folder / "results.nc").exists():
        view.stored |= _load(folder, bench.rule)[1].stored
    for name in manifest["job"]["parts"]:
        terminal.say(f"{source}: {name}")
        try:
            if PARTS[name].dataset not in view.stored:
                view.stored |= PARTS[name].run(bench) | {"pairs": pairs}
            reports[name] = PARTS[name].report(view)
        # Unless it is the disk that failed, the other parts are worth having.
        except Exception as error:
            if name == "baseline" or isinstance(error, OSError):
                raise
            failed |= not isinstance(error, CannotRunError)
            reports[name] = Report(name.capitalize(), [failure(error)], pd.DataFrame(), [])
        _write(folder, manifest, view, report := parts.gather(view, reports))
    return Done(view, report, failed)


def _write(folder: Path, manifest: Mapping[str, Any], view: View, report: Report) -> None:
    files.write_results(folder, view.stored, *view.tables(), {})
    files.write_report(folder, manifest, report)


def _load(folder: Path, rule: Rule) -> tuple[dict[str, Any], View]:
    try:
        manifest = json.loads((folder / folders.MANIFEST).read_bytes())
        job, version = manifest["job"], manifest["format_version"]
        groups = xr.open_groups(folder / "results.nc", engine="h5netcdf")
        stored = {name.strip("/") or "baseline": group.load() for name, group in groups.items()}
        for group in groups.values():
            group.close()
        view = View(manifest["sources"]["model"], stored, rule)
        whole = job["command"] == "rhyme" and "pairs" in stored
    except (OSError, ValueError, KeyError, TypeError):
        whole = False
    if not whole:
        raise InputError(
            f"{folder} does not hold one model's results of the rhyme study, or they are damaged."
        )
    if version != folders.FORMAT_VERSION:
        raise InputError(f"{folder} has format version {version}. Upgrade scanlens.")
    return manifest, view


def _compare(
    folder: Path, manifest: Mapping[str, Any], done: Mapping[str, Done], *, whole: bool
) -> int:
    """Writes the comparison. With `whole`, each model's own report follows on the same page."""
    section, numbers = comparison.compare({name: each.view for name, each in done.items()})
    findings, pages = [], {}
    for name, each in done.items():
        own = [
            *each.report.findings,
            *(r.findings[0] for n, r in each.report.parts.items() if n in ("patching", "circuits")),
        ]
        findings.append(f"{name}. {' '.join(own)}")
        for part, report in each.report.parts.items() if whole else ():
            pages[f"{name}-{part}"] = dataclasses.replace(report, title=f"{name}: {report.title}")
    sections = [
        section,
        *(
            dataclasses.replace(s, heading=f"{name}: {s.heading}")
            for name, each in done.items()
            for s in each.report.sections
        ),
    ]
    notes = parts.notes(next(iter(done.values())).view.rule)
    report = Report(
        "Where the rhyme is planned", findings, pd.DataFrame(), sections, None, notes, pages
    )
    with files.staged(folder) as scratch:
        files.as_text(numbers).to_csv(scratch / "summary.csv", index=False, float_format="%.8g")
    files.write_report(folder, manifest, report)
    files.announce(folder, report)
    return int(any(each.failed for each in done.values()))
