"""A small Llama with one circuit wired in, among weak random weights, and pairs that it solves.

The second token is of one of two kinds. Head 0.1 copies that to every later position, head 1.0
copies it on, MLP 1 passes it to the logits, and they favour token 2 or token 3.
"""

import json

import numpy as np
import safetensors.numpy

import llm_jax
from convert import decoder_config, decoder_tensors

EDGES = [("embed", "a0.h1.v"), ("a0.h1", "a1.h0.v"), ("a1.h0", "m1"), ("m1", "logits")]
WIDTH = 16
# The residual stream is turned, so that no feature lies along an axis. Row n is feature n.
FEATURES = np.linalg.qr(np.random.default_rng(1).normal(size=(WIDTH, WIDTH)))[0]
CONSTANT, KIND, COPIED, COPIED_ON, ANSWER = range(5)
CONFIG = {"model_type": "llama", "vocab_size": 60, "hidden_size": WIDTH, "intermediate_size": 8}
CONFIG |= {"num_hidden_layers": 3, "num_attention_heads": 4, "tie_word_embeddings": False}


def model():
    config = decoder_config.parse(CONFIG, "the planted model")
    rng = np.random.default_rng(0)
    weights = {
        name: np.ones(shape) if name.endswith("norm") else 0.01 * rng.normal(size=shape)
        for name, shape in config.shapes().items()
    }
    embedding = weights["embedding"]
    embedding[:, CONSTANT], embedding[20:40, KIND], embedding[40:, KIND] = 8, 1, -1
    embedding[:, 5:] = 0.5 * rng.normal(size=(60, WIDTH - 5))
    weights["v"][0, 4, KIND], weights["o"][0, COPIED, 4] = 2, 2
    weights["v"][1, 0, COPIED], weights["o"][1, COPIED_ON, 0] = 1, 2
    weights["gate"][1, 0, CONSTANT], weights["up"][1, 0, COPIED_ON] = 1, 1
    weights["down"][1, ANSWER, 0], weights["head"][2:4, ANSWER] = 1, [20, -20]
    for name in ("embedding", "head", "q", "k", "v", "gate", "up"):
        weights[name] = weights[name] @ FEATURES
    for name in ("o", "down"):
        weights[name] = FEATURES.T @ weights[name]
    return llm_jax.Decoder(config, {name: x.astype(np.float32) for name, x in weights.items()})


def write(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    tensors = {name: np.ascontiguousarray(x) for name, x in decoder_tensors.tensors(model())}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def pairs(count, seed=0):
    """Returns pairs of several lengths that differ in the kind of their second token."""
    rng, found = np.random.default_rng(seed), []
    for number in range(count):
        own, other = int(rng.integers(20, 40)), int(rng.integers(40, 60))
        rest = rng.integers(4, 20, 2 + number % 3).tolist()
        pair = llm_jax.Pair([4, own, *rest], [4, other, *rest], [2], [3])
        found.append(llm_jax.Pair(pair.corrupt, pair.clean, [3], [2]) if number % 2 else pair)
    return found
