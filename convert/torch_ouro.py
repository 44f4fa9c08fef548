"""Ouro in PyTorch, which transformers lacks. It is put together from transformers' Qwen3 parts."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast

from convert.decoder_config import CONFIG, read_json, text_config


class _Block(torch.nn.Module):
    """Has a norm before and after each part."""

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.self_attn, self.mlp = plain.self_attn, plain.mlp
        self.self_attn.q_norm = self.self_attn.k_norm = torch.nn.Identity()
        like = plain.input_layernorm
        for name in ("input_layernorm", "post_attention_layernorm"):
            for own in (name, f"{name}_2"):
                self.add_module(own, type(like)(len(like.weight), like.variance_epsilon))

    def forward(self: Any, x: torch.Tensor, **given: Any) -> torch.Tensor:
        x = x + self.input_layernorm_2(self.self_attn(self.input_layernorm(x), **given)[0])
        return x + self.post_attention_layernorm_2(self.mlp(self.post_attention_layernorm(x)))


class Ouro(torch.nn.Module):
    """The whole model, with no cache."""

    def __init__(self, values: dict[str, Any], attention: str = "sdpa") -> None:
        super().__init__()
        keys = text_config(values, "Ouro").to_dict()
        keys["head_dim"] = (
            keys.get("head_dim") or keys["hidden_size"] // keys["num_attention_heads"]
        )
        self.config: Any = transformers.AutoConfig.for_model(**keys | {"model_type": "qwen3"})
        auto: Any = transformers.AutoModelForCausalLM
        plain = auto.from_config(self.config, attn_implementation=attention)
        self.model, self.lm_head = plain.model, plain.lm_head
        self.model.layers = torch.nn.ModuleList(map(_Block, self.model.layers))
        self.model.early_exit_gate = torch.nn.Linear(self.config.hidden_size, 1)

    @classmethod
    def load(cls, folder: Path, dtype: torch.dtype, attention: str = "sdpa") -> "Ouro":
        """Reads a folder of safetensors."""
        model, state = cls(read_json(folder / CONFIG), attention), dict[str, torch.Tensor]()
        for file in folder.glob("model*.safetensors"):
            state |= safetensors.torch.load_file(file)
        state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
        model.load_state_dict({name: x.to(dtype) for name, x in state.items()}, assign=True)
        return model.eval().requires_grad_(False)

    def forward(self, input_ids: torch.Tensor, logits_to_keep: int = 0, **_: Any) -> Any:
        """Returns the logits of the loop at which each token leaves."""
        threshold = getattr(self.config, "early_exit_threshold", 1.0)
        x, states = self.model.embed_tokens(input_ids), []
        for _loop in range(self.config.total_ut_steps):
            x = self.model(inputs_embeds=x, use_cache=False).last_hidden_state
            states.append(x[:, -logits_to_keep:])
        stacked = torch.stack(states)
        leaves = self.model.early_exit_gate(stacked).float().sigmoid()
        staying = torch.cat([torch.ones_like(leaves[:1]), (1 - leaves[:-1]).cumprod(0)])
        has_left = (leaves * staying).cumsum(0) >= (2 if threshold is None else threshold)
        loop = (~has_left[:-1]).sum(0)
        read = stacked.gather(0, loop.expand_as(stacked[0])[None])[0]
        return CausalLMOutputWithPast(logits=self.lm_head(read))
