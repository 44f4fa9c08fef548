"""Runs a sweep file, plans it, or joins its shards."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax
import xarray as xr
from rich.filesize import decimal

import analysis
import interventions as iv
import llm_jax
from convert.sources import holds_decoder, locate
from experiments.cli import arguments, cluster, flags, loading, terminal
from experiments.commands.sweep import report
from experiments.commands.sweep.models import Several, Single, Target
from experiments.commands.sweep.spec import Spec
from experiments.output import files, folders
from hrm_jax.grids import Grids
from interventions.extend import CHUNKS, MODELS, Estimate, budget, cards, meshes, tables
from llm_jax import alignment

_FLAGS = ("model", "data", "limit", "seed", "dtype", "mesh", "out", "fields")
_SWITCHES = ("ids", "bos", "mid_word", "skip_unaligned")


def run(command: arguments.Sweep) -> None:
    """Checks the whole sweep against an outline of the model, and only then loads its weights."""
    spec, shard = _read(command), flags.shard(command.shard)
    memory = cards.usable_memory(command.device_memory * 1e9) if command.device_memory else None
    if memory or command.device:
        cluster.simulate(spec.mesh)
    if is_reasoner := loading.is_reasoner(next(iter(spec.models().values()))):
        iv.use_cpu_cores()
    elif not command.coordinator:
        found = (locate(source, weights=False) for source in spec.models().values())
        loading.use_cores_for_decoders(filter(holds_decoder, found), spec.mesh)
    cluster.join(command)
    out = Path(spec.out) if spec.out else None
    if command.shard:
        out = (out or Path("runs", command.spec.stem)) / "shard-{}-of-{}".format(*shard)
    place = out or Path("runs", command.spec.stem)
    with terminal.spinner("Checking"):
        target, where = Target(jax.devices(), memory), dict[str, Any](memory=memory)
        if command.device:
            target, where = _virtual(command, spec, is_reasoner)
        models = (Several if spec.several else Single)(spec, command.spec, target)
        given, job, pairs = models.inputs
        given |= {"shard": shard, "devices": jax.devices()}
        if command.dry_run or not is_reasoner:
            how: dict[str, Any] = {"out": place, "compile": command.dry_run, **where}
            cost = iv.estimate(models.outline, **given | how)
    if command.dry_run:
        _show(cost, place, is_planned=bool(memory or command.device))
        return
    if not is_reasoner:
        _require_room(cost, place)
    model, identity = models.load()
    job = {"command": "sweep", **identity, **job}
    job |= {"shard": "{}/{}".format(*shard)} if command.shard else {}
    sources = {**models.sources(), "data": spec.data, "spec": str(command.spec)}
    manifest = folders.describe(job, sources | ({"pairs": pairs} if pairs else {}))
    with folders.claimed(out, command.spec.stem, manifest) as folder:
        with terminal.progress_bar(f"Running {job['examples']:,} examples") as progress:
            result = iv.sweep(model, out=folder, progress=progress, **given)
        if command.shard:
            terminal.say(
                f"Shard {job['shard']} is done. When all are: scanlens merge {folder.parent}"
            )
        else:
            cluster.hosts().decide(lambda: _publish(folder, manifest, result, models.examples))


def merge(command: arguments.Merge) -> None:
    """Writes the folder that the whole sweep would have."""
    shards = [s for given in command.shards for s in sorted(given.glob(folders.SHARDS)) or [given]]
    manifests = []
    for shard in shards:
        if "shard" not in (found := folders.stored(shard) or {"job": {}})["job"]:
            raise iv.InputError(f"{shard} holds no shard of a sweep. Make them with sweep --shard.")
        del found["job"]["shard"]
        manifests.append(found)
        if differing := folders.differences(*({"job": m["job"]} for m in (manifests[0], found))):
            raise iv.InputError(
                f"{shard} and {shards[0]} are of two sweeps: they differ in {differing}."
            )
    parents = {shard.parent for shard in shards}
    out = command.out or (
        shards[0].parent if len(parents) == 1 and shards[0].match(folders.SHARDS) else None
    )
    manifest = {
        name: manifests[0][name] for name in ("format_version", "job", "sources", "environment")
    }
    for found in manifests:
        folders.note_environments(manifest, found)
        # A shard from an earlier version does not say which prompt ran.
        manifest["sources"] = found["sources"] | manifest["sources"]
    with folders.claimed(out, "merged", manifest) as folder:
        with terminal.spinner(f"Merging {len(shards)} shards"):
            result = iv.merge(shards, folder)
        _publish(folder, manifest, result)


def _read(command: arguments.Sweep) -> Spec:
    spec = Spec.read(command.spec).beside(command.spec)
    given = {name: x for name, x in dataclasses.asdict(command).items() if name in _FLAGS}
    given = {n: str(x) if isinstance(x, Path) else x for n, x in given.items() if x is not None}
    given |= {name: True for name in _SWITCHES if getattr(command, name)}
    return Spec.checked(spec.model_dump(exclude_unset=True) | given, "The command line")


def _virtual(
    command: arguments.Sweep, spec: Spec, is_reasoner: bool
) -> tuple[Target, dict[str, Any]]:
    """Returns where a model is outlined for --device, and the arguments of `estimate` for it."""
    name, in_mesh = str(command.device), math.prod(meshes.parse(spec.mesh or "1x1"))
    count = command.cards or in_mesh
    if spec.mesh and count != in_mesh:
        raise iv.InputError(f"The mesh {spec.mesh} has {in_mesh:,} devices, not {count:,}.")
    devices = iv.virtual_devices(name, count)
    # A reasoner's outline has real weights, which only real devices can hold.
    target = Target(jax.devices() if is_reasoner else devices, None)
    return target, {"device": name, "count": count, "devices": None}


def _require_room(cost: Estimate, folder: Path) -> None:
    budget.require_memory(cost.host_memory)
    # A sweep that has begun needs room only for what is left, which it finds out itself.
    if not any((folder / name).exists() for name in (CHUNKS, MODELS)):
        budget.require_disk(cost.disk, folder)


def _show(cost: Estimate, folder: Path, *, is_planned: bool) -> None:
    shown = {
        "Rows": f"{cost.rows:,} ({cost.examples:,} examples, {cost.conditions:,} conditions)",
        "FLOPs": f"{cost.flops:.2e}",
        "Mesh": "{}x{}".format(*cost.mesh) + f", {cost.lanes:,} lanes to a copy of the weights",
        "Memory per device": f"{decimal(cost.device_memory or 0)} of {decimal(cost.available)}, "
        f"with {decimal(cost.weights)} of weights",
        "Memory on the host": f"{decimal(cost.host_memory)} of results",
        "Disk": f"{decimal(cost.disk)} of chunks and records",
    }
    if bound := cost.time_bound:
        parts = {"matrix products": bound.products, "other memory traffic": bound.traffic}
        parts |= {"exchange between cards": bound.exchange} if bound.exchange else {}
        shown["Modelled time"] = f"at least {_seconds(bound.seconds)}, at the card's peak rates"
        shown |= {f"  {name}": _seconds(seconds) for name, seconds in parts.items()}
        shown["Waits on the host"] = f"{bound.waits:,}, whose time is not counted"
    width = max(map(len, shown)) + 2
    terminal.say("\n".join(f"{name + ':':{width}}{text}" for name, text in shown.items()))
    _require_room(cost, folder)
    if (cost.device_memory or 0) > cost.available:
        raise iv.InputError(
            "That does not fit a device. Lower lanes, or split the weights further."
            + (cards.MORE_MEMORY if is_planned else "")
        )
    terminal.say("The sweep is valid. Nothing was run or written.")


def _seconds(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:.3g} s"


def _publish(folder: Path, manifest: dict[str, Any], result: xr.Dataset, data: Any = None) -> None:
    """Writes the tables and the report. Streamed records stay where they are."""
    result = result.drop_vars([name for name, x in result.items() if "chunks" in x.encoding])
    if pairs := manifest["sources"].get("pairs"):
        result = alignment.labelled(result, **pairs)
    if "reference_logit_diff" in result or "reference_log_prob" in result:
        result = llm_jax.normalised(result)
    summary = analysis.summarise(result)
    if "model" in result.dims:
        # A model has no row for a condition that it lacks, such as a layer.
        summary = summary[summary.examples > 0]
    puzzles = data if isinstance(data, Grids) else None
    files.publish(
        folder,
        manifest,
        result,
        (files.with_file_rows(rows, result) for rows in tables(result)),
        summary,
        report.report(result, summary, puzzles, manifest["job"]),
    )
