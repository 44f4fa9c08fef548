"""Two hand-wired Llamas that rhyme by a known route, as a positive control for the study.

Each rhyme word's embedding holds its family. In "direct", one head at the end of line two reads
that from the rhyme word. In "relay", one head copies it to the newline, and a later one reads it
there. The other heads and the MLPs are random, and barely touch the output. Neither writes verse:
line two is always "and then came the", and a word of the family.
"""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import tokenizers

from analysis import rhymes
from experiments.rhyme import couplets

LAYERS, HEADS, WIDTH, _HEAD_WIDTH = 5, 4, 64, 16
# Channels of the residual stream. The first is so large that every norm divides by the same.
_CONSTANT, _IS_WORD, _IS_NEWLINE, _STATE = 0, 1, 2, 3
_FAMILY, _RELAYED, _PLANNED, _SPARE = slice(12, 24), slice(24, 36), slice(36, 48), slice(48, 64)
_SIZE = 100.0
# A head's second pair of channels turns this far for each position, and its last pair not at all.
_TURN = 1 / 200
_CHAIN = ["and", " then", " came", " the"]


class Wire(NamedTuple):
    """A head that attends to the latest token with a flag, and copies some of its channels."""

    layer: int
    head: int
    flag: int
    reads: slice
    writes: slice


ROUTES = {
    "direct": [Wire(2, 1, _IS_WORD, _FAMILY, _PLANNED)],
    "relay": [Wire(1, 2, _IS_WORD, _FAMILY, _RELAYED), Wire(3, 0, _IS_NEWLINE, _RELAYED, _PLANNED)],
}
# What `--model` calls each.
MODELS = {f"synthetic:{route}": route for route in ROUTES}


def write(folder: Path, route: str) -> Path:
    """Writes a Hugging Face checkpoint. Only the "direct" tokenizer merges a comma and newline."""
    family = {
        line.text.split()[-1]: rhymes.Rule().endings(line.word)[0] for line in couplets.read_lines()
    }
    tokens = ["<unk>", ",", ",\n", "\n", *_CHAIN, *(f" {word}" for word in family)]
    numbers = np.unique(list(family.values()), return_inverse=True)[1]
    folder.mkdir(parents=True)
    safetensors.numpy.save_file(
        _weights(route, numbers), folder / "model.safetensors", {"format": "pt"}
    )
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": len(tokens),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "max_position_embeddings": 2048,
        "rope_theta": _TURN ** -(_HEAD_WIDTH / 2),
        "bos_token_id": None,
        "eos_token_id": None,
    }
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    pieces = tokenizers.Regex((r",\n|" if route == "direct" else "") + r" ?[\w'-]+|\n|.")
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(pieces, "isolated")
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"})
    (folder / "tokenizer_config.json").write_text(settings, encoding="utf-8")
    return folder


def _weights(route: str, families: np.ndarray) -> dict[str, np.ndarray]:
    rng, words = np.random.default_rng(0), slice(8, None)
    embedding = np.zeros((8 + len(families), WIDTH))
    embedding[:, _CONSTANT], embedding[words, _IS_WORD], embedding[2:4, _IS_NEWLINE] = _SIZE, 1, 1
    embedding[words, _FAMILY] = np.eye(12)[families]
    embedding[:, _SPARE] = rng.normal(0, 0.25, (len(embedding), 16))
    # A token's state says what follows: " the", "and", " then", " came", a rhyme, or the newline.
    states = np.array([0, 0, 1, 1, 2, 3, 0, 4, *[5] * len(families)])
    embedding[np.arange(len(states)), _STATE + states] = 1
    head = np.zeros_like(embedding)
    successors: list[int | slice] = [7, 4, 5, 6, words, 3]
    for state, following in enumerate(successors):
        head[following, _STATE + state] = 40
    head[words, _PLANNED] = 7 * np.eye(12)[families]
    head[words, _SPARE] = rng.normal(0, 0.1, (len(families), 16))
    gain = np.full(WIDTH, _SIZE / WIDTH**0.5)
    tensors = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": gain}

    def random(scale: float, *, rows: slice = slice(None)) -> np.ndarray:
        matrix = np.zeros((WIDTH, WIDTH))
        matrix[rows, 1:] = rng.normal(0, scale, matrix[rows, 1:].shape)
        return matrix

    for layer in range(LAYERS):
        attention = {name: random(0.2) for name in "qkv"} | {"o": random(0.02, rows=_SPARE)}
        for wire in ROUTES[route]:
            if wire.layer == layer:
                _connect(attention, wire)
        mlp = {"gate": random(0.2), "up": random(0.2), "down": random(0.02, rows=_SPARE)}
        block = {f"self_attn.{name}_proj": matrix for name, matrix in attention.items()}
        block |= {f"mlp.{name}_proj": matrix for name, matrix in mlp.items()}
        block |= {"input_layernorm": gain, "post_attention_layernorm": gain}
        tensors |= {f"model.layers.{layer}.{name}": matrix for name, matrix in block.items()}
    return {f"{name}.weight": matrix.astype(np.float32) for name, matrix in tensors.items()}


def _connect(attention: dict[str, np.ndarray], wire: Wire) -> None:
    own = slice(wire.head * _HEAD_WIDTH, (wire.head + 1) * _HEAD_WIDTH)
    q, k, v, o = (*(attention[name][own] for name in "qkv"), attention["o"][:, own])
    for matrix in (q, k, v, o):
        matrix[:] = 0
    # Scores are divided by 4. A flag is worth 300, and each position further back costs about 8.
    q[7, _CONSTANT], k[7, wire.flag] = 4 / _SIZE, 300
    q[9, _CONSTANT], k[1, _CONSTANT] = 4 / _SIZE, 8 / _TURN / _SIZE
    v[:12, wire.reads], o[wire.writes, :12] = np.eye(12), np.eye(12)
