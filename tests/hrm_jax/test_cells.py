"""Selecting by cell, and what Sudoku's rules say of one."""

import itertools

import numpy as np
import pytest

import analysis
import convert
import interventions as iv
from hrm_jax import sudoku
from tests.support import DATA, reference


def share(first, second):
    (r, c), (s, d) = divmod(first, 9), divmod(second, 9)
    return [r == s, c == d, (r // 3, c // 3) == (s // 3, d // 3)]


def test_peers_and_candidates_follow_the_rules(puzzles):
    board = puzzles.question[0]
    for cell in range(81):
        others = [other for other in range(81) if other != cell and any(share(cell, other))]
        assert sudoku.peers(cell).tolist() == others
        assert sudoku.peers(cell, "box").tolist() == [x for x in others if share(cell, x)[2]]
        left = {board[cell]} - {0} or set(range(1, 10)) - set(board[others])
        assert set(1 + np.flatnonzero(sudoku.candidates(board)[cell])) == left
    with pytest.raises(iv.InputError, match="0 to 80"):
        sudoku.peers(-1)


def test_relabelling_commutes_with_solving(puzzles):
    digits = 1 + np.random.default_rng(0).random((4, 9)).argsort()
    changed = sudoku.relabel(puzzles[:4], digits)
    np.testing.assert_array_equal(sudoku.solve(changed.question).board, changed.solution)
    assert (changed.solution[1][puzzles.solution[1] == 3] == digits[1, 2]).all()
    with pytest.raises(iv.InputError, match="in some order"):
        sudoku.relabel(puzzles, [1] * 9)


def test_a_minimal_pair_differs_in_the_one_given_that_rules_its_digit_out():
    puzzles = sudoku.read("bundled", 24)
    clean, corrupt = sudoku.minimal_pairs(puzzles)
    assert len(clean) > 12
    np.testing.assert_array_equal(clean.question, puzzles.question[clean.fields["puzzle"]])
    found = sudoku.solve(corrupt.question)
    assert (found.count == 1).all()
    np.testing.assert_array_equal(found.board, corrupt.solution)
    names = ("source", "cell", "digit", "unit")
    for n, (source, cell, digit, unit) in enumerate(
        zip(*map(clean.fields.get, names), strict=True)
    ):
        assert np.flatnonzero(clean.question[n] != corrupt.question[n]).tolist() == [source]
        assert [x for x in sudoku.peers(cell) if clean.question[n, x] == digit] == [source]
        assert (corrupt.question[n, cell], corrupt.solution[n, cell]) == (0, digit)
        assert np.flatnonzero(share(source, cell)).tolist() == [unit]


def test_cells_are_positions_after_the_prefix():
    model, (batch, _) = convert.load(DATA / "hrm-learned"), reference("hrm-learned")
    assert model.config.first_cell == 2
    own = np.arange(len(batch.tokens))

    def run(axis, key, shift):
        edits = [
            iv.zero("z_H", step=0, **{axis: iv.each([shift, -1], name="place")}),
            iv.zero("z_H", step=0, **{axis: iv.per_example(own + shift)}),
            iv.zero("z_H", step=0, among=iv.places([axis, "width"], [(shift + 3, 0), (shift, 1)])),
            iv.knock_out("L.pattern", **{key: slice(shift, shift + 4)}),
        ]
        records = [
            iv.record("z_H", name="some", **{axis: [shift + 3, shift]}),
            iv.record("z_H", name="own", **{axis: iv.per_example(own + shift)}),
            iv.record("z_H_exit", name="mean", mean=axis, **{axis: slice(shift, None)}),
        ]
        return iv.sweep(model, batch, edits, record=records, steps=1, metrics=False)

    by_cell, by_position = run("cell", "key_cell", 0), run("position", "key", 2)
    for name in ("some", "own", "mean"):
        np.testing.assert_array_equal(by_cell[name], by_position[name])
    for first, second in itertools.combinations(by_cell["mean"].values.swapaxes(0, 1), 2):
        assert not np.array_equal(first, second)


@pytest.mark.parametrize(
    ("where", "message"),
    [({"cell": 81}, "cell runs from 0 to 80"), ({"cell": 0, "position": 1}, "not both")],
)
def test_a_bad_cell_is_refused(trained, puzzles, where, message):
    with pytest.raises(iv.InputError, match=message):
        iv.estimate(trained, puzzles, iv.zero("z_H", **where), compile=False)


def test_a_board_is_drawn_in_row_order():
    figure = analysis.plot_boards({"$x$": np.arange(9.0)}, marks=list("abcdefghi"))
    panel = figure.axes[0]
    assert panel.images[0].get_array()[1, 2] == 5
    assert [x.get_position() for x in panel.texts if x.get_text() == "f"] == [(2, 1)]
    assert panel.yaxis_inverted()
    with pytest.raises(iv.InputError, match="leave out the prefix"):
        analysis.plot_boards({"": np.zeros(82)})
