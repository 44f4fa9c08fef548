"""Real processes: signals, eight devices, and two hosts on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import convert
import interventions as iv
from benchmarks.shapes import SHAPES
from convert import weights
from experiments.cli import main
from tests.support import DATA

pytestmark = pytest.mark.slow
SPEC = """
limit = 11
steps = 4
lanes = 1
records = [{ site = "z_H_exit", step = 0, position = [1, 40] }, { site = "z_L", step = 1 }]
conditions = [{ edit = "mean", site = "z_H", step = "each" }]
"""
# Slow enough to be stopped half way. A shell has its background jobs ignore Ctrl-C.
DAWDLING = """
import signal, time
from interventions.store import journal
signal.signal(signal.SIGINT, signal.default_int_handler)
add = journal.Journal.add
journal.Journal.add = lambda *arguments: (time.sleep(0.1), add(*arguments))
sys.exit(main())
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    (folder / "spec.toml").write_text(SPEC)
    assert main(["sweep", str(folder / "spec.toml"), "--out", str(folder / "whole")]) == 0
    return folder


@pytest.fixture
def start(home, monkeypatch):
    """Starts the command, or a script, with some CPU devices. It ends whatever is left running."""
    monkeypatch.chdir(home)
    with contextlib.ExitStack() as stack:

        def begin(*arguments, devices, script="sys.exit(main())", **variables):
            settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
            settings["JAX_COMPILATION_CACHE_DIR"] = str(home / "compiled")
            script = f"import sys\nfrom experiments.cli import main\n{script}"
            child = subprocess.Popen(
                [sys.executable, "-c", script, *map(str, arguments)],
                env=os.environ | settings | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            stack.enter_context(child)
            stack.callback(child.kill)
            return child

        yield begin


@pytest.fixture
def pair(start):
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("Gloo would listen outside the loopback interface.")

    def begin(*arguments, **options):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            cluster = ["--coordinator", "{}:{}".format(*free.getsockname()), "--processes", 2]
        return [start(*arguments, *cluster, "--process", n, **options) for n in (0, 1)]

    return begin


def ends(child, code=0):
    printed, _ = child.communicate(timeout=400)
    assert child.returncode == code, printed
    return printed


def await_rows(child, folder):
    """Waits until the child has committed two more chunks."""
    count = len(list(Path(folder).glob("chunks/0*")))
    while len(list(Path(folder).glob("chunks/0*"))) < count + 2:
        assert child.poll() is None, child.communicate()[0]
        time.sleep(0.01)


def assert_agree(folder):
    ours, whole = iv.open_results(folder), iv.open_results("whole")
    for name in ("z_H_exit", "z_L"):
        np.testing.assert_allclose(ours[name], whole[name], atol=1e-4)
    np.testing.assert_array_equal(ours.hamming, whole.hamming)


def test_sigterm_and_ctrl_c_keep_what_is_finished(start):
    for number, word in [(signal.SIGTERM, "terminated"), (signal.SIGINT, "interrupted")]:
        child = start("sweep", "spec.toml", "--out", "stopped", devices=1, script=DAWDLING)
        await_rows(child, "stopped")
        child.send_signal(signal.SIGSTOP)
        assert main(["sweep", "spec.toml", "--out", "stopped"]) == 2
        child.send_signal(number)
        child.send_signal(signal.SIGCONT)
        printed = ends(child, 128 + number)
        assert f"scanlens: {word}. Run the same command again" in printed
        assert "Traceback" not in printed
    assert 0 < iv.open_results("stopped").done.mean() < 1
    assert main(["sweep", "spec.toml", "--out", "stopped"]) == 0
    xr.testing.assert_equal(iv.open_results("stopped"), iv.open_results("whole"))
    assert Path("stopped/results.csv").read_text() == Path("whole/results.csv").read_text()
    manifest = json.loads(Path("stopped/manifest.json").read_text())
    assert [run["devices"] for run in manifest["other_environments"]] == ["1 x cpu"]


ON_EIGHT = """
import jax, numpy as np, convert, llm_jax, interventions as iv
from tests import decoders

def grid(count, mesh):
    model = convert.load(sys.argv[1], mesh=mesh, devices=jax.devices()[:count])
    prompts = llm_jax.encode(model, decoders.random_ids(5, 7, 3, 6, 4), answer=[[3]] * 5)
    edit = iv.resample("z", layer=iv.each, head=iv.each, position=-1)
    result = iv.sweep(model, prompts, edit, devices=jax.devices()[:count])
    assert result.mesh == mesh
    return result.log_prob

one = grid(1, "1x1")
for count, mesh in [(3, "3x1"), (8, "8x1"), (8, "2x4")]:
    np.testing.assert_allclose(grid(count, mesh), one, atol=2e-5)
for name in sys.argv[2:]:
    assert not main(["sweep", name, "--dry-run", "--mesh", "1x8", "--device-memory", "32"])
"""


def test_1_3_and_8_devices_agree_and_the_largest_models_fit_on_8(start, gemma_folder, monkeypatch):
    parameters = {"Gemma-3-27B": 27.0, "Llama-3.1-70B": 70.6}
    pair = {"clean": [5] * 20, "corrupt": [6] * 20, "answer": [1], "foil": [2]}
    Path("pairs.jsonl").write_text(json.dumps(pair))
    for name in parameters:
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps(SHAPES[name]))
        grid = 'conditions = [{edit = "patch", site = "z", layer = "each", head = "each"}]'
        Path(f"{name}.toml").write_text(f'model = "{name}"\ndata = "pairs.jsonl"\n{grid}')
    monkeypatch.setenv("PYTHONPATH", str(DATA.parents[1]))
    specs = [f"{name}.toml" for name in parameters]
    printed = ends(start(gemma_folder, *specs, devices=8, script=ON_EIGHT))
    lines = [line.split() for line in printed.splitlines() if line.startswith("Memory per device")]
    for words, billions in zip(lines, parameters.values(), strict=True):
        # Two bytes for each weight, over eight devices.
        assert float(words[9]) == pytest.approx(billions * 2 / 8, abs=0.1)
        assert float(words[9]) < float(words[3]) < 32


def test_two_processes_agree_with_one_and_resume_when_one_dies(pair):
    first, second = pair(
        "sweep", "spec.toml", "--out", "two", "--mesh", "2x1", devices=1, script=DAWDLING
    )
    await_rows(first, "two")
    second.kill()
    assert "another has failed, so all stop. Run the same command again" in ends(first, 1)
    kept = iv.open_results("two").load()
    assert 0 < kept.done.mean() < 1
    # Now the one copy of the weights spans both processes.
    for child in pair("sweep", "spec.toml", "--out", "two", "--mesh", "1x2", devices=1):
        ends(child)
    assert_agree("two")


UNDER_SLURM = """
import jax, numpy as np, psutil, convert, interventions as iv
from hrm_jax import sudoku

iv.join_processes()
port = int(os.environ["JAX_COORDINATOR_PORT"])
listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
print("listens on", [ip.removeprefix("::ffff:") for ip, own in listening if own == port])
print("GPUs", jax.config.values["jax_cuda_visible_devices"])
print("cache", jax.config.values["jax_enable_compilation_cache"])
model, puzzles = convert.load("bundled", devices=jax.devices()), sudoku.read("bundled", limit=3)
result = iv.sweep(model, puzzles, steps=1, lanes=1, devices=jax.devices())
print("ran on", result.devices)
"""


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.usefixtures("pair")
def test_two_slurm_tasks_join_on_one_address_and_keep_only_a_shared_cache(start, shared, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        step = {"JAX_COORDINATOR_PORT": str(free.getsockname()[1]), "SLURM_JOB_ID": "7"}
    step |= {"SLURM_STEP_NODELIST": "localhost", "SLURM_NTASKS": "2", "SLURM_NODEID": "0"}
    step |= {"SLURM_STEP_TASKS_PER_NODE": "2", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    children = [
        start(
            devices=1,
            script=f"import os{UNDER_SLURM}",
            SLURM_PROCID=number,
            SLURM_LOCALID=number,
            JAX_COMPILATION_CACHE_DIR=str(tmp_path / ("both" if shared else number)),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
            **step,
        )
        for number in "01"
    ]
    first, second = (set(ends(child).splitlines()) for child in children)
    assert first >= {"listens on ['127.0.0.1']", "GPUs 0,1", f"cache {shared}", "ran on 2 x cpu"}
    assert second >= {"listens on []", "GPUs 2,3", f"cache {shared}", "ran on 2 x cpu"}
    assert any("do not share" in line for line in first) != shared
    assert any(tmp_path.glob("*/jit*")) == shared
    assert not any(tmp_path.glob("*/.shared*"))


def test_two_processes_train_like_one(pair):
    command = ["train", str(DATA / "format-1" / "tiny.toml"), "--out"]
    assert main([*command, "one"]) == main([*command, "both", "--until", "2"]) == 0
    for child in pair(*command, "both", devices=1):
        assert "Resuming from both/step_2" in ends(child)
    pd.testing.assert_frame_equal(
        pd.read_csv("both/log.csv"), pd.read_csv("one/log.csv"), rtol=1e-4
    )
    ours, theirs = (weights.flatten(convert.load(name)) for name in ("both", "one"))
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-4)
