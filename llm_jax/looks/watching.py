"""A decoder with further sites, whose values it works out from those of each block.

A record of such a site is a few numbers for each token, where the activations behind it would be
thousands, in every condition of a sweep.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from jaxtyping import Array, Int

from interventions import InputError, Site, Tap
from interventions.extend import Sites, is_built_in
from llm_jax.batch import Batch
from llm_jax.layers import Carry
from llm_jax.model import Decoder
from llm_jax.sites import in_loops


class Seen(NamedTuple):
    """A site's activation before and after any edits there."""

    before: Array
    after: Array


def watched(tap: Tap, run: Callable[[Tap], Any]) -> tuple[Any, dict[str, Seen]]:
    """Returns `run(tap)`, and what passed each site in it. That is NaN if the layer lacks it."""

    def tagged(kept: Mapping[Any, Any]) -> dict[Any, Any]:
        return {("kept", key): value for key, value in kept.items()}

    def visit(site: str, x: Array, at: Any) -> tuple[Array, Any]:
        edited, kept = tap.visit(site, x, at)
        return edited, tagged(kept) | {("seen", site.removeprefix(tap.prefix)): Seen(x, edited)}

    halves = (own := tap.stepwise) and own._replace(keep=lambda site, x: tagged(own.keep(site, x)))
    inner = dataclasses.replace(tap, visit=visit, kept={}, stepwise=halves)
    result = run(inner)
    tap.keep({key: value for (tag, key), value in inner.kept.items() if tag == "kept"})
    return result, {key: value for (tag, key), value in inner.kept.items() if tag == "seen"}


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
        return Sites(super().sites | in_loops(self.config, further))

    def layer(self, carry: Carry, example: Batch, index: Int[Array, ""], tap: Tap) -> Carry:
        """Runs one block, and taps what follows from it."""
        carry, seen = watched(tap, functools.partial(super().layer, carry, example, index))
        for site, value in self.derive(seen, example, index, tap).items():
            tap(site, value)
        return carry

    def focus(self, layer: Int[Array, ""]) -> Self:
        """As for any decoder."""
        return self._like(super().focus(layer))
