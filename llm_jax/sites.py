"""The table of places where a decoder can be edited and recorded."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping

from interventions import Site, State
from llm_jax.config import Config

_STREAM = State(entry="resid_pre", exit="resid_post")
_HIDDEN = ("position", "width")
_HEADS = ("position", "head", "channel")
_KV_HEADS = ("position", "kv_head", "channel")


@functools.lru_cache(32)
def site_table(config: Config) -> dict[str, Site]:
    """Returns every site of this architecture, by name."""
    return in_loops(config, _of_blocks(config)) | _between_loops(config) | _of_readout(config)


def in_loops(config: Config, sites: Mapping[str, Site]) -> dict[str, Site]:
    """Given sites of a block, returns them inside any loops that are around its layers."""
    if not (looping := config.looping):
        return dict(sites)
    if config.features.between_loops == "two_states":
        stacks = {"L": ("loop", "cycle", "layer"), "H": ("loop", "layer")}
        return {
            f"{stack}.{name}": dataclasses.replace(site, loops=loops, state=None)
            for stack, loops in stacks.items()
            for name, site in sites.items()
        }
    first, end = looping.before, config.layers - looping.after
    stretches = [((0,), range(first)), (None, range(first, end))]
    stretches.append(((-1,), range(end, config.layers)))

    def inside(site: Site) -> Site:
        has_it = site.only[0][0] or () if site.only else range(config.layers)
        found = ((loops, tuple(n for n in layers if n in has_it)) for loops, layers in stretches)
        only = tuple(entry for entry in found if entry[1])
        is_everywhere = not site.only and end - first == config.layers
        own = None if is_everywhere else only
        return dataclasses.replace(site, loops=("loop", "layer"), state=None, only=own)

    return {name: inside(site) for name, site in sites.items()}


def _of_blocks(config: Config) -> dict[str, Site]:
    sites, has, every = dict[str, Site](), config.layers_with, range(config.layers)

    def add(name: str, axes: tuple[str, ...], about: str, layers: Iterable[int] = every) -> None:
        if own := tuple(sorted(layers)):
            state = _STREAM if name.startswith("resid") else None
            only = None if len(own) == config.layers else ((own,),)
            sites[name] = Site(("layer",), axes, about, state, only=only)

    add("resid_pre", _HIDDEN, "the block's input")
    kinds = {"": has("attention"), "global.": has("global")}
    for scope, layers in kinds.items():
        with_keys = [n for n in layers if n in has("own_kv")]
        add(f"{scope}q", _HEADS, "queries, after any norm and before any RoPE", layers)
        add(f"{scope}k", _KV_HEADS, "keys, after any norm and before any RoPE", with_keys)
        add(f"{scope}v", _KV_HEADS, "values", with_keys)
    about = "attention weights; position is the query's"
    add("pattern", ("head", "position", "key"), about, has("attention") + has("global"))
    for scope, layers in kinds.items():
        add(f"{scope}z", _HEADS, "each head's output, before the output projection", layers)
    for name, (axes, about) in _OF_LINEAR_ATTENTION.items():
        add(f"linear.{name}", axes, about, has("linear"))
    normed = every if config.features.norms_outputs else ()
    add("attn_raw", _HIDDEN, "attention's output, before its norm", normed)
    add("attn_out", _HIDDEN, "what attention adds")
    add("resid_mid", _HIDDEN, "between attention and the MLP", () if config.parallel else every)
    about = "neurons of the MLP, after the activation and any gate"
    add("mlp_post", ("position", "neuron"), about, has("mlp"))
    add("wide.mlp_post", ("position", "neuron"), about, has("wide"))
    for name, (axes, about) in _OF_EXPERTS.items():
        add(name, axes, about, has("experts"))
    add("mlp_raw", _HIDDEN, "the MLP's output, before its norm", normed)
    add("mlp_out", _HIDDEN, "what the MLP adds")
    with_input = every if config.layer_input_width else ()
    add("layer_input", ("position", "channel"), "this layer's embedding of the token", with_input)
    add("layer_input_out", _HIDDEN, "what that adds", with_input)
    add("resid_post", _HIDDEN, "the block's output")
    for name in sites.keys() & {"linear.state", "expert_out"}:
        sites[name] = dataclasses.replace(sites[name], on_demand=True, passed_on="state" in name)
    return sites


_OF_LINEAR_ATTENTION = {
    "q": (_KV_HEADS, "queries, after the convolution, of length 1"),
    "k": (_KV_HEADS, "keys, likewise"),
    "v": (_HEADS, "values, after the convolution"),
    "write": (("position", "head"), "how strongly a token corrects the state, from 0 to 1"),
    "decay": (("position", "head"), "the log of the share of the state that a token keeps"),
    "state": (("position", "head", "key_channel", "channel"), "the state after each token"),
    "z": (_HEADS, "each head's output, before the output projection"),
}
_OF_EXPERTS = {
    "router": (("position", "expert"), "the logits that choose the experts"),
    "expert_weights": (("position", "expert"), "each expert's weight, or 0 if it is not chosen"),
    "expert_out": (("position", "expert", "width"), "each expert's output times its weight"),
}


def _between_loops(config: Config) -> dict[str, Site]:
    if not config.looping:
        return {}
    kind, sites = config.features.between_loops, {}
    for name in ["z_H", "z_L"] if kind == "two_states" else ["state"]:
        state = State(entry=name, exit=f"{name}_exit")
        sites[name] = Site(("loop",), _HIDDEN, f"{name} entering a loop", state)
        if name == "z_L":
            sites["z_L_update"] = Site(("loop", "cycle"), _HIDDEN, "z_L after each update", state)
        sites[state.exit] = Site(("loop",), _HIDDEN, f"{name} leaving a loop", state)
    if kind == "norm_and_gate":
        sites["exit_gate"] = Site(("loop",), ("position",), "the logit of leaving after this loop")
    return sites


def _of_readout(config: Config) -> dict[str, Site]:
    is_normed = config.features.between_loops != "stream"
    read = "the state that is read" if is_normed else "the last block's output"
    return {
        "readout": Site((), ("scored", "width"), f"{read}, where it is scored"),
        "logits": Site((), ("scored", "token"), "the logits, after any cap"),
    }
