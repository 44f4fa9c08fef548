"""The grid of devices: rows of work go along `lane`, and each weight is split along `model`."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from interventions.devices import cards
from interventions.devices.sizing import memory_of, size_in_bytes
from interventions.errors import InputError

LANE, MODEL = "lane", "model"
# The rest of a device's memory is for activations, and for a layer widened to float32.
_SHARE_FOR_WEIGHTS = 0.6

# Copies of the weights by devices to a copy, as in "2x4" or (2, 4).
Shape = str | tuple[int, int]
Shardings = Mapping[str, NamedSharding]
# `split`, with its mesh and devices chosen.
Split = Callable[[Mapping[str, Any], Mapping[str, int]], Shardings]


def parse(shape: Shape) -> tuple[int, int]:
    """Returns the copies of the weights, and the devices that each copy is split over."""
    text = "x".join(map(str, shape)) if isinstance(shape, tuple) else str(shape)
    if not (match := re.fullmatch(r"\s*([1-9]\d{0,4})\s*[xX\u00d7*,]\s*([1-9]\d{0,4})\s*", text)):
        raise InputError(
            f"A mesh is like 2x4: two copies of the weights, each split over four devices. "
            f"{shape!r} is not."
        )
    return int(match[1]), int(match[2])


def split(
    weights: Mapping[str, Any],
    axes: Mapping[str, int],
    shape: Shape | None,
    devices: Sequence[jax.Device] | None = None,
    memory: int | None = None,
) -> Shardings:
    """Returns how to split each weight, or nothing if every local device is to hold them all.

    Args:
        weights: Arrays or their descriptions, by name.
        axes: Where each large weight can be split. It stays whole if that does not divide.
        shape: The mesh. By default, the fewest devices to a copy that leave room to work.
        devices: By default, all local devices.
        memory: Bytes on a device. By default, what it has.
    """
    devices = devices or jax.local_devices()
    on_gpu = bool(memory) or devices[0].platform == "gpu"
    count, memory = len(devices), memory or memory_of(devices)

    def over(parts: int) -> Shardings:
        mesh = Mesh(np.array(devices).reshape(-1, parts), (LANE, MODEL))
        cut = {name: axis for name, axis in axes.items() if not weights[name].shape[axis] % parts}
        return {
            name: NamedSharding(
                mesh, PartitionSpec(*[None] * cut[name], MODEL) if name in cut else PartitionSpec()
            )
            for name in weights
        }

    def on_a_device(parts: int) -> int:
        return sum(
            math.prod(sharding.shard_shape(weights[name].shape)) * weights[name].dtype.itemsize
            for name, sharding in over(parts).items()
        )

    options = [parts for parts in range(1, count + 1) if not count % parts]
    whole = size_in_bytes(dict(weights))
    if shape is None:
        roomy = (parts for parts in options if on_a_device(parts) <= _SHARE_FOR_WEIGHTS * memory)
        parts = next(roomy, None) or min(options, key=on_a_device)
    else:
        copies, parts = parse(shape)
        useful = [f"{count // n}x{n}" for n in options if n == 1 or on_a_device(n) < whole]
        fault = f"needs {copies * parts:,} devices, and there are {count:,}"
        if copies * parts == count:
            fault = f"cannot split these weights, as none of their sizes divides by {parts}"
        if f"{copies}x{parts}" not in useful:
            raise InputError(
                f"The mesh {copies}x{parts} {fault}. Choose from: {', '.join(useful)}."
            )
    if (needed := on_a_device(parts)) > memory:
        raise InputError(
            f"The weights take {whole / 1e9:,.1f} GB. On a mesh of {count // parts}x{parts} that "
            f"is {needed / 1e9:,.1f} GB a device, and each has {memory / 1e9:,.1f} GB. Split them "
            f"over more devices.{cards.MORE_MEMORY if on_gpu else ''}"
        )
    if parts > 1 and any(isinstance(weight, jax.Array) for weight in weights.values()):
        cards.require_real(devices[0])
    # Weights that are meant for only some of the devices must say so, or sweeps would use all.
    return over(parts) if parts > 1 or set(devices) < set(jax.local_devices()) else {}


def mesh_for(model: PyTree, devices: Sequence[jax.Device] | None) -> Mesh:
    """Returns the mesh that the weights are split over, or else one with a copy on each device."""
    for mesh in filter(None, map(mesh_of, jax.tree.leaves(model))):
        if not devices or set(devices) == set(mesh.devices.flat):
            return mesh if mesh.shape[MODEL] > 1 else Mesh(mesh.devices[:, 0], (LANE,))
    return Mesh(np.array(devices or jax.local_devices()), (LANE,))


def mesh_of(weight: Any) -> Mesh | None:
    """Returns the mesh of a weight that `split` placed."""
    mesh: Any = getattr(getattr(weight, "sharding", None), "mesh", None)
    return mesh if mesh and mesh.axis_names == (LANE, MODEL) else None


def outline_of(x: Any) -> jax.ShapeDtypeStruct:
    """Returns an array's shape and type, and its layout if it is a split weight."""
    x = x if hasattr(x, "dtype") else np.asarray(x)
    layout = x.sharding if mesh_of(x) else None
    return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype), sharding=layout)


def on_virtual_devices(
    model: PyTree, name: str, count: int | None
) -> tuple[PyTree, list[jax.Device]]:
    """Returns a model whose split weights are outlines on cards of this kind, and those cards.

    Each copy of the weights is split as it was. `count` is by default the size of their mesh.
    """
    before = next(filter(None, map(mesh_of, jax.tree.leaves(model))), None)
    if before is None:
        return model, cards.virtual_devices(name, 1 if count is None else count)
    devices = cards.virtual_devices(name, before.size if count is None else count)
    if len(devices) % (parts := before.shape[MODEL]):
        raise InputError(
            f"The weights are split over {parts} devices, so the number of cards must be a "
            f"multiple of that, not {count}."
        )
    mesh = Mesh(np.array(devices).reshape(-1, parts), (LANE, MODEL))

    def moved(x: Any) -> Any:
        layout = NamedSharding(mesh, x.sharding.spec)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout)

    return jax.tree.map(lambda x: moved(x) if mesh_of(x) else x, model), devices


def bytes_on_a_device(tree: PyTree, mesh: Mesh) -> int:
    """Returns what each device holds of arrays that are whole unless they are split already."""
    return sum(
        math.prod(x.sharding.shard_shape(x.shape) if mesh_of(x) == mesh else x.shape)
        * x.dtype.itemsize
        for x in jax.tree.leaves(tree)
    )
