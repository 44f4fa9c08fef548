"""Puzzle files as people save and type them."""

import re

import numpy as np
import pytest

from hrm_jax import sudoku
from hrm_jax.sudoku.board import to_text
from interventions import InputError

THREE = sudoku.generate(3, 30, seed=4)
Q, A = ([to_text(board) for board in boards] for boards in (THREE.question, THREE.solution))
ZEROS = [question.replace(".", "0") for question in Q]


def lines(form, header=""):
    return header + "".join(
        form.format(q=q, z=z, a=a) + "\n" for q, z, a in zip(Q, ZEROS, A, strict=True)
    )


def rows(board):
    return [board[i : i + 9] for i in range(0, 81, 9)]


def grid(board, row=lambda r: r):
    return "".join(row(r) + "\n" for r in rows(board))


def ruled(board, bar="|", rule="------+-------+------"):
    shown = [f" {bar} ".join(" ".join(r[i : i + 3]) for i in (0, 3, 6)) for r in rows(board)]
    return "\n".join([*shown[:3], rule, *shown[3:6], rule, *shown[6:]]) + "\n"


FORMS = {
    "sudoku-extreme": lines("01_file1,{q},{a},12", "source,question,answer,rating\n"),
    "our own": sudoku.to_csv(THREE),
    "dots": lines("{q}"),
    "zeros": lines("{z}"),
    "count and solution": lines("{q}:1:{a}"),
    "solution first": lines("{a}\t{z}", "Solution\tPuzzle\n"),
    "id and rating": lines("0000183b305c {z}  1.2"),
    "numbered, below one that is commented out": lines("#7,{q}", f"#{Q[2]}\n"),
    "a trailing comment": lines("{q} # from the 2020 set"),
    "a European spreadsheet": "\ufeff"
    + lines(
        '"{q}";"{a}";1,5\n;;', "sep=;\nMy puzzles 2026-01-31;;\n\nQUESTION;ANSWER;Rating\n"
    ).replace("\n", "\r\n"),
    "kept as text in a spreadsheet": lines('="{z}",\'{a}'),
    "a solution lost to a spreadsheet": lines("{q},6.93817E+80"),
    "two files joined": sudoku.to_csv(THREE[:1]) + "\ufeff" + sudoku.to_csv(THREE[1:]),
    "a word processor's ellipsis": lines("{q}").replace("...", "…"),
    "a cell to a field": "".join(",".join(z) + "\n" for z in ZEROS),
    "rows with spaces between": "".join(" ".join(rows(q)) + "\n" for q in Q),
    "JSON Lines": lines('{{"puzzle": "{z}", "solution": "{a}"}}'),
    "grids with titles": "".join(f"Grid 0{i}\n{grid(z)}" for i, z in enumerate(ZEROS)),
    "grids with nothing between": "".join(map(grid, Q)),
    "ruled grids": "\n".join(map(ruled, Q)),
    "boxed grids": "\n".join(ruled(q, "│", "──────┼───────┼──────") for q in Q),
    "grids and their solutions": "".join(
        f"Puzzle\n{grid(q)}\nSolution\n{grid(a)}" for q, a in zip(Q, A, strict=True)
    ),
    "grids in a spreadsheet": ",,,,,,,,\n".join(
        grid(q, lambda r: ",".join(r).replace(".", "")) for q in Q
    ),
}


def write(tmp_path, text):
    (tmp_path / "puzzles.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / "puzzles.txt"


def assert_same(found, expected=THREE):
    np.testing.assert_array_equal(found.question, expected.question)
    np.testing.assert_array_equal(found.solution, expected.solution)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_puzzles(form, tmp_path):
    assert_same(sudoku.read(write(tmp_path, FORMS[form])))
    assert_same(sudoku.read(write(tmp_path, FORMS[form]), limit=2), THREE[:2])


def impossible():
    """A wrong digit that repeats no given."""
    for cell in np.flatnonzero(THREE.question[0] == 0):
        for digit in set("123456789") - {A[0][cell]}:
            board = Q[0][:cell] + digit + Q[0][cell + 1 :]
            others = [c for c in range(81) if c != cell and board[c] == digit]
            if all(c // 27 != cell // 27 and c % 9 // 3 != cell % 9 // 3 for c in others):
                return board


AMBIGUOUS = A[0].replace("1", ".").replace("2", ".")
FAULTS = {
    "line 2: the board has 80 cells, not 81": f"{Q[0]}\n{Q[1][1:]},{A[1]}",
    "line 1: the board has 82 cells": f"{Q[0]}.",
    "line 1: the board has 80 cells": f"{Q[0][1:]},5",
    "Were its leading zeros dropped?": "0" + ZEROS[0][2:],
    "line 1: 'x' at character 3": f"{Q[0][:2]}x{Q[0][3:]}",
    "line 2: '-' at character": f"source,question\nsrc,{Q[0].replace('.', '-')}",
    "line 2: a spreadsheet has turned a board into": "question,answer\n3.02E+78,4.83E+80",
    "line 1: a spreadsheet has turned": f"3.02E+78,{A[0]}",
    "line 2: it has a solution but no puzzle": f"{Q[0]},{A[0]}\n,{A[1]}",
    "line 2: 'src,,,4' is neither": f"source,question,answer,rating\nsrc,,,4\nsrc,{Q[0]},,1",
    "line 2: 'hello' is neither": f"{Q[0]}\nhello\n{Q[1]}",
    "line 1: it has 2 boards": f"{Q[0]} {Q[1]}",
    "line 3: the solution given does not solve": f"{Q[0]}\n\n{Q[1]},{A[0]}",
    "line 2: contradictory: a digit repeats (7 in row 1)": f"{Q[0]}\n77{'.' * 79}",
    "line 2: contradictory: there is no solution": f"{Q[0]}\n{impossible()}",
    "lines 1, 3: ambiguous: there is more than one": f"{AMBIGUOUS}\n{Q[0]}\n{AMBIGUOUS},{A[0]}",
    "line 1: ambiguous: fewer than 17 givens": "." * 81,
    "line 1: the grid that starts here has 8 rows": grid(Q[0])[10:] + "\n" + grid(Q[1]),
    "line 4: '12345678' is neither": grid(Q[0])[:30] + "12345678\n" + grid(Q[0])[40:],
    "there are no puzzles in it": "question,answer\n",
    "is not UTF-8 text": Q[0].encode("utf-16"),
    "line 1: it is longer than": "1" * 200_000,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_with_its_line(message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        sudoku.read(write(tmp_path, FAULTS[message]))


def test_a_damaged_file_gives_an_error_or_all_of_its_puzzles(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(400):
        text = list(
            FORMS[rng.choice(["sudoku-extreme", "dots", "grids with titles", "ruled grids"])]
        )
        text[rng.integers(len(text))] = rng.choice(["", "x", "\n", ",", " ", "-", "55"])
        try:
            found = sudoku.read(write(tmp_path, "".join(text)))
        except InputError:
            continue
        assert len(found) == 3, "".join(text)
        assert_same(found)


def test_a_built_folder_is_read_by_split(tmp_path):
    for split, part, dtype in (("train", THREE[:2], np.int64), ("test", THREE, np.uint8)):
        (tmp_path / split).mkdir()
        np.save(tmp_path / split / "all__inputs.npy", part.question.astype(dtype) + 1)
        np.save(tmp_path / split / "all__labels.npy", part.solution.astype(dtype) + 1)
    assert_same(sudoku.read(tmp_path))
    assert_same(sudoku.read(tmp_path / "train"), THREE[:2])
    assert_same(sudoku.read(tmp_path, split="train", limit=1), THREE[:1])
    for array, message in [
        (THREE.question, "example 0 of all__inputs.npy has a token outside 1 to 10"),
        (np.ones((3, 900), np.uint8), "not 81 tokens a row"),
        (np.array([{}]), "not a plain array"),
        (THREE.tokens[:2], "2 inputs but 3 labels"),
    ]:
        np.save(tmp_path / "test" / "all__inputs.npy", array)
        with pytest.raises(InputError, match=message):
            sudoku.read(tmp_path)
    with pytest.raises(InputError, match="No such file"):
        sudoku.read(tmp_path / "missing.csv")
