"""Moves arrays between the devices and the host, in one process or in several.

With several, every process makes the same calls in the same order, and only the first touches
the output folder. The others need not see its disk.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jaxtyping import PyTree

from interventions.errors import InputError

Value = TypeVar("Value")
_BYTES_AT_ONCE = 16 << 20
# From this many bytes, a second copy of an array is worth avoiding.
_LARGE = 1 << 20


def place(tree: PyTree, sharding: NamedSharding) -> PyTree:
    """Puts arrays on the devices. Each process holds them whole, and sends its own part."""

    def put(x: Any) -> Any:
        if isinstance(x, jax.ShapeDtypeStruct):
            return x.update(sharding=sharding)
        if _is_large_and_on_one_device(x) and len(sharding.device_set) > 1:
            if x.device.platform == "cpu":
                # A view. CPU devices share the memory of a NumPy array, and copy one another's.
                x = np.asarray(x)
            elif not sharding.is_fully_addressable:
                return _from_device(x, sharding)
        if sharding.is_fully_addressable or _spans_hosts(x):
            return jax.device_put(x, sharding)
        x = np.asarray(x, jax.dtypes.canonicalize_dtype(np.result_type(x)))
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    return jax.tree.map(put, tree)


def _is_large_and_on_one_device(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.nbytes >= _LARGE and len(x.sharding.device_set) == 1


def _from_device(x: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Spreads an array without passing it through the host. Its own device makes no second copy."""
    parts = [
        jax.device_put(x if sharding.is_fully_replicated else x[index], device, may_alias=True)
        for device, index in sharding.addressable_devices_indices_map(x.shape).items()
    ]
    return jax.make_array_from_single_device_arrays(x.shape, sharding, parts)


def zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
    """Returns zeros of a shape, type and layout, with nothing compiled."""
    part = like.sharding.shard_shape(like.shape)
    return jax.make_array_from_callback(
        like.shape, like.sharding, lambda _: np.zeros(part, like.dtype)
    )


def fetch(tree: PyTree) -> PyTree:
    """Returns arrays whole, on every host."""

    def gather(x: Any) -> Any:
        return multihost_utils.process_allgather(x, tiled=True) if _spans_hosts(x) else x

    return jax.device_get(jax.tree.map(gather, tree))


def _spans_hosts(x: Any) -> bool:
    return isinstance(x, jax.Array) and not x.is_fully_addressable


class Hosts:
    """The processes that own some devices: this one alone, or all of them."""

    def __init__(self, devices: Iterable[jax.Device]) -> None:
        owners = {device.process_index for device in devices}
        self.several = len(owners) > 1
        self.is_first = not self.several or jax.process_index() == 0
        if self.several and len(owners) != jax.process_count():
            raise InputError("Give the devices of one process, or some of every process.")

    def any(self, flag: bool) -> bool:
        """Says whether any process has raised the flag."""
        return bool(multihost_utils.process_allgather(flag).any()) if self.several else flag

    def decide(self, work: Callable[[], Value]) -> Value:
        """Calls `work` in the first process, and gives all of them its JSON value or its error."""
        if not self.several:
            return work()
        try:
            outcome: dict[str, Any] = {"value": work() if self.is_first else None}
        except (InputError, OSError) as error:
            outcome = {"error": str(error)}
        text = np.frombuffer(json.dumps(outcome).encode(), np.uint8)
        size = int(multihost_utils.broadcast_one_to_all(len(text)))
        self.share([text := np.resize(text, size)])
        if "error" in (outcome := json.loads(text.tobytes())):
            raise InputError(outcome["error"])
        return outcome["value"]

    def share(self, arrays: Sequence[np.ndarray]) -> None:
        """Overwrites contiguous arrays with the first process's."""
        for array in arrays if self.several else ():
            raw = array.reshape(-1).view(np.uint8)
            for first in range(0, len(raw), _BYTES_AT_ONCE):
                part = raw[first : first + _BYTES_AT_ONCE]
                part[:] = multihost_utils.broadcast_one_to_all(part)

    def require_same(self, fields: dict[str, Any]) -> None:
        """Refuses to go on unless every process has these same values."""
        theirs, ours = self.decide(lambda: fields), json.loads(json.dumps(fields))
        for name in theirs if self.several else ():
            if self.any(ours.get(name) != theirs[name]):
                raise InputError(f"The processes differ in {name}. Give each the same inputs.")
