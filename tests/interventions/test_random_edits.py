"""Random compositions of edits, some by example, against a plain NumPy loop."""

import itertools

import jax
import numpy as np
import pytest

import interventions as iv
from tests.support import Toy, toy, toy_by_hand, toy_sweep

MODEL, DATA = toy(4)
OTHERS = toy(3, seed=1)[1]
SIZES = {"step": 5, "layer": 2, "position": 3, "width": 4}
KINDS = ("zero", "add", "project_out", "apply", "patch", "restore", "mean", "freeze")


def random_term(rng):
    """Returns an edit's kind, its site, and a value of each of its keywords for each example."""
    kind = rng.choice(KINDS)
    site = rng.choice([name for name, each in Toy.sites.items() if each.loops or kind != "freeze"])
    axes = (*Toy.sites[site].loops, *Toy.sites[site].axes)
    draws = {
        axis: lambda size=SIZES[axis]: rng.permutation(size)[: rng.integers(1, size + 1)].tolist()
        for axis in axes
        if rng.random() < 0.6
    }
    draws |= {
        "add": {"direction": lambda: rng.normal(size=4), "strength": rng.normal},
        "project_out": {"basis": lambda: rng.normal(size=(rng.integers(1, 4), 4))},
        "apply": {"params": rng.normal},
        "patch": {"donor": lambda: int(rng.integers(4))},
        "freeze": {"step": lambda: int(rng.integers(4))},
    }.get(kind, {})
    if kind == "patch" and "step" in axes and rng.random() < 0.5:
        draws["source_step"] = lambda: int(rng.integers(5))
    if kind == "patch" and rng.random() < 0.5:
        draws["basis"] = lambda: rng.normal(size=(2, 4))
    own = {name: rng.random() < 0.5 for name in draws}
    values = {n: [draw() for _ in DATA] if own[n] else [draw()] * 4 for n, draw in draws.items()}
    given = {name: iv.per_example(x) if own[name] else x[0] for name, x in values.items()}
    given |= {"fn": scaled} if kind == "apply" else {}
    if kind == "mean" and rng.random() < 0.5:
        given["over"], values["over"] = OTHERS, [OTHERS] * 4
    if rng.random() < 0.4:
        joint = rng.permutation([axis for axis in axes if (axis, kind) != ("step", "freeze")])[:2]
        members = {tuple(int(rng.integers(SIZES[axis])) for axis in joint) for _ in range(6)}
        chosen, inverted = iv.places(joint.tolist(), members), rng.random() < 0.5
        given["among"] = ~chosen if inverted else chosen
        values["among"] = [lambda place: (tuple(map(place.get, joint)) in members) != inverted] * 4
    return (kind, site, values), getattr(iv, kind)(str(site), **given)


def scaled(x, gain):
    return gain * x[::-1]


def by_hand(terms, example):
    unedited = [toy_by_hand(x)[1] for x in DATA]

    def hook(site, step, layer, x, seen):
        for kind, _, values in (term for term in terms if term[1] == site):
            own = {name: each[example] for name, each in values.items()}
            steps = range(own["step"] + 1, 5) if kind == "freeze" else own.get("step", [step])
            if step not in steps or layer not in own.get("layer", [layer]):
                continue
            match kind:
                case "zero":
                    new = 0 * x
                case "add":
                    new = x + own["strength"] * own["direction"]
                case "project_out":
                    new = x - x @ np.linalg.pinv(own["basis"]) @ own["basis"]
                case "apply":
                    new = scaled(x, own["params"])
                case "patch" | "restore":
                    donor = unedited[own.get("donor", example)]
                    new = donor[site, own.get("source_step", step), layer]
                    basis = own.get("basis", np.eye(4))
                    new = x + (new - x) @ np.linalg.pinv(basis) @ basis
                case "mean":
                    runs = [toy_by_hand(other)[1] for other in own.get("over", DATA)]
                    new = 0 * x + np.mean([run[site, step, layer] for run in runs], (0, 1))
                case "freeze":
                    place = ("h_exit", None) if Toy.sites[site].state else (site, layer)
                    new = seen[place[0], own["step"], place[1]]
            for cell in itertools.product(
                own.get("position", range(3)), own.get("width", range(4))
            ):
                place = {"step": step, "layer": layer, "position": cell[0], "width": cell[1]}
                if "among" not in own or own["among"](place):
                    x[cell] = new[cell]
        return x

    return toy_by_hand(DATA[example], hook)


def random_condition(rng):
    terms, edits = zip(*(random_term(rng) for _ in range(rng.integers(1, 4))), strict=True)
    return [by_hand(terms, example) for example in range(4)], iv.compose(*edits)


@pytest.mark.parametrize("seed", range(2))
def test_a_sweep_and_its_records_equal_the_loop(seed):
    rng = np.random.default_rng(seed)
    expected, edits = zip(*(random_condition(rng) for _ in range(15)), strict=True)
    steps, cells = rng.integers(5, size=4), [[2], [0, 1], [1], [2, 0, 1]]
    kept = iv.record("pre", step=iv.per_example(steps), layer=1, position=iv.per_example(cells))
    result = toy_sweep(list(edits), examples=4, record=kept)
    for example, condition in np.ndindex(4, 15):
        output, seen = expected[condition][example]
        row = result.isel(example=example, condition=condition)
        np.testing.assert_allclose(row.y, output, atol=2e-4, err_msg=repr(edits[condition]))
        own = seen["pre", steps[example], 1][cells[example]]
        np.testing.assert_allclose(row.pre[: len(own)], own, atol=2e-4)
        assert row.pre[len(own) :].isnull().all()


def test_run_equals_the_loop():
    rng = np.random.default_rng(2)
    expected, edits = zip(*(random_condition(rng) for _ in range(12)), strict=True)
    found = jax.jit(lambda model, data: [iv.run(model, data, edit) for edit in edits])(MODEL, DATA)
    for edit, ours, theirs in zip(edits, found, expected, strict=True):
        np.testing.assert_allclose(ours, [y for y, _ in theirs], atol=2e-4, err_msg=repr(edit))
