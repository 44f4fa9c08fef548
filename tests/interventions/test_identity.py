"""Changed code gives new numbers or a refusal, and what has not changed stays usable."""

import copy
import dataclasses
import shutil
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from flax import nnx

import analysis
import hrm_jax
import interventions as iv
import llm_jax
from experiments.cli import loading
from experiments.output import folders
from hrm_jax import layers
from interventions.store.identity import Identity, is_built_in
from tests import stored_runs
from tests.support import DATA

X, ONES = np.ones((2, 3), np.float32), {"w": np.ones(3, np.float32)}
PLACES = ("objective", "architecture", "edits")
SMALL = hrm_jax.Config(width=8, heads=2, puzzle_width=8, H_layers=1, L_layers=1, steps=1)


class Scaling(NamedTuple):
    """Multiplies by the sum of its weights, twice."""

    weights: dict
    num_steps = 2
    sites = {"h": iv.Site(("step",), ("width",))}  # noqa: RUF012

    def init(self, example):
        return example

    def step(self, h, example, step, tap):
        return tap("h", h) * sum(jax.tree.leaves(self.weights))

    def readout(self, h, example, tap):
        return h


def total(output, example, unedited):
    return {"total": output.sum()}


def with_slope(slope, kind):
    """Returns the identity, with a gradient rule that says it has this slope."""
    if kind == "jvp":
        function = jax.custom_jvp(jnp.positive)
        function.defjvp(lambda x, dx: (x[0], slope * dx[0]))
    else:
        function = jax.custom_vjp(jnp.positive)
        function.defvjp(lambda x: (x, None), lambda _, dy: (slope * dy,))
    return function


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
@pytest.mark.parametrize("field", PLACES)
def test_a_changed_gradient_rule_counts_wherever_it_is(kind, field, tmp_path, monkeypatch):
    def attribution(slope, **options):
        rule = with_slope(slope, kind)
        there = {name: rule if name == field else jnp.positive for name in PLACES}
        monkeypatch.setattr(Scaling, "readout", lambda self, h, x, tap: there["architecture"](h))
        edit = iv.apply("h", lambda x: 0.5 * there["edits"](x))
        options |= {"objective": lambda y, x: there["objective"](y).sum(), "lanes": 1}
        return iv.attribute(Scaling(ONES), X, edit, **options).attribution.values[0]

    assert attribution(1.0, out=tmp_path) == -3
    # With every gate at 0, the edit's own rule has no part in the gradient.
    assert attribution(5.0) == (-3 if field == "edits" else -15)
    with pytest.raises(iv.InputError, match=f"differs in {field}\\."):
        attribution(5.0, out=tmp_path)
    assert attribution(1.0, out=tmp_path) == -3


def test_a_run_with_a_callback_is_never_resumed(tmp_path):
    gain = [1]

    def on_the_host(x):
        return jax.pure_callback(lambda y: np.asarray(y) * gain[0], x, x, vmap_method="sequential")

    def run(**options):
        edit = iv.apply("h", on_the_host, step=1)
        return iv.sweep(Scaling(ONES), X, edit, metrics=total, lanes=1, **options).total.values[0]

    assert run(out=tmp_path / "one") == run(out=iv.Shelf(tmp_path / "shelf")) == 3
    gain[0] = 5
    assert run(out=iv.Shelf(tmp_path / "shelf")) == 15
    with pytest.raises(iv.InputError, match="no telling whether a callback"):
        run(out=tmp_path / "one")
    with pytest.raises(iv.InputError, match="shards could not be merged"):
        run(shard=(0, 2))
    assert iv.open_results(tmp_path / "one").total.values[0] == 3


@pytest.mark.parametrize(("flat", "outer", "inner"), [("w", "value", "w"), ("a.b", "a", "b")])
def test_weights_whose_names_print_alike_all_count(flat, outer, inner):
    models = [Scaling({flat: X * a, outer: {inner: X * b}}) for a in (1, 2) for b in (1, 2)]
    assert len({Identity.of(model).weights for model in models}) == 4


class Blind(hrm_jax.Reasoner):
    def update(self, carry, x, tap):
        return super().update(carry, 0 * x, tap)


class Silent(layers.GatedMLP):
    def __call__(self, x, tap, site):
        return 0 * super().__call__(x, tap, site)


def subclassed(model, monkeypatch):
    kind = type("Reasoner", (Blind,), {})
    return kind(model.config, nnx.Rngs(0))


def with_another_part(model, monkeypatch):
    model.L.blocks.mlp.__class__ = Silent
    return model


def with_another_function(model, monkeypatch):
    monkeypatch.setattr(layers, "rope", lambda x, theta: x)
    return model


def with_another_method(model, monkeypatch):
    plain = hrm_jax.Reasoner.update
    monkeypatch.setattr(hrm_jax.Reasoner, "update", lambda self, z, x, tap: plain(self, z, -x, tap))
    return model


def with_other_inner_settings(model, monkeypatch):
    model.L.blocks.config = SMALL.model_copy(update={"norm_eps": 1.0})
    return model


@pytest.fixture(scope="module")
def stored(puzzles, tmp_path_factory):
    def run(model, data=puzzles, **options):
        metrics = lambda output, example, unedited: {"mean": output.logits.mean()}  # noqa: E731
        return iv.sweep(model, data[0], metrics=metrics, lanes=1, **options)["mean"].item()

    folder = tmp_path_factory.mktemp("stored")
    return run, folder, run(hrm_jax.Reasoner(SMALL, nnx.Rngs(0)), out=folder)


@pytest.mark.parametrize(
    "change",
    [
        subclassed,
        with_another_part,
        with_another_function,
        with_another_method,
        with_other_inner_settings,
    ],
)
def test_a_built_in_model_that_was_changed_is_another_model(change, stored, monkeypatch):
    run, folder, before = stored
    plain = hrm_jax.Reasoner(SMALL, nnx.Rngs(0))
    assert is_built_in(plain)
    changed = change(copy.deepcopy(plain), monkeypatch)
    assert run(changed) != before
    with pytest.raises(iv.InputError, match=r"differs in architecture\."):
        run(changed, out=folder)
    monkeypatch.undo()
    assert run(plain, out=folder) == before


def test_so_is_one_that_reads_a_subclass_of_its_data(puzzles, stored):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Backwards(type(puzzles)):
        tokens = property(lambda self: self.question[..., ::-1].astype(np.int32) + 1)

    run, folder, _ = stored
    data = Backwards(puzzles.question, puzzles.solution)
    with pytest.raises(iv.InputError, match=r"differs in architecture\."):
        run(hrm_jax.Reasoner(SMALL, nnx.Rngs(0)), data, out=folder)


def test_a_decoders_subclass_runs_its_own_code(llama):
    class Damped(llm_jax.Decoder):
        def step(self, x, example, layer, tap):
            return 0.5 * super().step(x, example, layer, tap)

    class Muffled(llm_jax.Decoder):
        def readout(self, x, example, tap):
            return llm_jax.Output(0 * super().readout(x, example, tap).logits)

    weights = {name: weight[...] for name, weight in llama.weights.items()}
    damped, muffled = (kind(llama.config, weights) for kind in (Damped, Muffled))
    prompts = llm_jax.encode(llama, [[3, 4, 5]], answer=[[6]])
    null = iv.add("resid_mid", np.zeros(24), layer=0)
    halved = iv.apply("resid_post", lambda x: 0.5 * x)
    expected = iv.sweep(llama, prompts, halved).log_prob
    np.testing.assert_allclose(iv.sweep(damped, prompts, null).log_prob, expected, 1e-5)
    np.testing.assert_allclose(iv.sweep(muffled, prompts, null).log_prob, -np.log(300), 1e-5)
    with pytest.raises(iv.InputError, match="would skip this model's own `readout`"):
        llm_jax.generate(muffled, prompts)


def with_a_new_field(model, **value):
    class Later(type(model.config)):
        novelty: int = 0

    later = copy.copy(model)
    later.config = Later(**model.config.model_dump(), **value)
    return later


def test_a_new_field_changes_a_models_identity_only_away_from_its_default(trained):
    probes = analysis.Probes.load(DATA / "format-1" / "decoder-probes.safetensors")
    sae = analysis.Autoencoder.load(DATA / "format-1" / "reasoner-autoencoder.safetensors")
    for model, fitted in ((stored_runs.decoder(), probes), (trained, sae)):
        now = analysis.Origin.of(model, fitted.origin.site)
        for origin in (fitted.origin, now):
            origin.require(now, "It")
            origin.require(analysis.Origin.of(with_a_new_field(model), now.site), "It")
            with pytest.raises(iv.InputError, match="made for another model"):
                origin.require(
                    analysis.Origin.of(with_a_new_field(model, novelty=1), now.site), "It"
                )
        assert loading.fingerprint(with_a_new_field(model)) == loading.fingerprint(model)


@pytest.mark.parametrize(("folder", "part"), [("sweep/out", "architecture"), ("run", "model")])
def test_a_folder_is_not_lost_to_a_new_field(folder, part, monkeypatch):
    class Later(hrm_jax.Config):
        novelty: int = 0

    monkeypatch.setattr(hrm_jax, "Config", Later)
    old = folders.stored(DATA / "format-1" / folder)
    for novelty, differing in ((0, ""), (1, f"{part}.novelty")):
        new = {"job": old["job"] | {part: old["job"][part] | {"novelty": novelty}}}
        assert folders.differences(new, {"job": old["job"]}) == differing


def test_a_stored_sweep_whose_results_are_the_same_today_resumes(tmp_path):
    folder = shutil.copytree(stored_runs.FOLDER / "zero", tmp_path / "zero")
    assert not iv.open_results(folder).done.all()
    xr.testing.assert_allclose(
        stored_runs.run("zero", out=folder), stored_runs.run("zero"), atol=1e-5
    )


@pytest.mark.parametrize(
    ("name", "cause"),
    [("mean", "first token"), ("record", "answers and foils"), ("bfloat16", "logits are float32")],
)
def test_one_whose_results_have_changed_opens_but_is_refused_by_name(name, cause, tmp_path):
    folder = shutil.copytree(stored_runs.FOLDER / name, tmp_path / name)
    before = iv.open_results(folder)
    assert before.logit_diff[0].notnull().all()
    with pytest.raises(iv.InputError, match=f"cannot be mixed with new ones, since now .*{cause}"):
        stored_runs.run(name, out=folder)
    xr.testing.assert_identical(iv.open_results(folder), before)


def test_the_outline_of_a_built_in_reasoner_is_built_in(trained):
    assert is_built_in(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), trained))
