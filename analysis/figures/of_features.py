"""A page of features: their top examples with the tokens shaded, and the tokens they promote."""

from typing import Any

import jinja2
import numpy as np
import xarray as xr
from jaxtyping import Float

from analysis.figures.text import printable
from interventions.extend import check_number

_PAGES = jinja2.Environment(loader=jinja2.PackageLoader("analysis.figures"), autoescape=True)


def fragment(
    examples: xr.Dataset, promoted: xr.Dataset | str, about: str, before: int, after: int
) -> str:
    """Returns the view of a `TopExamples`."""
    check_number("before", before, 0, 10**9)
    check_number("after", after, 0, 10**9)
    cards = []
    for number in examples.feature.values:
        own = examples.sel(feature=number)
        most, columns = own.peak.values[0], (own.peak, own.document, own.token, own.activation)
        rows = [
            {"peak": peak, "document": document} | _excerpt(tokens, values, most, before, after)
            for peak, document, tokens, values in zip(*(x.values for x in columns), strict=True)
            if document >= 0
        ]
        sides = {} if isinstance(promoted, str) else _sides(promoted.sel(feature=number))
        cards.append({"number": number, "rate": own.rate.item(), "rows": rows, "sides": sides})
    note = promoted if isinstance(promoted, str) else ""
    return _PAGES.get_template("features.html").render(cards=cards, about=about, note=note)


def page(fragment: str) -> str:
    """Returns a whole document around a fragment."""
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    return f'<!doctype html>\n<html lang="en">{head}<title>Features</title>\n{fragment}\n</html>\n'


def _excerpt(
    tokens: np.ndarray, values: Float[np.ndarray, "position"], most: float, before: int, after: int
) -> dict[str, Any]:
    """Returns the pieces of text around a peak. Tokens that share a character are one piece."""
    peak, length = int(np.nanargmax(values)), 1 + int(np.isfinite(values).sum())
    pieces, start = [], 0
    for end in (np.flatnonzero(tokens[:length] != "") + 1).tolist():
        if end > peak - before and start <= peak + after:
            value = np.fmax.reduce(values[start:end])
            shade = np.nan_to_num(value / most).clip(0)
            title = "context only" if np.isnan(value) else f"{value:.4g}"
            piece = {"text": printable(tokens[end - 1]), "title": title, "shade": f"{shade:.2f}"}
            kind = "peak" if start <= peak < end else "quiet" if np.isnan(value) else ""
            pieces.append(piece | {"kind": kind})
        start = end
    return {"pieces": pieces, "cut_before": peak > before, "cut_after": peak + after + 1 < length}


def _sides(promoted: xr.Dataset) -> dict[str, list[tuple[str, float]]]:
    texts = ([printable(text) for text in side] for side in promoted.text.values)
    pairs = (
        list(zip(*side, strict=True)) for side in zip(texts, promoted.logit.values, strict=True)
    )
    return dict(zip(("Promotes", "Suppresses"), pairs, strict=True))
