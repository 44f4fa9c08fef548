"""`generate`: continue prompts, unedited and under every condition of some edits."""

import bisect
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr
from jaxtyping import Bool

from interventions import Edit, InputError
from interventions.extend import (
    Generator,
    Job,
    Out,
    Progress,
    check_number,
    digest,
    drive,
    prepare,
    require_model,
)
from llm_jax.batch import Text
from llm_jax.model import Decoder
from llm_jax.prompts import Prompt, Prompts, encode
from llm_jax.sampling import Sampler
from llm_jax.vocabulary import Vocabulary


def generate(
    model: Decoder,
    prompts: Prompts | str | Sequence[Prompt],
    edits: Edit | Sequence[Edit] | None = None,
    *,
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
        model: A decoder.
        prompts: From `encode`, or anything that it takes.
        edits: As for `sweep`. One that reads a donor must select positions in the prompt.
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
    if not isinstance(model, Decoder):
        raise InputError(f"generate needs a decoder, not a {type(model).__name__}.")
    if type(model).readout is not Decoder.readout:
        raise InputError("generate calls `read`, and would skip this model's own `readout`.")
    check_number("max_tokens", max_tokens, 1, model.config.context)
    check_number("samples", samples, 1, 1_000_000)
    sampler = _sampler(temperature, top_k, top_p, samples)
    stop = [stop] if isinstance(stop, int | str) else list(stop)
    strings = [each for each in stop if isinstance(each, str)]
    ids = [each for each in stop if not isinstance(each, str)]
    for token in ids:
        check_number("A stop token", token, 0, model.config.vocab - 1)
    if strings and not (all(strings) and model.vocabulary.has_tokenizer):
        raise InputError("Text to stop at must not be empty, and needs a model with a tokenizer.")
    ids += model.vocabulary.stop_tokens if stop_at_eos else ()

    prompts = prompts if isinstance(prompts, Prompts) else encode(model, prompts)
    texts = tuple(Text(prompt, room=max_tokens) for prompt in prompts.ids)
    prompts = dataclasses.replace(prompts, texts=texts)
    job = prepare(
        model, prompts, edits, seed=seed, precision=precision, lanes=lanes, devices=devices
    )
    _check_edits(job)
    stops = np.isin(np.arange(model.config.vocab), ids)
    for string in strings:
        stops |= _holding(model.vocabulary, model.config.vocab, string)

    options: dict[str, Any] = {
        "max_tokens": int(max_tokens),
        "samples": int(samples),
        "stop": digest(stops),
    }
    options |= {name: x and float(x) for name, x in sampler._asdict().items()}
    start = functools.partial(
        Generator, most=max_tokens, samples=samples, sampler=sampler, stops=stops
    )
    result = drive(job, start, out=out, progress=progress, attrs={}, options=options)
    result = result.rename(at_draw="draw")
    for prefix in ("", "baseline_"):
        _add_text(result, prefix, prompts, set(ids), strings)
    return result


def _sampler(temperature: float, top_k: int | None, top_p: float | None, samples: int) -> Sampler:
    if not 0 <= temperature < np.inf or not (top_p is None or 0 < top_p <= 1):
        raise InputError("temperature must be 0 or more, and top_p above 0 and at most 1.")
    check_number("top_k", 1 if top_k is None else top_k, 1, 2**24)
    if not temperature and (top_k or top_p or samples > 1):
        raise InputError("top_k, top_p and samples need a temperature above 0; 0 is greedy.")
    return Sampler(float(temperature) or None, top_k, None if top_p == 1 else top_p)


def _check_edits(job: Job) -> None:
    """Refuses edits that need a run of tokens that have not been written yet."""
    positions: Any = job.examples.positions
    beyond = np.arange(positions.size) >= positions.lengths[:, None]
    if any(slot.run in ("own", "edited") for slot in job.program.slots):
        raise InputError("generate cannot freeze, or patch under another edit. Use sweep.")
    for condition, terms in zip(job.grid.conditions, job.plan.terms, strict=True):
        for term, bound in zip(condition.terms, terms, strict=True):
            if bound.donors is None:
                continue
            writes = bound.masks.get("position", beyond)[: positions.count]
            reads = np.arange(positions.size) if bound.reads is None else bound.reads
            late = beyond[: positions.count] | (reads >= positions.lengths[bound.donors, None])
            if (writes & late).any():
                raise InputError(
                    f"{term!r} needs a donor's value for tokens that are yet to be generated. "
                    "Select positions in the prompt, such as position='prompt' or -1."
                )


@functools.lru_cache(16)
def _holding(vocabulary: Vocabulary, vocab: int, string: str) -> Bool[np.ndarray, "token"]:
    """Marks the tokens that hold all of some text, so that the device can stop early on them."""
    return np.array([string in vocabulary.decode([token]) for token in range(vocab)])


def _add_text(
    result: xr.Dataset, prefix: str, prompts: Prompts, ids: set[int], strings: list[str]
) -> None:
    """Decodes the tokens, and cuts them at any text to stop at."""
    axes, ours = result[f"{prefix}tokens"].dims, prompts.ids
    tokens = np.nan_to_num(result[f"{prefix}tokens"].values, nan=-1).astype(np.int32)
    texts, stopped = np.full(tokens.shape[:-1], "", object), np.zeros(tokens.shape[:-1], bool)
    for cell in np.ndindex(texts.shape):
        row = tokens[cell][tokens[cell] >= 0].tolist()
        # Some of the prompt goes along, since a tokenizer may drop a first token's space.
        text_of = functools.partial(_after, prompts.vocabulary, ours[cell[0]][-8:])

        def has_stop(count: int, row: list[int] = row, text_of: Any = text_of) -> bool:
            return any(string in text_of(row[:count]) for string in strings)

        row = row[: bisect.bisect_left(range(len(row) + 1), True, key=has_stop)]
        at_token = bool(row) and row[-1] in ids
        text = text_of(row[:-1] if at_token else row)
        texts[cell] = text[: min((text.find(s) for s in strings if s in text), default=None)]
        stopped[cell], tokens[cell][len(row) :] = at_token or texts[cell] != text, -1
    result[f"{prefix}tokens"] = axes, tokens
    result[f"{prefix}log_probs"] = result[f"{prefix}log_probs"].where(tokens >= 0)
    for name, values in {
        "text": texts,
        "length": (tokens >= 0).sum(-1),
        "stopped": stopped,
    }.items():
        result[prefix + name] = axes[:-1], values


def _after(vocabulary: Vocabulary, before: Sequence[int], tokens: Sequence[int]) -> str:
    return vocabulary.decode([*before, *tokens]).removeprefix(vocabulary.decode(before))
