"""`scanlens circuit`: from its flags to the edges' scores, their circuits and its files."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

import analysis
import interventions as iv
import llm_jax
from experiments.cli import arguments, flags, loading, preloading, terminal
from experiments.commands import circuit_report
from experiments.output import files, folders
from interventions.extend import with_faithfulness
from llm_jax import scoring
from llm_jax.alignment import Paired, pair_up
from llm_jax.edges.rows import require_same_lengths
from llm_jax.encoder import Encoder

_NOT_THE_JOB = ("model", "data", "test", "limit", "out", "mesh", "draw")
_OBJECTIVES = {"logit-diff": scoring.logit_diff, "log-prob": scoring.log_prob, "kl": "kl"}


class Pairs(NamedTuple):
    """Clean prompts and their corrupt partners."""

    clean: llm_jax.Prompts
    corrupt: llm_jax.Prompts

    def at(self, examples: np.ndarray) -> "Pairs":
        """Returns some of them."""
        return Pairs(self.clean[examples], self.corrupt[examples])


def run(command: arguments.Circuit) -> None:
    """Loads, checks the output folder, scores, evaluates, writes the files and prints a summary."""
    read = functools.partial(
        llm_jax.read_pairs, fields=flags.fields(command.fields), ids=command.ids
    )
    given = {"data": read(command.data, command.limit)}
    given |= {"test": read(command.test, command.limit)} if command.test else {}
    with terminal.spinner("Loading"), preloading.report_libraries():
        model = loading.decoder("circuit", command.model, command.dtype, command.mesh)
        fingerprint = loading.fingerprint(model)
    paired = {name: _encoded(model, pairs, command) for name, pairs in given.items()}
    if command.metric == "logit-diff" and not all(x.run.metrics.foil for x in paired.values()):
        raise iv.InputError("--metric logit-diff needs a foil for each pair.")
    if len({own.run.metrics for own in paired.values()}) > 1:
        raise iv.InputError("The pairs of --data and of --test must both have foils, or neither.")
    if command.test and (shared := _overlap(paired["data"], paired["test"], command.ablation)):
        raise iv.InputError(
            f"{shared:,} of the pairs of --test are also in --data, as they are or with clean and "
            "corrupt swapped. A circuit looks better on pairs that chose it. Remove them, or leave "
            "out --test: faithfulness.csv has that figure too, as in_sample_faithfulness."
        )

    options = dataclasses.asdict(command)
    job = {"command": "circuit", **fingerprint, "examples": len(given["data"])}
    job |= {
        f"{n}_sha256": hashlib.sha256(json.dumps(x).encode()).hexdigest() for n, x in given.items()
    }
    job |= {name: x for name, x in options.items() if name not in _NOT_THE_JOB and x is not None}
    manifest = folders.describe(job, {"model": command.model, "data": str(command.data)})
    with folders.claimed(command.out, "circuit", manifest) as folder:
        work = _Work(model, command, folder)
        scores, curve, in_sample = work.run(*(Pairs(x.run, x.donor) for x in paired.values()))
        scores = paired["data"].labelled(scores)
        curve = paired.get("test", paired["data"]).labelled(curve)
        by_size = _by_size(curve, in_sample)
        _write(folder, scores, curve, by_size)
        report = circuit_report.report(scores, curve, by_size, command.draw)
        files.write_report(folder, manifest, report)
    files.announce(folder, report)


def _encoded(model: llm_jax.Decoder, pairs: Sequence[llm_jax.Pair], command: Any) -> Paired:
    encoder = Encoder(model, command.chat, command.mid_word, command.bos)
    paired = pair_up(encoder, pairs, "noise", command.skip_unaligned)
    if command.ablation == "patch":
        # Refused here, so that the pairs are numbered as in the file and not as in a half of it.
        require_same_lengths(*(np.array(list(map(len, x.ids))) for x in (paired.run, paired.donor)))
    return paired


@dataclasses.dataclass(frozen=True)
class _Work:
    """One command's calls of the engine."""

    model: llm_jax.Decoder
    command: arguments.Circuit
    folder: Path

    def run(self, pairs: Pairs, test: Pairs | None = None) -> tuple[xr.Dataset, ...]:
        """Returns the scores over all the pairs, the curve on held-out ones, and that on the same.

        Without test pairs, each half's circuits are run on the other half.
        """
        halves = (
            [np.arange(len(pairs.clean))]
            if test
            else _halves(pairs, self.command.ablation, self.command.seed)
        )
        parts = self._scores([pairs.at(half) for half in halves], halves)
        scores = _merged(parts, halves)
        alone: dict[str, Any] = {"signed": False, "random": 0, "in_sample": True}
        if test:
            curve = self._curve(test, scores)
        elif len(halves) == 1:
            curve = self._curve(pairs, scores, in_sample=True)
        else:
            swapped = zip(halves, reversed(parts), strict=True)
            curves = [self._curve(pairs.at(half), other) for half, other in swapped]
            curve = with_faithfulness(_in_order(curves, halves)).assign_attrs(halves=1)
        return scores, curve, self._curve(pairs, scores, **alone)

    def _scores(self, parts: list[Pairs], halves: list[np.ndarray]) -> list[xr.Dataset]:
        command, options = self.command, dict[str, Any]()
        method = "eap-ig" if command.top else command.method
        if method == "mask":
            given = {"aim": command.aim, "updates": command.updates, "seed": command.seed}
            options["recipe"] = iv.MaskRecipe(**{n: x for n, x in given.items() if x is not None})  # type: ignore[arg-type]
        found = [
            self._score(own, method=method, integrate=command.integrate, **options) for own in parts
        ]
        if not command.top:
            return found
        estimated = _merged(found, halves)
        top = iv.Circuit.top(self.model, estimated, min(command.top, estimated.sizes["edge"]))
        for scores, own in zip(found, parts, strict=True):
            scores.score[top.kept] = self._score(own, method="exact", edges=top).score.values
            scores.coords["exact"] = "edge", top.kept
        return found

    def _score(self, pairs: Pairs, **options: Any) -> xr.Dataset:
        with terminal.progress_bar(f"Scoring edges on {len(pairs.clean):,} pairs") as progress:
            options |= {"progress": progress, **self._shared}
            return iv.score_edges(self.model, pairs.clean, pairs.corrupt, **options)

    def _curve(self, pairs: Pairs, scores: xr.Dataset, **options: Any) -> xr.Dataset:
        options = {
            "random": self.command.random,
            "seed": self.command.seed,
            **self._shared,
            **options,
        }
        with terminal.progress_bar(f"Running circuits on {len(pairs.clean):,} pairs") as progress:
            return iv.faithfulness(self.model, *pairs, scores, progress=progress, **options)

    @property
    def _shared(self) -> dict[str, Any]:
        objective = _OBJECTIVES.get(self.command.metric or "")
        return {"objective": objective, "ablation": self.command.ablation, "out": self.folder}


def _keys(clean: llm_jax.Prompts, corrupt: llm_jax.Prompts, ablation: str) -> list[frozenset[Any]]:
    """Returns what each pair shares with its copies and its mirror image. A mean has no partner."""
    partners = corrupt if ablation == "patch" else clean
    return list(map(frozenset, zip(clean.ids, partners.ids, strict=True)))


def _overlap(data: Paired, test: Paired, ablation: str) -> int:
    """Counts the test pairs that are among the data."""
    seen = set(_keys(data.run, data.donor, ablation))
    return sum(key in seen for key in _keys(test.run, test.donor, ablation))


def _halves(pairs: Pairs, ablation: str, seed: int) -> list[np.ndarray]:
    """Splits pairs at random, keeping each with its copies and its mirror image, if that can be."""
    numbers: dict[frozenset[Any], int] = {}
    keys = _keys(*pairs, ablation)
    kind = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
    if len(numbers) == 1:
        return [np.arange(len(kind))]
    in_first = analysis.held_out(len(numbers), share=0.5, seed=seed)[kind]
    return [np.flatnonzero(in_first), np.flatnonzero(~in_first)]


def _in_order(parts: Sequence[xr.Dataset], halves: Sequence[np.ndarray]) -> xr.Dataset:
    """Joins the halves' examples. What has no example axis is the first half's."""
    numbered = [part.assign_coords(example=half) for part, half in zip(parts, halves, strict=True)]
    options: Any = {"data_vars": "minimal", "coords": "minimal", "compat": "override"}
    return xr.concat(numbered, "example", join="exact", **options).sortby("example")


def _merged(parts: Sequence[xr.Dataset], halves: Sequence[np.ndarray]) -> xr.Dataset:
    """Returns the scores over all the pairs."""
    mean = np.average([part.score for part in parts], axis=0, weights=list(map(len, halves)))
    return _in_order(parts, halves).assign(score=("edge", mean.astype(np.float32)))


def _by_size(curve: xr.Dataset, in_sample: xr.Dataset) -> pd.DataFrame:
    """Returns `faithfulness.csv`."""
    rows = analysis.summarise_circuits(curve)
    rows["ranking"] = rows.ranking.str.partition(" ")[0]

    def column(ranking: str, metric: str, figure: str = "mean") -> pd.Series:
        own = rows[(rows.ranking == ranking) & (rows.metric == metric)]
        return own.groupby("share")[figure].mean()

    columns = {
        "edges": curve.edges.to_series(),
        "faithfulness": column("absolute", "faithfulness"),
        "low": column("absolute", "faithfulness", "low"),
        "high": column("absolute", "faithfulness", "high"),
    }
    if curve.attrs["objective"] != "kl":
        columns[curve.attrs["objective"]] = column("absolute", "objective")
    columns["kl"] = column("absolute", "kl")
    for ranking in ("signed", "random"):
        columns |= {f"{ranking}_{name}": column(ranking, name) for name in ("faithfulness", "kl")}
    columns["in_sample_faithfulness"] = in_sample.faithfulness.isel(ranking=0).to_series()
    table = pd.DataFrame(columns)
    return table.assign(share=table.index, held_out=int(not curve.seen)).reset_index(drop=True)


def _write(folder: Path, scores: xr.Dataset, curve: xr.Dataset, by_size: pd.DataFrame) -> None:
    by_example = curve[["objective", "kl", "full", "empty"]].drop_vars("row", errors="ignore")
    rows = by_example.to_dataframe(["ranking", "share", "example"]).reset_index()
    rows = rows[["example", "ranking", "share", "edges", *by_example.data_vars]]
    parts = {"": curve, "scores": scores}
    summary = analysis.summarise_circuits(curve)
    files.write_results(folder, parts, files.with_file_rows(rows, curve), summary, {})
    names = [name for name in ("sender", "receiver", "score", "exact") if name in scores]
    edges = pd.DataFrame({name: scores[name].values for name in names})
    edges = edges.iloc[np.argsort(-abs(edges.score.to_numpy()), kind="stable")]
    with files.staged(folder) as scratch:
        files.write_summary(scratch / "edges.csv", edges.astype(dict.fromkeys(names[3:], int)))
        files.write_summary(scratch / "faithfulness.csv", by_size)
