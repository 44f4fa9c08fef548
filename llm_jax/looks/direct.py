"""Direct logit attribution: a logit difference as the sum of what each part adds to it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Float

import interventions as iv
from interventions.extend import fetch, over_models
from llm_jax.batch import Batch
from llm_jax.config import Config
from llm_jax.looks import itemising
from llm_jax.looks.inputs import Edits, Texts, prompts_of, sweep_options
from llm_jax.looks.itemising import BLOCK_TERMS, DIRECTION, Itemising, Readout
from llm_jax.looks.labels import RUNS, with_names_free
from llm_jax.model import Decoder
from llm_jax.prompts import Prompts

_COORDINATES = ("layer", "head", "neuron", "part", "kind")
_TOTALS = ("logit_diff", "centred_logit")
_TERMS = ("by_part", "by_head", "by_mlp", "by_neuron", "mlp_bias", "mlp_edit")


@over_models
def direct_attribution(
    model: Decoder,
    texts: Texts,
    edits: Edits = None,
    *,
    answer: Any = None,
    foil: Any = None,
    neurons: bool = False,
    **options: Any,
) -> xr.Dataset:
    """Splits the answer's logit minus the foil's among the parts that write to the last token.

    Each part's output goes straight to the output head, through a final norm whose scale is held at
    its value in the run. What a part does by way of later parts is credited to those.

    Args:
        model: A decoder, or several as for `sweep`.
        texts: As for `predict`. Prompts from `encode` bring their own answers and foils.
        edits: As for `attention`.
        answer: One token for each text, as for `encode`.
        foil: The same. Without one, the answer's logit is compared with the mean of all logits.
        neurons: Also split each MLP among its neurons.
        **options: As for `predict`, and `mid_word`.

    Returns:
        `logit_diff`, or without foils `centred_logit`; and `by_part`, whose sum over `part` is
        that. `by_head` and `by_mlp` have its heads and MLPs by layer. With `neurons`, the sum of
        `by_neuron`, `mlp_bias` and `mlp_edit` is `by_mlp`. Each is also there as `baseline_<name>`.
    """
    mid_word = options.pop("mid_word", False)
    prompts = prompts_of(model, texts, options, answer=answer, foil=foil, mid_word=mid_word)
    options = sweep_options("direct_attribution", prompts, edits, options)
    _require_a_sum(model.config, neurons)
    _require_single_tokens(prompts)
    directions, final_biases = _directions(model, prompts)
    sites = ["head_terms", "block_terms", *(["neuron_terms"] if neurons else [])]
    sites += ["linear_terms"] if model.config.linear else []
    found = iv.sweep(
        Itemising.of(model, "direct_attribution"),
        prompts.with_fields(**{DIRECTION: directions}),
        edits,
        record=[iv.record(site, position=-1) for site in sites],
        metrics=_Metrics(model.config),
        **options,
    )
    found = with_names_free(found, prompts, [*_COORDINATES, *_TOTALS, *_TERMS])
    found = found.rename({f"at_{a}": a for a in _COORDINATES if f"at_{a}" in found.dims})
    result = found.drop_vars([*found.data_vars, *(n for n in found.coords if _is_internal(n))])
    is_edited = edits is not None or options.get("baseline") is not None
    total = "logit_diff" if prompts.metrics.foil else "centred_logit"
    for run in RUNS:
        terms = _Terms(model.config, found, run, xr.Variable("example", final_biases))
        names, kinds, parts = zip(*terms.parts(is_edited), strict=True)
        result[run + total] = difference = terms.of_readout("difference")
        # A term that no edit changes, such as a bias, is NaN too where a condition is absent.
        parts = tuple(x.set_dims(difference.sizes).where(difference.notnull()) for x in parts)
        result[f"{run}by_part"] = xr.Variable.concat(parts, "part").transpose(..., "part")
        result[f"{run}by_head"] = terms.scaled("head_terms")
        result[f"{run}by_mlp"] = terms.of_blocks("mlp")
        if neurons:
            result[f"{run}by_neuron"] = terms.scaled("neuron_terms")
            result[f"{run}mlp_bias"] = terms.of_blocks("mlp_bias")
            result[f"{run}mlp_edit"] = terms.of_blocks("mlp_edit")
    return result.assign_coords(part=list(names), kind=("part", list(kinds)))


def _is_internal(coordinate: Any) -> bool:
    return coordinate in ("at_term", "at_linear_head") or coordinate.endswith("_terms_token_index")


def _require_a_sum(config: Config, neurons: bool) -> None:
    """Refuses a model in which the stream, or an MLP's output, is no sum of the parts asked for."""
    if config.looping or config.features.scales_stream:
        cause = "passes through loops" if config.looping else "is scaled after every layer"
        raise iv.InputError(
            f"Direct attribution needs a stream that is the sum of each layer's parts, and this "
            f"model's {cause}. Use attribution_patch, or patch the parts."
        )
    if neurons and config.experts:
        raise iv.InputError("This model's MLPs have experts. Leave neurons= off.")


def _require_single_tokens(prompts: Prompts) -> None:
    """Refuses answers whose score is not a difference of two logits, and so not a sum of parts."""
    if not prompts.metrics.answer:
        raise iv.InputError(
            "Direct attribution explains a token's logit. Give answer=, and perhaps foil=, here or "
            "to llm_jax.encode."
        )
    for example, text in enumerate(prompts.texts):
        for name, members in (("answer", text.answers), ("foil", text.foils)):
            if len(members) > 1:
                raise iv.InputError(
                    f"Example {example}: the {name} is a set. The log of a set's probability is "
                    "not a sum of parts. Give each member as an example of its own."
                )
            if len(members[0]) > 1:
                pieces = list(map(prompts.vocabulary.piece, members[0]))
                raise iv.InputError(
                    f"Example {example}: the {name} has {len(pieces)} tokens, {pieces}, and direct "
                    "attribution explains one. Give its first token; or for a later one, move "
                    "those before it into the prompt and pass mid_word=True."
                )


def _directions(
    model: Decoder, prompts: Prompts
) -> tuple[Float[np.ndarray, "example width"], Float[np.ndarray, "example"]]:
    """Returns each difference's direction in the stream, and what the final norm's bias adds."""
    config, count = model.config, len(prompts)
    head = model.weights["embedding" if config.tied else "head"].get_value()
    if isinstance(head, jax.ShapeDtypeStruct):
        # A model's outline is run only as far as the checks.
        return np.zeros((count, config.width), np.float32), np.zeros(count, np.float32)
    answers = np.array([text.answer[0] for text in prompts.texts])
    if prompts.metrics.foil:
        others = head[np.array([text.foil[0] for text in prompts.texts])].astype(jnp.float32)
    else:
        others = head.mean(0, dtype=jnp.float32)
    rows = head[answers].astype(jnp.float32) - others
    directions = itemising.pulled_back(config, model.weights["final_norm"][...], rows)
    bias = model.weights["final_norm_bias"][...] if config.features.norm == "layer" else 0
    return fetch(jnp.asarray(directions)), fetch(jnp.sum(rows * bias, -1))


@dataclasses.dataclass(frozen=True)
class _Metrics:
    config: Config
    fingerprint = "decoder, direct attribution"

    def __call__(self, output: Readout, example: Batch, unedited: Readout) -> dict[str, Any]:
        terms = itemising.readout_terms(self.config, output, example)
        return {f"{name}_term": value for name, value in terms.items()}


@dataclasses.dataclass(frozen=True)
class _Terms:
    """One run's terms in units of logits, from what the sweep found. `run` prefixes their names."""

    config: Config
    found: xr.Dataset
    run: str
    final_bias: xr.Variable

    def of_readout(self, name: str) -> xr.Variable:
        return self.found[f"{self.run}{name}_term"].variable

    def scaled(self, name: str) -> xr.Variable:
        return self.found[self.run + name].variable / self.of_readout("size")

    def of_blocks(self, name: str) -> xr.Variable:
        return self.scaled("block_terms").isel(at_term=BLOCK_TERMS.index(name))

    def parts(self, is_edited: bool) -> Iterator[tuple[str, str, xr.Variable]]:
        """Yields the name, the kind and the value of each part, in the order of the model."""
        config, heads = self.config, self.scaled("head_terms")
        blocks = {name: self.of_blocks(name) for name in BLOCK_TERMS}
        yield "embed", "embedding", blocks["entering"].isel(layer=0)
        for layer in range(heads.sizes["layer"]):
            is_linear = layer in config.layers_with("linear")
            own = self.scaled("linear_terms") if is_linear else heads
            own = own.isel(layer=layer).transpose("at_linear_head" if is_linear else "head", ...)
            for head, term in enumerate(own):
                yield f"a{layer}.h{head}", "head", term
            if "o" in config.biases and not is_linear:
                yield f"a{layer}.bias", "bias", blocks["attn_bias"].isel(layer=layer)
            if is_edited:
                yield f"a{layer}.edit", "edit", blocks["attn_edit"].isel(layer=layer)
            yield f"m{layer}", "mlp", blocks["mlp"].isel(layer=layer)
            if is_edited:
                yield f"resid{layer}.edit", "edit", blocks["resid_edit"].isel(layer=layer)
        if is_edited:
            yield "readout.edit", "edit", self.scaled("readout_edit_term")
        if config.features.norm == "layer":
            yield "final_norm.bias", "bias", self.final_bias
        if config.logit_cap:
            as_computed = self.of_readout("unedited_difference")
            yield "cap", "cap", as_computed - self.scaled("stream_term") - self.final_bias
        if is_edited:
            yield "logits.edit", "edit", self.of_readout("logits_edit")
