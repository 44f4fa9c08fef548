"""One decoder for many families, plain or looped, with prompts, patching and generation."""

from interventions.extend import declare_built_in
from llm_jax.alignment import encode_pairs
from llm_jax.config import Config
from llm_jax.corpus import Corpus, read_corpus
from llm_jax.edges import wiring as _wiring  # noqa: F401 (It registers itself.)
from llm_jax.experts import ban_expert, force_expert
from llm_jax.generation import generate
from llm_jax.looks.attention import attention
from llm_jax.looks.direct import direct_attribution
from llm_jax.looks.head_scores import head_scores, repeated_tokens
from llm_jax.looks.next_token import logits, loss, predict
from llm_jax.looks.tokens import tokens
from llm_jax.looping import looped
from llm_jax.model import Decoder, Output
from llm_jax.named_positions import named
from llm_jax.pairs import Pair, read_pairs, read_prompts
from llm_jax.patching import attribution_patch, normalised, patch, path_patch
from llm_jax.prompts import Prompts, encode, holding
from llm_jax.tracing import causal_trace

__all__ = [
    "Config",
    "Corpus",
    "Decoder",
    "Output",
    "Pair",
    "Prompts",
    "attention",
    "attribution_patch",
    "ban_expert",
    "causal_trace",
    "direct_attribution",
    "encode",
    "encode_pairs",
    "force_expert",
    "generate",
    "head_scores",
    "holding",
    "logits",
    "looped",
    "loss",
    "named",
    "normalised",
    "patch",
    "path_patch",
    "predict",
    "read_corpus",
    "read_pairs",
    "read_prompts",
    "repeated_tokens",
    "tokens",
]

declare_built_in(__name__)
