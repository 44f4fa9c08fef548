"""`generate`: continue prompts, unedited and under every condition of some edits."""

import bisect
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Bool, Int

from interventions import Edit, InputError
from interventions.extend import (
    Causal,
    Out,
    Progress,
    Record,
    Writing,
    check_number,
    continue_sequences,
    digest,
    over_models,
    prepare,
    require_model,
    resolve_all,
)
from llm_jax.batch import Batch, Text
from llm_jax.messages import Messages
from llm_jax.model import Decoder
from llm_jax.prompts import Prompt, Prompts, encode
from llm_jax.sampling import Sampler
from llm_jax.vocabulary import Vocabulary

_MOST_TOKENS = 100_000


@over_models
def generate(
    model: Decoder,
    prompts: Prompts | str | Messages | Sequence[Prompt],
    edits: Edit | Sequence[Edit] | None = None,
    *,
    record: str | Record | Sequence[str | Record] = (),
    baseline: Edit | None = None,
    max_tokens: int = 32,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    samples: int = 1,
    stop: int | str | Sequence[int | str] = (),
    stop_at_eos: bool = True,
    seed: int = 0,
    precision: str = "highest",
    lanes: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    progress: Progress | None = None,
    out: Out = None,
) -> xr.Dataset:
    """Continues each prompt. A checkpoint's own sampling settings are not used.

    An edit acts at every position unless it selects some: `position="prompt"` edits the prefill
    alone, and `position="continuation"` the decoding alone. Arguments not listed here are those
    of `sweep`.

    Args:
        model: A decoder, or a causal model of your own if the prompts are encoded.
        prompts: From `encode`, or anything that it takes.
        edits: As for `sweep`. One that reads a donor, or a run `under=` another edit, must select
            positions in the prompt.
        record: As for `sweep`, so the prompt alone by default. With `position="continuation"` or
            "all" it has a `draw` axis, and NaN after a text's last token.
        max_tokens: The most tokens to write.
        temperature: 0 is greedy.
        top_k: Draw from the k likeliest tokens.
        top_p: Draw from the fewest likeliest tokens that hold this much probability.
        samples: Draws for each prompt and condition. They share one prefill.
        stop: More tokens, or pieces of text, that end a continuation.
        stop_at_eos: Also stop at the checkpoint's end-of-text tokens.
        seed: A draw depends on this, the example, the sample and the token's index, so all
            conditions share their random numbers.

    Returns:
        Over `example`, the conditions and `draw`: `text`, without what stopped it; `tokens`,
        with it, padded with -1; their `log_probs`; `length`; and `stopped`. Each is also
        given for the unedited run, as `baseline_<name>`.
    """
    require_model(model)
    if not isinstance(model, Causal if isinstance(prompts, Prompts) else Decoder):
        raise InputError(f"generate needs a decoder, not a {type(model).__name__}.")
    if isinstance(model, Decoder) and type(model).readout is not Decoder.readout:
        raise InputError("generate calls `read`, and would skip this model's own `readout`.")
    context = model.config.context if isinstance(model, Decoder) else _MOST_TOKENS
    check_number("max_tokens", max_tokens, 1, context)
    check_number("samples", samples, 1, 1_000_000)
    sampler = _sampler(temperature, top_k, top_p, samples)

    prompts = prompts if isinstance(prompts, Prompts) else encode(model, prompts)
    texts = tuple(Text(prompt, room=max_tokens) for prompt in prompts.ids)
    prompts = dataclasses.replace(prompts, texts=texts)
    running: dict[str, Any] = {"precision": precision, "lanes": lanes, "devices": devices}
    job = prepare(model, prompts, edits, baseline=baseline, seed=seed, **running)

    vocabulary = model.vocabulary if isinstance(model, Decoder) else prompts.vocabulary
    vocab = job.output().logits.shape[-1]
    stop = [stop] if isinstance(stop, int | str) else list(stop)
    strings = [end for end in stop if isinstance(end, str)]
    ids = [end for end in stop if not isinstance(end, str)]
    for token in ids:
        check_number("A stop token", token, 0, vocab - 1)
    if strings and not (all(strings) and vocabulary.has_tokenizer):
        raise InputError("Text to stop at must not be empty, and needs a model with a tokenizer.")
    ids += vocabulary.stop_tokens if stop_at_eos else ()
    stops = np.isin(np.arange(vocab), ids)
    for string in strings:
        stops |= _holding(vocabulary, vocab, string)

    options: dict[str, Any] = {
        "max_tokens": int(max_tokens),
        "samples": int(samples),
        "stop": digest(stops),
    }
    options |= {name: x and float(x) for name, x in sampler._asdict().items()}
    ends = _Ends(prompts, set(ids), strings)
    writing = Writing(max_tokens, samples, sampler, stops, _with_tokens, ends.cut)
    recordings = resolve_all(record, job)
    if taken := {"text", "length", "stopped"} & {recording.name for recording in recordings}:
        raise InputError(f"Two results are named {taken.pop()!r}. Give a record another name.")
    # Records are cut before they are stored, and texts after.
    options |= {"stop_text": sorted(strings)} if recordings and strings else {}
    result = continue_sequences(job, writing, recordings, out, progress, options)
    for prefix in ("", "baseline_"):
        ends.add_text(result, prefix)
    return result


def _sampler(temperature: float, top_k: int | None, top_p: float | None, samples: int) -> Sampler:
    if not 0 <= temperature < np.inf or not (top_p is None or 0 < top_p <= 1):
        raise InputError("temperature must be 0 or more, and top_p above 0 and at most 1.")
    check_number("top_k", 1 if top_k is None else top_k, 1, 2**24)
    if not temperature and (top_k or top_p or samples > 1):
        raise InputError("top_k, top_p and samples need a temperature above 0; 0 is greedy.")
    return Sampler(float(temperature) or None, top_k, None if top_p == 1 else top_p)


@functools.lru_cache(16)
def _holding(vocabulary: Vocabulary, vocab: int, string: str) -> Bool[np.ndarray, "token"]:
    """Marks the tokens that hold all of some text, so that the device can stop early on them."""
    return np.array([string in vocabulary.decode([token]) for token in range(vocab)])


def _with_tokens(example: Batch, positions: Int[Array, "new"], tokens: Int[Array, "new"]) -> Batch:
    return example._replace(tokens=jnp.asarray(example.tokens).at[positions].set(tokens))  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class _Ends:
    """Where continuations end: at one of some tokens, or at one of some pieces of text."""

    prompts: Prompts
    ids: set[int]
    strings: list[str]

    def cut(
        self, examples: Int[np.ndarray, "example"], tokens: Int[np.ndarray, "example *cell written"]
    ) -> Int[np.ndarray, "example *cell written"]:
        """Returns tokens with -1 after the one that completes a piece of text to stop at."""
        tokens = tokens.copy()
        for cell in np.ndindex(tokens.shape[:-1]) if self.strings else ():
            row = tokens[cell][tokens[cell] >= 0].tolist()
            has_stop = functools.partial(self._has_stop, examples[cell[0]], row)
            tokens[cell][bisect.bisect_left(range(len(row) + 1), True, key=has_stop) :] = -1
        return tokens

    def add_text(self, result: xr.Dataset, prefix: str) -> None:
        """Cuts a result's tokens, and adds their `text`, `length` and `stopped`."""
        axes = result[f"{prefix}tokens"].dims
        tokens = np.nan_to_num(result[f"{prefix}tokens"].values, nan=-1).astype(np.int32)
        tokens = self.cut(np.arange(len(tokens)), tokens)
        texts, stopped = np.full(tokens.shape[:-1], "", object), np.zeros(tokens.shape[:-1], bool)
        for cell in np.ndindex(texts.shape):
            row = tokens[cell][tokens[cell] >= 0].tolist()
            at_token = bool(row) and row[-1] in self.ids
            text = self._text(cell[0], row[:-1] if at_token else row)
            end = min((text.find(stop) for stop in self.strings if stop in text), default=None)
            texts[cell], stopped[cell] = text[:end], at_token or end is not None
        result[f"{prefix}tokens"] = axes, tokens
        result[f"{prefix}log_probs"] = result[f"{prefix}log_probs"].where(tokens >= 0)
        lengths = (tokens >= 0).sum(-1)
        for name, values in {"text": texts, "length": lengths, "stopped": stopped}.items():
            result[prefix + name] = axes[:-1], values

    def _has_stop(self, example: int, tokens: Sequence[int], count: int) -> bool:
        text = self._text(example, tokens[:count])
        return any(string in text for string in self.strings)

    def _text(self, example: int, tokens: Sequence[int]) -> str:
        # Some of the prompt goes along, since a tokenizer may drop a first token's space.
        before, decode = self.prompts.texts[example].prompt[-8:], self.prompts.vocabulary.decode
        return decode([*before, *tokens]).removeprefix(decode(before))
