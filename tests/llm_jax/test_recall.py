"""A causal model with two attention layers in a step gets the same numbers on every path."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import interventions as iv
import llm_jax

RNG = np.random.default_rng(0)
EMBEDDING, WEIGHTS = RNG.normal(size=(12, 4)), RNG.normal(size=(2, 4, 4))
TOKENS, ANSWER, FOIL = [2, 3, 4, 5, 6, 7, 8, 2], 9, 10


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TwoLayers:
    embedding: np.ndarray
    weights: np.ndarray
    style: str = dataclasses.field(metadata={"static": True})

    num_steps: ClassVar = 2
    sites: ClassVar = {"h": iv.Site(("step",), ("position", "width"))}

    def init(self, example):
        return self.embedding[example.tokens]

    def step(self, x, example, step, tap):
        def layer(x, weight, tap):
            keys = tap.recall("k", x @ weight)
            scores = jnp.where(example.visible(tap, jnp.int32(0)), x @ keys.T, -1e9)
            return jnp.tanh(x + jax.nn.softmax(scores) @ keys)

        x = tap("h", x)
        if self.style == "scanned":
            return tap.scan("layer", layer, x, self.weights)
        for number, weight in enumerate(self.weights):
            x = layer(x, weight, tap.within(str(number)) if self.style == "scoped" else tap)
        return x

    def focus(self, step):
        return self

    def scored(self, example):
        return example.scored

    def read(self, x, tap):
        return llm_jax.Output(x @ self.embedding.T)

    def readout(self, x, example, tap):
        return self.read(x[example.scored], tap)


def by_hand(zeroed_step, zeroed_position):
    x = EMBEDDING[TOKENS]
    for step in range(2):
        x[zeroed_position] *= step != zeroed_step
        for weight in WEIGHTS:
            pattern = np.tril(np.exp(x @ (keys := x @ weight).T))
            x = np.tanh(x + pattern / pattern.sum(1, keepdims=True) @ keys)
    return x[-1] @ (EMBEDDING[ANSWER] - EMBEDDING[FOIL])


@pytest.mark.parametrize(("style", "packed"), [("scoped", 1), ("repeated", 0), ("scanned", 1)])
def test_each_layer_recalls_its_own_keys(llama, style, packed):
    model = TwoLayers(EMBEDDING.astype(np.float32), WEIGHTS.astype(np.float32), style)
    data = llm_jax.encode(llama, [TOKENS], answer=[[ANSWER]], foil=[[FOIL]])
    result = iv.sweep(model, data, iv.zero("h", step=iv.each, position=iv.each([2, 5])))
    expected = [[by_hand(step, position) for position in (2, 5)] for step in range(2)]
    np.testing.assert_allclose(result.logit_diff[0], expected, atol=1e-4)
    assert result.packed == packed
