"""A mixture of experts: a router chooses a few small MLPs for each token, and weights their sum."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import interventions as iv
from llm_jax import dispatch
from llm_jax.block import Block, Hidden, gated
from llm_jax.config import Experts

MATRICES = ("expert_gate", "expert_up", "expert_down")
# A forced expert's logit is this far above the others' best, which is more than rounding.
_LEAD = 0.01

ByExpert = Float[Array, "position expert"]


def output(block: Block, x: Hidden, normed: Hidden, plain: Hidden, tap: iv.Tap) -> Hidden:
    """Returns the sum of the experts' outputs and that of any `plain` MLP beside them.

    `x` is the residual stream, and `normed` the same after the MLP's norm.
    """
    config, beside = block.config, block.config.features.beside_experts
    assert config.experts
    routed = normed
    if beside == "normed":
        routed = block.norm("router_norm", x) * config.width**-0.5
        normed = block.norm("experts_norm", x)
    weights = _chosen(tap("router", block.product("router", routed, jnp.float32)), config.experts)
    weights = weights * block.weights["expert_gain"] if beside == "normed" else weights
    weights = tap("expert_weights", weights)

    how = dispatch.How(config.activation, tap.watches("expert_out"), tap.watches("expert_weights"))
    matrices = tuple(block.stacks[name][...] for name in MATRICES)
    total = dispatch.weighted(how, matrices, block.weights.place(MATRICES[0]), normed, weights)
    if how.apart:
        total = tap("expert_out", total).sum(1)
    total = total.astype(x.dtype)
    if beside == "normed":
        return block.norm("shared_out_norm", plain) + block.norm("experts_out_norm", total)
    return total + gated(plain, block.linear("shared_gate", normed)) if beside == "gated" else total


def _chosen(logits: ByExpert, experts: Experts) -> ByExpert:
    """Returns the probabilities of each token's likeliest experts, and 0 for all the others."""
    allowed = logits != -jnp.inf
    probabilities = jax.nn.softmax(jnp.where(allowed, logits, jnp.finfo(logits.dtype).min))
    best = jax.lax.top_k(jax.lax.stop_gradient(logits), experts.chosen)[1]
    is_chosen = (best[..., None] == jnp.arange(experts.count)).any(1)
    weights = probabilities * is_chosen
    return allowed * (weights / weights.sum(1, keepdims=True) if experts.renormalises else weights)


def force_expert(expert: Any, **where: Any) -> iv.Edit:
    """Makes the router choose an expert, by raising its logit to just above the best.

    It takes the place of the least likely one that was chosen. Several that are forced together
    share the lead, and a token still uses no more experts than usual.

    Args:
        expert: Its number, a list of them, or `each`.
        **where: Selectors, such as `layer` and `position`.
    """
    edit = iv.apply("router", _leading, expert=expert, **where)
    return iv.compose(edit, name="force_expert")


def ban_expert(expert: Any, **where: Any) -> iv.Edit:
    """Stops the router from choosing an expert, so that the next likeliest takes its place.

    To remove one with no other in its place, zero it at `expert_weights`. The arguments are those
    of `force_expert`.
    """
    return iv.compose(iv.apply("router", _never, expert=expert, **where), name="ban_expert")


def _leading(logits: Float[Array, "expert"]) -> Float[Array, "expert"]:
    return jnp.full_like(logits, logits.max() + _LEAD)


def _never(logits: Float[Array, "expert"]) -> Float[Array, "expert"]:
    return jnp.full_like(logits, -jnp.inf)
