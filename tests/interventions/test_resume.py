"""A sweep with an output folder loses nothing, repeats nothing, and is never taken for another."""

import errno
import functools
import itertools
import json
import math
import multiprocessing
import os
import shutil
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import interventions as iv
from interventions.running.rows import worker
from interventions.store import chunks, journal, streams
from tests.support import Stop, stop_after, toy, toy_by_hand, toy_metrics, toy_sweep

EDITS = [iv.zero("h", step=iv.each), iv.resample("pre", layer=iv.each), iv.noise("h"), iv.mean("h")]
# Tiled until a row is large enough to be streamed.
WIDE = iv.record("h_exit", name="wide", fn=functools.partial(jnp.tile, reps=16))
sweep = functools.partial(toy_sweep, EDITS, examples=21, record=WIDE)


@pytest.fixture(scope="module")
def whole():
    return sweep()


@pytest.fixture(autouse=True)
def every_chunk_is_committed(monkeypatch):
    monkeypatch.setattr(journal, "_SHORTEST_WAIT", 0)
    monkeypatch.setattr(journal, "_SHARE_OF_THE_RUN", 0)


@pytest.fixture
def launched(monkeypatch):
    """Grows by the (example, condition) of each edited row that is sent to a device."""
    rows, lanes_of = [], worker.lanes_of

    def spy(job, examples, conditions):
        rows.extend(
            zip(examples[conditions >= 0].tolist(), conditions[conditions >= 0], strict=True)
        )
        return lanes_of(job, examples, conditions)

    monkeypatch.setattr(worker, "lanes_of", spy)
    return rows


def interrupted(folder, after, **options):
    with pytest.raises(Stop):
        sweep(out=folder, progress=stop_after(after), **options)
    return iv.open_results(folder)


def unfinished(partial):
    return sorted(map(tuple, np.argwhere(~partial.done.values).tolist()))


@pytest.mark.parametrize("after", [1, 4, 11, 19])
def test_a_resumed_sweep_runs_just_what_was_left(after, whole, launched, tmp_path):
    partial = interrupted(tmp_path, after)
    done = partial.done
    assert done.any() == (after > 1)
    xr.testing.assert_equal(partial.y.drop_vars("done"), whole.y.where(done.variable))
    assert len(iv.table(partial)) == 21 + done.sum()
    launched.clear()
    xr.testing.assert_identical(sweep(out=tmp_path), whole)
    assert sorted(launched) == unfinished(partial)
    launched.clear()
    xr.testing.assert_identical(sweep(out=tmp_path), iv.open_results(tmp_path))
    assert not launched


def killable(folder, started):
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_compilation_cache_dir", str(folder.with_name("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    journal._SHORTEST_WAIT = journal._SHARE_OF_THE_RUN = 0
    toy_sweep(EDITS[0], examples=1000, record=WIDE, out=folder, progress=lambda *_: started.set())


@pytest.mark.slow
def test_twenty_kills_at_random_moments_lose_nothing(tmp_path):
    context, rng, folder = (
        multiprocessing.get_context("forkserver"),
        np.random.default_rng(0),
        tmp_path / "out",
    )
    context.set_forkserver_preload(["interventions", "zarr", "hrm_jax.training.losses", "pytest"])
    kept, counts = {}, []
    for _ in range(20):
        child = context.Process(target=killable, args=(folder, started := context.Event()))
        child.start()
        assert started.wait(120)
        time.sleep(rng.uniform(0, 0.08))
        os.kill(child.pid, signal.SIGKILL)
        child.join()
        files = {path: path.read_bytes() for path in folder.glob("chunks/0*")}
        assert files.items() >= kept.items()
        kept = files
        counts.append(len(kept))
    assert counts[-1] > counts[0]
    same = functools.partial(toy_sweep, EDITS[0], examples=1000, record=WIDE)
    xr.testing.assert_identical(same(out=folder), same())
    rows = [chunk.piece for chunk in chunks.ChunkFolder.found_in(folder).read()]
    assert sum((piece.columns >= 0).sum() for piece in rows) == 5000


@pytest.mark.parametrize("harm", ["cut", "flip", "empty", "delete"])
@pytest.mark.filterwarnings("ignore:.*damaged")
def test_damaged_chunks_and_records_are_computed_again(harm, whole, launched, tmp_path):
    sweep(out=tmp_path)
    lost = list(chunks.ChunkFolder.found_in(tmp_path).read())[3].piece
    for path in (
        tmp_path / "chunks/000004.safetensors",
        tmp_path / "records.zarr/wide/c.20.8.0.0.0",
    ):
        content = path.read_bytes()
        flipped = content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]
        path.write_bytes({"cut": content[:-1], "flip": flipped}.get(harm, b""))
        if harm == "delete":
            path.unlink()
    launched.clear()
    xr.testing.assert_identical(sweep(out=tmp_path), whole)
    edited = lost.only(lost.columns >= 0)
    assert set(zip(*edited[:2], strict=True)) | {(20, 8)} <= set(launched)
    assert len(launched) <= 2 * 8
    xr.testing.assert_identical(iv.open_results(tmp_path), whole)


def test_a_full_disk_stops_the_sweep_and_loses_nothing(whole, tmp_path, monkeypatch):
    def fsync(file):
        if (tmp_path / "chunks/000006.safetensors").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match=r"No space.*safetensors"):
            sweep(out=tmp_path)
    assert iv.open_results(tmp_path).done.any()
    assert not list(tmp_path.rglob(".partial*"))
    xr.testing.assert_identical(sweep(out=tmp_path), whole)


def scaled(gain):
    return iv.apply("h", lambda x: gain * x, step=2)


def offset(by):
    return lambda output, example, unedited: {"y": (output + by).sum()}


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"model": toy(seed=1)[0]}, "weights"),
        ({"data": toy(3)[1][::-1]}, "data"),
        ({"edits": scaled(np.full(4, 3.0))}, "edits"),
        ({"edits": iv.apply("h", lambda x: np.full(4, 2.0) * x, step=3)}, "edits"),
        ({"metrics": offset(np.arange(1.0, 5))}, "metrics"),
        ({"record": iv.record("h", step=0)}, "records"),
        ({"seed": 1}, "seed"),
        ({"precision": "high"}, "precision"),
        ({"shard": (1, 2)}, "shard"),
    ],
)
def test_another_sweep_is_refused_by_the_field_that_differs(change, field, tmp_path):
    def run(**changes):
        given = {"model": toy()[0], "data": toy(3)[1], "edits": scaled(np.full(4, 2.0))}
        return iv.sweep(**given | {"metrics": OFFSET} | changes, out=tmp_path, lanes=1)

    first = run(edits=SCALED)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(iv.InputError, match=rf"it differs in {field}\. "):
        run(**change)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    # The same functions, written again, are the same sweep.
    xr.testing.assert_identical(run(metrics=offset(np.arange(4.0))), first)


SCALED, OFFSET = scaled(np.full(4, 2.0)), offset(np.arange(4.0))


def test_a_second_run_is_kept_out_while_results_can_be_read(tmp_path):
    seen = []

    def second():
        with pytest.raises(iv.InputError, match="Another run is writing"):
            sweep(out=tmp_path)
        seen.append(iv.open_results(tmp_path).done.mean().item())

    def progress(done, total):
        if done > total / 2 and not seen:
            (thread := threading.Thread(target=second)).start()
            thread.join()

    sweep(out=tmp_path, progress=progress)
    assert 0.3 < seen[0] < 0.7


@pytest.mark.filterwarnings("ignore:.*round differently")
def test_a_sweep_goes_on_with_other_devices_and_says_so(whole, tmp_path):
    interrupted(tmp_path, 14)
    result = sweep(out=tmp_path, lanes=3, devices=jax.devices()[:3])
    xr.testing.assert_allclose(result, whole, atol=2e-4)
    assert (result.devices, result.earlier) == ("3 x cpu", '["2 lanes on 4 x cpu"]')


def test_no_effect_is_measured_against_a_baseline_that_rounded_differently(tmp_path, monkeypatch):
    null = functools.partial(toy_sweep, iv.add("h", np.zeros(4), step=iv.each), examples=16)
    with pytest.raises(Stop):
        null(out=tmp_path, progress=stop_after(9))
    run_chunk = worker.run_chunk

    def on_another_machine(*arguments):
        trace, scores = run_chunk(*arguments)
        return trace, jax.tree.map(lambda x: x * 1.000001 if x.dtype.kind == "f" else x, scores)

    on_another_machine.eval_shape = run_chunk.eval_shape
    first = null()
    monkeypatch.setattr(worker, "run_chunk", on_another_machine)
    with pytest.warns(UserWarning, match="16 rows are computed again"):
        result = null(out=tmp_path)
    assert (result.y == result.baseline_y).all()
    # The first block was finished, and is kept.
    assert (result.y == first.y).all(result.y.dims[1:]).values.tolist() == [True] * 8 + [False] * 8
    xr.testing.assert_identical(iv.open_results(tmp_path), result)


@pytest.mark.parametrize("count", [2, 5, 4])
def test_merged_shards_are_the_whole_sweep(count, launched, tmp_path):
    # Three examples are too few for four shards, which then share out the conditions.
    run = functools.partial(sweep, examples=3 if count == 4 else 21)
    folders = [tmp_path / str(number) for number in range(count)]
    for number, folder in enumerate(folders):
        run(out=folder, shard=(number, count))
    assert len(launched) == len(set(launched))
    xr.testing.assert_identical(iv.merge(folders[::-1], tmp_path / "all"), run())
    launched.clear()
    xr.testing.assert_identical(run(out=tmp_path / "all"), iv.open_results(tmp_path / "all"))
    assert not launched


def test_a_merge_refuses_gaps_overlaps_and_strangers(tmp_path):
    for name, options in {"a": (0, 2), "b": (1, 2), "third": (1, 3)}.items():
        sweep(out=tmp_path / name, shard=options)
    sweep(out=tmp_path / "stranger", shard=(1, 2), seed=1)
    interrupted(tmp_path / "begun", 3, shard=(1, 2))
    for names, message in {
        "a": "gap.*Not given: shard 1/2",
        "a begun": "gap.*has not finished",
        "a b b": "overlap",
        "a third b": "overlap: 27 rows",
        "a stranger": "differ in .*seed",
        "a nowhere": "holds no sweep",
    }.items():
        with pytest.raises(iv.InputError, match=message):
            iv.merge([tmp_path / name for name in names.split()], tmp_path / "all")
    assert not (tmp_path / "all").exists()


@pytest.mark.filterwarnings("ignore:.*round differently")
def test_chunks_shrink_when_a_device_runs_out_of_memory(whole, tmp_path, monkeypatch):
    run_chunk, calls = worker.run_chunk, []

    def cramped(program, shared, span, lanes, *rest):
        calls.append(len(lanes.index))
        if len(calls) > 6 and calls[-1] > room:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory.")
        return run_chunk(program, shared, span, lanes, *rest)

    cramped.eval_shape, room = run_chunk.eval_shape, 8
    monkeypatch.setattr(worker, "run_chunk", cramped)
    with pytest.warns(UserWarning, match="smaller chunks"):
        interrupted(tmp_path, 9, lanes=4)
    calls.clear()
    result = sweep(out=tmp_path, lanes=4)
    assert (set(calls), result.lanes) == ({8}, 2)
    xr.testing.assert_allclose(result, whole, atol=2e-4)
    room = 0
    with pytest.raises(iv.InputError, match="smallest chunks"), pytest.warns(UserWarning):
        sweep(lanes=4)


def test_records_stream_to_zarr_and_are_read_only_where_indexed(tmp_path):
    sweep(out=tmp_path)
    stored = xr.open_zarr(tmp_path / "records.zarr", chunks=None, consolidated=False)
    exits = toy_by_hand(toy(21)[1][20])[1]["h_exit", 4, None]
    np.testing.assert_allclose(
        stored.baseline_wide.sel(example=20, at_step=4), np.tile(exits, 16), atol=2e-4
    )
    (tmp_path / "records.zarr/wide/c.0.0.0.0.0").write_bytes(b"damaged")
    wide = iv.open_results(tmp_path).wide
    assert np.isfinite(wide[1:]).all()
    with pytest.raises(ValueError, match="checksum"):
        wide[0].load()


def test_a_row_is_one_file_and_the_estimate_of_disk_holds(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_SHORTEST_WAIT", 30)
    result = sweep(out=tmp_path)
    rows = list((tmp_path / "records.zarr/wide").rglob("c*"))
    assert len(rows) == result.moved.size
    assert all(path.is_file() for path in rows)
    cost = iv.estimate(
        *toy(21), EDITS, metrics=toy_metrics, record=WIDE, out=tmp_path, compile=False
    )
    # In blocks of 4 kB, whatever this disk has.
    used = sum(max(math.ceil(path.stat().st_size / 4096), 1) * 4096 for path in tmp_path.rglob("*"))
    assert cost.disk == pytest.approx(used, rel=0.05)


def test_rows_are_written_checked_and_merged_several_at_a_time(tmp_path, monkeypatch):
    def in_company(method):
        calls, together = itertools.count(), threading.Barrier(4, timeout=20)

        def wait_for_others(*arguments):
            if next(calls) < together.parties:
                together.wait()
            return method(*arguments)

        return wait_for_others

    read, write = streams.Streams._read_row, streams.Streams._write_row
    monkeypatch.setattr(streams.Streams, "_write_row", in_company(write))
    sweep(out=tmp_path / "a", examples=8)
    for work in (
        lambda: sweep(out=tmp_path / "a", examples=8),
        lambda: iv.merge([tmp_path / "a"], tmp_path / "b"),
    ):
        monkeypatch.setattr(streams.Streams, "_read_row", in_company(read))
        work()


def test_records_with_a_folder_for_each_axis_still_resume_and_merge(whole, tmp_path):
    """That is how version 0.1.0 stored them."""
    interrupted(tmp_path / "old", 6, shard=(0, 2))
    for array in (tmp_path / "old/records.zarr").glob("*wide"):
        description = json.loads((array / "zarr.json").read_text())
        description["chunk_key_encoding"]["configuration"]["separator"] = "/"
        (array / "zarr.json").write_text(json.dumps(description))
        for row in list(array.glob("c.*")):
            os.renames(row, array.joinpath(*row.name.split(".")))
    for number, name in enumerate(["old", "new"]):
        sweep(out=tmp_path / name, shard=(number, 2))
    assert not list((tmp_path / "old").rglob("wide/c.*"))
    xr.testing.assert_identical(
        iv.merge([tmp_path / "old", tmp_path / "new"], tmp_path / "all"), whole
    )


def test_sweeps_that_cannot_fit_are_refused_before_they_are_planned(tmp_path, monkeypatch):
    monkeypatch.setattr("interventions.planning.job.plan", planning_nothing(iv.planning.job.plan))
    grid = iv.noise("h", scale=iv.each(range(1000)), sample=iv.each(range(900)))
    with pytest.raises(iv.InputError, match="results would take"):
        toy_sweep(grid, examples=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 10**9))
    with pytest.raises(iv.InputError, match=r"would write .* 1\.00 GB free"):
        toy_sweep(grid, examples=2, record=WIDE, out=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def planning_nothing(plan):
    def spy(grid, *arguments, **options):
        assert len(grid.conditions) == 1
        return plan(grid, *arguments, **options)

    return spy


def test_a_long_dimension_is_stored_with_its_labels(tmp_path, monkeypatch):
    monkeypatch.setattr("interventions.results.frame._MOST_IN_HEADER", 1)
    result = toy_sweep(EDITS, out=tmp_path)
    xr.testing.assert_identical(iv.open_results(tmp_path), result)


def test_attribution_resumes(tmp_path):
    def run(**options):
        edit = iv.zero(["h", "pre"], step=iv.each)
        return iv.attribute(*toy(9), edit, objective=total, integrate=2, lanes=1, **options)

    with pytest.raises(Stop):
        run(out=tmp_path, progress=stop_after(30))
    assert 0 < iv.open_results(tmp_path).done.mean() < 1
    xr.testing.assert_identical(run(out=tmp_path), run())


def total(output, example):
    return output.sum()


def test_a_shelf_keeps_each_sweep_apart(launched, tmp_path):
    def run(seed):
        return iv.sweep(
            *toy(), EDITS, metrics=toy_metrics, seed=seed, out=iv.Shelf(tmp_path), lanes=2
        )

    first, second = run(0), run(1)
    launched.clear()
    assert run(0).identical(first)
    assert run(1).identical(second)
    assert not launched
    assert not first.equals(second)
