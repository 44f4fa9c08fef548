"""What the parts share: the model, the couplets, the sizes, and the two ways to score an edit."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Bool, Int

import analysis
import interventions as iv
import llm_jax
from analysis.rhymes import Rule
from experiments.cli import terminal
from experiments.rhyme import couplets
from experiments.study.cache import Workshop
from experiments.study.verdicts import CannotRunError
from llm_jax.batch import Batch

TEMPERATURE, MOST_TOKENS = 0.7, 20
# Few lines and many channels need a firm penalty, and whitening thousands of channels is too slow.
PROBE = analysis.ProbeRecipe(updates=100, lr=0.02, penalty=1e-2, whiten=False)
LABELS = ("edit", "site", "layer", "position", "heads", "k", "probe")


@dataclasses.dataclass(frozen=True)
class Protocol:
    """Sample sizes. None stands for all that there are.

    Attributes:
        layers: How many, evenly spaced, are sampled, steered and probed. Exact scores cover all.
        continued: Tokens that the model adds to each passage.
        top: The numbers of heads, and of MLPs, that are patched together.
        controls: Random draws for each of those.
        families: How many are steered, each towards the next, and `steered` lines of each.
    """

    name: str = "default"
    lines: int | None = None
    pairs: int | None = None
    passages: int | None = None
    samples: int = 10
    layers: int | None = None
    continued: int = 64
    top: tuple[int, ...] = (1, 2, 3, 5, 10)
    controls: int = 3
    families: int = 12
    steered: int = 8


DEFAULT = Protocol()
PAPER = Protocol("paper", samples=20, controls=5)
QUICK = Protocol("quick", 240, 16, 40, 3, 6, 32, (1, 3), 1, 4, 4)


class Condition(NamedTuple):
    """An edit, and its columns in the results."""

    edit: iv.Edit
    labels: Mapping[str, Any]


def labelled(values: Mapping[str, np.ndarray], labels: Sequence[Mapping[str, Any]]) -> xr.Dataset:
    """Returns arrays of [example, condition, ...] with labels as text. A third axis is `draw`."""
    axes = ("example", "condition", "draw")
    coords = {name: ("condition", [str(row.get(name, "")) for row in labels]) for name in LABELS}
    return xr.Dataset({name: (axes[: x.ndim], x) for name, x in values.items()}, coords)


def with_baseline(
    result: xr.Dataset, names: Sequence[str], conditions: Sequence[Condition]
) -> xr.Dataset:
    """Returns some results of a list of conditions, with the unedited run first among them."""
    values = {name: result[f"baseline_{name}"].values[:, None] for name in names}
    if conditions:
        values = {name: np.concatenate([x, result[name].values], 1) for name, x in values.items()}
    return labelled(values, [{"edit": "none"}, *(each.labels for each in conditions)])


@dataclasses.dataclass(frozen=True, eq=False)
class _Families:
    """The probability of two rhyme families. An example's answer and foil are rows of `tokens`."""

    tokens: Int[np.ndarray, "word member"]

    def __call__(self, output: llm_jax.Output, example: Batch, unedited: Any) -> dict[str, Array]:
        rows = jnp.asarray(self.tokens)[
            jnp.stack([example.answer.tokens[0], example.foil.tokens[0]])
        ]
        shares = jnp.where(rows >= 0, jnp.exp(output.log_probs[0][rows]), 0).sum(-1)
        return {"word_family": shares[0], "target_family": shares[1]}


@dataclasses.dataclass(eq=False)
class Bench:
    """One run on one model. `given` has every pair, and `pairs` those that can be patched."""

    model: llm_jax.Decoder
    lines: Sequence[couplets.Line]
    given: Sequence[couplets.Pair]
    passages: Sequence[str]
    protocol: Protocol
    rule: Rule
    seed: int = 0
    workshop: Workshop = dataclasses.field(default_factory=Workshop)

    @functools.cached_property
    def faults(self) -> list[str]:
        """Why each given pair cannot be aligned, or "" if it can."""
        found = [
            couplets.misalignment(
                *(self.encode(self.given, side, part) for side in ("clean", "corrupt"))
            )
            for part in ("start", "second")
        ]
        return [first or second for first, second in zip(*found, strict=True)]

    @property
    def numbers(self) -> list[int]:
        """The places in `given` of the pairs that can be patched."""
        if len(usable := [n for n, fault in enumerate(self.faults) if not fault]) < 2:
            raise CannotRunError(
                f"It needs 2 pairs that the tokenizer aligns, and has {len(usable)}."
            )
        return usable

    @property
    def pairs(self) -> list[couplets.Pair]:
        """Those pairs."""
        return [self.given[number] for number in self.numbers]

    @property
    def layers(self) -> list[int]:
        """The layers that are sampled."""
        count = self.model.config.layers
        chosen = np.linspace(0, count - 1, min(self.protocol.layers or count, count))
        return chosen.round().astype(int).tolist()

    def choosing(self, count: int) -> Bool[np.ndarray, "count"]:
        """Marks the examples on which peaks and heads are chosen. The others test them."""
        if count < 2:
            raise CannotRunError("It needs one example to choose on, and another to test on.")
        return analysis.held_out(count, share=0.3, seed=self.seed)

    def about_pairs(self) -> dict[str, Any]:
        """Returns the coordinates that describe each pair."""
        pairs = self.pairs
        columns = {
            "word": [pair.clean.word for pair in pairs],
            "target": [pair.corrupt.word for pair in pairs],
            "start": [pair.start for pair in pairs],
            "choosing": self.choosing(len(pairs)),
        }
        return {"example": self.numbers} | {name: ("example", x) for name, x in columns.items()}

    def encode(self, pairs: Sequence[couplets.Pair], side: str, part: str) -> llm_jax.Prompts:
        """Returns the "clean" or "corrupt" prompts, with the "start" or all the "second" line."""
        texts = [getattr(pair, side).prompt(getattr(pair, part)) for pair in pairs]
        return llm_jax.encode(self.model, texts)

    def forced(self, side: str) -> llm_jax.Prompts:
        """Returns prompts that end just before the rhyme, for `exact`."""
        pairs, rows = self.pairs, list(self._words)
        return llm_jax.encode(
            self.model,
            [getattr(pair, side).prompt(pair.second) for pair in pairs],
            answer=[[rows.index(pair.clean.word)] for pair in pairs],
            foil=[[rows.index(pair.corrupt.word)] for pair in pairs],
        )

    @functools.cached_property
    def _words(self) -> dict[str, list[int]]:
        """For each rhyme word of the pairs, the tokens that are whole words and rhyme with it."""
        pieces = enumerate(map(self.model.vocabulary.piece, range(self.model.config.vocab)))
        by_ending: dict[str, dict[int, str]] = {}
        for token, piece in pieces:
            for ending in self.rule.endings(piece) if re.fullmatch(r" [A-Za-z]+", piece) else ():
                by_ending.setdefault(ending, {})[token] = piece
        return {
            line.word: sorted(
                {
                    token
                    for ending in self.rule.endings(line.word)
                    for token, piece in by_ending.get(ending, {}).items()
                    if self.rule.outcome(line.word, piece) == "rhyme"
                }
            )
            for pair in self.pairs
            for line in pair[:2]
        }

    @functools.cached_property
    def _families(self) -> _Families:
        most = max(1, *map(len, self._words.values()))
        return _Families(np.array([row + [-1] * (most - len(row)) for row in self._words.values()]))

    def sweep(self, prompts: llm_jax.Prompts, edits: Any, **options: Any) -> xr.Dataset:
        """Calls `sweep`, and keeps its chunks."""
        return iv.sweep(self.model, prompts, edits, out=self.workshop.shelf, **options)

    def exact(self, prompts: llm_jax.Prompts, conditions: Sequence[Condition] = ()) -> xr.Dataset:
        """Returns the probability that the next token is of each family, unedited and edited."""
        edits = [each.edit for each in conditions] or None
        result = self.sweep(prompts, edits, metrics=self._families)
        return with_baseline(result, ["word_family", "target_family"], conditions)

    def write(
        self, prompts: Any, conditions: Sequence[Condition] = (), **options: Any
    ) -> xr.Dataset:
        """Calls `generate`, to the end of the line. Conditions share their random numbers."""
        defaults = {"temperature": TEMPERATURE, "samples": self.protocol.samples, "stop": "\n"}
        options = {"max_tokens": MOST_TOKENS, "seed": self.seed, **defaults, **options}
        edits = [each.edit for each in conditions] or None
        options["out"] = self.workshop.shelf
        with terminal.progress_bar("Sampling", transient=True) as progress:
            return llm_jax.generate(self.model, prompts, edits, progress=progress, **options)

    def sampled(
        self, prompts: Any, conditions: Sequence[Condition] = (), **options: Any
    ) -> xr.Dataset:
        """Returns the `completions` of what `write` does."""
        return completions(self.write(prompts, conditions, **options), conditions)


def completions(result: xr.Dataset, conditions: Sequence[Condition]) -> xr.Dataset:
    """Returns a generation's `text` and `stopped`, with the unedited run as a condition."""
    found = with_baseline(result, ["text", "stopped"], conditions)
    # NetCDF cannot store a NUL.
    clean = np.frompyfunc(lambda text: text.replace("\0", "\ufffd"), 1, 1)
    return found.assign(text=found.text.copy(data=clean(found.text.values)))
