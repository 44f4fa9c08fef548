"""One loop of a looped decoder. Every turn of a layer has keys and values of its own.

In each, the carry's stream is what the readout would get if this loop were the last.
"""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from interventions import Tap
from llm_jax.batch import Batch
from llm_jax.block import Hidden
from llm_jax.config import Looping
from llm_jax.layers import STREAM

if TYPE_CHECKING:
    from llm_jax.model import Decoder

States = dict[str, Array]


def start(model: "Decoder", embedded: Hidden) -> States:
    """Returns the states that enter the first loop, if the model has loops."""
    if not model.config.looping:
        return {}
    match model.config.features.between_loops:
        case "stream":
            return {"state": embedded}
        case "norm_and_gate":
            return {"state": embedded} | no_exits(embedded)
        case "two_states":
            z_L = model.weights["z_L_start"][...].astype(embedded.dtype)
            return {"z_H": embedded, "z_L": jnp.broadcast_to(z_L, embedded.shape)}


def step(model: "Decoder", carry: States, example: Batch, loop: Int[Array, ""], tap: Tap) -> States:
    """Runs one loop."""
    assert model.config.looping
    if model.config.features.between_loops == "two_states":
        return _two_states(model, model.config.looping, carry, example, tap)
    return _one_state(model, model.config.looping, carry, example, loop, tap)


def _one_state(
    model: "Decoder", looping: Looping, carry: States, example: Batch, loop: Array, tap: Tap
) -> States:
    """Ouro's loop, and that of any decoder whose middle layers are repeated."""
    first, end, earlier = looping.before, model.config.layers - looping.after, carry

    def run(layers: range, x: Hidden, when: Any = None) -> States:
        return _stack(model, layers, carry | {STREAM: x}, example, tap, layers.start, when)

    carry = run(range(first), carry["state"], loop == 0)
    entering = tap("state", carry[STREAM])
    carry = run(range(first, end), entering)
    state = tap("state_exit", updated(model, entering, carry[STREAM]))
    if model.config.features.between_loops == "norm_and_gate":
        return {"state": state} | exits(model, earlier, state, tap)
    return run(range(end, model.config.layers), state, tap.is_read) | {"state": state}


def _two_states(
    model: "Decoder", looping: Looping, carry: States, example: Batch, tap: Tap
) -> States:
    """HRM-Text's loop: z_L = L(z_L + z_H) several times, and then z_H = H(z_H + z_L)."""
    depth, z_H = model.config.layers // 2, tap("z_H", carry["z_H"])

    def run(layers: range, x: Hidden, tap: Tap) -> Hidden:
        return updated(model, x, _stack(model, layers, x, example, tap))

    def cycle(z_L: Hidden, _: None, tap: Tap) -> Hidden:
        return tap("z_L_update", run(range(depth), z_L + z_H, tap.within("L")))

    z_L = tap.scan("cycle", cycle, tap("z_L", carry["z_L"]), length=looping.low_cycles)
    z_H = tap("z_H_exit", run(range(depth, 2 * depth), z_H + z_L, tap.within("H")))
    return {STREAM: z_H, "z_H": z_H, "z_L": tap("z_L_exit", z_L)}


def updated(model: "Decoder", entering: Hidden, leaving: Hidden) -> Hidden:
    """Returns a state, given what entered and what left its stack of layers."""
    assert model.config.looping
    if model.config.features.between_loops != "stream":
        return model.final_norm(leaving)
    size = model.config.looping.step_size
    return leaving if size == 1 else entering + size * (leaving - entering)


def no_exits(x: Float[Array, "*token width"]) -> States:
    """Returns the exit gate's part of the carry, before any loop."""
    zeros = jnp.zeros(x.shape[:-1], jnp.float32)
    return {STREAM: x, "staying": zeros + 1, "exited": zeros, "is_done": zeros > 0}


def exits(model: "Decoder", carry: States, state: Hidden, tap: Tap) -> States:
    """Applies Ouro's gate: a token is read once its probabilities of exit sum to the threshold."""
    assert model.config.looping
    weight, bias = (model.weights[name][...][0] for name in ("exit_gate", "exit_gate_bias"))
    logit = jnp.dot(state, weight.astype(state.dtype), preferred_element_type=jnp.float32) + bias
    leaves = jax.nn.sigmoid(tap("exit_gate", logit))
    exited = carry["exited"] + leaves * carry["staying"]
    return {
        STREAM: jnp.where(carry["is_done"][..., None], carry[STREAM], state),
        "staying": carry["staying"] * (1 - leaves),
        "exited": exited,
        "is_done": exited >= model.config.looping.exit_threshold,
    }


def _stack(
    model: "Decoder",
    layers: range,
    carry: Any,
    example: Batch,
    tap: Tap,
    numbered_from: int = 0,
    when: Any = None,
) -> Any:
    """Runs some layers, inside the loop `layer`."""
    if not layers:
        return carry

    def one(carry: Any, layer: Array, tap: Tap) -> Any:
        return model.layer(carry, example, layer, tap)

    indices = jnp.arange(layers.start, layers.stop)
    return tap.scan("layer", one, carry, indices, start=numbered_from, when=when, rerun=True)
