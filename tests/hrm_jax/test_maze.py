"""Mazes: generating, reading and scoring."""

import jax
import numpy as np
import pytest

from hrm_jax import Config, Output, maze, tasks
from interventions import InputError
from tests.support import DATA

QUESTION = "S   " " ## " " #  " "   G"  # fmt: skip
ANSWER = "Sooo" " ##o" " # o" "   G"  # fmt: skip
MAZES = maze.generate(6, 8, seed=1)
ROWS = [line.replace('"', "").split(",") for line in maze.to_csv(MAZES).splitlines()[1:]]


def tokens(text):
    return np.array(["?# SGo".index(mark) for mark in text], np.uint8)


def distance(cells, side):
    """Counts the moves from S to G, a ring of cells at a time."""
    free = {divmod(n, side) for n in np.flatnonzero(cells != maze.WALL)}
    ring, goal = (
        {divmod(np.argmax(cells == maze.START), side)},
        divmod(np.argmax(cells == maze.END), side),
    )
    for moves in range(side**2):
        if goal in ring:
            return moves
        free -= ring
        ring = {
            (r + a, c + b) for r, c in ring for a, b in ((0, 1), (1, 0), (0, -1), (-1, 0))
        } & free
    return None


def test_generated_mazes_have_a_long_shortest_path_marked():
    hard = maze.generate(2)
    for mazes, side, shortest in ((hard, 30, 111), (MAZES, 8, 16), (maze.augment(MAZES), 8, 16)):
        for question, solution in zip(mazes.question, mazes.solution, strict=True):
            moves = (solution == maze.PATH).sum() + 1
            only_path = np.where(solution == maze.OPEN, maze.WALL, solution)
            assert distance(question, side) == distance(only_path, side) == moves >= shortest
            np.testing.assert_array_equal(
                np.where(solution == maze.PATH, maze.OPEN, solution), question
            )
    np.testing.assert_array_equal(maze.generate(2, 8, seed=1).question, MAZES.question[:2])
    assert len({row.tobytes() for row in maze.augment(MAZES[[0] * 99]).question}) == 8


@pytest.mark.parametrize(
    ("answer", "solved", "connected", "optimal", "overlap"),
    [
        (ANSWER, True, True, True, 1),
        ("S   " "o## " "o#  " "oooG", False, True, True, 0),
        ("Sooo" " ##o" " #oo" "   G", False, True, False, 5 / 6),
        ("Sooo" " ## " " # o" "   G", False, False, False, 4 / 5),
        ("Soo " " #o " " #o " "  oG", False, False, False, 2 / 8),
        ("Sooo" " ##o" "   o" "   G", False, True, False, 1),
    ],
)  # fmt: skip
def test_path_metrics(answer, solved, connected, optimal, overlap):
    output = Output(np.eye(6)[tokens(answer)], None)
    found = jax.jit(maze.metrics)(output, maze.Mazes(tokens(QUESTION), tokens(ANSWER)), output)
    assert [found[name] for name in ("solved", "connected", "optimal")] == [
        solved,
        connected,
        optimal,
    ]
    assert found["path_overlap"] == pytest.approx(overlap)


@pytest.mark.parametrize(
    "text",
    [
        maze.to_csv(MAZES),
        "source,question,answer,rating\n" + "".join(f"maze,{q},{a},17\n" for q, a in ROWS),
        "\ufeffMy mazes\r\n\r\nAnswer;Question\r\n" + "".join(f"{a};{q}\r\n;\r\n" for q, a in ROWS),
        "".join(f"{q.lower()}\t{a.upper()}\n" for q, a in ROWS).replace(" ", "\xa0"),
        "".join(f"{q}\n" for q, _ in ROWS),
    ],
)
def test_files_as_people_save_them(text, tmp_path):
    (path := tmp_path / "mazes.csv").write_text(text, encoding="utf-8", newline="")
    np.testing.assert_array_equal(maze.read(path).question, MAZES.question)
    np.testing.assert_array_equal(maze.read(path, 2).solution, MAZES.solution[:2])


def test_upstreams_built_folder(tmp_path):
    (tmp_path / "test").mkdir()
    np.save(tmp_path / "test" / "all__inputs.npy", MAZES.question)
    np.save(tmp_path / "test" / "all__labels.npy", MAZES.solution)
    np.testing.assert_array_equal(maze.read(tmp_path).labels, MAZES.solution)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (QUESTION[:-2] + "G", "line 2: a maze has 15 cells, not 16"),
        (f"{QUESTION}, {ANSWER}", "added beside a separator"),
        (QUESTION.replace(" ", ".", 1), "line 2: '.' is not a cell"),
        ("S#  ##" + " " * 9 + "G", "line 2: there is no path"),
        (QUESTION.replace("G", "S"), "one S and one G"),
        (ANSWER, "a solution but no question"),
        (f"{QUESTION},{ANSWER.replace('o', ' ', 1)}", "does not join S to G"),
        (f"{QUESTION},{ANSWER.replace('#', ' ', 1)}", "of another maze"),
        ("1" * 81, "holds no maze"),
    ],
)
def test_a_bad_maze_is_named_by_its_line(line, message, tmp_path):
    (path := tmp_path / "mazes.csv").write_text(f"{QUESTION}\n{line}\n")
    with pytest.raises(InputError, match=message):
        maze.read(path)


def test_a_file_of_the_other_task_is_called_that(tmp_path):
    (mazes := tmp_path / "mazes.csv").write_text(maze.to_csv(maze.generate(1, 9, 4, seed=0)))
    with pytest.raises(InputError, match="holds mazes, and this model is for Sudoku"):
        tasks.read(tasks.of(Config()), mazes)
    with pytest.raises(InputError, match="holds Sudoku, and this model is for mazes"):
        tasks.read(tasks.of(Config(task="maze")), DATA / "hrm-trained" / "puzzles.csv")
