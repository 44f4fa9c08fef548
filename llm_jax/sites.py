"""The table of places where a decoder can be edited and recorded."""

from interventions import Site, State
from llm_jax.config import Config

_STREAM = State(entry="resid_pre", exit="resid_post")
_HIDDEN = ("position", "width")
_HEADS = ("position", "head", "channel")
_KV_HEADS = ("position", "kv_head", "channel")


def site_table(config: Config) -> dict[str, Site]:
    """Returns every site of this architecture, by name."""
    block = {
        "resid_pre": (_HIDDEN, "the block's input"),
        "q": (_HEADS, "queries, after any norm and before any RoPE"),
        "k": (_KV_HEADS, "keys, after any norm and before any RoPE"),
        "v": (_KV_HEADS, "values"),
        "pattern": (("head", "position", "key"), "attention weights; position is the query's"),
        "z": (_HEADS, "each head's output, before the output projection"),
        "attn_raw": (_HIDDEN, "attention's output, before its norm"),
        "attn_out": (_HIDDEN, "what attention adds"),
        "resid_mid": (_HIDDEN, "between attention and the MLP"),
        "mlp_post": (
            ("position", "neuron"),
            "neurons of the MLP, after the activation and any gate",
        ),
        "mlp_raw": (_HIDDEN, "the MLP's output, before its norm"),
        "mlp_out": (_HIDDEN, "what the MLP adds"),
        "resid_post": (_HIDDEN, "the block's output"),
    }
    if not config.features.norms_outputs:
        del block["attn_raw"], block["mlp_raw"]
    if config.parallel:
        del block["resid_mid"]
    return {
        name: Site(("layer",), axes, about, _STREAM if name.startswith("resid") else None)
        for name, (axes, about) in block.items()
    } | {
        "readout": Site((), ("scored", "width"), "the last block's output, where it is scored"),
        "logits": Site((), ("scored", "token"), "the logits, after any cap"),
    }
