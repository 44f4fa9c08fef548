"""`scanlens patch`: from its flags to a grid and its files."""

import dataclasses
import hashlib
import json
from typing import Any

import jax
import pandas as pd
import xarray as xr

import analysis
import interventions as iv
import llm_jax
from experiments.cli import arguments, cluster, flags, loading, preloading, terminal
from experiments.commands import patch_report
from experiments.output import files, folders
from llm_jax.named_positions import Named

_NOT_THE_JOB = ("model", "data", "limit", "out", "mesh", "coordinator", "processes", "process")
# These enter the job only if they are set, so that folders from before they existed still resume.
_IF_SET = ("ids", "bos", "skip_unaligned")
_BY_HEAD_OR_EXPERT = ("q", "k", "v", "z", "pattern", "router", "expert_weights", "expert_out")
_METHODS: dict[str, Any] = {
    "exact": llm_jax.patch,
    "attribution": llm_jax.attribution_patch,
    "path": llm_jax.path_patch,
}


def run(command: arguments.Patch) -> None:
    """Loads, checks the output folder, patches, writes the files and prints the summary."""
    where, method = _selectors(command), _method(command)
    fields = flags.fields(command.fields)
    columns = list(dict.fromkeys(Named.split(selector).name for selector in command.named))
    pairs = llm_jax.read_pairs(
        command.data, command.limit, fields=fields, ids=command.ids, positions=columns
    )
    cluster.join(command)
    with terminal.spinner("Loading"), preloading.report_libraries():
        model = loading.decoder("patch", command.model, command.dtype, command.mesh)
        fingerprint = loading.fingerprint(model)
    site = command.site or ("z" if command.method == "path" else "resid_pre")
    if "head" in where and site in model.sites and "kv_head" in model.sites[site].axes:
        where["kv_head"] = where.pop("head")

    given = {k: v for k, v in dataclasses.asdict(command).items() if v not in (None, ())}
    data = [pairs, [dict(pair.fields) for pair in pairs]] if columns else pairs
    job = {
        "command": "patch",
        **fingerprint,
        "data_sha256": hashlib.sha256(json.dumps(data).encode()).hexdigest(),
        "examples": len(pairs),
        **{k: v for k, v in given.items() if k not in _NOT_THE_JOB and (v or k not in _IF_SET)},
        "site": site,
    }
    manifest = folders.describe(job, {"model": command.model, "data": str(command.data)})
    where |= {"direction": command.direction, "chat": command.chat, "mid_word": command.mid_word}
    where |= {"bos": command.bos, "skip_unaligned": command.skip_unaligned}
    where |= method | {"seed": command.seed, "devices": jax.devices()}
    where |= {} if command.method == "path" else {"site": site}
    with folders.claimed(command.out, "patch", manifest) as folder:
        with terminal.progress_bar(f"Patching {len(pairs):,} pairs") as progress:
            result = _METHODS[command.method](model, pairs, progress=progress, out=folder, **where)

        def publish() -> None:
            summary = analysis.summarise(result)
            report = patch_report.report(result, summary, pairs)
            files.publish(folder, manifest, result, _rows(result), summary, report)

        cluster.hosts().decide(publish)


def _selectors(command: arguments.Patch) -> dict[str, Any]:
    where: dict[str, Any] = {
        axis: "all" if chosen == "all" else iv.each(None if chosen == "each" else chosen)
        for axis, chosen in flags.selections(command).items()
    }
    if command.last is not None:
        where["position"] = iv.each(range(-command.last, 0))
    if command.holding:
        where["position"] = iv.each(
            [llm_jax.holding(t, command.occurrence) for t in command.holding]
        )
    if command.named:
        where["position"] = iv.each(list(command.named))
    if str(command.site).rpartition(".")[2] in _BY_HEAD_OR_EXPERT or command.method == "path":
        # One position for a grid of heads is a choice, not a third dimension.
        values: Any = getattr(where.get("position"), "values", None) or []
        where |= {"position": values[0]} if len(values) == 1 else {}
    return where


def _method(command: arguments.Patch) -> dict[str, Any]:
    """Returns the arguments that only one method takes."""
    if command.method == "path":
        return flags.receiver(command.receiver) | {"through_mlps": command.through_mlps}
    return {"integrate": command.integrate} if command.integrate else {}


def _rows(result: xr.Dataset) -> pd.DataFrame:
    """Returns the table, with positions counted from 0 however they were selected."""
    rows = files.with_file_rows(iv.table(result), result)
    index = rows.pop("token_index")
    position = rows.position.where(index.isin([-1, ""]), index)
    if not position.equals(rows.position):
        rows.insert(rows.columns.get_loc("token") + 1, "selector", rows.position)
    return rows.assign(position=position)
