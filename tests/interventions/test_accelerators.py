"""What the engine does differently on an accelerator, run here on the CPU."""

import functools
import itertools
import logging
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import convert
import interventions as iv
import llm_jax
from interventions import attention
from interventions.devices import budget, cards, host_memory, meshes, sizing
from interventions.planning import job
from interventions.running.rows import worker
from tests import decoders
from tests.support import toy

CPU = jax.devices()[:2]


def metrics(output, example, unedited, *reference):
    moved = {f"from_{n}": abs(output - x).max() for n, x in enumerate((unedited, *reference))}
    return {"total": output.sum(), **moved}


@pytest.fixture
def as_accelerator(monkeypatch):
    """Calling it makes later sweeps plan as they would on a GPU."""

    def budget_of_gpu(on_cpu, *rest):
        return sizing.DeviceBudget(False, *rest)

    return lambda: monkeypatch.setattr(job, "DeviceBudget", budget_of_gpu)


EDITS = [
    iv.freeze("h_update", step=1),
    iv.freeze("h", step=0),
    iv.mean("pre", step=3),
    iv.resample("h", step=2),
    iv.patch("h_exit", under=iv.zero("pre", step=1), step=2),
    iv.zero("out", position=1),
    iv.patch("pre", donor=toy(3)[1], step=1),
]


@pytest.mark.parametrize(
    "options",
    [
        {"record": ["pre", "out"], "reference": np.ones((3, 3, 4), np.float32)},
        {"by_step": True, "halt": True, "baseline": iv.zero("pre", step=2, position=0)},
    ],
    ids=["records", "by step"],
)
def test_steps_chosen_by_the_host_give_the_results_of_one_program(
    options, as_accelerator, compilations
):
    run = functools.partial(iv.sweep, *toy(3), EDITS, metrics=metrics, lanes=2, devices=CPU)
    expected = run(**options)
    as_accelerator()
    compilations.clear()
    found = run(**options)
    xr.testing.assert_allclose(found, expected, atol=1e-5)
    # The last edit changes nothing.
    assert (found.from_0.isel(condition=-1) == 0).all()
    assert compilations.count("jit(run_step)") == 1
    assert "jit(run_chunk)" not in compilations


def test_the_calls_that_are_modelled_are_those_that_run(as_accelerator, monkeypatch):
    as_accelerator()
    edits, runners, ran = [iv.zero("h", step=iv.each), iv.mean("pre", step=3)], [], []
    launch = worker.Runner.launch
    monkeypatch.setattr(worker.Runner, "launch", lambda *x: runners.append(x[0]) or launch(*x))
    names = ("begin_chunk", "run_step", "end_chunk")
    with monkeypatch.context() as patch:
        for name in names:
            program = getattr(worker, name)
            patch.setattr(worker, name, lambda *x, n=name, f=program: ran.append(n) or f(*x))
        iv.sweep(*toy(7), edits, metrics=metrics, lanes=2, devices=CPU)
    assert [call.times for call in runners[0].calls()] == list(map(ran.count, names))


def test_a_small_job_is_not_mostly_padding_on_an_accelerator():
    def lanes(examples, edit=None, **options):
        options |= {"metrics": metrics, "devices": CPU, "compile": False}
        return iv.estimate(*toy(examples), edit, **options).lanes

    gpu, each_step = {"memory": 10**9}, iv.zero("h", step=iv.each)
    assert [lanes(count, **gpu) for count in (1, 64, 65, 600)] == [1, 32, 64, 256]
    assert lanes(6, each_step, **gpu) == lanes(6, each_step, shard=(1, 3), **gpu) == 16
    assert lanes(1, lanes=256, **gpu) == 256
    assert lanes(1) == lanes(600)


def test_fused_attention_equals_plain_unless_the_pattern_is_tapped(
    trained, puzzles, tmp_path, monkeypatch
):
    """XLA's kernel stands in for cuDNN's, which needs a GPU. The call to it is the same."""
    model = convert.load(decoders.write_checkpoint(tmp_path, "gemma3"))
    prompts = llm_jax.encode(model, decoders.random_ids(5, 7, 6), answer=[[3]] * 3)
    runs = {
        "packed": lambda: iv.sweep(model, prompts, iv.resample("z", layer=iv.each, position=-1)),
        "hrm": lambda: iv.sweep(trained, puzzles[:1], record="logits", steps=1, lanes=1),
        "tapped": lambda: iv.sweep(model, prompts, record="pattern", lanes=1),
    }
    plain, fused, calls = {name: run() for name, run in runs.items()}, attention.fused, []
    monkeypatch.setattr(attention, "kernel_for", lambda *_, masked: attention.Kernel("xla", masked))
    monkeypatch.setattr(attention, "fused", lambda *given: calls.append(1) or fused(*given))
    for name, run in runs.items():
        calls.clear()
        xr.testing.assert_allclose(run(), plain[name], atol=1e-4)
        assert bool(calls) == (name != "tapped")


def test_fused_attention_takes_any_mix_of_mapped_and_shared_arguments():
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(2, 3, n, 2, 8)).astype(np.float32) for n in (4, 5, 5))
    visible = (rng.random((2, 3, 4, 5)) < 0.5) | (np.arange(5) == 0)
    k, visible = k[:, 0], visible[0]
    scores = np.where(visible[:, None], np.einsum("abqhc,akhc->abhqk", q, k) / 2, -np.inf)
    pattern = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)

    def one(q, k, v, visible):
        return attention.fused("xla", q, k, v, 0.5, visible)

    mapped = jax.vmap(jax.vmap(one, (0, None, 1, 0)), (0, 0, 0, None))
    found = jax.jit(mapped)(q, k, v.swapaxes(1, 2), visible)
    np.testing.assert_allclose(found, np.einsum("abhqk,abkhc->abqhc", pattern, v), atol=1e-5)


@pytest.mark.parametrize(("masked", "channels"), [(False, 64), (True, 64), (True, 256)])
def test_cudnn_is_called_once_for_all_lanes_with_one_mask_for_all_heads(
    masked, channels, monkeypatch
):
    """Lowers JAX's real wrapper for a GPU. Only its questions to the card are answered for it."""
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91001)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda version: float(version) <= 9)
    q, k = (jax.ShapeDtypeStruct((3, n, h, channels), jnp.bfloat16) for n, h in ((2, 4), (16, 2)))
    visible = jax.ShapeDtypeStruct((3, 2, 16), bool) if masked else None
    traced = attention._mapped.trace("cudnn", q, k, k, visible)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    (call,) = (line for line in text.splitlines() if "custom_call" in line and "fmha" in line)
    operands = [f"3x2x4x{channels}", *[f"3x16x2x{channels}"] * 2, *["3x1x2x16"] * masked]
    assert "({})".format(", ".join(f"tensor<{shape}xbf16>" for shape in operands)) in call


def test_a_kernel_is_tried_on_the_device_before_it_is_used():
    assert not attention.fault_of(attention.Kernel("xla", masked=True), CPU[0], np.float32)
    assert attention.fault_of(attention.Kernel("cudnn", masked=False), CPU[0], "bfloat16")


def test_a_card_keeps_the_kinds_of_fused_attention_that_work_on_it(monkeypatch):
    def kernel(capability, fails, masked):
        client = types.SimpleNamespace(runtime_type="pjrt")
        card = types.SimpleNamespace(platform="gpu", compute_capability=capability, client=client)
        monkeypatch.setattr(attention, "fault_of", lambda kernel, *_: "no" * fails(kernel))
        mesh = types.SimpleNamespace(local_devices=[card], shape={})
        return attention.kernel_for(mesh, "bfloat16", masked=masked)

    assert kernel("9.0", lambda k: k.masked, False).widest == 256
    assert kernel("9.0", lambda k: k.widest > 128, True).widest == 128
    assert kernel("8.6", lambda k: False, True).widest == 128
    with pytest.warns(UserWarning, match="Fused attention is not used"):
        assert kernel("9.0", lambda k: k.masked, True) is None
    for channels, visible in itertools.product((12, 64, 256), (None, np.ones(1))):
        suits = attention.Kernel("cudnn", masked=False).suits(np.ones(channels), visible)
        assert suits == (channels == 64 and visible is None)


def test_a_device_that_reports_no_memory_is_still_used():
    def memory(kind, stats):
        client = types.SimpleNamespace(runtime_type="pjrt")
        fields = {"platform": "gpu", "process_index": 0, "device_kind": kind, "client": client}
        return sizing.memory_of([types.SimpleNamespace(memory_stats=lambda: stats, **fields)])

    h100 = cards.CARDS["h100"]
    assert memory(h100.kind, {"bytes_limit": 5}) == 5
    assert memory(h100.kind, None) == h100.memory
    assert memory("another", {}) > h100.memory


def test_jax_gets_three_quarters_of_a_card_unless_told_otherwise(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)
    monkeypatch.delenv("XLA_CLIENT_MEM_FRACTION", raising=False)
    assert cards.usable_memory(80e9) == 60e9
    weights = {"w": jax.ShapeDtypeStruct((65 * 10**9,), np.int8)}
    with pytest.raises(iv.InputError, match="XLA_CLIENT_MEM_FRACTION"):
        meshes.split(weights, {}, None, CPU[:1], cards.usable_memory(80e9))
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", ".9")
    assert cards.usable_memory(80e9) == 72e9
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "90%")
    with pytest.raises(iv.InputError, match="share such as"):
        cards.usable_memory(80e9)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/\n", {"memory.max": 4000}),
        (
            "0::/slurm/job/step\n",
            {"slurm/job/step/memory.max": "max", "slurm/job/memory.max": 4000},
        ),
        ("5:cpu:/\n4:memory:/docker/a:b\n", {"memory/memory.limit_in_bytes": 4000}),
    ],
    ids=["container", "slurm", "version 1"],
)
def test_a_limit_on_the_process_counts_as_the_host_memory(membership, files, tmp_path, monkeypatch):
    assert host_memory.cgroup_limits(tmp_path) == []
    files = {f"sys/fs/cgroup/{name}": f"{limit}\n" for name, limit in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    limits = host_memory.cgroup_limits(tmp_path)
    monkeypatch.setattr(host_memory, "cgroup_limits", lambda root: limits)
    assert sizing.memory_of(CPU) == 2000
    with pytest.raises(iv.InputError, match="this process may use"):
        budget.require_memory(4001)


@pytest.mark.parametrize("driver", [False, True])
def test_the_cuda_plugin_counts_only_where_there_is_a_card(driver, monkeypatch, caplog):
    monkeypatch.setattr(cards, "_plugins", lambda: ["jax_plugins.xla_cuda12"])
    monkeypatch.setattr(cards, "_has_driver", lambda: driver)
    assert cards.may_find_accelerator() == driver
    for plugin in ("xla_cuda12", "xla_rocm7"):
        logger = logging.getLogger("jax._src.xla_bridge")
        logger.error("Exception when calling %s.initialize()", f"jax_plugins.{plugin}")
    assert "xla_rocm7" in caplog.text
    assert ("xla_cuda12" in caplog.text) == driver


def test_compiling_for_a_card_says_what_it_lacks(monkeypatch):
    def refusal(**options):
        with pytest.raises(iv.InputError) as caught:
            iv.estimate(*toy(), metrics=metrics, **options)
        return str(caught.value)

    assert "Did you mean 'h100'" in refusal(device="H10")
    assert "from 1 to" in refusal(device="h100", count=0)
    assert "needs their kind" in refusal(count=2)
    assert "not both" in refusal(device="h100", devices=CPU)
    monkeypatch.setattr(cards, "_plugins", list)
    assert "scanlens[h100]" in refusal(device="h100", count=7)
    monkeypatch.setattr(cards, "_plugins", lambda: ["jax_plugins.xla_cuda12"])
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0.1" if "cuda" in name else "2")
    assert "jax-cuda12-pjrt is version 0.1 and jaxlib is 2" in refusal(device="h100", count=7)


def test_a_model_that_is_loaded_on_some_devices_runs_on_those(llama_folder):
    last = jax.devices()[3:]
    model = convert.load(llama_folder, devices=last)
    assert all(weight.devices() == set(last) for weight in jax.tree.leaves(model))
    mesh = meshes.mesh_for(model, None)
    assert (list(mesh.devices), mesh.axis_names) == (last, (meshes.LANE,))
