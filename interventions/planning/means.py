"""What the `mean` edit averages: what each example's run keeps, and how much that counts.

In sequences, only the prompts' tokens count. The first token's activations are often a hundred
times as large as the others', so it has a mean of its own, and the later tokens share another.
"""

import numpy as np
from jaxtyping import Bool, Float

from interventions.errors import InputError
from interventions.language.records import Capture
from interventions.planning.layout import Layout
from interventions.planning.positions import SCORED
from interventions.store.corrections import FIRST_TOKEN, PROMPT_ONLY


def kept_for(
    site: str,
    layout: Layout,
    over: range,
    per_position: bool,
    selected: Bool[np.ndarray, "sequence position"],
) -> Capture:
    """Returns what each unedited run must keep for a mean at a site.

    Args:
        site: Where the mean is taken.
        layout: The model's sites on these examples.
        over: The examples that are averaged, as places in the pool.
        per_position: Whether each position has a mean of its own.
        selected: The positions that get the mean. It is read only for sequences.
    """
    axes = layout.site(site).axes
    if not (positions := layout.positions):
        pooled = "position" in axes and not per_position
        return Capture(site, mean=(axes.index("position"),) if pooled else ())
    lengths = positions.lengths[over]
    if SCORED in axes:
        if 1 == lengths.min() < lengths.max():
            positions.corrections.add(FIRST_TOKEN)
        if layout.sizes[site][SCORED] == 1:
            return Capture(site)
        if per_position:
            raise InputError("A mean per scored position needs answers and foils of one token.")
        positions.corrections.add(PROMPT_ONLY)
        axis = axes.index(SCORED)
        return Capture(site, picks=(*[None] * axis, (0,)), mean=(axis,))
    if "position" not in axes:
        return Capture(site)
    beyond_the_first_prompt = selected[: positions.count, lengths[0] :].any()
    if per_position:
        if np.ptp(lengths) or beyond_the_first_prompt:
            raise InputError(
                "A mean per position needs prompts of one length, and positions in them."
            )
        return Capture(site)
    if lengths.max() == 1 and beyond_the_first_prompt:
        raise InputError(
            "Every prompt is one token, so there is no mean for the positions after it. "
            "Select position=0, or use longer prompts."
        )
    positions.corrections.add(FIRST_TOKEN)
    prompt = layout.register(positions.select("prompt"))
    return Capture(site, ragged=((axes.index("position"), prompt),), first_and_rest=True)


def weights_of(capture: Capture, layout: Layout, over: range) -> Float[np.ndarray, "example"]:
    """Returns each example's share of the mean."""
    weights: Float[np.ndarray, "example"] = np.ones(len(over))
    if layout.positions and SCORED in layout.sites[capture.site].axes:
        # The readout of a prompt of one token reads a first token.
        longer = layout.positions.lengths[over] > 1
        weights = 1.0 * longer if longer.any() else weights
    return weights / weights.sum()


def finished(
    capture: Capture, layout: Layout, over: range, average: Float[np.ndarray, "step *site"]
) -> Float[np.ndarray, "step *site"]:
    """Turns the average of what the examples kept into the mean, in float32."""
    if capture.first_and_rest and (positions := layout.positions):
        # Each example kept a sum over its later tokens, so a longer prompt counts for more.
        later = positions.lengths[over].mean() - 1
        axes_after = len(layout.sites[capture.site].axes) - 1 - capture.ragged[0][0]
        average = average / np.reshape([1, later or 1], (2, *[1] * axes_after))
    return average.astype(np.float32)
