"""Draws the strongest edges as a graph, with each one's score under the pointer.

The input is at the bottom. Heads stand in columns by their number, MLPs on the right, and a
reasoner's states on the left.
"""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import xarray as xr

from interventions import Circuit, InputError
from interventions.extend import EMBED, LOGITS, check_number

_PAGES = jinja2.Environment(loader=jinja2.PackageLoader("analysis.figures"), autoescape=True)
_MOST_EDGES = 2000
_ROW, _BOX_HEIGHT, _LETTER, _MARGIN, _LEGEND = 46, 20, 6.8, 60, 44
_HELPS, _HINDERS = "#0072b2", "#d55e00"
# Where an edge meets a head, as a share of its width from the middle.
_PORTS = {"q": -0.32, "k": 0.0, "v": 0.32}
_HEAD, _MLP = re.compile(r"\.h(\d+)$"), re.compile(r"(^|\.)(m|mix)\d+$")


class _Edge(NamedTuple):
    sender: str
    receiver: str
    score: float

    @property
    def node(self) -> str:
        """The part that the receiver belongs to."""
        return self.receiver[:-2] if self.port else self.receiver

    @property
    def port(self) -> str:
        """Which of a head's inputs it is, or ""."""
        return self.receiver[-1] if _HEAD.search(self.receiver[:-2]) else ""


@dataclasses.dataclass(frozen=True, repr=False)
class Drawing:
    """An SVG that shows itself in a notebook or a report. It needs no script and no network."""

    svg: str

    def html(self, about: str = "") -> str:
        """Returns a fragment of a page."""
        return f'<div style="overflow-x: auto">{self.svg}</div>'

    def savefig(self, path: str | os.PathLike[str]) -> None:
        """Writes the SVG file."""
        if Path(path).suffix.lower() != ".svg":
            raise InputError(f"A circuit is drawn as SVG, so its file ends in .svg; not {path}.")
        Path(path).expanduser().write_text(self.svg, encoding="utf-8")

    def _repr_html_(self) -> str:
        return self.html()


def draw_circuit(scores: xr.Dataset, edges: int | Circuit = 50) -> Drawing:
    """Draws a result of `score_edges`: so many of its strongest edges, or those of a circuit."""
    if not isinstance(scores, xr.Dataset) or "sender" not in scores.coords:
        raise InputError(f"Expected the Dataset of score_edges, not {type(scores).__name__}.")
    order = np.argsort(-abs(scores.score.values), kind="stable")
    if isinstance(edges, Circuit):
        if edges.model != scores.attrs["model"]:
            raise InputError("This circuit was made for another model than these scores.")
        order = order[
            edges.kept[edges.graph.numbers(scores.sender.values, scores.receiver.values)][order]
        ]
        edges = len(order)
    check_number("The number of edges to draw", edges, 1, _MOST_EDGES)
    top = scores.isel(edge=order[:edges])
    columns = (top[name].values.tolist() for name in ("sender", "receiver", "score"))
    drawn = list(map(_Edge, *columns))
    depth = dict(zip(top.sender.values.tolist(), top.sender_depth.values.tolist(), strict=True))
    depth |= zip((edge.node for edge in drawn), top.receiver_depth.values.tolist(), strict=True)
    box = _LETTER * max(map(len, depth)) + 12
    at, width, height = _positions(depth, box)
    towards_corrupt = np.sign(float((scores.empty - scores.full).mean()))
    strongest = abs(drawn[0].score) or 1.0
    # The strongest come last, so that they lie on top.
    lines = [_line(edge, at, box, strongest, towards_corrupt) for edge in reversed(drawn)]
    nodes = [
        {"name": name, "x": x, "y": y, "about": _about(name, drawn)} for name, (x, y) in at.items()
    ]
    sizes = {"width": width, "height": height, "box": box, "box_height": _BOX_HEIGHT}
    page = _PAGES.get_template("circuit.svg")
    return Drawing(page.render(lines=lines, nodes=nodes, helps=_HELPS, hinders=_HINDERS, **sizes))


def _positions(
    depth: dict[str, int], box: float
) -> tuple[dict[str, tuple[float, float]], float, float]:
    """Returns the middle of each node, and the size of the drawing."""

    def column(name: str) -> float:
        if head := _HEAD.search(name):
            return int(head[1])
        return np.inf if _MLP.search(name) else -np.inf

    columns = sorted({column(name) for name in depth if name not in (EMBED, LOGITS)})
    rows = sorted(set(depth.values()), reverse=True)
    width = max(len(columns) * (box + 10) + 2 * _MARGIN, 560)
    pitch = (width - 2 * _MARGIN) / max(len(columns), 1)
    at = {}
    for name, own in depth.items():
        is_end = name in (EMBED, LOGITS)
        x = width / 2 if is_end else _MARGIN + pitch * (columns.index(column(name)) + 0.5)
        at[name] = round(x, 1), float(_BOX_HEIGHT + _ROW * rows.index(own))
    return at, width, _ROW * len(rows) + _LEGEND


def _line(
    edge: _Edge, at: dict[str, tuple[float, float]], box: float, strongest: float, sign: float
) -> dict[str, Any]:
    (x0, y0), (x1, y1) = at[edge.sender], at[edge.node]
    in_one_column, y0, y1 = x0 == x1, y0 - _BOX_HEIGHT / 2, y1 + _BOX_HEIGHT / 2
    x1 += box * _PORTS.get(edge.port, 0)
    rise = y0 - y1
    # An edge that would run through the nodes of its column bows out around them.
    bow = min(box * 0.7 + rise / 12, box / 2 + _MARGIN) if in_one_column and rise > _ROW else 0
    bend = rise / 8 if bow else min(rise / 2, _ROW / 2)
    path = (
        f"M{x0} {y0} C{x0 + bow:.1f} {y0 - bend:.1f} {x1 + bow:.1f} {y1 + bend:.1f} {x1:.1f} {y1}"
    )
    helps = edge.score * sign >= 0
    return {
        "path": path,
        "width": round(0.6 + 5 * np.sqrt(abs(edge.score) / strongest), 2),
        "helps": helps,
        "about": f"{edge.sender} \N{RIGHTWARDS ARROW} {edge.receiver}: {edge.score:+.4g}",
        "port": edge.port,
        "x": round(x1, 1),
        "y": y1,
    }


def _about(node: str, drawn: list[_Edge]) -> str:
    own = (edge for edge in drawn if node in (edge.sender, edge.node))
    lines = (f"{x.sender} \N{RIGHTWARDS ARROW} {x.receiver}: {x.score:+.4g}" for x in own)
    return "\n".join([node, *lines])
