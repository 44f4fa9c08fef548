"""A toy causal model whose attention sits inside two loops, and the same model in plain NumPy."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

import interventions as iv
import llm_jax

STEPS, LAYERS, WIDTH, VOCAB = 3, 2, 4, 12
_RNG = np.random.default_rng(0)
EMBEDDING, WEIGHTS = (
    _RNG.normal(size=(VOCAB, WIDTH)),
    0.6 * _RNG.normal(size=(LAYERS, WIDTH, WIDTH)),
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Looped:
    """Every step runs the same layers. Its carry has two parts, and `z` has positions last."""

    embedding: np.ndarray
    weights: np.ndarray

    num_steps: ClassVar = STEPS
    sites: ClassVar = {
        "h": iv.Site(("step",), ("position", "width")),
        "k": iv.Site(("step", "layer"), ("position", "width")),
        "z": iv.Site(("step", "layer"), ("width", "position")),
        "final": iv.Site((), ("scored", "width")),
    }

    def init(self, example):
        return {"input": self.embedding[example.tokens], "h": 0 * self.embedding[example.tokens]}

    def step(self, carry, example, step, tap):
        def layer(h, weight, tap):
            keys = tap.recall("k", tap("k", h @ weight))
            scores = jnp.where(example.visible(tap, jnp.int32(0)), h @ keys.T / 2, -1e9)
            return jnp.tanh(h + tap("z", (jax.nn.softmax(scores) @ keys).T).T)

        h = tap("h", carry["h"] + carry["input"])
        return carry | {"h": tap.scan("layer", layer, h, self.weights)}

    def focus(self, step):
        return self

    def scored(self, example):
        return example.scored

    def read(self, carry, tap):
        return llm_jax.Output(tap("final", carry["h"]) @ self.embedding.T)

    def readout(self, carry, example, tap):
        return self.read({"h": carry["h"][example.scored]}, tap)


MODEL = Looped(EMBEDDING.astype(np.float32), WEIGHTS.astype(np.float32))


def by_hand(tokens, hook=lambda site, step, layer, x, seen: x):
    """Returns the last token's logits after each step, and each activation as [position, width]."""
    seen, logits, h = {}, [], np.zeros((len(tokens), WIDTH))

    def tap(site, step, layer, x):
        seen[site, step, layer] = hook(site, step, layer, x.copy(), seen)
        return seen[site, step, layer]

    for step in range(STEPS):
        h = tap("h", step, None, h + EMBEDDING[tokens])
        for layer in range(LAYERS):
            keys = tap("k", step, layer, h @ WEIGHTS[layer])
            pattern = np.tril(np.exp(h @ keys.T / 2))
            h = np.tanh(h + tap("z", step, layer, pattern / pattern.sum(1, keepdims=True) @ keys))
        logits.append(h[-1] @ EMBEDDING.T)
    return np.array(logits), seen | {"final": h[-1]}
