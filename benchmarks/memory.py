"""Compiles a patching grid of large decoders for eight virtual H100s, with no weights."""

import json
import math
import tempfile
from pathlib import Path

import numpy as np
import tyro
from shapes import SHAPES

import convert
import interventions as iv
import llm_jax


def main(
    models: tuple[str, ...] = tuple(SHAPES)[2:],
    mesh: str | None = None,
    tokens: int = 32,
    dtype: str = "bfloat16",
) -> None:
    """Prints each model's memory on each card, by default on the mesh that is chosen for it."""
    devices = iv.virtual_devices("h100", 8)
    ids = np.random.default_rng(0).integers(999, size=(2, 8, tokens))
    print("| Model | Billions | Mesh | Weights on a card, GB | In all, GB |\n" + "|---" * 5 + "|")
    for name in models:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(SHAPES[name]))
            model = convert.outline(folder, dtype=dtype, mesh=mesh, devices=devices)
            run, donor = (llm_jax.encode(model, x, answer=[[1]] * 8) for x in ids)
            site = next(name for name in model.sites if name.endswith("resid_pre"))
            every = dict.fromkeys((*model.sites[site].loops, "position"), iv.each)
            cost = iv.estimate(model, run, iv.patch(site, donor=donor, **every), devices=devices)
        count = sum(map(math.prod, model.config.shapes().values())) / 1e9
        sizes = f"{cost.weights / 1e9:.1f} | {cost.device_memory / 1e9:.1f}"
        print(f"| {name} | {count:.1f} | {cost.mesh[0]}x{cost.mesh[1]} | {sizes} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
