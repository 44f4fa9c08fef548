import pytest

import convert
import interventions as iv
from hrm_jax import maze, sudoku


@pytest.fixture(scope="module")
def bundled():
    return convert.load("bundled")


@pytest.mark.parametrize(("givens", "least"), [((30, 35), 0.70), ((40, 45), 0.97)])
def test_it_solves_unseen_puzzles(bundled, givens, least):
    puzzles = sudoku.generate(100, givens, seed=101)
    assert iv.sweep(bundled, puzzles).baseline_solved.mean() >= least


def test_it_solves_some_of_its_puzzles_and_fails_some(bundled):
    assert 0.2 < iv.sweep(bundled, sudoku.read("bundled")).baseline_solved.mean() < 0.9


def test_the_lens_spells_a_cell_as_the_board_does():
    model, puzzle = convert.load("bundled"), sudoku.read("bundled", limit=1)
    seen = iv.lens(model, puzzle, top=1, steps=1, position=slice(1, None)).top_text.values.ravel()
    given = puzzle.question[0] > 0
    assert seen[given].tolist() == list(map(str, puzzle.question[0][given]))


def test_the_standard_metrics_compare_with_a_reference():
    model, puzzles = convert.load("bundled"), sudoku.read("bundled", limit=2)
    result = iv.sweep(model, puzzles, reference=[1, 0], steps=1)
    differing = (result.answer[0] != result.answer[1]).sum().item()
    assert differing > 0
    assert result.hamming_to_reference.values.tolist() == [differing] * 2


@pytest.mark.slow
def test_the_other_bundled_models_solve_their_tasks():
    unseen = {
        "plain": sudoku.generate(32, (30, 35), seed=101),
        "maze": maze.generate(32, 11, seed=101),
    }
    for name, puzzles in unseen.items():
        assert iv.sweep(convert.load(f"bundled:{name}"), puzzles).baseline_solved.mean() > 0.8
