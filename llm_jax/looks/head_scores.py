"""Scores that find induction, previous-token and duplicate-token heads by where they attend."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Int

import interventions as iv
from interventions.extend import check_number, over_models
from llm_jax.batch import Batch
from llm_jax.layers import Carry
from llm_jax.looks.inputs import Edits, Texts, in_stack, prompts_of, require_decoder, sweep_options
from llm_jax.looks.labels import RUNS, with_names_free
from llm_jax.looks.watching import Seen, Watching
from llm_jax.model import Decoder
from llm_jax.prompts import Prompts, encode

_SCORES = ("induction", "previous_token", "duplicate_token")
# Before these come bytes and special tokens, and after them ever rarer ones.
_COMMON_TOKENS = range(1000, 10_000)
_MOST_SEQUENCES = 100_000


@over_models
def head_scores(
    model: Decoder,
    texts: Texts | None = None,
    edits: Edits = None,
    *,
    stack: str | None = None,
    **options: Any,
) -> xr.Dataset:
    """Returns the share of each head's attention that goes where a known kind of head looks.

    Each score is a mean over the tokens of a text that have such a place to look, and NaN if none
    has. It says where a head attends, and not whether the model uses it: test that with an edit.

    Args:
        model: A decoder, or several as for `sweep`.
        texts: As for `predict`. By default `repeated_tokens(model)`, with any `seed` and `bos`.
        edits: As for `attention`, like `stack`.
        **options: As for `predict`.

    Returns:
        Over any loops, `layer` and `head`, and each also as `baseline_<name>`:
        `previous_token`, the
        attention to the token before; `duplicate_token`, to earlier copies of the current token;
        and `induction`, to the tokens that follow those copies.
    """
    if texts is None:
        texts = repeated_tokens(model, seed=options.get("seed", 0), bos=options.pop("bos", False))
    prompts = prompts_of(model, texts, options)
    options = sweep_options("head_scores", prompts, edits, options)
    record = iv.record(in_stack(model, "head_scores", stack), name="head_scores", mean="position")
    scoring = _Scoring.of(model, "head_scores")
    result = iv.sweep(scoring, prompts, edits, record=record, metrics=False, **options)
    axes = [*scoring.sites[record.site].loops, "head"]
    result = with_names_free(result, prompts, [*axes, *_SCORES])
    result = result.rename({f"at_{axis}": axis for axis in axes})
    for run in RUNS:
        for number, name in enumerate(_SCORES):
            scores = result[f"{run}head_scores"].isel(at_score=number, drop=True)
            result[run + name] = scores.assign_attrs(valid_range=(0, 1))
    return result.drop_dims("at_score")


def repeated_tokens(
    model: Decoder, *, count: int = 8, length: int = 50, seed: int = 0, bos: bool = False
) -> Prompts:
    """Returns `count` prompts, each of `length` distinct random tokens and then the same again.

    They are drawn from the ids 1,000 to 9,999, or from all of a smaller vocabulary. A prompt gets
    a BOS if the tokenizer adds one to text, or with `bos=True`.
    """
    require_decoder(model)
    config, vocabulary, start = model.config, model.vocabulary, list[int]()
    if vocabulary.has_tokenizer or bos:
        first = encode(model, "a", bos=bos).ids[0][0]
        start = [first] if first == vocabulary.quick_tokenizer.bos_token_id else []
    ids = _COMMON_TOKENS if config.vocab >= _COMMON_TOKENS.stop else range(config.vocab)
    pool = np.setdiff1d(ids, [*start, *vocabulary.stop_tokens]).astype(int)
    check_number("count", count, 1, _MOST_SEQUENCES)
    check_number("length", length, 2, min(len(pool), (config.context - len(start)) // 2))
    check_number("seed", seed, 0, 2**32 - 1)
    rng = np.random.default_rng(seed)
    return encode(
        model, [start + 2 * rng.choice(pool, length, replace=False).tolist() for _ in range(count)]
    )


class _Scoring(Watching):
    """Adds up each query's attention to each kind of place. It is NaN if there is no such place."""

    @property
    def derived(self) -> Mapping[str, tuple[str, ...]]:
        return {"head_scores": ("position", "head", "score")}

    def step(self, carry: Carry, example: Batch, index: Int[Array, ""], tap: iv.Tap) -> Carry:
        # A fused kernel would never build the pattern.
        return super().step(carry, example, index, dataclasses.replace(tap, fusing=None))

    def derive(
        self, seen: Mapping[str, Seen], example: Batch, layer: Int[Array, ""], tap: iv.Tap
    ) -> Mapping[str, Array]:
        keys = jnp.arange(len(example.tokens))
        queries, current = (tap.here(x)[:, None] for x in (keys, example.tokens))
        copies = (example.tokens == current) & (keys < queries)
        places = {
            "induction": jnp.pad(copies[:, :-1], ((0, 0), (1, 0))),
            "previous_token": keys == queries - 1,
            "duplicate_token": copies,
        }
        wanted = jnp.stack([places[name] for name in _SCORES], -1)
        visible = self.block(layer).visible(example, tap)
        pattern = jnp.where(visible, seen["pattern"].after.astype(jnp.float32), 0)
        scores = jnp.einsum("hqk,qks->qhs", pattern, wanted.astype(jnp.float32))
        return {"head_scores": jnp.where(wanted.any(1)[:, None], scores, jnp.nan)}
