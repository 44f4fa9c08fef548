"""Measures the peak memory of loading a decoder, from safetensors and from Orbax. For Linux."""

import concurrent.futures
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import jax
import tyro

import convert
from interventions.devices.sizing import size_in_bytes

_TINY = Path(__file__).parents[1] / "tests" / "data" / "format-1" / "decoder"


def peak() -> int:
    """Returns the most bytes that this process has held."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(source: str) -> str:
    """Returns a row. The runtime is the peak after loading a tiny decoder in both formats."""
    with tempfile.TemporaryDirectory() as folder:
        convert.save(convert.load(_TINY), folder, to="torch")
        convert.load(folder)
    runtime, start = peak(), time.perf_counter()
    size = size_in_bytes(jax.block_until_ready(convert.load(source)))
    further, taken = (peak() - runtime) / size, time.perf_counter() - start
    return f"{size / 1e6:.0f} | {runtime / 1e6:.0f} | {further:.2f}x | {taken:.1f}"


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    """Loads each format in a new process."""
    print("| Format | Weights, MB | Runtime, MB | Further peak | Seconds |\n|---|---|---|---|---|")
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        convert.save(convert.load(model), folder)
        for name, source in {"Safetensors": model, "Orbax": folder}.items():
            with concurrent.futures.ProcessPoolExecutor(1, spawn) as process:
                print(f"| {name} | {process.submit(measure, source).result()} |")


if __name__ == "__main__":
    tyro.cli(main)
