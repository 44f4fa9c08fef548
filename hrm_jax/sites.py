"""The table of places where a puzzle model can be edited and recorded."""

import dataclasses

from hrm_jax.config import Config
from interventions import Site, Span, State

_HIDDEN = ("position", "width")
_HEADS = ("position", "head", "channel")
# The selectors that count from the first cell, and so leave out the prefix.
_CELLS = {"position": "cell", "key": "key_cell"}
_OUTER, _INNER = ("step", "cycle"), ("step", "cycle", "l_cycle")
# Each state's name, the prefix of the blocks that update it, and the loops around them.
_TWO_STATES = (("z_H", "H", _OUTER), ("z_L", "L", _INNER))
_ONE_STATE = (("z", "block", _INNER),)

_MIXER: dict[str, dict[str, tuple[tuple[str, ...], str]]] = {
    "attention": {
        "q": (_HEADS, "queries, after RoPE"),
        "k": (_HEADS, "keys, after RoPE"),
        "v": (_HEADS, "values"),
        "pattern": (("head", "position", "key"), "attention weights; position is the query's"),
        "z": (_HEADS, "each head's output, before the output projection"),
        "attn_out": (_HIDDEN, "what attention adds"),
    },
    "mlp": {
        "mix_post": (("width", "mix_neuron"), "neurons of the MLP along the sequence"),
        "mix_out": (_HIDDEN, "what that MLP adds"),
    },
}


def site_table(config: Config) -> dict[str, Site]:
    """Returns every site of this architecture, by name."""
    block = {
        "resid_pre": (_HIDDEN, "the block's input"),
        **_MIXER[config.mixer],
        "resid_mid": (_HIDDEN, "after the first norm"),
        "mlp_post": (("position", "neuron"), "neurons of the MLP, after gating"),
        "mlp_out": (_HIDDEN, "what the MLP adds"),
        "resid_post": (_HIDDEN, "the block's output"),
    }
    if config.arch == "gru":
        block = {name: block[name] for name in ("resid_pre", "resid_post")}
    states = _ONE_STATE if config.is_baseline else _TWO_STATES
    answer = states[0][0]
    sites = {"input": Site(("step",), _HIDDEN, "the embedded puzzle, as this step sees it")}
    for z, level, loops in states:
        state = State(entry=z, exit=f"{z}_exit")
        sites[z] = Site(("step",), _HIDDEN, f"{z} entering a step", state)
        sites[f"{z}_update"] = Site(loops, _HIDDEN, f"{z} after each update", state)
        sites[f"{z}_exit"] = Site(("step",), _HIDDEN, f"{z} leaving a step", state)
        for name, (axes, about) in block.items():
            sites[f"{level}.{name}"] = Site((*loops, "layer"), axes, about)
    sites |= {
        "readout": Site((), _HIDDEN, f"{answer} as the two heads read it", sites[answer].state),
        "logits": Site((), ("cell", "token"), "the answer's logits"),
        "q_logits": Site((), ("action",), "the halting head: halt, continue"),
    }
    spans = [Span(name, axis, config.first_cell) for axis, name in _CELLS.items()]
    return {
        name: dataclasses.replace(site, spans=tuple(x for x in spans if x.axis in site.axes))
        for name, site in sites.items()
    }
