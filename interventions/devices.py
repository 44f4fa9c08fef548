"""Fits the work to the devices: how many there are on a CPU, and how many lanes each runs."""

import contextlib
import importlib.util
import math
import os
from collections.abc import Sequence

import jax
import psutil
from jaxtyping import PyTree

from interventions.errors import InputError

# A CPU is fastest when a chunk's widest activation is about the size of its caches, though it
# needs a few lanes to repay reading the weights. An accelerator needs many more to stay busy.
_CPU_CACHE_BYTES, _FEWEST_ON_CPU, _MOST_ON_CPU = 2 << 20, 4, 16
_LANES_ON_ACCELERATOR = 256
# Tokens that a packed sweep runs at once, and that it holds, if the sequences are short.
_TOKENS_ON_CPU, _TOKENS_ON_ACCELERATOR = (128, 4096), (1024, 65_536)
_SEQUENCES_IN_A_PACK = 32
# Generation holds more sequences than it feeds, so that blocks stay full as some of them stop.
_BLOCKS_HELD = 5
# Each device holds its own copy of the weights.
_MOST_CPU_DEVICES = 16


def use_cpu_cores() -> None:
    """Makes each CPU core a JAX device, which runs sweeps faster than one device on all of them.

    Call it before anything else uses JAX. It changes nothing once JAX has started, if the
    number of devices has been set, or where JAX is installed for a GPU or TPU. Other JAX code
    in the process gets one core for each device that it uses.
    """
    flagged = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if flagged or jax.config.values["jax_num_cpu_devices"] > 0:
        return
    accelerated = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if accelerated and jax.config.values["jax_platforms"] != "cpu":
        return
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", min(cores, _MOST_CPU_DEVICES))
        if cores <= _MOST_CPU_DEVICES:
            # Otherwise every device also splits each operation over all the cores.
            os.environ.setdefault("PJRT_NPROC", "1")


def lanes_per_device(
    devices: Sequence[jax.Device], *, widest: int, per_lane: int, shared: int
) -> int:
    """Returns the most lanes, as a power of two, that suit a device and fit in its memory.

    It does not depend on the number of examples, nor on what else is running: another size
    rounds differently, and the recurrence can amplify that.

    Args:
        devices: All that will run.
        widest: Bytes in one example's largest activation.
        per_lane: Bytes that a lane keeps between calls.
        shared: Bytes of weights, and of all else that the lanes share.
    """
    suits = _LANES_ON_ACCELERATOR
    if devices[0].platform == "cpu":
        suits = min(max(_CPU_CACHE_BYTES // widest, _FEWEST_ON_CPU), _MOST_ON_CPU)
    fits = _how_many_fit(devices, per_lane + 8 * widest, shared)
    return 1 << (min(suits, fits).bit_length() - 1)


def tokens_per_device(
    devices: Sequence[jax.Device], *, length: int, fewest: int, per_token: int, shared: int
) -> tuple[int, int]:
    """Returns how many tokens a device runs at once in a packed sweep, and how many it holds.

    Args:
        devices: All that will run.
        length: Tokens in a sequence.
        fewest: Sequences that a device must hold.
        per_token: Bytes of one token's activations in a step.
        shared: Bytes of weights, and of all else that the tokens share.
    """
    chunk, tokens = _TOKENS_ON_CPU if devices[0].platform == "cpu" else _TOKENS_ON_ACCELERATOR
    fits = _how_many_fit(devices, fewest * length * per_token, shared) * fewest * length
    tokens = max(min(max(tokens, _SEQUENCES_IN_A_PACK * length), fits), fewest * length)
    return min(chunk, tokens), tokens


def sequences_per_device(
    devices: Sequence[jax.Device], *, per_sequence: int, shared: int
) -> tuple[int, int]:
    """Returns how many sequences a device feeds at once in generation, and how many it holds."""
    suits = _TOKENS_ON_CPU[0] if devices[0].platform == "cpu" else _LANES_ON_ACCELERATOR
    return suits, min(_BLOCKS_HELD * suits, _how_many_fit(devices, per_sequence, shared))


def _how_many_fit(devices: Sequence[jax.Device], needed: int, shared: int) -> int:
    if shared + needed > (memory := _memory(devices)):
        raise InputError(
            f"The weights and one row need about {(shared + needed) / 1e9:.1f} GB, and a device "
            f"has {memory / 1e9:.1f} GB. Record less, run fewer steps, or shorten prompts."
        )
    return max((memory - shared) // 2 // needed, 1)


def _memory(devices: Sequence[jax.Device]) -> int:
    if devices[0].platform == "cpu":
        return psutil.virtual_memory().total // len(devices)
    return devices[0].memory_stats()["bytes_limit"]


def size_in_bytes(tree: PyTree) -> int:
    """Returns the size of arrays, or of their descriptions."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
