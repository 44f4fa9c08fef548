"""Plain PyTorch hooks on any decoder, which count the times that each module has run."""

import collections
import contextlib
import json

import torch
import transformers

from convert.torch_ouro import Ouro


def load(folder):
    values = json.loads((folder / "config.json").read_text())
    if values["model_type"] == "ouro":
        return Ouro.load(folder, torch.float32, "eager")
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager", dtype="float32"
    ).requires_grad_(False)


def repeated(model, order):
    """Makes a Llama run its layers in this order."""
    model.model.layers = torch.nn.ModuleList([model.model.layers[n] for n in order])
    model.config.num_hidden_layers = len(order)
    return model


def run(model, ids, prompt=None, before=None, after=None):
    """Returns log-probabilities, and every block's output in the order that they ran.

    `before` and `after` map a module's name to `hook(x, turn)`, for its input or its output.
    `prompt` is how many of the tokens attend both ways in HRM-Text; by default all.
    """
    tokens, outputs, turns = torch.tensor([ids]), [], collections.Counter()

    def counted(hook, key, x):
        turns[key] += 1
        changed = hook(x.clone(), turns[key] - 1)
        return x if changed is None else changed

    with contextlib.ExitStack() as hooks:
        for name, hook in (before or {}).items():
            hooks.enter_context(
                model.get_submodule(name).register_forward_pre_hook(
                    lambda _, args, h=hook, n=name: (counted(h, (n, 0), args[0]), *args[1:])
                )
            )
        for name, hook in (after or {}).items():
            hooks.enter_context(
                model.get_submodule(name).register_forward_hook(
                    lambda _, args, y, h=hook, n=name: counted(h, (n, 1), y)
                )
            )
        for name, block in model.named_modules():
            if name.split(".")[-2:-1] == ["layers"]:
                hooks.enter_context(block.register_forward_hook(lambda *x: outputs.append(x[2][0])))
        more = {}
        if model.config.model_type == "hrm_text":
            more["token_type_ids"] = (torch.arange(len(ids)) < (prompt or len(ids))).long()[None]
        logits = model(input_ids=tokens, use_cache=False, **more).logits[0]
    return logits.log_softmax(-1), torch.stack(outputs)
