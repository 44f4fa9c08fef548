"""Traces the circuit back from the logits by path patching, as Wang et al. did.

Each stage patches every head, at one position, along its path to the heads that the stage before
found. Heads are chosen on one half of the sentences, and tested on the other.
"""

import json
from typing import NamedTuple

import numpy as np
import xarray as xr

import interventions as iv
import llm_jax
from experiments.ioi import paper
from experiments.ioi.bench import Bench, positions
from experiments.study.suite import Results


class Stage(NamedTuple):
    """One map of the heads.

    Attributes:
        role: Of the heads that receive. None stands for the logits.
        input: Which of their inputs.
        finds: The roles that it finds, each with the sign of its heads' effects.
    """

    role: str | None
    input: str
    finds: dict[str, int]


STAGES = {
    "the logits": Stage(None, "", {"name mover": -1, "negative mover": +1}),
    "name movers' queries": Stage("name mover", "q", {"S-inhibition": -1}),
    "S-inhibition heads' values": Stage(
        "S-inhibition", "v", {"induction": -1, "duplicate token": -1}
    ),
    "induction heads' keys": Stage("induction", "k", {"previous token": -1}),
}
# The name that the heads of a role attend to from the end.
ATTENDS = {"name mover": "IO", "S-inhibition": "S2"}


def run(bench: Bench) -> Results:
    """Runs the stages in turn, and notes the heads that they find in the bench."""
    count = bench.protocol.paths
    drawn = [*bench.sentences(count, "choosing"), *bench.sentences(count, "held out")]
    pairs = [one.pair("abc") for one in drawn]
    clean, _ = llm_jax.encode_pairs(bench.model, pairs)
    at, config, effects = positions(clean), bench.model.config, {}
    every_head = {"layer": range(config.layers), "head": range(config.heads)}
    for name, stage in STAGES.items():
        # No head sends to the first layer.
        heads = [head for head in bench.found.get(stage.role or "", ()) if head[0]]
        if stage.role and not heads:
            continue
        receiver = [f"a{layer}.h{head}.{stage.input}" for layer, head in heads] or "logits"
        place = paper.POSITIONS[next(iter(stage.finds))]
        options = {"position": iv.per_example(at[place], name=place), "through_mlps": True}
        ran = bench.run(
            f"Paths to {name}", llm_jax.path_patch, pairs, receiver, direction="noise", **options
        )
        change = (ran.logit_diff - ran.baseline_logit_diff).reset_coords(drop=True)
        effects[name] = change.reindex(every_head)
        counts = {role: len(paper.ROLES[role]) for role in stage.finds}
        if "induction" in counts:
            both = strongest(change[:count], -1, sum(counts.values()))
            bench.found |= _by_attention(both, _attention(bench, clean[:count], "S2"))
        else:
            for role, sign in stage.finds.items():
                bench.found[role] = strongest(change[:count], sign, counts[role])

    result = xr.Dataset(
        {
            "effect": xr.concat(effects.values(), xr.Variable("stage", list(effects))),
            "logit_diff": ran.baseline_logit_diff.reset_coords(drop=True),
        },
        {"held_out": ("example", np.arange(len(pairs)) >= count)},
        {"found": json.dumps(bench.found)},
    )
    looks = _attention(bench, clean, "END").to_dataset(name="attention")
    return Results.of({"paths": result}, attention=looks)


def _attention(bench: Bench, prompts: llm_jax.Prompts, place: str) -> xr.DataArray:
    """Returns each head's attention from one place to each of the others, along `name`."""
    at = positions(prompts)
    ran = bench.run("Attention", llm_jax.attention, prompts, position=iv.per_example(at[place]))
    keys = xr.DataArray(list(at.values()), {"name": list(at)}, ("name", "example"))
    return ran.baseline_pattern.reset_coords(drop=True).drop_vars("key").isel(key=keys)


def _by_attention(
    heads: tuple[paper.Head, ...], from_s2: xr.DataArray
) -> dict[str, tuple[paper.Head, ...]]:
    """Tells induction heads, which look at the token after S1, from those that look at S1."""
    lead = (from_s2.sel(name="S1+1") - from_s2.sel(name="S1")).mean("example")
    induction = tuple(x for x in heads if lead.sel(layer=x[0], head=x[1]) > 0)
    return {
        "induction": induction,
        "duplicate token": tuple(x for x in heads if x not in induction),
    }


def strongest(effects: xr.DataArray, sign: int, count: int) -> tuple[paper.Head, ...]:
    """Returns the heads whose mean effects are the largest in one direction."""
    means = (sign * effects.mean("example")).transpose("layer", "head").to_series()
    return tuple((int(layer), int(head)) for layer, head in means.nlargest(count).index)
