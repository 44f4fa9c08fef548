"""Random edits, selectors, donors and records on a looped model: every schedule against a loop."""

from typing import NamedTuple

import jax
import numpy as np
import pytest
import scipy.special

import interventions as iv
import llm_jax
from tests.looped import LAYERS, MODEL, STEPS, WIDTH, by_hand

# Each donor has its example's length, and some start with the same tokens.
IDS = [[2, 3, 4, 5, 6], [7, 8, 2, 2, 9], [3, 3, 5, 7, 9, 11, 2, 4, 6, 8], [4, 10, 6]]
DONORS = [[2, 3, 9, 5, 6], [1, 8, 2, 2, 9], [3, 3, 5, 7, 9, 11, 2, 5, 6, 8], [4, 10, 6]]
ANSWER, FOIL, EXAMPLES = 9, 10, range(4)
SIZES = {"step": STEPS, "layer": LAYERS, "width": WIDTH}
KINDS = ("zero", "add", "apply", "mean", "patch", "restore", "under")


class Term(NamedTuple):
    """An edit's kind and site, and for each keyword a value for each example."""

    kind: str
    site: str
    values: dict


@pytest.fixture(scope="module")
def prompts(llama):
    return llm_jax.encode(llama, IDS, answer=[[ANSWER]] * 4, foil=[[FOIL]] * 4)


@pytest.fixture(scope="module")
def donors(llama):
    return llm_jax.encode(llama, DONORS, answer=[[ANSWER]] * 4, foil=[[FOIL]] * 4)


def flipped(x, gain):
    return gain * x[::-1]


def random_edit(rng, donors, kinds, sites="hkz", depth=2):
    """Returns some terms, and the edit that composes them."""
    pairs = [random_term(rng, donors, kinds, sites, depth) for _ in range(rng.integers(1, 3))]
    return [term for term, _ in pairs], iv.compose(*(edit for _, edit in pairs))


def random_term(rng, donors, kinds, sites, depth):
    kind = str(rng.choice([kind for kind in kinds if depth or kind != "under"]))
    site = str(rng.choice(list(sites)))
    draws = {
        axis: lambda size=size: rng.permutation(size)[: rng.integers(1, size + 1)].tolist()
        for axis, size in SIZES.items()
        if rng.random() < 0.6 and (axis, site) != ("layer", "h")
    }
    if kind in ("patch", "restore", "under") or rng.random() < 0.7:
        draws["position"] = lambda: rng.choice([-2, -1, 0, 1], rng.integers(1, 3), False).tolist()
    draws |= {
        "add": {"direction": lambda: rng.normal(size=WIDTH)},
        "apply": {"params": rng.normal},
        "freeze": {"step": lambda: int(rng.integers(STEPS - 1))},
    }.get(kind, {})
    own = {name: rng.random() < 0.3 for name in draws}
    values = {n: [draw() for _ in IDS] if own[n] else [draw()] * 4 for n, draw in draws.items()}
    given = {name: iv.per_example(x) if own[name] else x[0] for name, x in values.items()}
    given |= {"apply": {"fn": flipped}, "patch": {"donor": donors}}.get(kind, {})
    if kind in ("patch", "under") and rng.random() < 0.3:
        given["source_position"], values["source_position"] = -1, [-1] * 4
    if kind == "under":
        terms, given["under"] = random_edit(rng, donors, kinds, sites, depth - 1)
        values["under"] = [terms] * 4
    return Term(kind, site, values), getattr(iv, kind.replace("under", "patch"))(site, **given)


def loop(terms, example, written=(), gate=1.0):
    """Runs one example, with any tokens after it, moving each term `gate` of its way."""
    length = len(IDS[example])

    def replacement(kind, own, place, x, seen):
        match kind:
            case "zero":
                return 0 * x
            case "add":
                return x + own["direction"]
            case "apply":
                return own["params"] * x[:, ::-1]
            case "freeze":
                return seen[place[0], own["step"], place[2]]
            case "mean":
                runs = [by_hand(ids)[1][place] for ids in IDS]
                later = np.concatenate([run[1:] for run in runs]).mean(0)
                return np.array([np.mean([run[0] for run in runs], 0), *[later] * (len(x) - 1)])
        other = by_hand(DONORS[example]) if kind == "patch" else loop(own.get("under", []), example)
        source = other[1][place]
        return source[[-1] * length] if "source_position" in own else source

    def hook(site, step, layer, x, seen):
        for kind, _, values in (term for term in terms if term.site == site):
            own = {name: by_example[example] for name, by_example in values.items()}
            steps = range(own["step"] + 1, STEPS) if kind == "freeze" else own.get("step", [step])
            if step in steps and layer in own.get("layer", [layer]):
                new = replacement(kind, own, (site, step, layer), x, seen)
                rows = np.unique(np.mod(own["position"], length)) if "position" in own else None
                cells = np.ix_(range(len(x)) if rows is None else rows, own.get("width", range(4)))
                x[cells] += gate * (new[cells] - x[cells])
        return x

    return by_hand([*IDS[example], *written], hook)


def difference(logits):
    return logits[..., ANSWER] - logits[..., FOIL]


def close(ours, expected, edit):
    np.testing.assert_allclose(ours, expected, atol=3e-4, err_msg=repr(edit))


@pytest.mark.parametrize(("seed", "pack"), [(0, True), (1, True), (1, False)])
def test_packs_and_whole_rows_equal_the_loop(seed, pack, prompts, donors, monkeypatch):
    # Small packs, so that rows and the runs that they read are spread over several chunks.
    monkeypatch.setattr("interventions.devices.sizing._TOKENS_ON_CPU", (16, 64))
    monkeypatch.setattr("interventions.devices.sizing._SEQUENCES_IN_A_PACK", 1)
    rng = np.random.default_rng(seed)
    terms, edits = zip(*(random_edit(rng, donors, KINDS) for _ in range(24)), strict=True)
    first, baseline = random_edit(rng, donors, ("add", "patch", "under")) if seed else ([], None)
    steps = rng.integers(STEPS, size=4)
    records = [
        iv.record("k", step=iv.per_example(steps), layer=1),
        iv.record("z", step=[2, 0], position=-1),
        iv.record("h", step=1, position=slice(1, None), mean="position"),
        "final",
    ]
    options = {"record": records, "by_step": True, "reference": donors, "baseline": baseline}
    result = iv.sweep(MODEL, prompts, list(edits), pack=pack, devices=jax.devices()[:2], **options)
    assert result.packed == pack
    assert (result.kl > 1e-6).mean() > 0.6
    for example in EXAMPLES:
        own = result.isel(example=example)
        rows = [(own.isel(condition=n), "", first + x, edits[n]) for n, x in enumerate(terms)]
        for row, prefix, applied, edit in [*rows, (own, "baseline_", first, baseline)]:
            logits, seen = loop(applied, example)
            close(row[f"{prefix}logit_diff"], difference(logits[-1]), edit)
            close(row[f"{prefix}logit_diff_by_step"], difference(logits), edit)
            keys = row[f"{prefix}k"].values
            close(keys[: len(IDS[example])], seen["k", steps[example], 1], edit)
            assert np.isnan(keys[len(IDS[example]) :]).all()
            close(row[f"{prefix}z"], [[seen["z", s, n][-1] for n in (0, 1)] for s in (2, 0)], edit)
            close(row[f"{prefix}h"], seen["h", 1, None][1:].mean(0), edit)
            close(row[f"{prefix}final"][0], seen["final"], edit)
        close(own.reference_logit_diff, difference(by_hand(DONORS[example])[0][-1]), "reference")


def test_gradients_equal_the_loops_slope(prompts, donors):
    rng = np.random.default_rng(2)
    kinds = ("zero", "mean", "patch")
    terms, edits = zip(*(random_edit(rng, donors, kinds, "z") for _ in range(8)), strict=True)
    result = iv.attribute(MODEL, prompts, list(edits), devices=jax.devices()[:1])
    assert (abs(result.attribution) > 1e-3).mean() > 0.5
    for example, condition in np.ndindex(4, 8):
        up, down = (loop(terms[condition], example, gate=g)[0][-1] for g in (1e-5, -1e-5))
        close(
            result.attribution[example, condition], difference(up - down) / 2e-5, edits[condition]
        )


def test_generation_equals_the_loop(prompts, donors):
    rng, kinds = np.random.default_rng(3), ("add", "mean", "patch", "under", "freeze")
    terms, edits = zip(*(random_edit(rng, donors, kinds, "kz") for _ in range(10)), strict=True)
    first, baseline = random_edit(rng, donors, ("patch",), "h")
    records = [
        iv.record("k", step=2, layer=0, position="continuation"),
        iv.record("h", step=1, position="after_first", mean="position"),
        iv.record("z", step=1, layer=1, position=-1),
    ]
    how = {"max_tokens": 4, "temperature": 3.0, "samples": 3, "stop": [2, 5], "stop_at_eos": False}
    options = {"record": records, "baseline": baseline, "devices": jax.devices()[:2]}
    result = llm_jax.generate(MODEL, prompts, list(edits), **options, **how)
    assert set(result.length.values.ravel()) == {1, 2, 3, 4}
    assert result.z.dims == ("example", "condition", "at_width")
    for example, condition, draw in np.ndindex(4, 11, 3):
        row = result.isel(example=example, condition=condition % 10, draw=draw)
        prefix, own = ("", terms[condition]) if condition < 10 else ("baseline_", [])
        tokens = row[f"{prefix}tokens"].values[: int(row[f"{prefix}length"])].tolist()
        edit, length = (condition, edits[condition % 10]), len(IDS[example])
        for count, token in enumerate(tokens):
            logits = loop(first + own, example, tokens[:count])[0][-1]
            close(row[f"{prefix}log_probs"][count], scipy.special.log_softmax(logits)[token], edit)
        seen, keys = loop(first + own, example, tokens)[1], row[f"{prefix}k"].values
        close(keys[: len(tokens)], seen["k", 2, 0][length:], edit)
        assert np.isnan(keys[len(tokens) :]).all()
        close(row[f"{prefix}h"], seen["h", 1, None][1:].mean(0), edit)
        close(row[f"{prefix}z"], seen["z", 1, 1][length - 1], edit)


@pytest.mark.parametrize(
    "edit",
    [iv.freeze("k", step=0), iv.patch("h", source_step=0, step=1), iv.zero("final")],
    ids=["freeze", "source_step", "readout"],
)
def test_what_packs_cannot_do_runs_as_whole_rows(edit, prompts):
    result = iv.sweep(MODEL, prompts, edit, devices=jax.devices()[:1])
    assert not result.packed
    assert (result.kl > 0).all()
