"""A figure that shows itself in a notebook or a report, where its heatmaps answer the pointer."""

import base64
import io
import warnings
from typing import Any, Self

import jinja2
import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.text import Text

_PAGES = jinja2.Environment(loader=jinja2.PackageLoader("analysis.figures"), autoescape=True)
_MOST_CELLS = 200_000


class Plot(Figure):
    """A matplotlib Figure that needs no pyplot to be seen. `savefig` writes it to a file.

    `details` has, for a heatmap's image, its `rows` and `columns` of labels, and any arrays
    `low`, `high` and `words`; or `readable: False` if its pixels are no cells to point at.
    """

    def __init__(self, figsize: tuple[float, float], **options: Any) -> None:
        super().__init__(figsize=figsize, **{"layout": "constrained", **options})
        self.details: dict[AxesImage, dict[str, Any]] = {}

    def as_written(self) -> Self:
        """Makes all the text so far plain: a "$" in a user's label does not start mathematics."""
        for text in self.findobj(Text):
            text.set_parse_math(False)
        return self

    def html(self, about: str = "Plot") -> str:
        """Returns a fragment of a page. It needs no other file and no network."""
        # Text stays text, so the browser draws the tokens that matplotlib's font lacks.
        with mpl.rc_context({"svg.hashsalt": "scanlens", "svg.fonttype": "none"}):
            svg = base64.b64encode(self._drawn("svg", metadata={"Date": None})).decode()
        images = [image for panel in self.axes for image in panel.images]
        images = [x for x in images if self.details.get(x, {}).get("readable", True)]
        maps = [self._cells(x) for x in images if np.size(x.get_array()) <= _MOST_CELLS]  # type: ignore[arg-type]
        width = round(self.get_figwidth() * 104)
        striped = any(mark.get_hatch() for panel in self.axes for mark in panel.collections)
        page = _PAGES.get_template("plot.html")
        return page.render(svg=svg, maps=maps, about=about, width=width, striped=striped)

    def pdf(self) -> bytes:
        """Returns a file for a paper, with its fonts embedded as publishers ask."""
        with mpl.rc_context({"pdf.fonttype": 42}):
            return self._drawn("pdf", metadata={"CreationDate": None})

    def _repr_html_(self) -> str:
        return self.html()

    def _repr_png_(self) -> bytes:
        return self._drawn("png")

    def _drawn(self, kind: str, **options: Any) -> bytes:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing|.*does not support .* natively")
            self.savefig(content := io.BytesIO(), format=kind, **options)
        return content.getvalue()

    def _cells(self, image: AxesImage) -> dict[str, Any]:
        """Returns where a heatmap lies in the figure, and its values, from the top row down."""
        panel, values = image.axes, np.ma.filled(image.get_array().astype(float), np.nan)  # type: ignore[union-attr]
        found: dict[str, Any] = {
            "rows": range(len(values)),
            "columns": range(values.shape[1]),
            "values": values,
        }
        found |= self.details.get(image, {})
        downwards = slice(None, None, 1 if panel.yaxis_inverted() else -1)
        box = panel.get_position()
        numbers: dict[str, Any] = {
            name: [
                ["" if np.isnan(x) else f"{x:z.6g}" for x in row] for row in found[name][downwards]
            ]
            for name in ("values", "low", "high")
            if name in found
        }
        return {
            "box": [round(100 * x, 3) for x in (box.x0, 1 - box.y1, box.width, box.height)],
            "axes": [panel.get_ylabel() or self.axes[0].get_ylabel(), panel.get_xlabel()],
            "rows": list(map(str, found["rows"]))[downwards],
            "columns": list(map(str, found["columns"])),
            **numbers,
            **({"words": found["words"][downwards].tolist()} if "words" in found else {}),
        }
