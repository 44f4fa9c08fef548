"""`watch`: step through a reasoner's boards, unedited beside edited, in a notebook or a page."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import xarray as xr

from hrm_jax import tasks
from hrm_jax.arc.variants import PALETTE
from hrm_jax.grids import Grids
from hrm_jax.sudoku.scoring import in_violation
from interventions import InputError
from interventions.extend import describe, swept

_PAGES = jinja2.Environment(loader=jinja2.PackageLoader("hrm_jax"), autoescape=True)
_MOST_CELLS = 3_000_000


@dataclasses.dataclass(frozen=True, repr=False)
class View:
    """A fragment of a page that needs no other file and no network. A notebook shows it."""

    html: str

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as a page of its own."""
        head = '<!doctype html><html lang="en"><meta charset="utf-8"><title>Boards</title>\n'
        Path(path).expanduser().write_text(head + self.html, encoding="utf-8")

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return "View of boards. Show it in a notebook, or save it as a page."


def watch(result: xr.Dataset, puzzles: Grids) -> View:
    """Shows the answer after each step, for each puzzle and condition of a result.

    Args:
        result: From `sweep(..., by_step=True)`, or any selection from that.
        puzzles: All of the sweep's puzzles, even if the result has been cut down.
    """
    if "answer_by_step" not in result:
        raise InputError("watch needs each step's answer. Sweep puzzles with by_step=True.")
    result = result if "example" in result.dims else result.expand_dims("example")
    examples, grid = result.example.values, swept(result)
    if joined := set(grid) & set(result.baseline_answer_by_step.dims):
        raise InputError(f"watch shows one model. Select along {', '.join(joined)} first.")
    if not isinstance(puzzles, Grids) or examples.max() >= len(puzzles):
        raise InputError("Give watch all the puzzles that the sweep ran on.")
    if result.answer_by_step.size > _MOST_CELLS:
        raise InputError(
            f"That is {result.answer_by_step.size:,} cells, and a view holds {_MOST_CELLS:,}. "
            "Select some first, as in result.isel(example=slice(10))."
        )
    before = result.baseline_answer_by_step.values[:, None]
    after = result.answer_by_step.transpose("example", *grid, ...).values
    boards = np.concatenate([before, after.reshape(len(examples), -1, *before.shape[2:])], 1)
    if np.isnan(boards).any():
        raise InputError("Some of these rows are not done yet. Select those that are.")
    boards, own = boards.astype(np.uint8), puzzles[examples]
    if "baseline_hamming_by_step" in result:
        wrong = ((boards[:, 0] != own.solution[:, None]) & (own.labels[:, None] != 0)).sum(-1)
        if (wrong != result.baseline_hamming_by_step.values).any():
            raise InputError("These are not the puzzles that the sweep ran on, in their order.")
    style = tasks.of_puzzles(puzzles).style
    broken = _violations(boards) if style == "digits" else np.zeros_like(boards)
    data = {
        "style": style,
        "palette": PALETTE if style == "colours" else (),
        "side": math.isqrt(boards.shape[-1]),
        "steps": result.at_step.values.tolist(),
        "questions": _text(own.question),
        "solutions": _text(own.solution),
        "boards": _text(boards + 13 * broken),
    }
    edited = "edit" not in result.coords or bool((result.edit != "none").any())
    names = _conditions(result, grid) if edited else []
    page = _PAGES.get_template("boards.html")
    return View(page.render(data=data, examples=examples.tolist(), conditions=names))


def _violations(boards: np.ndarray) -> np.ndarray:
    return in_violation(boards).any(-2).astype(np.uint8)


def _text(cells: np.ndarray) -> Any:
    """Returns each board as a string, with "A" for 0. A cell in violation has 13 added."""
    letters = np.ascontiguousarray(cells + ord("A"), np.uint8)
    return letters.view(f"S{cells.shape[-1]}")[..., 0].astype(str).tolist()


def _conditions(result: xr.Dataset, grid: list[str]) -> list[str]:
    labels = {
        n: x for n, x in result.coords.items() if set(x.dims) <= set(grid) and n != "condition"
    }
    cells = np.ndindex(*(result.sizes[axis] for axis in grid))
    return [
        describe({n: x.variable.isel(at, missing_dims="ignore").item() for n, x in labels.items()})
        for at in (dict(zip(grid, cell, strict=True)) for cell in cells)
    ]
