"""The solver, generator, symmetries and metrics, against plain Python."""

import itertools

import numpy as np
import pytest

from hrm_jax import Output, sudoku
from hrm_jax.sudoku import solver
from interventions import InputError

UNITS = (
    [[9 * r + c for c in range(9)] for r in range(9)]
    + [[9 * r + c for r in range(9)] for c in range(9)]
    + [[9 * (r + i // 3) + c + i % 3 for i in range(9)] for r in (0, 3, 6) for c in (0, 3, 6)]
)
PEERS = [{p for unit in UNITS if cell in unit for p in unit} - {cell} for cell in range(81)]


def backtrack(board):
    options = {
        c: set(range(1, 10)) - {board[p] for p in PEERS[c]} for c in range(81) if not board[c]
    }
    if not options:
        yield board
        return
    cell = min(options, key=lambda c: len(options[c]))
    for digit in options[cell]:
        yield from backtrack([*board[:cell], digit, *board[cell + 1 :]])


def two_solutions(board):
    board = board.tolist()
    clash = any(board[c] and board[c] == board[p] for c in range(81) for p in PEERS[c])
    return [] if clash else list(itertools.islice(backtrack(board), 2))


def test_the_solver_counts_as_backtracking_does():
    rng = np.random.default_rng(0)
    boards = sudoku.generate(150, (26, 34), seed=3).question.copy()
    for board in boards:
        board[rng.integers(81, size=rng.integers(4))] = 0
        board[rng.integers(81, size=rng.integers(2))] = rng.integers(1, 10)
    found = sudoku.solve(boards)
    assert set(found.count) == {0, 1, 2}
    for board, count, solution in zip(boards, *found, strict=True):
        expected = two_solutions(board)
        assert count == len(expected)
        assert count != 1 or solution.tolist() == expected[0]


def test_the_solver_settles_nearly_empty_boards_and_knows_when_to_give_up(monkeypatch):
    # Digits 1 to 3 have only two places left in the first box.
    trap = np.zeros((9, 9), np.uint8)
    trap[0, 3:6], trap[1, 6:9], trap[3:6, 0] = [1, 2, 3], [1, 2, 3], [1, 2, 3]
    assert sudoku.solve(np.stack([trap.ravel(), 0 * trap.ravel()])).count.tolist() == [0, 2]
    monkeypatch.setattr(solver, "MOST_GUESSES", 5)
    assert sudoku.solve(0 * trap).count.tolist() == [solver.GAVE_UP]


@pytest.mark.parametrize("givens", [(22, 22), (26, 30), (40, 45), (81, 81)])
@pytest.mark.slow
def test_generated_puzzles_have_their_givens_and_one_solution(givens):
    made = sudoku.generate(3 if givens[0] == 22 else 25, givens, seed=1)
    assert (made.givens.min(), made.givens.max()) == givens
    for question, solution in zip(made.question, made.solution, strict=True):
        assert two_solutions(question) == [solution.tolist()]


def test_a_seed_names_a_sequence_of_distinct_puzzles():
    many, few, other = (
        sudoku.generate(40, seed=1),
        sudoku.generate(5, seed=1),
        sudoku.generate(40, seed=2),
    )
    np.testing.assert_array_equal(many.question[:5], few.question)
    assert len(np.unique(np.vstack([many.solution, other.solution]), axis=0)) == 80


@pytest.mark.parametrize("arguments", [(0, 30), (5, 17), (5, (35, 30)), (5, 82)])
def test_impossible_requests_are_refused(arguments):
    with pytest.raises(InputError, match="must be from"):
        sudoku.generate(*arguments)


def test_symmetries_keep_a_puzzle_proper_and_mix_it_well(puzzles):
    mixed = sudoku.augment(puzzles[[0] * 2000], seed=0)
    found = sudoku.solve(mixed.question)
    assert (found.count == 1).all()
    np.testing.assert_array_equal(found.board, mixed.solution)
    assert len(np.unique(mixed.question, axis=0)) == 2000
    np.testing.assert_allclose((mixed.question > 0).mean(0), puzzles.givens[0] / 81, atol=0.05)
    digits = np.bincount(mixed.question.ravel())[1:]
    np.testing.assert_allclose(digits, digits.mean(), rtol=0.05)
    in_rows = np.sort((mixed.question > 0).reshape(-1, 9, 9).sum(2))
    _, counts = np.unique(in_rows, axis=0, return_counts=True)
    np.testing.assert_allclose(counts, [1000, 1000], atol=80)


@pytest.mark.parametrize("changed", [0, 1, 10, 60])
def test_metrics_count_as_a_loop_does(changed, puzzles):
    rng = np.random.default_rng(changed)
    puzzle = sudoku.Puzzles(puzzles.question[0], puzzles.solution[0])
    tokens, unedited = puzzle.labels.copy(), puzzle.labels.copy()
    tokens[rng.permutation(81)[:changed]] = rng.integers(11, size=changed)
    unedited[:4] = 1
    found = sudoku.metrics(
        Output(np.eye(11)[tokens], None), puzzle, Output(np.eye(11)[unedited], None)
    )
    board, before = ([max(token - 1, 0) for token in t] for t in (tokens, unedited))
    wrong = [c for c in range(81) if board[c] != puzzle.solution[c]]
    blanks = [c for c in range(81) if not puzzle.question[c]]
    assert found.pop("answer").values.tolist() == board
    assert {name: float(value) for name, value in found.items()} == pytest.approx(
        {
            "cell_accuracy": 1 - len(wrong) / 81,
            "solved": float(not wrong),
            "blank_accuracy": sum(c not in wrong for c in blanks) / len(blanks),
            "hamming": len(wrong),
            "hamming_to_unedited": sum(a != b for a, b in zip(board, before, strict=True)),
            "violations": sum(
                board[c] > 0 and [board[p] for p in unit].count(board[c]) > 1
                for unit in UNITS
                for c in unit
            ),
            "givens_overwritten": sum(c not in blanks for c in wrong),
        }
    )
