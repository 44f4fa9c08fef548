"""A stopwatch that keeps compilation apart."""

import time
from collections.abc import Callable
from typing import Any

import jax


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
