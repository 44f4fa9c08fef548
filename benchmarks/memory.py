"""Compiles a patching grid of large decoders for eight virtual H100s, with no weights."""

import json
import tempfile
from pathlib import Path

import numpy as np
import tyro
from shapes import SHAPES

import convert
import interventions as iv
import llm_jax


def main(tokens: int = 32, dtype: str = "bfloat16") -> None:
    """Prints each model's memory on each card, on the mesh that is chosen and on 1x8."""
    devices = iv.virtual_devices("h100", 8)
    ids = np.random.default_rng(0).integers(999, size=(2, 8, tokens))
    print("| Model | Mesh | Weights on a device, GB | In all, GB |\n|---|---|---|---|")
    for name in ("Gemma-3-27B", "Qwen3-32B", "Llama-3.1-70B"):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(SHAPES[name]))
            for mesh in (None, "1x8"):
                model = convert.outline(folder, dtype=dtype, mesh=mesh, devices=devices)
                run, donor = (llm_jax.encode(model, x, answer=[[1]] * 8) for x in ids)
                edit = iv.patch("resid_pre", donor=donor, layer=iv.each, position=iv.each)
                cost = iv.estimate(model, run, edit, devices=devices)
                sizes = f"{cost.weights / 1e9:.1f} | {cost.device_memory / 1e9:.1f}"
                print(f"| {name} | {cost.mesh[0]}x{cost.mesh[1]} | {sizes} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
