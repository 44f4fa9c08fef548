"""Plain PyTorch models in which every receiver adds up its own input, an edge at a time.

`edge(sender, receiver, live)` returns what one edge carries, given the sender's output in this run.
"""

import torch
from torch.nn import functional

from convert.torch_reasoner import TorchReasoner


class ExplicitDecoder:
    """Every part is computed by the transformers model itself, given that part's own input."""

    def __init__(self, hooked):
        self.hooked, self.blocks = hooked, list(hooked._modules())
        config = hooked.model.config
        self.heads = config.num_attention_heads
        self.parallel = getattr(config, "use_parallel_residual", False)

    def __call__(self, ids, edge, embedding=None):
        """Returns the log-probabilities at every position, and each sender's output."""
        sent = {"embed": self.embed(ids) if embedding is None else embedding}

        def input_of(receiver, attention_layers, mlp_layers):
            x = edge("embed", receiver, sent["embed"])
            for layer in range(attention_layers):
                before, after = self.blocks[layer]
                heads = (f"a{layer}.h{head}" for head in range(self.heads))
                raw = sum(edge(name, receiver, sent[name]) for name in heads) + self._bias(layer)
                x = x + (raw if after["attn_out"] is before["z"] else after["attn_out"](raw))
            return x + sum(edge(f"m{n}", receiver, sent[f"m{n}"]) for n in range(mlp_layers))

        def part(layer, wanted, **given):
            return self.hooked(ids, lambda site, n, x: given.get(site) if n == layer else None)[1][
                wanted, layer
            ]

        for layer, (before, _) in enumerate(self.blocks):
            for head in range(self.heads):
                name = f"a{layer}.h{head}"
                qkv = {
                    kind: part(layer, kind, resid_pre=input_of(f"{name}.{kind}", layer, layer))
                    for kind in "qkv"
                }
                z = part(layer, "z", **qkv) * (torch.arange(self.heads) == head)[:, None]
                sent[name] = before["z"](z.flatten(1)) - self._bias(layer)
            x = input_of(f"m{layer}", layer + (not self.parallel), layer)
            sent[f"m{layer}"] = part(layer, "mlp_out", resid_pre=x, attn_out=0 * x)
        last = len(self.blocks) - 1
        x = input_of("logits", last + 1, last + 1)
        return self.hooked(ids, lambda *at: x if at[:2] == ("resid_post", last) else None)[0], sent

    def embed(self, ids):
        return self.hooked(ids)[1]["resid_pre", 0]

    def _bias(self, layer):
        bias = self.blocks[layer][0]["z"].bias
        return 0 if bias is None else bias


class ExplicitReasoner:
    """An HRM or a TRM on one puzzle, from upstream's tensors."""

    def __init__(self, config, tensors, steps):
        self.model, self.config, self.steps = TorchReasoner(config, tensors), config, steps

    def embed(self, example):
        tokens, identifier = (torch.tensor(x).long() for x in example)
        return self.model.embed(tokens[None], identifier[None])

    def __call__(self, example, edge, embedding=None):
        """Returns the logits, and each sender's output."""
        config, sent = self.config, {}
        sent["embed"] = self.embed(example) if embedding is None else embedding
        sent["H start"], sent["L start"] = self.model.init(sent["embed"])

        def summed(senders, receiver):
            return sum(sent[s] if "start" in s else edge(s, receiver, sent[s]) for s in senders)

        def update(at, level, inputs):
            own = level if config.arch == "hrm" else "L"
            layers = config.H_layers if own == "H" else config.L_layers
            for layer in range(layers):
                name, weights = f"{at}.{level}", f"{own}_level.layers.{layer}"
                output = f"{at}.z_{level}" if layer == layers - 1 else f"{name}.r{layer}"
                if config.mixer == "mlp":
                    mixers = [f"{name}.mix{layer}"]
                    x = summed(inputs, mixers[0])
                    sent[mixers[0]] = self.model._mlp(f"{weights}.mlp_t", x.mT).mT
                else:
                    mixers = [f"{name}.a{layer}.h{head}" for head in range(config.heads)]
                    for head, mixer in enumerate(mixers):
                        read = [summed(inputs, f"{mixer}.{kind}") for kind in "qkv"]
                        sent[mixer] = self._head(f"{weights}.self_attn", head, read)
                mlp = f"{name}.m{layer}"
                middle = {r: self._first_norm(summed(inputs + mixers, r)) for r in (mlp, output)}
                sent[mlp] = self.model._mlp(f"{weights}.mlp", middle[mlp])
                sent[output] = self.model._norm(middle[output] + summed([mlp], output))
                inputs = [output]
            return output

        z_H, z_L = "H start", "L start"
        for step in range(self.steps):
            for cycle in range(config.H_cycles):
                for inner in range(config.L_cycles):
                    z_L = update(f"s{step}.c{cycle}.l{inner}", "L", [z_L, z_H, "embed"])
                z_H = update(f"s{step}.c{cycle}", "H", [z_H, z_L])
        return self.model.readout(summed([z_H], "logits"))[0][0], sent

    def _first_norm(self, x):
        return self.model._norm(x.mT).mT if self.config.mixer == "mlp" else self.model._norm(x)

    def _head(self, name, head, inputs):
        shape = (3, self.config.heads, -1)
        q, k, v = (
            self.model.project(f"{name}.qkv_proj", x).unflatten(-1, shape)[:, :, n].transpose(1, 2)
            for n, x in enumerate(inputs)
        )
        if self.config.positions == "rope":
            q, k = self.model._rotate(q), self.model._rotate(k)
        z = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)
        own = (torch.arange(self.config.heads) == head)[:, None]
        return self.model.project(f"{name}.o_proj", (z * own).flatten(2))


def outputs_of(explicit, example):
    """Returns each sender's output in an unedited run."""
    return explicit(example, lambda sender, receiver, live: live)[1]


def with_cuts(explicit, example, sources, is_cut):
    """Returns the output when the edges for which `is_cut(sender, receiver)` carry `sources`."""
    return explicit(example, lambda s, r, live: sources[s] if is_cut(s, r) else live)[0]


def integrated(explicit, example, sources, objective, points, changes=None):
    """Returns EAP-IG's score of each edge, as the gradient by a gate on the sender's change."""
    own, gates = outputs_of(explicit, example), {}
    changes = changes or {name: sources[name] - own[name] for name in own if name in sources}

    def edge(sender, receiver, live):
        gate = gates.setdefault((sender, receiver), torch.zeros((), requires_grad=True))
        return live + gate * changes[sender]

    for point in range(1, points + 1):
        embedding = own["embed"] + (1 - point / points) * changes["embed"]
        objective(explicit(example, edge, embedding)[0]).backward()
    return {names: float(gate.grad) / points for names, gate in gates.items()}
