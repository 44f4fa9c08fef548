"""Every schedule compiles for an H100 and lowers for a TPU, on a machine that has neither."""

import dataclasses
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

import convert
import interventions as iv
import llm_jax
from convert import decoder_config
from experiments.cli import main
from interventions import attention
from interventions.circuits import kernels
from interventions.circuits.task import Task
from interventions.devices import cards, meshes, roofline
from interventions.planning import job
from interventions.running.generation import worker as generation
from interventions.running.gradients import worker as gradients
from interventions.running.packs import worker as packs
from interventions.running.program import BY_LANE, WHOLE
from interventions.running.rows import worker as rows
from tests import decoders
from tests.support import takes_strips

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
H100 = cards.CARDS["h100"]
IDS = decoders.random_ids(5, 7, 6)
HEADS = iv.resample("z", layer=iv.each, head=iv.each, position=-1)
# Each worker's programs, and how many places each has at which a GPU waits for the host.
WAITS = {
    rows: {"begin_chunk": 0, "run_step": 0, "end_chunk": 0, "run_chunk": 1},
    packs: {"run_pack": 2, "read_pack": 0},
    gradients: {"gate_gradients": 0},
    generation: {"prefill": 0, "decode": 3, "replay": 0},
}


@pytest.fixture(scope="module")
def h100():
    try:
        return iv.virtual_devices("h100", 8)
    except iv.InputError as error:
        if os.environ.get("SCANLENS_REQUIRE_H100"):
            raise
        pytest.skip(str(error))


def test_a_card_multiplies_large_weights_whole(h100):
    assert not takes_strips(h100, ["lane"])


def prompts(model):
    return llm_jax.encode(model, IDS, answer=[[3]] * 3, foil=[[4]] * 3)


@pytest.fixture(scope="module")
def called(tmp_path_factory, puzzles):
    """By schedule, each program that it calls on an accelerator, with its arguments."""
    folder = decoders.write_checkpoint(tmp_path_factory.mktemp("llama"))
    devices = jax.devices()
    whole = convert.load(folder, dtype="bfloat16", devices=devices[:1])
    split = convert.load(folder, dtype="bfloat16", mesh=(1, 2), devices=devices[:2])
    hrm, one = convert.load("bundled", dtype="bfloat16"), {"devices": devices[:1]}
    runs = {
        "rows": lambda: iv.sweep(hrm, puzzles[:2], iv.freeze("z_H", step=1), steps=3, **one),
        "halting": lambda: iv.sweep(hrm, puzzles[:2], steps=3, halt=True, **one),
        "packs": lambda: iv.sweep(whole, prompts(whole), HEADS, **one),
        "gradients": lambda: iv.attribute(whole, prompts(whole), HEADS, **one),
        "generation": lambda: llm_jax.generate(
            whole, IDS, iv.zero("z", layer=1), max_tokens=3, record="resid_post", **one
        ),
        "split": lambda: iv.sweep(split, prompts(split), HEADS),
    }
    found, calls = {}, {}

    def noting(name, program):
        def note(*arguments):
            calls[name] = program, arguments
            return jax.tree.map(lambda x: np.ones(x.shape, x.dtype), program.eval_shape(*arguments))

        note.eval_shape = program.eval_shape
        return note

    with pytest.MonkeyPatch.context() as patch:
        budget = job.DeviceBudget
        patch.setattr(job, "DeviceBudget", lambda on_cpu, *rest: budget(False, *rest))
        for worker, names in WAITS.items():
            for name in names:
                patch.setattr(worker, name, noting(name, getattr(worker, name)))
        for schedule, run in runs.items():
            calls = found[schedule] = {}
            run()
    assert {name for calls in found.values() for name in calls} == set().union(*WAITS.values())
    return found


def moved(arguments, mesh, kernel=None):
    """Returns a program's arguments as descriptions on another mesh."""

    def describe(x):
        if not isinstance(x, jax.Array | np.ndarray):
            return x
        spec = getattr(getattr(x, "sharding", None), "spec", PartitionSpec())
        if any(axis == meshes.MODEL and n % 8 for axis, n in zip(spec, x.shape, strict=False)):
            spec = PartitionSpec()
        return meshes.outline_of(x).update(sharding=NamedSharding(mesh, spec))

    def moved_one(argument):
        leaves = jax.tree.leaves(argument)
        has_arrays = any(isinstance(x, jax.Array | np.ndarray) for x in leaves)
        return jax.tree.map(describe, argument) if has_arrays else argument

    program = dataclasses.replace(arguments[0], mesh=mesh, kernel=kernel)
    return program, *map(moved_one, arguments[1:])


def mesh_for(schedule, devices):
    if schedule == "split":
        return Mesh(np.array([devices]), (meshes.LANE, meshes.MODEL))
    return Mesh(np.array(devices[:1]), (meshes.LANE,))


SCHEDULES = ["rows", "halting", "packs", "gradients", "generation", "split"]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_it_compiles_for_an_h100_and_waits_only_where_it_must(schedule, h100, called):
    mesh = mesh_for(schedule, h100)
    waits = {name: count for own in WAITS.values() for name, count in own.items()}
    for name, (program, arguments) in called[schedule].items():
        kernel = attention.kernel_for(mesh, "bfloat16", masked=bool(arguments[0].positions))
        lowered = program.lower(*moved(arguments, mesh, kernel))
        kernels = roofline.kernels(roofline.Call(lowered, 1), H100)
        opcodes = [kernel.instruction.opcode for kernel in kernels]
        assert opcodes.count("while") + opcodes.count("conditional") == waits[name], name
        if name == "run_pack":
            assert any(code.startswith("all-") for code in opcodes) == (schedule == "split")


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_it_lowers_for_a_tpu(schedule, h100, called):
    """The virtual cards only give the mesh its shape. No TPU's runtime is started."""
    mesh = mesh_for(schedule, h100)
    for program, arguments in called[schedule].values():
        exported = jax.export.export(program, platforms=["tpu"])(*moved(arguments, mesh))
        assert (exported.platforms, exported.nr_devices) == (("tpu",), mesh.size)


def bound_of(function, *shapes, device, dtype=jnp.bfloat16, times=1, turns=None):
    sharding = SingleDeviceSharding(device)
    given = [jax.ShapeDtypeStruct(s, dtype if s else np.int32, sharding=sharding) for s in shapes]
    call = roofline.Call(jax.jit(function).lower(*given), times, turns or {})
    return roofline.time_bound([call], H100)


@pytest.mark.parametrize(
    ("dtype", "precision", "rate"),
    [
        ("bfloat16", "highest", 989e12),
        ("float32", "default", 495e12),
        ("float32", "highest", 67e12),
    ],
)
def test_a_product_counts_at_the_rate_of_its_arithmetic(dtype, precision, rate, h100):
    with jax.default_matmul_precision(precision):
        bound = bound_of(jnp.matmul, (4096, 2048), (2048, 8192), device=h100[0], dtype=dtype)
    assert bound.seconds == bound.products == pytest.approx(2 * 4096 * 2048 * 8192 / rate)


def test_traffic_counts_only_what_a_kernel_touches(h100):
    def moved_bytes(function, *shapes):
        return bound_of(function, *shapes, device=h100[0]).traffic * H100.bandwidth

    size = 2 << 20
    assert moved_bytes(jnp.add, (1024, 1024), (1024, 1024)) == pytest.approx(3 * size)
    row = moved_bytes(lambda x, n: jnp.tanh(x[n]), (50, 1024, 1024), ())
    assert row == pytest.approx(2 * size, rel=0.01)
    stack = moved_bytes(lambda x: jax.lax.map(lambda row: row * 3, x), (50, 1024, 1024))
    assert 100 * size <= stack <= 151 * size


def test_loops_and_branches_count_as_often_as_they_run(h100):
    def run(x, n):
        x = jax.lax.fori_loop(0, 5, lambda _, x: x @ x, x)
        with jax.named_scope("dynamic"):
            x = jax.lax.fori_loop(0, n, lambda _, x: x @ x, x)
        with jax.named_scope("sometimes"):
            return jax.lax.cond(n > 3, lambda: x @ x @ x, lambda: x)

    turns = {"dynamic": 70, "sometimes": 4}
    bound = bound_of(run, (512, 512), (), device=h100[0], times=10, turns=turns)
    assert bound.products == pytest.approx((50 + 70 + 8) * 2 * 512**3 / 989e12)
    assert bound.waits == (70 + 10) + 10
    with pytest.raises(ValueError, match="no loop or branch named"):
        bound_of(run, (512, 512), (), device=h100[0], turns={"another": 1})


@pytest.fixture
def modelled(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("modelled")


def test_the_ablation_of_the_released_hrm_keeps_its_bound(h100, modelled):
    cost = iv.estimate(*modelled.ablation(), device="h100")
    assert cost.available == round(0.75 * H100.memory)
    assert cost.time_bound.products == pytest.approx(cost.flops / 989e12, rel=0.01)
    assert cost.time_bound.seconds < 48
    assert cost.time_bound.waits == 0


def test_a_70b_model_is_split_over_eight_cards(h100, modelled):
    cost = iv.estimate(*modelled.grid("Llama-3.1-70B", 8), device="h100")
    assert cost.mesh == (1, 8)
    assert 17e9 < cost.weights < cost.device_memory < 30e9
    # The model also counts whole chunks and readouts, which the count of FLOPs leaves out.
    assert 1 <= cost.time_bound.products / (cost.flops / 8 / 989e12) < 1.25
    assert cost.time_bound.exchange > 0


def test_split_weights_move_to_any_multiple_of_their_cards(h100, llama_folder):
    model = convert.load(llama_folder, mesh="2x2")
    given = model, prompts(model), HEADS
    assert iv.estimate(*given, device="h100", count=6, compile=False).mesh == (3, 2)
    with pytest.raises(iv.InputError, match="multiple of that"):
        iv.estimate(*given, device="h100", count=3)


def test_virtual_devices_refuse_to_run(h100, llama):
    for run in (iv.sweep, iv.attribute):
        with pytest.raises(iv.InputError, match="can neither run"):
            run(llama, prompts(llama), HEADS, devices=h100[:1])
    with pytest.raises(iv.InputError, match="can neither run"):
        convert.outline("bundled", mesh="1x2", devices=h100[:2])


def test_a_dry_run_shows_the_modelled_time(h100, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("spec.toml").write_text(
        'model = "bundled"\ndata = "bundled"\n[[conditions]]\nedit = "zero"\nsite = "z_H"\n'
    )
    assert main(["sweep", "spec.toml", "--dry-run", "--device", "h100", "--cards", "3"]) == 0
    shown = capsys.readouterr().out
    assert re.search(r"Mesh: +3x1, 32 lanes", shown)
    assert re.search(r"of 63.7 GB", shown)
    assert re.search(r"Modelled time: +at least [\d.]+ s", shown)
    assert [path.name for path in tmp_path.iterdir()] == ["spec.toml"]


def test_the_extra_leaves_a_cpu_as_it_was_and_the_manual_runs(h100, tmp_path):
    page = (ROOT / "docs/accelerators.md").read_text()
    (manual,) = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    script = f"""
import jax, interventions as iv
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
iv.use_cpu_cores()
before = jax.devices()
{manual}
assert jax.devices() == before and before[0].platform == "cpu"
assert len(before) == jax.config.jax_num_cpu_devices
assert int(jax.numpy.arange(3).sum()) == 3
"""
    if cards.may_find_accelerator():
        pytest.skip("This machine may have an accelerator.")
    own = {n: x for n, x in os.environ.items() if not n.startswith(("JAX_", "XLA_"))}
    done = subprocess.run([sys.executable, "-c", script], env=own, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert not list(tmp_path.glob("*run_step*"))


def test_the_edges_of_an_8b_model_fit_one_card(h100):
    sizes = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
    config = decoder_config.parse({"model_type": "llama", **sizes}, "Llama-3.1-8B")
    config = config.model_copy(update={"dtype": "bfloat16"})
    outlines = {name: jax.ShapeDtypeStruct(x, "bfloat16") for name, x in config.shapes().items()}
    model = llm_jax.Decoder(config, outlines)
    # Nothing is shared, which is the worst case.
    clean, corrupt = (
        llm_jax.encode(model, decoders.random_ids(*[32] * 200, seed=n), answer={3}, foil={4})
        for n in (0, 1)
    )
    options = {"objective": None, "steps": None, "lanes": None, "devices": h100[:1]}
    task = Task(model, clean, corrupt, ablation="patch", precision="highest", points=5, **options)
    batch, graph, place = (
        next(task.batches(range(100))).batch,
        task.wiring.graph,
        task.program.place,
    )
    shared = place(kernels.sources.eval_shape(task.setup, (task.weights, None), (batch,)), BY_LANE)
    cut = place(np.zeros(graph.size, np.float32), WHOLE)
    assert len(graph) == 1_592_881
    for kernel, common in ((kernels.gradient_scores, ()), (kernels.mask_gradient, (cut,))):
        with cards.not_caching():
            compiled = kernel.lower(task.setup, (task.weights, *common), (batch, shared)).compile()
        used = compiled.memory_analysis()
        total = used.argument_size_in_bytes + used.temp_size_in_bytes + used.output_size_in_bytes
        print(f"{kernel.__name__}: {total / 1e9:.0f} GB")
        assert 16e9 < total < cards.usable_memory(H100.memory)
