"""HRM and TRM as NumPy loops in float64, with a hook at every site. It reads upstream's tensors."""

import numpy as np
from scipy.special import expit, softmax


def run(config, tensors, tokens, identifier, steps, hook):
    """Returns the logits. `hook(site, coordinates, value)` returns the value to go on with."""
    w = {name: np.asarray(tensor, np.float64) for name, tensor in tensors.items()}

    def norm(h):
        return h / np.sqrt((h**2).mean(-1, keepdims=True) + 1e-5)

    def rotate(x):
        half = x.shape[-1] // 2
        angle = np.arange(len(x))[:, None, None] * 10000.0 ** (-np.arange(half) / half)
        turned = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angle)
        return np.concatenate([turned.real, turned.imag], -1)

    def block(h, name, tap):
        def mlp(x, part, site):
            gate, up = np.split(x @ w[f"{name}.{part}.gate_up_proj.weight"].T, 2, -1)
            return tap(site, gate * expit(gate) * up) @ w[f"{name}.{part}.down_proj.weight"].T

        h = tap("resid_pre", h)
        if config.mixer == "mlp":
            h = norm(h.T + tap("mix_out", mlp(h.T, "mlp_t", "mix_post").T).T).T
        else:
            qkv = np.split(h @ w[f"{name}.self_attn.qkv_proj.weight"].T, 3, -1)
            q, k, v = (part.reshape(len(h), config.heads, -1) for part in qkv)
            q, k = (rotate(q), rotate(k)) if config.positions == "rope" else (q, k)
            scores = np.einsum("qhc,khc->hqk", tap("q", q), tap("k", k)) / np.sqrt(q.shape[-1])
            z = np.einsum("hqk,khc->qhc", tap("pattern", softmax(scores, -1)), tap("v", v))
            out = tap("z", z).reshape(h.shape) @ w[f"{name}.self_attn.o_proj.weight"].T
            h = norm(h + tap("attn_out", out))
        h = tap("resid_mid", h)
        return tap("resid_post", norm(h + tap("mlp_out", mlp(h, "mlp", "mlp_post"))))

    def update(level, h, at):
        own = level if config.arch == "hrm" else "L"
        for i in range(getattr(config, f"{own}_layers")):
            h = block(
                h, f"{own}_level.layers.{i}", lambda s, x, i=i: hook(f"{level}.{s}", (*at, i), x)
            )
        return hook(f"z_{level}_update", at, h)

    prefix = np.zeros(config.first_cell * config.width)
    prefix[: config.puzzle_width] = w["puzzle_emb.weights"][identifier]
    x = np.vstack([prefix.reshape(-1, config.width), w["embed_tokens.embedding_weight"][tokens]])
    if config.positions == "learned":
        x = (x + w["embed_pos.embedding_weight"]) / np.sqrt(2)
    z_H, z_L = (np.tile(w[name], (len(x), 1)) for name in ("H_init", "L_init"))
    for step in range(steps):
        given = hook("input", (step,), x * np.sqrt(config.width))
        z_H, z_L = hook("z_H", (step,), z_H), hook("z_L", (step,), z_L)
        for cycle in range(config.H_cycles):
            for l_cycle in range(config.L_cycles):
                z_L = update("L", z_L + z_H + given, (step, cycle, l_cycle))
            z_H = update("H", z_H + z_L, (step, cycle))
        z_H, z_L = hook("z_H_exit", (step,), z_H), hook("z_L_exit", (step,), z_L)
    z_H = hook("readout", (), z_H)
    hook("q_logits", (), w["q_head.weight"] @ z_H[0] + w["q_head.bias"])
    return hook("logits", (), z_H[config.first_cell :] @ w["lm_head.weight"].T)
