"""The study's sizes."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Protocol:
    """Sample sizes. None stands for all that there are.

    Attributes:
        confirming: If given, exact scores alone cover the grids, and lines are sampled only where
            those show something, on this many of the pairs that played no part in choosing.
        sampled_lines: The first lines on which the rate of rhymes is measured.
        layers: How many, evenly spaced, are probed; and without `confirming`, sampled and steered.
        continued: Tokens that the model adds to each passage.
        ranked: The pairs that rank heads at the newline, where each head costs many tokens.
        top: The numbers of heads, and of MLPs, that are patched together.
        controls: Random draws for each of those.
        families: How many are steered, each towards the next, and `steered` lines of each.
    """

    name: str
    lines: int | None = None
    pairs: int | None = None
    passages: int | None = None
    samples: int = 10
    confirming: int | None = None
    sampled_lines: int | None = None
    layers: int | None = None
    continued: int = 64
    ranked: int | None = None
    top: tuple[int, ...] = (1, 2, 3, 5, 10)
    controls: int = 3
    families: int = 12
    steered: int = 8


STANDARD = Protocol(
    name="standard",
    lines=480,
    samples=4,
    confirming=32,
    sampled_lines=120,
    layers=8,
    continued=32,
    ranked=8,
    controls=2,
    steered=4,
)
FULL = Protocol(name="full")
PAPER = Protocol(name="paper", samples=20, controls=5)
QUICK = Protocol(
    name="quick",
    lines=240,
    pairs=16,
    passages=40,
    samples=3,
    layers=6,
    continued=32,
    top=(1, 3),
    controls=1,
    families=4,
    steered=4,
)
