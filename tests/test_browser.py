"""The interactive views, in headless Chromium with no network."""

import html
import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import xarray as xr

import analysis
import convert
import hrm_jax
import interventions as iv
from hrm_jax import maze, sudoku
from tests.support import DATA, toy_sweep

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
HOSTILE = "</script><b>'\""


@pytest.fixture
def browse(tmp_path):
    """Opens a page, and returns what a script gives back there."""
    if not BROWSER:
        pytest.skip("Chromium is not installed.")

    def run(page, script):
        report = f"document.title = JSON.stringify((() => {{ {script} }})())"
        later = f"<script>addEventListener('load', () => {report})</script>"
        (tmp_path / "page.html").write_text(f"<meta charset=utf-8><title></title>{page}{later}")
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'own'}"]
        command = [BROWSER, *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
        dom = subprocess.run(
            command, capture_output=True, text=True, timeout=120, check=True
        ).stdout
        return json.loads(html.unescape(re.search(r"<title>(.*?)</title>", dom)[1]))

    return run


READ_BOARDS = """
const view = document.querySelectorAll(".scanlens-boards")[1];
const boards = () => Array.from(view.querySelectorAll(".sl-grid"), grid =>
  Array.from(grid.children, cell => [cell.textContent, cell.className]));
"""


def marked(board, kind):
    return [n for n, (_, kinds) in enumerate(board) if f"sl-{kind}" in kinds.split()]


def test_boards_step_and_mark_givens_violations_and_changes(browse):
    puzzles = sudoku.read("bundled", 2)
    edit = iv.zero("z_H", step=iv.each({"first": 0, HOSTILE: 1}))
    result = iv.sweep(convert.load("bundled"), puzzles, edit, steps=3, by_step=True, lanes=1)
    script = """
    for (const select of view.querySelectorAll("select")) select.selectedIndex = 1;
    view.querySelector("[name=back]").click();
    const style = (kind, part) => getComputedStyle(view.querySelector(`.sl-${kind}`), part);
    const text = (tag, n) => view.querySelectorAll(tag)[n].textContent;
    return [boards(), text("output", 0), text("option", 3),
      [style("given").fontWeight, style("wrong").textDecorationLine, style("differs").outlineStyle,
       style("violation", "::before").borderTopStyle,
       style("changed", "::after").clipPath.slice(0, 7)]];
    """
    # Two on a page, as in a notebook.
    page = 2 * hrm_jax.watch(result, puzzles)._repr_html_()
    (unedited, edited), caption, name, styles = browse(page, READ_BOARDS + script)
    assert (caption, name) == ("After step 1", f"zero z_H, step {HOSTILE}")
    assert styles == ["800", "underline", "dashed", "solid", "polygon"]
    baseline = result.baseline_answer_by_step.values[1, 1]
    before, board = result.answer_by_step.values[1, 1, :2]
    assert [int(text) for text, _ in unedited] == baseline.tolist()
    assert [int(text) for text, _ in edited] == board.tolist()
    row, column = np.divmod(np.arange(81), 9)
    units = (row, column, row // 3 * 3 + column // 3)
    repeats = [
        any((board[unit == unit[n]] == board[n]).sum() > 1 for unit in units) for n in range(81)
    ]
    for kind, cells in {
        "given": puzzles.question[1],
        "wrong": board != puzzles.solution[1],
        "violation": repeats,
        "changed": board != before,
        "differs": board != baseline,
    }.items():
        assert marked(edited, kind) == np.flatnonzero(cells).tolist() != []
    with pytest.raises(iv.InputError, match="not the puzzles"):
        hrm_jax.watch(result, puzzles[[1, 0]])
    with pytest.raises(iv.InputError, match="Select along model first"):
        hrm_jax.watch(xr.concat([result, result], "model"), puzzles)


def test_a_maze_is_drawn_too(browse):
    mazes = maze.generate(1, 6, seed=0)
    result = iv.sweep(convert.load(DATA / "hrm-learned"), mazes, steps=1, by_step=True, lanes=1)
    (board,) = browse(2 * hrm_jax.watch(result, mazes).html, READ_BOARDS + "return boards()")
    answer = result.answer.values[0]
    assert marked(board, "wall") == np.flatnonzero(answer == maze.WALL).tolist()
    assert marked(board, "wrong") == np.flatnonzero(answer != mazes.solution[0]).tolist()


def test_a_heatmap_gives_the_value_under_the_pointer_or_the_arrow_keys(browse):
    result = toy_sweep(iv.zero("h", position=iv.each({"a": 0, HOSTILE: 2}), width=iv.each))
    figure = analysis.plot(result, "moved")
    page = figure._repr_html_()
    # Where matplotlib itself draws the middle of each cell.
    places = (figure.axes[0].transData - figure.transFigure).transform([(3, 0), (0, 1)]).tolist()
    script = f"""
    const picture = document.querySelector("img").getBoundingClientRect();
    const read = () => document.querySelector("output").textContent;
    const seen = {places}.map(([x, y]) => {{
      const at = {{clientX: picture.left + x * picture.width,
                   clientY: picture.bottom - y * picture.height}};
      const under = document.elementFromPoint(at.clientX, at.clientY);
      under.dispatchEvent(new MouseEvent("mousemove", at));
      return read();
    }});
    const key = new KeyboardEvent("keydown", {{key: "ArrowRight"}});
    document.querySelector(".scanlens-cells").dispatchEvent(key);
    return [...seen, read()];
    """
    means = result.moved.astype(float).mean("example")
    for text, (position, width) in zip(
        browse(page, script), [("a", 3), (HOSTILE, 0), (HOSTILE, 1)], strict=True
    ):
        value = means.sel(position=position, width=width).item()
        assert text.startswith(f"position {position}, width {width}: {value:.6g} [")
