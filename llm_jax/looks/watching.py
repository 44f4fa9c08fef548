"""A decoder with further sites, whose values it works out from those of each block.

A record of such a site is a few numbers for each token, where the activations behind it would be
thousands, in every condition of a sweep.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from jaxtyping import Array, Int

from interventions import InputError, Site, Tap
from interventions.extend import Sites, is_built_in
from llm_jax.batch import Batch
from llm_jax.model import Decoder, Hidden


class Seen(NamedTuple):
    """A site's activation before and after any edits there."""

    before: Array
    after: Array


def watched(tap: Tap) -> tuple[Tap, dict[str, Seen]]:
    """Returns a tap that does the same, and a dict that it fills with what passes each site."""
    seen: dict[str, Seen] = {}

    def visit(site: str, x: Array, at: Any) -> tuple[Array, Any]:
        edited, kept = tap.visit(site, x, at)
        seen[site] = Seen(x, edited)
        return edited, kept

    return dataclasses.replace(tap, visit=visit), seen


class Watching(Decoder):
    """A subclass lists its `derived` sites, and gives their values in `derive`."""

    @classmethod
    def of(cls, model: Decoder, call: str) -> Self:
        """Returns one that shares a model's weights. `call` is named if that is refused."""
        if not is_built_in(model):
            raise InputError(
                f"{call} knows the blocks of the built-in decoder only, and this model changes "
                "their code. Write the change as an edit, or record sites with iv.sweep."
            )
        return cls._like(model)

    @classmethod
    def _like(cls, model: Decoder) -> Self:
        weights = {name: weight.get_value() for name, weight in model.weights.items()}
        return cls(model.config, weights, model.vocabulary)

    @property
    def derived(self) -> Mapping[str, tuple[str, ...]]:
        """The axes of each further site."""
        raise NotImplementedError

    def derive(
        self, seen: Mapping[str, Seen], example: Batch, layer: Int[Array, ""], tap: Tap
    ) -> Mapping[str, Array]:
        """Returns the further sites' values, given all that passed the sites of one block."""
        raise NotImplementedError

    @property
    def sites(self) -> dict[str, Site]:
        """The decoder's, and then the further ones."""
        further = {name: Site(("layer",), axes) for name, axes in self.derived.items()}
        return Sites(super().sites | further)

    def step(self, x: Hidden, example: Batch, layer: Int[Array, ""], tap: Tap) -> Hidden:
        """Runs one block, and taps what follows from it."""
        inner, seen = watched(tap)
        x = super().step(x, example, layer, inner)
        for site, value in self.derive(seen, example, layer, tap).items():
            tap(site, value)
        return x

    def focus(self, layer: Int[Array, ""]) -> Self:
        """As for any decoder."""
        return self._like(super().focus(layer))
