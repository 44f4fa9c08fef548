"""Fits the work to the devices: how many there are on a CPU, and how many lanes each runs."""

import contextlib
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from interventions.devices import cards
from interventions.devices.host_memory import host_memory
from interventions.errors import InputError

# A CPU is fastest when a chunk's widest activation is about the size of its caches, though it
# needs a few lanes to repay reading the weights. An accelerator needs many more to stay busy.
_CPU_CACHE_BYTES, _FEWEST_ON_CPU, _MOST_ON_CPU = 2 << 20, 4, 16
_LANES_ON_ACCELERATOR = 256
# A tiny model needs more lanes still, or launching its chunks takes longer than running them.
_BYTES_WORTH_A_CALL = 8 << 10
# Tokens that a packed sweep runs at once, and that it holds, if the sequences are short.
_TOKENS_ON_CPU, _TOKENS_ON_ACCELERATOR = (128, 4096), (1024, 65_536)
_SEQUENCES_IN_A_PACK, _MOST_SPARSITY = 32, 16
# Generation holds more sequences than it feeds, so that blocks stay full as some of them stop.
_BLOCKS_HELD = 5
# With more cores than this, the devices share them all.
_MOST_CPU_DEVICES = 16
_MEMORY_IF_UNKNOWN = 192 * 10**9


def use_cpu_cores() -> None:
    """Makes each CPU core a JAX device, which runs sweeps faster than one device on all of them.

    Call it before anything else uses JAX. It changes nothing once JAX has started, if the
    number of devices has been set, or where JAX may find a GPU or TPU. Other JAX code
    in the process gets one core for each device that it uses.
    """
    if cpu_count_is_set():
        return
    if cards.may_find_accelerator() and jax.config.values["jax_platforms"] != "cpu":
        return
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", min(cores, _MOST_CPU_DEVICES))
        if cores <= _MOST_CPU_DEVICES:
            # Otherwise every device also splits each operation over all the cores.
            os.environ.setdefault("PJRT_NPROC", "1")


def cpu_count_is_set() -> bool:
    """Says whether JAX has been told how many CPU devices to make."""
    flagged = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    return flagged or jax.config.values["jax_num_cpu_devices"] > 0


class DeviceBudget(NamedTuple):
    """What one device has for rows of work.

    Attributes:
        shared: Bytes of weights, and of all else that the rows share.
        halvings: How often chunks have proved too large for it.
    """

    on_cpu: bool
    memory: int
    shared: int
    halvings: int = 0

    def lanes(
        self, *, widest: int, per_lane: int, given: int | None, rows: int | None = None
    ) -> int:
        """Returns the most lanes, as a power of two, that suit a device and fit in its memory.

        It does not depend on what else is running: another size rounds differently, and the
        recurrence can amplify that. For the same reason a CPU ignores the number of rows. An
        accelerator has so many lanes that a small job would be mostly padding, so it does not.

        Args:
            widest: Bytes in one example's largest activation.
            per_lane: Bytes that a lane keeps between calls.
            given: The user's choice.
            rows: The most rows that the job could keep this device busy with.
        """
        suits = _LANES_ON_ACCELERATOR
        if self.on_cpu:
            suits = min(max(_CPU_CACHE_BYTES // widest, _FEWEST_ON_CPU), _MOST_ON_CPU)
            suits = max(suits, min(_BYTES_WORTH_A_CALL // widest, _LANES_ON_ACCELERATOR))
        elif rows:
            suits = min(suits, 1 << (rows - 1).bit_length())
        fits = self._how_many_fit(per_lane + 8 * widest)
        return self.halved(given or 1 << (min(suits, fits).bit_length() - 1))

    def tokens(
        self, *, length: int, fewest: int, per_token: int, sparsity: int = 1
    ) -> tuple[int, int]:
        """Returns how many tokens it runs at once in a packed sweep, and how many it holds.

        Args:
            length: Tokens in a sequence.
            fewest: Sequences that it must hold.
            per_token: Bytes of one token's activations in a step.
            sparsity: How many times more tokens it takes to repay reading the weights.
        """
        chunk, tokens = _TOKENS_ON_CPU if self.on_cpu else _TOKENS_ON_ACCELERATOR
        sparsity = min(sparsity, _MOST_SPARSITY)
        chunk, tokens = chunk * sparsity, tokens * math.isqrt(sparsity)
        fits = self._how_many_fit(fewest * length * per_token) * fewest * length
        tokens = self.halved(min(max(tokens, _SEQUENCES_IN_A_PACK * length), fits))
        tokens = max(tokens, fewest * length)
        return min(chunk, tokens), tokens

    def sequences(self, *, per_sequence: int) -> tuple[int, int]:
        """Returns how many sequences it feeds at once in generation, and how many it holds."""
        suits = _TOKENS_ON_CPU[0] if self.on_cpu else _LANES_ON_ACCELERATOR
        held = min(_BLOCKS_HELD * suits, self._how_many_fit(per_sequence))
        return self.halved(suits), self.halved(held)

    def rows(self, *, tokens: int, per_row: int) -> int:
        """Returns how many rows of so many tokens it runs at once, when it works on edges."""
        suits = 2 * (_TOKENS_ON_CPU if self.on_cpu else _TOKENS_ON_ACCELERATOR)[0]
        return min(max(suits // tokens, 1), self._how_many_fit(per_row))

    def halved(self, count: int) -> int:
        """Returns a size after all the halvings."""
        return max(int(count) >> self.halvings, 1)

    def _how_many_fit(self, needed: int) -> int:
        if self.shared + needed > self.memory:
            raise InputError(
                f"The weights and one row need about {(self.shared + needed) / 1e9:.1f} GB, and a "
                f"device has {self.memory / 1e9:.1f} GB. Record less, run fewer steps, shorten "
                "prompts, or split the weights over more devices."
                + ("" if self.on_cpu else cards.MORE_MEMORY)
            )
        return max((self.memory - self.shared) // 2 // needed, 1)


def memory_of(devices: Sequence[jax.Device]) -> int:
    """Returns the bytes that each device can hold. CPU devices share their host's."""
    local = [device for device in devices if device.process_index == jax.process_index()]
    if local[0].platform == "cpu":
        return host_memory() // len(local)
    if card := cards.card_of(local[0]):
        return cards.usable_memory(card.memory)
    # An allocator may keep no statistics, as with XLA_PYTHON_CLIENT_ALLOCATOR=platform.
    return (local[0].memory_stats() or {}).get("bytes_limit") or _unreported_memory(local[0])


def _unreported_memory(device: jax.Device) -> int:
    """Errs on the large side: chunks that prove too large are halved, but a refusal is final."""
    named = (card.memory for card in cards.CARDS.values() if card.kind == device.device_kind)
    return next(named, _MEMORY_IF_UNKNOWN)


def size_in_bytes(tree: PyTree) -> int:
    """Returns the size of arrays, or of their descriptions."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
