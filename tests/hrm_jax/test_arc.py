"""ARC: files, rows, variants, scores and votes, against cases worked out by hand."""

import itertools
import json
import tracemalloc

import jax
import numpy as np
import pytest
import xarray as xr
from flax import nnx

import convert
import interventions as iv
from convert import torch_file, upstream
from hrm_jax import Config, Output, arc, build, tasks
from hrm_jax.arc import canvas

GRID = np.uint8([[1, 2, 3], [4, 5, 0]])
TOY = arc.toy.generate(3)
ROWS = arc.Identifiers.build([TOY], 5)
SIZES = {"width": 8, "heads": 2, "H_layers": 1, "L_layers": 1, "puzzle_width": 8, "steps": 1}
CONFIG = Config(task="arc", cells=36, identifiers=len(ROWS), **SIZES)


def test_the_symmetries_are_upstreams_and_can_be_undone():
    wanted = [
        "123 450",
        "30 25 14",
        "054 321",
        "41 52 03",
        "321 054",
        "450 123",
        "14 25 30",
        "03 52 41",
    ]
    for symmetry, rows in enumerate(wanted):
        assert arc.Variant(symmetry).apply(GRID).tolist() == [
            list(map(int, x)) for x in rows.split()
        ]
        variant = arc.Variant(symmetry, "0612397845")
        assert sorted(variant.apply(GRID).ravel()) == [0, 1, 2, 3, 6, 9]
        np.testing.assert_array_equal(variant.undo(variant.apply(GRID)), GRID)


def test_a_grid_ends_in_marks_without_a_corner():
    assert canvas.paint(GRID, 4).reshape(4, 4).tolist() == [
        [3, 4, 5, 1],
        [6, 7, 2, 1],
        [1, 1, 1, 0],
        [0] * 4,
    ]
    moved = canvas.paint(GRID, 4, 2, 1)
    assert moved.reshape(4, 4)[2:].tolist() == [[0, 3, 4, 5], [0, 6, 7, 2]]
    np.testing.assert_array_equal(canvas.lift(moved), GRID)


def test_an_answer_is_cropped_to_its_largest_rectangle():
    for answer in np.random.default_rng(0).integers(0, 12, (200, 5, 5)):
        fitting = [
            (-rows * columns, rows, columns)
            for rows, columns in itertools.product(range(1, 6), range(6))
            if (answer[:rows, :columns] >= 2).all()
        ]
        _, rows, columns = min(fitting)
        np.testing.assert_array_equal(canvas.crop(answer.ravel()), answer[:rows, :columns] - 2)


def test_rows_are_drawn_as_the_builder_draws_them():
    """The recipe again, as slowly and plainly as it can be written."""
    blank = np.zeros((1, 1), np.uint8)
    few = arc.RawTask([arc.Pair(blank, blank + 1)], [arc.Pair(blank + 1, blank)])
    subsets, rng, names = [TOY, {"few": few}], np.random.RandomState(42), ["<blank>"]
    for subset in subsets:
        order = list(subset)
        rng.shuffle(order)
        for name in order:
            pairs, seen = subset[name].train + subset[name].test, []
            for draw in range(-1, 60):
                t, m = (
                    (rng.randint(0, 8), rng.permutation(9) + 1) if draw >= 0 else (0, range(1, 10))
                )
                variant = arc.Variant(t, "0" + "".join(map(str, m)))
                content = sorted(str([variant.apply(x).tolist() for x in pair]) for pair in pairs)
                if content not in seen:
                    seen.append(content)
                    names.append(name + f"|||t{t}|||{variant.colours}" * (draw >= 0))
                if len(seen) == 13:
                    break
    built = arc.Identifiers.build(subsets, 12)
    assert list(built.names) == names
    assert len(built.rows("few")) == 9
    assert arc.Identifiers(("<blank>", "a_b", "a_b_t7_0612397845")).rows("a_b") == [1, 2]


def write_built(folder, tasks_by_name, rows):
    """Lays tasks out as upstream's builder does, with the demonstrations moved."""
    for split in ("train", "test"):
        (folder / split).mkdir(parents=True)
        arrays = {"inputs": [], "labels": [], "puzzle_identifiers": [], "puzzle_indices": [0]}
        for row in range(1, len(rows)):
            name, variant = rows.variant(row)
            for n, pair in enumerate(getattr(tasks_by_name[name], split)):
                at = (n % 7, n % 5) if split == "train" else (0, 0)
                for side, grid in zip(("inputs", "labels"), pair, strict=True):
                    arrays[side].append(canvas.paint(variant.apply(grid), 30, *at))
            arrays["puzzle_identifiers"].append(row)
            arrays["puzzle_indices"].append(len(arrays["inputs"]))
        for field, values in arrays.items():
            np.save(folder / split / f"all__{field}.npy", np.array(values))
    (folder / "identifiers.json").write_bytes(rows.json())


def test_every_layout_gives_the_same_tasks(tmp_path):
    plain = json.loads(arc.to_json(TOY))
    (tmp_path / "each" / "deeper").mkdir(parents=True)
    for name, task in plain.items():
        text = json.dumps(task | {"name": name}, indent=1)
        (tmp_path / "each" / "deeper" / f"{name}.JSON").write_text(text, "utf-8-sig")
    (tmp_path / "all.json").write_text(json.dumps(plain))
    answers = {name: [pair.pop("output") for pair in x["test"]] for name, x in plain.items()}
    (tmp_path / "x_challenges.json").write_text(json.dumps(plain))
    with pytest.raises(iv.InputError, match="has no output in test pair 0"):
        arc.read_tasks(tmp_path / "x_challenges.json")
    (tmp_path / "x_solutions.json").write_text(json.dumps(answers))
    write_built(tmp_path / "built", TOY, ROWS)
    for path in ("each", "all.json", "x_challenges.json", "built"):
        assert json.loads(arc.to_json(arc.read_tasks(tmp_path / path))) == json.loads(
            arc.to_json(TOY)
        )
    wide = CONFIG.model_copy(update={"cells": None})
    pairs = arc.read(tmp_path / "built", wide, variants=99)
    stored = np.load(tmp_path / "built" / "test" / "all__inputs.npy")
    assert sorted(map(bytes, pairs.question)) == sorted(map(bytes, stored))


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ([[1, 2], [3]], "not rows of one length"),
        ([[10]], "not from 0 to 9"),
        ([[1.5]], "not from 0 to 9"),
        ([[0] * 31], "a side over 30"),
        ([[0] * 7], "does not fit this model's canvas"),
    ],
)
def test_a_bad_grid_is_named(grid, message, tmp_path):
    pairs = [{"input": [[0]], "output": grid}]
    (path := tmp_path / f"{ROWS.names[1]}.json").write_text(
        json.dumps({"train": pairs, "test": pairs})
    )
    with pytest.raises(iv.InputError, match=f"(?i)task '{ROWS.names[1]}' .*{message}"):
        arc.read(path, CONFIG, ROWS)


@pytest.mark.parametrize(
    ("changes", "rows", "message"),
    [
        ({}, None, "no identifiers.json"),
        ({"identifiers": 5}, ROWS, "has 5 rows, and the identifiers name 19"),
        ({"identifiers_sha256": "ab"}, ROWS, "not those that it was trained with"),
        ({"identifiers": 1_045_829}, ROWS, "released HRM"),
        ({"identifiers": 876_406}, arc.Identifiers(("<blank>",) * 876_406), "9f42efad"),
        ({"identifiers": 2}, arc.Identifiers(("<blank>", "other")), "has no row"),
    ],
)
def test_a_row_that_may_be_wrong_is_refused(changes, rows, message, tmp_path):
    (path := tmp_path / "toy.json").write_text(arc.to_json(TOY))
    with pytest.raises(iv.InputError, match=message):
        arc.read(path, CONFIG.model_copy(update=changes), rows)


def test_an_augmented_pair_is_its_rows_variant_of_the_same_pair(tmp_path):
    (path := tmp_path / "toy.json").write_text(arc.to_json(TOY))
    task = tasks.of(CONFIG).for_training(path, 5)
    pairs = task.read(path, split="train")
    changed = task.augment(pairs, np.random.default_rng(0))
    assert len(set(changed.row)) == len(ROWS) - 1
    assert 0.2 < (changed.question[:, 0] == canvas.PAD).mean() < 0.8
    for n, row in enumerate(changed.row):
        name, variant = ROWS.variant(row)
        both = changed.question[n], changed.solution[n]
        assert name == pairs.fields["task"][n]
        assert both[0].nonzero()[0][0] == both[1].nonzero()[0][0]
        for found, wanted in zip(both, TOY[name].train[pairs.fields["pair"][n]], strict=True):
            np.testing.assert_array_equal(variant.undo(canvas.lift(found)), wanted)


def test_padding_counts_only_if_it_changes_the_crop():
    pair = arc.Pairs(canvas.paint(GRID, 4), canvas.paint(GRID, 4), 0)

    def scores(cells, token):
        answer = pair.labels
        answer[cells] = token
        output = Output(9 * np.eye(12)[answer], np.zeros(2))
        found = arc.metrics(output, pair, output)
        return [float(found[x]) for x in ("solved", "right_size", "hamming", "colour_accuracy")]

    assert scores([11, 12, 15], 7) == [1, 1, 0, 1]
    assert scores([3], 7) == [1, 1, 1, 1]
    assert scores([8, 9, 10], 7) == [0, 0, 3, 1]
    assert scores([0], 7) == pytest.approx([0, 1, 1, 5 / 6])


def test_votes_rank_grids_by_count_and_then_by_confidence():
    pairs = arc.encode(TOY, ROWS, 6, variants=5)
    # For each of three tasks' two inputs, five answers: R is right, and others are wrong grids.
    ballots = ["RRRab", "RRaab", "aaRRb", "aabbR", "abcde", "Raaaa"]
    answers, confidence = pairs.labels, np.tile([0.9, 0.8, 0.1, 0.2, 0.3], 6)
    for n, vote in enumerate("".join(ballots)):
        if vote != "R":
            wrong = np.uint8([[ord(vote) - 96, 9, 0]])
            answers[n] = canvas.paint(arc.Variant.parse(pairs.fields["variant"][n]).apply(wrong), 6)
    result = xr.Dataset(
        {
            "answer": (("example", "at_cell"), answers),
            "confidence": ("example", confidence),
            "baseline_answer": (("example", "at_cell"), pairs.labels),
            "baseline_confidence": ("example", confidence),
        },
        {"example": np.arange(30)},
    )
    votes = arc.vote(result, pairs, k=(1, 2, 3))
    assert votes.passed.values.tolist() == [[1, 1, 1], [0, 0.5, 1], [0, 0.5, 0.5]]
    assert votes.all_passed.values.tolist() == [[1, 1, 1], [0, 0, 1], [0, 0, 0]]
    assert votes.baseline_all_passed.all()
    assert votes.task.values.tolist() == list(TOY)


@pytest.mark.parametrize("to", ["torch", "orbax"])
def test_some_rows_of_a_table_give_what_the_whole_does(to, tmp_path, monkeypatch):
    monkeypatch.setattr(torch_file, "_ROWS_AT_ONCE", 4)
    model, pairs = build(CONFIG, nnx.Rngs(0)), arc.encode(TOY, ROWS, 6, variants=2)
    model.puzzle_table[...] = jax.random.normal(jax.random.key(0), (len(ROWS), 8))
    convert.save(model, tmp_path / "whole", to=to)
    part = convert.load(tmp_path / "whole", rows=pairs.identifier)
    assert part.puzzle_table.shape == (6, 8)
    convert.save(part, tmp_path / "part")
    for loaded in (part, convert.load(tmp_path / "part")):
        np.testing.assert_array_equal(
            jax.vmap(loaded.embed)(arc.Pairs(**pairs.arrays())),
            jax.vmap(model.embed)(arc.Pairs(**pairs.arrays())),
        )
    with pytest.raises(iv.InputError, match="Row 3 of the puzzle table was not loaded"):
        iv.sweep(part, arc.encode(TOY, ROWS, 6, variants=3))
    with pytest.raises(iv.InputError, match="needs the whole puzzle table"):
        convert.save(part, tmp_path / "back", to="torch")
    with pytest.raises(iv.InputError, match="which has 19"):
        convert.load(tmp_path / "whole", rows=[19])


def test_a_large_table_is_never_held_whole(tmp_path):
    model = build(CONFIG.model_copy(update={"identifiers": 1_000_000}), nnx.Rngs(0))
    convert.save(model, tmp_path / "large", to="torch")
    tracemalloc.start()
    upstream.read(tmp_path / "large" / "checkpoint", rows=np.array([5, 999_999]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < model.puzzle_table[...].nbytes / 10
