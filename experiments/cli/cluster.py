"""The devices that a command runs on: this host's, or those of several processes."""

import math
import os
import sys
import time
from typing import NoReturn

import jax

import interventions as iv
from experiments.cli import arguments
from interventions.extend import Hosts, cpu_count_is_set, meshes

_MOST_SIMULATED = 1024


def join(command: arguments.Distributed) -> None:
    """Connects to the other processes, if there are any. Call it before anything uses JAX."""
    if command.coordinator is not None:
        iv.join_processes(command.coordinator, command.processes, command.process)


def simulate(mesh: str | None) -> None:
    """Simulates a mesh's devices on the CPU, unless their number has been set."""
    jax.config.update("jax_platforms", "cpu")
    count = math.prod(meshes.parse(mesh or "1x1"))
    if count <= _MOST_SIMULATED and not cpu_count_is_set():
        jax.config.update("jax_num_cpu_devices", count)


def hosts() -> Hosts:
    """Returns the processes of this command."""
    return Hosts(jax.devices())


def is_joined() -> bool:
    """Says whether there are other processes."""
    return jax.distributed.is_initialized()


def abandon(code: int) -> NoReturn:
    """Exits at once. JAX's own shutdown would wait for processes that may be gone."""
    sys.stdout.flush()
    sys.stderr.flush()
    # Lets the others print the same error before they notice that this one has left.
    time.sleep(1)
    os._exit(code)
