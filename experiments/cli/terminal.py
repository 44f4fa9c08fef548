"""Progress bars, tables and boards for the terminal."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

import pandas as pd
from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from experiments.output.report import PROSE
from hrm_jax.arc.variants import PALETTE
from hrm_jax.boards import Board

_SECONDS_BETWEEN_LINES = 60
_STYLES = {"given": "bold", "right": "cyan", "wrong": "bold red underline", "blank": "dim"}
_STYLES |= {"wall": "dim", "end": "bold green", "path": "cyan", "missed": "bold red"}


def say(*things: object) -> None:
    """Prints to standard output. Text is never read as markup, and paths are not wrapped."""
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(*things, soft_wrap=all(isinstance(thing, str) for thing in things))


@contextlib.contextmanager
def progress_bar(label: str, *, transient: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes the work done and the total. The bar is on standard error."""
    columns = (
        progress.TextColumn(label, markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    # In a log file, a bar that vanishes would leave an empty line.
    hidden = transient and not console.is_terminal
    with progress.Progress(*columns, console=console, transient=transient, disable=hidden) as bar:
        task = bar.add_task(label, total=None)
        logged = time.monotonic()

        def update(done: int, total: int) -> None:
            nonlocal logged
            bar.update(task, completed=done, total=total)
            # A log file would otherwise show nothing until the end.
            if not console.is_terminal and time.monotonic() - logged > _SECONDS_BETWEEN_LINES:
                print(f"{label}: {done / total:.1%}", file=sys.stderr, flush=True)
                logged = time.monotonic()

        yield update


def spinner(label: str) -> contextlib.AbstractContextManager[object]:
    """Shows that work of unknown length is going on."""
    return Console(stderr=True).status(label)


def show_table(frame: pd.DataFrame) -> None:
    """Prints a table whose cells are already formatted."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in frame.columns:
        table.add_column(Text(name), justify="left" if name in PROSE else "right", overflow="fold")
    for row in frame.itertuples(index=False):
        table.add_row(*(Text(str(cell)) for cell in row))
    say(table)


def show_boards(boards: list[Board]) -> None:
    """Prints boards side by side. A wrong digit is red and has a star."""
    table = Table(box=None, pad_edge=False)
    for board in boards:
        table.add_column(Text(board.caption))
    table.add_row(*map(_draw, boards))
    say(table)


def _draw(board: Board) -> Text:
    text = Text()
    if board.style != "digits":
        for index, (mark, kind) in enumerate(board.cells, 1):
            if board.style == "maze":
                text.append({"wrong": "x", "missed": "."}.get(kind, mark), _STYLES[kind])
            else:
                style = f"white on {PALETTE[int(mark)]}" if mark else ""
                text.append(f"{mark:1}{'*' if 'wrong' in kind else ' '}", style)
            if index % board.side == 0:
                text.append("\n")
        return text
    for index, cell in enumerate(board.cells):
        text.append(cell.mark or ".", _STYLES[cell.kind])
        text.append("*" if cell.kind == "wrong" else " ", "red")
        if index % 9 in (2, 5):
            text.append("| ", "dim")
        elif index % 9 == 8:
            text.append("\n------+-------+------\n" if index in (26, 53) else "\n", "dim")
    return text
