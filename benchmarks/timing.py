"""A stopwatch that keeps compilation apart, and a machine's rate on large products."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch


def timed(work: Callable[[], Any]) -> tuple[Any, float, float]:
    """Returns what a call returns, the seconds that it ran, and those that it spent compiling."""
    compiling = []

    def listen(event: str, duration: float, **_: Any) -> None:
        if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
            compiling.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    start = time.perf_counter()
    value = jax.block_until_ready(work())
    elapsed = time.perf_counter() - start
    jax.monitoring.unregister_event_duration_listener(listen)
    return value, elapsed - sum(compiling), sum(compiling)


def matrix_rate(dtype: str, torch_place: str | None) -> float:
    """Returns the best FLOP/s on large square products, of JAX on all devices or of PyTorch."""
    devices, best = jax.local_devices(), 0.0
    # A CPU may only emulate 16-bit products, a hundred times more slowly.
    on_cpu = (2048, 4096) if dtype == "float32" else (512,)
    for size in on_cpu if devices[0].platform == "cpu" else (8192, 16384):
        a = np.random.default_rng(0).normal(size=(size, size)).astype(np.float32)
        copies = [jax.device_put(a.astype(dtype), device) for device in devices]
        ways = [
            (len(copies), lambda on=copies: [jax.lax.dot(x, x, precision="highest") for x in on])
        ]
        if torch_place:
            b = torch.from_numpy(a).to(torch_place, getattr(torch, dtype))
            ways.append((1, lambda b=b: (b @ b)[0, 0].item()))
        if torch_place == "cpu" and dtype == "float32":
            ways.append((1, lambda a=a: a @ a))
        for count, work in ways:
            best = max(best, count * 2 * size**3 / min(timed(work)[1] for _ in range(4)))
    return best
