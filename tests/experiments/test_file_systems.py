"""Every writer of folders works with the errors of a bucket mount, of Lustre and of Windows."""

import errno
import functools
import shutil
from pathlib import Path

import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
import xarray as xr

import convert
import interventions as iv
from convert import native, new_folders, weights
from experiments.cli import main
from experiments.output import folders
from tests import file_systems
from tests.support import DATA, toy, toy_metrics, toy_sweep

WIDE = iv.record("h_exit", name="wide", fn=functools.partial(jnp.tile, reps=16))
EDIT = iv.zero("h", step=iv.each)
MODEL = DATA / "hrm-trained"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def bucket(monkeypatch):
    file_systems.bucket(monkeypatch)


def states_before_each_renaming(monkeypatch, folder, work):
    """Returns copies of a folder as a kill would leave it at each step of `work`, and after it."""
    copies = []

    def copy(*_):
        if Path(folder).exists():
            copies.append(shutil.copytree(folder, Path(f"killed-{len(copies)}")))

    with monkeypatch.context() as patched:
        file_systems.before_renaming(patched, copy)
        work()
    copy()
    return copies


@pytest.mark.parametrize("system", [file_systems.bucket, file_systems.lustre])
def test_records_of_several_models_stream_and_merge(system, monkeypatch):
    system(monkeypatch)
    models, data = {seed: toy(seed=seed)[0] for seed in (0, 1)}, toy(2)[1]
    run = functools.partial(iv.sweep, models, data, EDIT, metrics=toy_metrics, record=WIDE, lanes=2)
    for number in (0, 1):
        run(out=f"shard{number}", shard=(number, 2))
    xr.testing.assert_equal(iv.merge(["shard0", "shard1"], "all"), run())


@pytest.mark.usefixtures("bucket")
def test_records_that_were_cut_off_as_they_were_made_are_no_group_and_resume(monkeypatch):
    run = functools.partial(toy_sweep, EDIT, examples=2, record=WIDE)

    def fail(_, target):
        if target.match("records.zarr/wide/zarr.json"):
            raise OSError(errno.EIO, "The connection was lost")

    with monkeypatch.context() as patched:
        file_systems.before_renaming(patched, fail)
        with pytest.raises(OSError, match="connection"):
            run(out="out")
    with pytest.raises(FileNotFoundError):
        xr.open_zarr("out/records.zarr", chunks=None, consolidated=False)
    xr.testing.assert_identical(run(out="out"), run())


@pytest.mark.usefixtures("bucket")
@pytest.mark.parametrize("to", ["orbax", "torch"])
@pytest.mark.parametrize("kind", ["trained", pytest.param("llama", marks=pytest.mark.slow)])
def test_a_checkpoint_loads_only_once_it_is_whole(kind, to, request, monkeypatch):
    model = request.getfixturevalue(kind)
    *killed, whole = states_before_each_renaming(
        monkeypatch, "saved", lambda: convert.save(model, "saved", to=to)
    )
    assert len(killed) >= 3
    for folder in killed:
        with pytest.raises(iv.InputError):
            convert.load(folder)
        with pytest.raises(iv.InputError, match="never finished"):
            convert.save(model, folder, to=to)
    assert weights.digest(convert.load(whole)) == weights.digest(model)
    assert not list(Path().rglob(".partial*"))


@pytest.mark.usefixtures("bucket")
def test_a_save_that_fails_leaves_nothing(trained, monkeypatch):
    monkeypatch.setattr(shutil, "move", file_systems.failing(errno.ENOSPC))
    with pytest.raises(OSError, match="No space"):
        convert.save(trained, "saved", to="torch")
    assert not list(Path().iterdir())


def test_without_locks_orbax_writes_elsewhere(trained, tmp_path, monkeypatch):
    file_systems.lustre(monkeypatch)
    save = ocp.Checkpointer.save

    def save_with_locks(self, path, *arguments, **options):
        # TensorStore takes its locks in C++, where the injected error does not reach.
        assert not path.is_relative_to(tmp_path)
        save(self, path, *arguments, **options)

    monkeypatch.setattr(ocp.Checkpointer, "save", save_with_locks)
    convert.save(trained, "saved")
    assert weights.digest(convert.load("saved")) == weights.digest(trained)


def test_windows_fills_an_empty_folder_and_withdraws_a_claim(trained, monkeypatch):
    file_systems.windows(monkeypatch)
    Path("empty").mkdir()
    convert.save(trained, "empty", to="torch")
    assert weights.digest(convert.load("empty")) == weights.digest(trained)
    manifest = folders.describe({"command": "any"}, {})
    with pytest.raises(KeyError), folders.claimed(Path("runs/new"), "", manifest):
        raise KeyError
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("bucket")
def test_training_resumes_from_a_kill_during_a_save(monkeypatch):
    command = ["train", str(DATA / "format-1" / "tiny.toml"), "--out"]
    assert main([*command, "run", "--until", "2"]) == 0
    copies = states_before_each_renaming(monkeypatch, "run", lambda: main([*command, "run"]))
    cut = [run for run in copies if any(map(new_folders.is_unfinished, run.glob("step_*")))]
    last = max(Path("run").glob("step_*")).name
    for run in (cut[0], cut[-1]):
        # The killed process would be gone.
        for lease in run.glob(".lock-*"):
            lease.unlink()
        assert main([*command, str(run)]) == 0
        for part in ("weights", "training"):
            ours, whole = (native.read_part(folder / last, part) for folder in (run, Path("run")))
            assert weights.digest(ours) == weights.digest(whole)


@pytest.mark.slow
@pytest.mark.usefixtures("bucket")
def test_a_study_with_its_probes_and_a_merge_write_to_a_bucket():
    given = ["--model", str(MODEL), "--data", str(MODEL / "puzzles.csv")]
    assert main(["study", "probes", *given, "--limit", "8", "--steps", "2", "--out", "study"]) == 0
    assert list(Path("study").glob("*.safetensors"))
    Path("spec.toml").write_text(
        'limit = 2\nsteps = 2\nrecords = [{site = "z_H_exit"}]\n'
        'conditions = [{edit = "zero", site = "z_H"}]'
    )
    for shard in ("0/2", "1/2"):
        assert main(["sweep", "spec.toml", *given, "--out", "sweep", "--shard", shard]) == 0
    assert main(["merge", "sweep"]) == 0
    assert iv.open_results("sweep").z_H_exit.notnull().all()
