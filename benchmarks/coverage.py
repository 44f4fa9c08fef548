"""Measures how often intervals hold the true mean, with real sweeps as the populations.

Samples are drawn with replacement from a sweep's examples, so the truth is the sweep's own mean.
Each goes through the code that `summarise` and the plots use. `docs/statistics.md` has the results.
"""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
import tyro
import xarray as xr

import convert
import interventions as iv
import llm_jax
from analysis import statistics
from analysis.effects import measures
from experiments.commands import demo
from hrm_jax import sudoku

SIZES = (8, 32, 96)
_NAMES = ("John", "Mary", "Tom", "Anna", "James", "Sarah")
# Some heads act in only one of these, so a small sample can miss most of their effect.
_STORIES = (
    "When {} and {} went to the shops, {} gave the bag to",
    "{} met {}, and {} gave a drink to",
    "After {} and {} had finished a long day at the office, {} handed the keys to",
    "Then {} and {} had lunch. {} passed the salt to",
)


@dataclasses.dataclass(frozen=True)
class Options:
    """What to simulate."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A decoder with at least 6 layers, in which each name is one token."""
    draws: int = 4000
    """Samples of each size. A coverage near 95% then has a standard error of 0.3 points."""
    out: Path = Path("runs/coverage")
    """Where the sweeps are kept, so that they run once."""


def sweeps(options: Options) -> dict[str, xr.Dataset]:
    """Runs the demo's sweep on 96 puzzles, and two patching grids on 120 pairs."""
    puzzles, decoder = sudoku.read("bundled"), convert.load(options.model)
    pairs = [
        llm_jax.Pair(story.format(a, b, a), story.format(a, b, b), f" {b}", f" {a}")
        for a, b in itertools.permutations(_NAMES, 2)
        for story in _STORIES
    ]
    last = decoder.config.layers - 1
    layers = iv.each(np.linspace(last // 5, last - 1, 6, dtype=int).tolist())
    options.out.mkdir(parents=True, exist_ok=True)
    return {
        "Demo": demo.run(convert.load("bundled"), puzzles, steps=16, out=options.out / "demo"),
        "Heads": llm_jax.patch(
            decoder, pairs, "z", layer=layers, position=-1, out=options.out / "heads"
        ),
        "Residual": llm_jax.patch(
            decoder, pairs, layer=layers, position=iv.each(range(-5, 0)), out=options.out / "resid"
        ),
    }


def simulate(measure: measures.Measure, size: int, draws: int) -> tuple[float, ...]:
    """Returns the worst condition's coverage, that of all at once, and the median relative width.

    A missing interval states nothing, so it does not miss. The last figure is the share missing.
    """
    cells = measure.values.transpose(..., "example")
    values = cells.values.reshape(-1, cells.sizes["example"])
    gaps = np.ones(values.shape)
    if measure.denominator is not None:
        gaps = measure.denominator.variable.set_dims(dict(cells.sizes)).values.reshape(gaps.shape)
    truth, rng = values.mean(1) / gaps.mean(1), np.random.default_rng(size)

    def interval(chosen: np.ndarray, error_rate: float) -> statistics.Estimate:
        if measure.denominator is None:
            return statistics.estimate_mean(values[:, chosen], measure.within, error_rate).estimate
        both = values[:, chosen], gaps[:, chosen]
        return statistics.estimate_ratio(*both, measure.within, error_rate).estimate

    def misses(found: statistics.Estimate) -> np.ndarray:
        return (found.low > truth + 1e-12) | (found.high < truth - 1e-12)

    alone, together, widths, missing = [], [], [], []
    for chosen in rng.integers(values.shape[1], size=(draws, size)):
        found = interval(chosen, statistics.ERROR_RATE)
        corrected = interval(chosen, statistics.corrected_rate(values))
        alone.append(misses(found))
        together.append(misses(corrected).any())
        missing.append(np.isnan([found.low, corrected.low]).mean())
        residual = values[:, chosen] - found.mean[:, None] * gaps[:, chosen]
        error = residual.std(1, ddof=1) / np.sqrt(size) / np.abs(gaps[:, chosen].mean(1))
        with np.errstate(divide="ignore", invalid="ignore"):
            widths.append((found.high - found.low) / (2 * 1.96 * error))
    # In a condition that never varies, the normal interval has no width to compare with.
    width = np.nanmedian(np.array(widths)[:, np.ptp(values, axis=1) > 0])
    return 1 - np.mean(alone, 0).max(), 1 - np.mean(together), width, np.mean(missing)


def main(options: Options) -> None:
    """Prints a table in Markdown."""
    sizes = " | ".join(f"{size} examples" for size in SIZES)
    print(
        f"| Sweep | Metric | {sizes} | Width at {SIZES[-1]} |\n" + "|---" * (len(SIZES) + 3) + "|"
    )
    for name, result in sweeps(options).items():
        metrics = ["solved", "cell_accuracy"] if name == "Demo" else ["logit_diff", "kl"]
        chosen = {f"Change in `{m}`": measures.change(result, m) for m in metrics}
        chosen |= {f"`{m}`": measures.level(result, m) for m in metrics if m != "kl"}
        if name != "Demo":
            chosen["`normalised_logit_diff`"] = measures.change(result, "normalised_logit_diff")
        for title, measure in chosen.items():
            found = [simulate(measure, size, options.draws) for size in SIZES]
            cells = [
                f"{100 * alone:.1f}, {100 * together:.1f}"
                + f" ({none:.0%} withheld)" * bool(none > 0.005)
                for alone, together, _, none in found
            ]
            print(f"| {name} | {title} | {' | '.join(cells)} | {found[-1][2]:.2f} |", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Options))
