"""Causal tracing, as in ROME (Meng et al., 2022): which states carry a fact about a subject?

Noise on the subject's embeddings makes the model lose the fact. One state at a time then gets its
clean value back, and its effect is how much of the answer's probability returns.
"""

import dataclasses
import json
import math
import warnings
from collections.abc import Sequence, Set
from typing import Any

import jax
import numpy as np
import xarray as xr
from jaxtyping import Array, Bool, Float

import interventions as iv
from interventions.extend import Absent, FromField, Out, Progress, check_number, fetch
from llm_jax import scoring
from llm_jax.batch import Batch, Text
from llm_jax.encoder import Answer
from llm_jax.model import Decoder, Output
from llm_jax.named_positions import Named, named
from llm_jax.prompts import Prompts, encode
from llm_jax.refusals import for_every_row

TOKEN_GROUPS = (
    "first subject token",
    "middle subject tokens",
    "last subject token",
    "first subsequent token",
    "further tokens",
    "last token",
)
_MOST_DRAWS, _MOST_LISTED = 1000, 3


def causal_trace(
    model: Decoder,
    prompts: Any,
    site: str | Sequence[str] = ("resid_post", "mlp_out", "attn_out"),
    *,
    subject: str | Sequence[str] | None = None,
    answer: str | Set[Any] | Sequence[Answer] | None = None,
    occurrence: int | FromField | None = None,
    noise: float = 3.0,
    scale: float | None = None,
    draws: int = 10,
    window: int = 10,
    skip_unknown: bool = True,
    seed: int = 0,
    precision: str = "highest",
    pack: bool = True,
    lanes: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    progress: Progress | None = None,
    out: Out = None,
) -> xr.Dataset:
    """Adds noise to each prompt's subject, and restores one clean state by layer and token.

    Arguments not listed here are those of `sweep`.

    Args:
        model: A decoder.
        prompts: From `encode`, or anything that it takes.
        site: Where to restore. The residual stream is restored at one layer, and any other
            site over a window of layers.
        subject: The text to damage: one for each prompt, or one for all. By default, the
            prompts' field `subject`. It must stand in its prompt as whole words.
        answer: As for `encode`. Without any, each prompt's likeliest next token is traced.
        occurrence: Which match, if a subject stands in its prompt more than once. See `named`.
        noise: The noise's deviation, in standard deviations of the token embeddings of all the
            subjects, as they stand in their prompts.
        scale: The deviation itself, in place of `noise`. It then does not depend on the subjects.
        draws: Of noise for each prompt. Every cell has the same ones.
        window: How many layers are restored together. 10 is from 5 below the cell's to 4 above.
        skip_unknown: Leave out each fact whose answer greedy decoding would not write. A warning
            counts them, and the result's `skipped` attribute lists them.

    Returns:
        Over `example`, `site`, `layer` and `position`: `probability`, the answer's mean over the
        draws, and `effect`, its gain on the `baseline_probability` under noise alone.
        `reference_probability` is the clean run's. `effect_by_group` has each fact's mean effect
        in each of `TOKEN_GROUPS`. `row` is each example's place among the prompts.
    """
    if not isinstance(model, Decoder):
        raise iv.InputError(f"causal_trace needs one decoder, not a {type(model).__name__}.")
    if model.config.looping or model.config.layer_input_width:
        raise iv.InputError(
            "causal_trace needs layers that run once, and tokens that enter only at the first. "
            "For this model, sweep restore with noise as the baseline."
        )
    check_number("draws", draws, 1, _MOST_DRAWS)
    windows = _windows(model, site, window)
    facts = _facts(model, prompts, subject, answer)
    selector = named("subject", occurrence=occurrence)
    subjects = _subject_positions(facts, selector)
    if scale is None:
        scale = _positive("noise", noise) * _embedding_deviation(model, facts, subjects)
    damage = iv.noise("resid_pre", layer=0, position=selector, scale=_positive("scale", scale))

    running: dict[str, Any] = {"precision": precision, "lanes": lanes, "devices": devices}
    clean = iv.sweep(model, facts, metrics=_completion, seed=seed, **running)
    facts, known, log_probs = _answered(facts, clean)
    rows = np.flatnonzero(known | (not skip_unknown))
    skipped = _skipped(facts, np.flatnonzero(~known), clean) if skip_unknown else []
    facts, subjects = facts[rows], [subjects[row] for row in rows]

    # Noise is drawn for each example, so a copy of a fact is a draw, the same in every cell.
    copies = facts[np.repeat(np.arange(len(facts)), draws)]
    positions = iv.each(range(max(map(len, facts.ids))))
    edits = [_restoring(name, size, model.num_steps, positions) for name, size in windows.items()]
    running |= {"seed": seed, "pack": pack, "progress": progress, "out": out}
    swept = iv.sweep(model, copies, edits, baseline=damage, **running)

    result = _with_groups(_averaged(swept, windows, draws), facts, subjects)
    result["reference_probability"] = "example", np.exp(log_probs[rows].astype(float))
    for name, values in result.data_vars.items():
        # Intervals over facts use this.
        values.attrs["valid_range"] = (-1.0 if str(name).startswith("effect") else 0.0, 1.0)
    result = result.assign_coords(row=("example", rows), known=("example", known[rows]))
    about = {"scale": float(scale), "draws": int(draws), "skipped": json.dumps(skipped)}
    return _labelled(result, facts).assign_attrs(about)


def _positive(name: str, value: Any) -> float:
    if not isinstance(value, int | float | np.integer | np.floating) or not 0 < value < math.inf:
        raise iv.InputError(f"{name} must be a number above 0, not {value!r}.")
    return float(value)


def _windows(model: Decoder, site: Any, window: int) -> dict[str, int]:
    """Returns how many layers are restored together at each site."""
    check_number("window", window, 1, 10_000)
    traceable = [name for name, found in model.sites.items() if found.axes[0] == "position"]
    names = list(site) if isinstance(site, list | tuple) and site else [site]
    if stray := [name for name in names if name not in traceable]:
        raise iv.InputError(
            f"{stray[0]!r} is not a site to trace. {iv.suggest(str(stray[0]), traceable)}"
        )
    return {name: 1 if name.startswith("resid_") else int(window) for name in names}


def _restoring(site: str, window: int, layers: int, positions: Any) -> iv.Edit:
    """Returns the grid of one site, named after it. A window is cut off at the model's ends."""
    lowest = {layer: layer - window // 2 for layer in range(layers)}
    spans = {layer: range(max(low, 0), min(low + window, layers)) for layer, low in lowest.items()}
    return iv.compose(iv.restore(site, layer=iv.each(spans), position=positions), name=site)


def _facts(model: Decoder, prompts: Any, subject: Any, answer: Any) -> Prompts:
    """Returns encoded prompts that have the field `subject`, and no foils."""
    if not isinstance(prompts, Prompts):
        prompts = encode(model, prompts, answer=answer)
    elif answer is not None:
        raise iv.InputError("These prompts are encoded already. Give their answers to encode.")
    facts = prompts if subject is None else prompts.with_fields(subject=subject)
    if not facts.fields.is_text("subject"):
        raise iv.InputError(
            "Each prompt needs a subject, as text: pass subject=[...], or read the file's column "
            "with read_prompts(path, positions='subject')."
        )
    texts = tuple(Text.of(text.prompt, text.answers, ()) for text in facts.texts)
    return dataclasses.replace(facts, texts=texts)


def _subject_positions(facts: Prompts, selector: Named) -> list[list[int]]:
    def checked(number: int, found: list[int]) -> list[int]:
        if isinstance(found, Absent):
            raise iv.InputError(f"Example {number} is {facts.show(number)}. {found.reason}")
        return found

    return for_every_row(checked, enumerate(selector(facts)), "prompt")


def _embedding_deviation(model: Decoder, facts: Prompts, subjects: Sequence[list[int]]) -> float:
    """Returns the standard deviation of the subjects' token embeddings, as the model scales them.

    Learned positions are no part of it. It is found on the host, so the devices do not round it.
    """
    facts.require_tokens_of(model)
    tokens = np.array([ids[at] for ids, own in zip(facts.ids, subjects, strict=True) for at in own])
    embedded = np.asarray(fetch(model.weights["embedding"][...][tokens]), np.float64)
    gain = math.sqrt(model.config.width) if model.config.features.scales_embedding else 1
    return gain * float(embedded.std(ddof=1))


def _completion(output: Output, example: Batch, unedited: Output) -> dict[str, Array]:
    """Scores a clean run. A fact is known if each token of some answer is the likeliest there."""
    likeliest, answer = output.logits.argmax(-1), example.answer
    agrees = (likeliest[answer.rows] == answer.tokens) | ~answer.real
    return {
        "known": (agrees.all(-1) & answer.real[..., 0]).any(),
        "log_prob": scoring.log_prob(output, example),
        "likeliest": likeliest[0],
        "likeliest_log_prob": output.log_probs[0].max(),
    }


def _answered(
    facts: Prompts, clean: xr.Dataset
) -> tuple[Prompts, Bool[np.ndarray, "fact"], Float[np.ndarray, "fact"]]:
    """Returns facts that have answers, whether each is known, and its clean log-probability."""
    if facts.metrics.answer:
        return facts, clean.baseline_known.values, clean.baseline_log_prob.values
    likeliest = zip(facts.ids, clean.baseline_likeliest.values.tolist(), strict=True)
    facts = dataclasses.replace(facts, texts=tuple(Text(ids, (top,)) for ids, top in likeliest))
    return facts, np.ones(len(facts), bool), clean.baseline_likeliest_log_prob.values


def _skipped(facts: Prompts, rows: np.ndarray, clean: xr.Dataset) -> list[dict[str, Any]]:
    """Describes the facts that are left out, and warns of them."""
    skipped = [
        {
            "row": row,
            "prompt": facts.strings[row],
            "answer": _answer_text(facts, row),
            "probability": math.exp(clean.baseline_log_prob.values[row]),
            "likeliest": facts.vocabulary.piece(clean.baseline_likeliest.values[row]),
        }
        for row in rows.tolist()
    ]
    listed = "".join(
        "\n  Example {row}: {prompt!r} goes on with {likeliest!r}, not {answer!r}.".format(**fact)
        for fact in skipped[:_MOST_LISTED]
    )
    if len(skipped) == len(facts):
        raise iv.InputError(
            "The model completes none of the facts. Reword them, or trace them as they are with "
            f"skip_unknown=False.{listed}"
        )
    if skipped:
        warnings.warn(
            f"The model does not complete {len(skipped):,} of {len(facts):,} facts, so they are "
            f"left out. The result's attribute `skipped` lists them all.{listed}",
            stacklevel=3,
        )
    return skipped


def _answer_text(facts: Prompts, example: int) -> str:
    text, decode = facts.texts[example], facts.vocabulary.decode
    # Some of the prompt goes along, since a tokenizer may drop a first token's space.
    before = text.prompt[-8:]
    return " |".join(decode([*before, *ids]).removeprefix(decode(before)) for ids in text.answers)


def _averaged(swept: xr.Dataset, windows: dict[str, int], draws: int) -> xr.Dataset:
    """Returns the mean probabilities over each fact's draws, and their differences."""

    def mean(log_probs: xr.DataArray) -> xr.Variable:
        by_draw = log_probs.values.reshape(-1, draws, *log_probs.shape[1:])
        return xr.Variable(log_probs.dims, np.exp(by_draw, dtype=np.float64).mean(1))

    grids = [iv.grid_of(swept, site, "layer", "position").log_prob for site in windows]
    restored = xr.Variable.concat(list(map(mean, grids)), "site")
    restored = restored.transpose("example", "site", "layer", "position")
    damaged = mean(swept.baseline_log_prob)
    coords: dict[Any, Any] = {axis: np.arange(size) for axis, size in restored.sizes.items()}
    coords |= {"site": list(windows), "window": ("site", list(windows.values())), "edit": "restore"}
    return xr.Dataset(
        {"effect": restored - damaged, "probability": restored, "baseline_probability": damaged},
        coords,
        swept.attrs | {"grid": json.dumps(restored.dims[1:])},
    )


def _with_groups(result: xr.Dataset, facts: Prompts, subjects: Sequence[list[int]]) -> xr.Dataset:
    """Adds the mean effect in each group of tokens, or NaN where a fact has no such token.

    As in ROME, groups may share a token: a subject of one token is its first and its last.
    """
    at = result.position.values
    first, last = (np.array([[own[end]] for own in subjects]) for end in (0, -1))
    final = np.array([[len(ids) - 1] for ids in facts.ids])
    groups = [
        at == first,
        (at > first) & (at < last),
        at == last,
        (at == last + 1) & (at <= final),
        (at > last + 1) & (at < final),
        at == final,
    ]
    members = xr.DataArray(np.stack(groups), dims=("token_group", "example", "position"))
    sizes = members.sum("position").T
    totals = xr.dot(result.effect.fillna(0), members, dim="position")
    return result.assign(effect_by_group=totals / sizes.where(sizes > 0)).assign_coords(
        token_group=list(TOKEN_GROUPS),
        group_size=sizes.variable,
        in_subject=(("example", "position"), (at >= first) & (at <= last)),
        present=(("example", "position"), at <= final),
    )


def _labelled(result: xr.Dataset, facts: Prompts) -> xr.Dataset:
    """Adds each fact's tokens and answer, and those of its fields that are one number or text."""
    examples, longest = range(len(facts)), result.sizes["position"]
    tokens = [facts.tokens(n) + [""] * (longest - len(facts.ids[n])) for n in examples]
    result = result.assign_coords(
        token=(("example", "position"), np.array(tokens)),
        answer=("example", [_answer_text(facts, n) for n in examples]),
    )
    fields = {
        f"field_{name}" if name in result.variables else name: ("example", column)
        for name, column in facts.fields.items()
        if column.ndim == 1 and column.dtype != object
    }
    return result.assign_coords(fields)
