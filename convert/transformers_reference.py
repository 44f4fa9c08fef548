"""Runs a decoder in transformers, in its own type and in float64: the port's reference."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from jaxtyping import Float, Int
from torch.overrides import TorchFunctionMode

from convert.decoder_config import CONFIG, TEXT_TOWERS, read_json, text_config
from convert.torch_ouro import Ouro


class Trace(NamedTuple):
    """Each block's input and output in the order that they run, and the last positions' logits."""

    stream: Float[np.ndarray, "twice_the_blocks position width"]
    logits: Float[np.ndarray, "scored token"]


def run(
    folder: Path, dtype: str, ids: Int[np.ndarray, "position"], scored: int
) -> tuple[Trace, Trace]:
    """Returns a run in `dtype`, and what each of its parts gives in float64 from the same input.

    Both use the same weights, rounded to `dtype`, so they differ only by the arithmetic.
    """
    model = _load(folder, dtype)
    rounded = _trace(model, ids, scored, None)
    with _InFloat64():
        return rounded, _trace(model, ids, scored, rounded)


def _load(folder: Path, dtype: str) -> Any:
    values = read_json(folder / CONFIG)
    if values["model_type"] == "ouro":
        return Ouro.load(folder, getattr(torch, dtype))
    kind: Any = transformers.AutoModelForCausalLM
    if values["model_type"] in TEXT_TOWERS:
        kind = transformers.AutoModelForImageTextToText
    # The default attention keeps its scores in float32, as ours does, but it cannot cap them.
    caps = getattr(text_config(values, folder / CONFIG), "attn_logit_softcapping", None)
    return kind.from_pretrained(
        folder,
        dtype=getattr(torch, dtype),
        attn_implementation="eager" if caps else "sdpa",
        experts_implementation="eager",
        weights_only=True,
        trust_remote_code=False,
    )


@torch.no_grad()
def _trace(model: Any, ids: Int[np.ndarray, "position"], scored: int, given: Trace | None) -> Trace:
    """Runs the model. Each block, and the head, reads the `given` stream if there is one."""
    stream: list[np.ndarray] = []
    # Given a number, Gemma 4 would run its last layers on only those positions.
    kept = scored if isinstance(model, Ouro) else torch.arange(len(ids))[-scored:]

    def visit(x: torch.Tensor) -> torch.Tensor:
        stream.append(x[0].double().numpy())
        return x if given is None else torch.from_numpy(given.stream[len(stream) - 1])[None]

    tokens = torch.tensor(ids)[None]
    # Without these, HRM-Text's prompt would attend one way.
    in_prompt = getattr(model.config, "prefix_lm", False)
    more = {"token_type_ids": torch.ones_like(tokens)} if in_prompt else {}
    with contextlib.ExitStack() as hooks:
        for block in blocks_of(model):
            before = block.register_forward_pre_hook(lambda _, args: (visit(args[0]), *args[1:]))
            hooks.enter_context(before)
            hooks.enter_context(block.register_forward_hook(lambda _, args, x: visit(x)))
        logits = model(input_ids=tokens, use_cache=False, logits_to_keep=kept, **more).logits
    return Trace(np.stack(stream), logits[0].double().numpy())


def blocks_of(model: Any) -> list[Any]:
    """Returns the blocks of a text model, or of a multimodal one's text tower."""
    body = model.model if isinstance(model, Ouro) else model.get_decoder()
    stacks = (x for name, x in body.named_modules() if name.rpartition(".")[2] in ("layers", "h"))
    return [block for stack in stacks for block in stack]


class _InFloat64(TorchFunctionMode):
    """Widens each operation's arguments, so only the weight in use is ever held in float64.

    Unlike `model.double()`, this also reaches the norms, softmaxes and angles that transformers
    casts to float32 by name.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.float:
            func = torch.Tensor.double
        named = {name: _widened(x) for name, x in (kwargs or {}).items()}
        return _widened(func(*map(_widened, args), **named))


def _widened(x: Any) -> Any:
    if isinstance(x, torch.Tensor) and x.is_floating_point():
        return x.double()
    return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x
