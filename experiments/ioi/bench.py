"""The model and the sentences that the parts of the study share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Int

import llm_jax
from experiments.cli import terminal
from experiments.ioi import paper, sentences
from experiments.ioi.sentences import Half, Sentence
from experiments.study.cache import Cache
from experiments.study.suite import Datasets
from interventions.extend import Identity


class Protocol(NamedTuple):
    """How many sentences of each half the parts use.

    Attributes:
        paths: For path patching.
        knockouts: For the model's behaviour, and for circuits of heads. Held out.
        scoring: For the edges' scores.
        circuits: For circuits of edges. Held out.
        random: How many random circuits stand beside a real one.
        updates: Of a mask.
    """

    name: str
    paths: int
    knockouts: int
    scoring: int
    circuits: int
    random: int
    updates: int

    def limited(self, limit: int | None) -> "Protocol":
        """Returns it with no more sentences than this anywhere."""
        sizes = ("paths", "knockouts", "scoring", "circuits")
        return self._replace(**{n: min(getattr(self, n), limit) for n in sizes if limit})  # type: ignore[arg-type]


QUICK = Protocol("quick", paths=12, knockouts=24, scoring=12, circuits=12, random=1, updates=5)
STANDARD = Protocol("standard", 48, 240, 200, 96, random=3, updates=200)
PAPER = Protocol("paper", 300, 2400, 1000, 1000, random=10, updates=1000)


@dataclasses.dataclass
class Bench:
    """What the parts run on."""

    model: llm_jax.Decoder
    protocol: Protocol
    seed: int
    masks: bool
    cache: Cache = dataclasses.field(default_factory=Cache)
    # For each role, the heads that path patching found. Its part fills this in.
    found: dict[str, tuple[paper.Head, ...]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def is_published(self) -> bool:
        """Whether the model is the one that the papers studied."""
        return Identity.of(self.model).weights == paper.WEIGHTS

    @property
    def has_bos(self) -> bool:
        """Whether the tokenizer has a token to start a prompt with."""
        return self.model.vocabulary.tokenizer.bos_token_id is not None

    def ids(self, text: str) -> list[int]:
        """Returns the tokens of some text, with none added."""
        return self.model.vocabulary.tokenizer.encode(text, add_special_tokens=False)

    def sentences(self, count: int, half: Half) -> list[Sentence]:
        """Returns the first sentences of a half."""
        return sentences.draw(count, half, self.seed, lambda word: len(self.ids(word)) == 1)

    def run(
        self, label: str, call: Callable[..., xr.Dataset], *given: Any, **more: Any
    ) -> xr.Dataset:
        """Makes a call on the model that resumes, with a progress bar."""
        with terminal.progress_bar(label, transient=True) as progress:
            return call(self.model, *given, progress=progress, out=self.cache.shelf, **more)

    def inputs(self, study: str) -> Datasets:
        """Returns what every report needs to know of the model."""
        return {"model": xr.Dataset(attrs={"is_published": int(self.is_published)})}


def positions(prompts: llm_jax.Prompts) -> dict[str, Int[np.ndarray, "example"]]:
    """Returns where the names stand in each clean prompt, and where it ends."""
    rows = []
    for text in prompts.texts:
        first, second = np.flatnonzero(np.equal(text.prompt, text.foil[0]))
        rows.append(
            (text.prompt.index(text.answer[0]), first, first + 1, second, len(text.prompt) - 1)
        )
    return dict(zip(("IO", "S1", "S1+1", "S2", "END"), np.array(rows).T, strict=True))


def published(datasets: Datasets, figure: str) -> str:
    """Returns a paper's figure if the model is the paper's, and otherwise nothing."""
    return figure if datasets["model"].attrs["is_published"] else ""


def named(heads: Any) -> str:
    """Writes heads like `9.9, 10.0`."""
    return ", ".join(f"{layer}.{head}" for layer, head in heads)
