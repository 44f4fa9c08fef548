"""The patching grid of one pair in PyTorch: by hand, and with two other tools."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from torch import Tensor

# A script that is timed with its imports uses this module, and must not pay for JAX's.
if TYPE_CHECKING:
    from llm_jax import Pair


class _Way:
    def __init__(self, folder: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")

    def encode(self, pair: Pair) -> tuple[torch.Tensor, torch.Tensor, int, int]:
        clean, corrupt, (answer,), (foil,) = self.tokenizer(list(pair)).input_ids
        return torch.tensor([clean]), torch.tensor([corrupt]), answer, foil


@torch.inference_mode()
def with_hooks(model: Any, clean: Tensor, corrupt: Tensor, answer: int, foil: int) -> np.ndarray:
    """A layer's positions are one batch, which runs the whole model. Only last logits are built."""
    blocks, donors, grid = model.model.layers, [], []
    with contextlib.ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(lambda _, x: donors.append(x[0])))
        model.model(clean, use_cache=False)
    mask = torch.eye(clean.shape[1], dtype=torch.bool, device=clean.device)[..., None]
    for block, donor in zip(blocks, donors, strict=True):
        with block.register_forward_pre_hook(lambda _, x, d=donor: (torch.where(mask, d, x[0]),)):
            logits = model(corrupt.expand(len(mask), -1), use_cache=False, logits_to_keep=1).logits
        grid.append(logits[:, 0, answer] - logits[:, 0, foil])
    return torch.stack(grid).float().cpu().numpy()


@torch.inference_mode()
def from_the_block(
    model: Any, clean: Tensor, corrupt: Tensor, answer: int, foil: int, site: str = "resid_pre"
) -> np.ndarray:
    """A layer's cells are one batch, which starts at that block. Only last logits are built."""
    body, heads = model.model, model.config.num_attention_heads
    x = body.embed_tokens(torch.cat([clean, corrupt]))
    rope = body.rotary_emb(x, torch.arange(x.shape[1], device=x.device)[None])
    entering, outputs, grid = [], [], []
    for block in body.layers:
        entering.append(x)
        hook = block.self_attn.o_proj.register_forward_pre_hook
        with hook(lambda _, z: outputs.extend(z)) if site == "z" else contextlib.nullcontext():
            x = block(x, position_embeddings=rope)

    cells = heads if site == "z" else x.shape[1]
    mask = torch.eye(cells, dtype=torch.bool, device=x.device)
    for layer, (donor, own) in enumerate(entering):
        if site == "z":
            wide = mask.repeat_interleave(outputs[layer].shape[-1] // heads, 1)[:, None]
            z, block = torch.where(wide, *outputs[layer]), body.layers[layer]
            x = own + block.self_attn.o_proj(z)
            x, start = x + block.mlp(block.post_attention_layernorm(x)), layer + 1
        else:
            x, start = torch.where(mask[..., None], donor, own), layer
        for block in body.layers[start:]:
            x = block(x, position_embeddings=rope)
        logits = model.lm_head(body.norm(x[:, -1]))
        grid.append(logits[:, answer] - logits[:, foil])
    return torch.stack(grid).float().cpu().numpy()


BY_HAND = {"batched hooks": with_hooks, "from the patched block": from_the_block}


class ByHand(_Way):
    """The fastest way without another tool."""

    def __call__(self, pair: Pair, site: str) -> np.ndarray:
        return from_the_block(self.model, *self.encode(pair), site)


class TransformerLens(_Way):
    """Its own helper, which runs the whole model once for each cell."""

    def __init__(self, folder: str) -> None:
        from transformer_lens.model_bridge import TransformerBridge

        super().__init__(folder)
        self.model = TransformerBridge.boot_transformers(folder, device="cpu", dtype=torch.float32)

    @torch.no_grad()
    def __call__(self, pair: Pair) -> np.ndarray:
        from transformer_lens import patching

        clean, corrupt, answer, foil = self.encode(pair)
        _, cache = self.model.run_with_cache(clean)
        return patching.get_act_patch_resid_pre(
            self.model, corrupt, cache, lambda logits: logits[0, -1, answer] - logits[0, -1, foil]
        ).numpy()


class NNsight(_Way):
    """One trace for each layer, with a layer's positions batched as its invokes."""

    def __init__(self, folder: str) -> None:
        import nnsight

        super().__init__(folder)
        self.model = nnsight.LanguageModel(self.model, tokenizer=self.tokenizer)

    @torch.no_grad()
    def __call__(self, pair: Pair) -> np.ndarray:
        clean, corrupt, answer, foil = self.encode(pair)
        model, blocks, donors, grid = self.model, self.model.model.layers, [], []
        with model.trace(clean):
            for block in blocks:
                donors.append(block.input)
        for block, donor in zip(blocks, donors, strict=True):
            with model.trace() as tracer:
                for position in range(clean.shape[1]):
                    with tracer.invoke(corrupt):
                        block.input[:, position] = donor[:, position]
                        logits = model.lm_head.output[0, -1]
                        grid.append(float(logits[answer] - logits[foil]))
        return np.reshape(grid, (len(donors), -1))


PEERS = {"TransformerLens": ("transformer_lens", TransformerLens), "nnsight": ("nnsight", NNsight)}
