"""What the parts share: the model, the couplets, the sizes, and the two ways to score an edit."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Array, Bool, Float, Int

import analysis
import interventions as iv
import llm_jax
from analysis.rhymes import Rule
from experiments.cli import terminal
from experiments.rhyme import couplets
from experiments.rhyme.protocol import Protocol
from experiments.study.cache import Cache
from experiments.study.suite import CannotRunError
from llm_jax.batch import Batch

TEMPERATURE, MOST_TOKENS = 0.7, 20
# Few lines and many channels need a firm penalty, and whitening thousands of channels is too slow.
PROBE = analysis.ProbeRecipe(updates=100, lr=0.02, penalty=1e-2, whiten=False)
# What results call a pair's clean and corrupt rhyme words.
_SIDES = ("word", "target")
_Families = Sequence[list[int]]


def along_condition(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns coordinates that label each condition, for scores that come from no sweep."""
    table = pd.DataFrame(rows, dtype=object).fillna("")
    return {str(name): ("condition", column.to_numpy()) for name, column in table.items()}


def joined(results: Sequence[xr.Dataset]) -> xr.Dataset:
    """Joins the conditions of several sweeps of the same prompts, with the first's unedited run."""
    labels = {name for own in results for name, x in own.coords.items() if "condition" in x.dims}
    parts = [
        own.assign_coords(
            {name: ("condition", np.full(own.sizes["condition"], "", object)) for name in missing}
        )
        for own in results
        for missing in [labels - set(own.coords)]
    ]
    whole = xr.concat(parts, "condition", data_vars="minimal", coords="minimal", compat="override")
    return whole.assign_coords(condition=np.arange(whole.sizes["condition"]))


def _family_probabilities(
    output: llm_jax.Output, example: Batch, unedited: llm_jax.Output
) -> dict[str, Float[Array, ""]]:
    """Returns the probability that the next token rhymes with the clean word, and the corrupt."""

    def total(tokens: Int[Array, "member"]) -> Float[Array, ""]:
        return jnp.where(tokens >= 0, jnp.exp(output.log_probs[0][tokens]), 0).sum()

    return {f"{side}_family": total(example.fields[f"{side}_rhymes"]) for side in _SIDES}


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
    cache: Cache = dataclasses.field(default_factory=Cache)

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

    def inputs(self, study: str) -> dict[str, xr.Dataset]:
        """Returns every given pair, and any reason that it cannot be patched."""
        rows = [
            (pair.clean.where, pair.clean.text, pair.corrupt.word, fault)
            for pair, fault in zip(self.given, self.faults, strict=True)
        ]
        table = pd.DataFrame(rows, columns=["place", "line", "target", "fault"])
        return {"pairs": table.rename_axis("pair").to_xarray()}

    @property
    def aligned(self) -> list[int]:
        """The places in `given` of the pairs that can be patched."""
        if len(usable := [n for n, fault in enumerate(self.faults) if not fault]) < 2:
            raise CannotRunError(
                f"It needs 2 pairs that the tokenizer aligns, and has {len(usable)}."
            )
        return usable

    @property
    def pairs(self) -> list[couplets.Pair]:
        """The pairs that can be patched."""
        return [self.given[number] for number in self.aligned]

    @property
    def layers(self) -> list[int]:
        """The layers that are probed, and in which whole grids are sampled."""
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
        return {"example": self.aligned} | {name: ("example", x) for name, x in columns.items()}

    def encode(self, pairs: Sequence[couplets.Pair], side: str, part: str) -> llm_jax.Prompts:
        """Returns the "clean" or "corrupt" prompts, with the "start" or all the "second" line."""
        texts = [getattr(pair, side).prompt(getattr(pair, part)) for pair in pairs]
        return llm_jax.encode(self.model, texts)

    def confirming(self) -> Int[np.ndarray, "pair"]:
        """Returns the places in `pairs` of those on which sampling confirms a finding."""
        return np.flatnonzero(~self.choosing(len(self.pairs)))[: self.protocol.confirming]

    def forced(self, side: str) -> llm_jax.Prompts:
        """Returns the pairs' "clean" or "corrupt" prompts up to the rhyme, for `exact`."""
        return self.with_rhymes(
            self.encode(self.pairs, side, "second"),
            [self.rhyming_tokens(pair.clean.word) for pair in self.pairs],
            [self.rhyming_tokens(pair.corrupt.word) for pair in self.pairs],
        )

    @staticmethod
    def with_rhymes(prompts: llm_jax.Prompts, own: _Families, target: _Families) -> llm_jax.Prompts:
        """Gives each prompt the tokens of two families, as fields that are padded with -1."""
        most = max(1, *map(len, own), *map(len, target))
        fields = {
            f"{side}_rhymes": np.array([tokens + [-1] * (most - len(tokens)) for tokens in family])
            for side, family in zip(_SIDES, (own, target), strict=True)
        }
        return prompts.with_fields(**fields)

    def rhyming_tokens(self, word: str, *, echo: bool = False) -> list[int]:
        """Returns the tokens that are whole words and rhyme with one, or with `echo` repeat it."""
        counted = ("rhyme", "echo") if echo else ("rhyme",)
        return sorted(
            {
                token
                for ending in self.rule.endings(word)
                for token, piece in self._words_by_ending.get(ending, {}).items()
                if self.rule.outcome(word, piece) in counted
            }
        )

    @functools.cached_property
    def _words_by_ending(self) -> dict[str, dict[int, str]]:
        pieces = enumerate(map(self.model.vocabulary.piece, range(self.model.config.vocab)))
        by_ending: dict[str, dict[int, str]] = {}
        for token, piece in pieces:
            for ending in self.rule.endings(piece) if re.fullmatch(r" [A-Za-z]+", piece) else ():
                by_ending.setdefault(ending, {})[token] = piece
        return by_ending

    def sweep(self, prompts: llm_jax.Prompts, edits: Any, **options: Any) -> xr.Dataset:
        """Calls `sweep`, and keeps its chunks."""
        with terminal.progress_bar("Scoring", transient=True) as progress:
            options |= {"out": self.cache.shelf, "progress": progress}
            return iv.sweep(self.model, prompts, edits, **options)

    def exact(self, prompts: llm_jax.Prompts, edits: Sequence[iv.Edit] | None = None) -> xr.Dataset:
        """Returns the probability that the token after a `forced` prompt is of each family."""
        return self.sweep(prompts, edits, metrics=_family_probabilities)

    def write(
        self, prompts: Any, edits: Sequence[iv.Edit] | None = None, **options: Any
    ) -> xr.Dataset:
        """Calls `generate`, to the end of the line. Conditions share their random numbers."""
        defaults = {"temperature": TEMPERATURE, "samples": self.protocol.samples, "stop": "\n"}
        options = {"max_tokens": MOST_TOKENS, "seed": self.seed, **defaults, **options}
        options["out"] = self.cache.shelf
        with terminal.progress_bar("Sampling", transient=True) as progress:
            return llm_jax.generate(self.model, prompts, edits, progress=progress, **options)

    def sampled(
        self, prompts: Any, edits: Sequence[iv.Edit] | None = None, **options: Any
    ) -> xr.Dataset:
        """Returns the `completions` of what `write` does."""
        return completions(self.write(prompts, edits, **options))


def completions(written: xr.Dataset) -> xr.Dataset:
    """Returns what is stored of a generation: `text` and `stopped`, edited and unedited."""
    # NetCDF cannot store a NUL.
    clean = np.frompyfunc(lambda text: text.replace("\0", "\ufffd"), 1, 1)
    texts = {name: clean(written[name]) for name in ("text", "baseline_text")}
    return written[["text", "stopped", "baseline_text", "baseline_stopped"]].assign(texts)
