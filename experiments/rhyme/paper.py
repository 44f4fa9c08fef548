"""Published figures from Ma and Rui, "Where's the Plan?" (arXiv 2605.07984). None of them is ours.

Patching rates are on their five pairs, by their rule. Those at all layers, and steering's, are
printed in the paper. The others were recomputed from the results in its repository.
"""

import re
from typing import NamedTuple


class Published(NamedTuple):
    """Percentages: clean rhymes unpatched, corrupt rhymes under patches, and probes' rhymes."""

    unpatched: int
    peak_word: int
    peak_newline: int
    all_word: int
    all_newline: int
    probe_newline: int | None = None
    probe_next: int | None = None
    # Top-5 accuracy for the token 1, 2, 3 and 8 ahead.
    ahead: tuple[float | None, ...] = (None,) * 4
    five_heads: int | None = None
    steered_newline: str | None = None


MODELS = {
    "Qwen3-0.6B": Published(2, 7, 7, 1, 7, 12, 10),
    "Qwen3-1.7B": Published(11, 21, 4, 15, 2, 8, 9),
    "Qwen3-4B": Published(31, 48, 7, 42, 7, 15, 12),
    "Qwen3-8B": Published(51, 54, 7, 53, 2, 17, 14),
    "Qwen3-14B": Published(51, 73, 5, 63, 7, 55, 24),
    "Qwen3-32B": Published(49, 74, 4, 76, 1, 56, 24, (61.5, 38.0, 27.3, 16.3)),
    "gemma-3-1b-it": Published(53, 55, 6, 37, 1, 27, 20),
    "gemma-3-4b-it": Published(96, 93, 0, 78, 0, 83, 49),
    "gemma-3-12b-it": Published(96, 91, 0, 90, 0, 82, 61),
    "gemma-3-27b-it": Published(
        96, 83, 64, 85, 67, 86, 70, (60.6, 40.4, 29.4, 16.3), 46, "85 to 95"
    ),
    # The smaller Llamas' probes were on base models, which these are not.
    "Llama-3.2-1B-Instruct": Published(61, 66, 3, 59, 2),
    "Llama-3.2-3B-Instruct": Published(84, 91, 1, 87, 0),
    "Llama-3.1-8B-Instruct": Published(81, 85, 0, 79, 0),
    "Llama-3.1-70B-Instruct": Published(84, 86, 2, 75, 2, 78, 53, (58.3, 37.1, 27.1, 17.7)),
}


def published(source: str) -> Published | None:
    """Returns the figures for a hub id, or for a folder that is named after the model."""
    name = re.split(r"[/\\]", source.rstrip("/\\"))[-1].lower().removeprefix("meta-")
    return next((figures for model, figures in MODELS.items() if model.lower() == name), None)
