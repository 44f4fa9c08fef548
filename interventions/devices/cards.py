"""GPUs that XLA can compile for on a machine that has none, and how much of a GPU JAX may use."""

import contextlib
import functools
import importlib
import importlib.metadata
import importlib.util
import logging
import math
import os
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from interventions.errors import InputError, suggest

MOST_CARDS = 1024
# For the end of a message that something does not fit.
MORE_MEMORY = " JAX takes 75% of a GPU's memory by default; XLA_CLIENT_MEM_FRACTION=0.9 gives more."
# JAX looks for the same files. The last is that of Windows' Linux.
_DRIVER_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")
_CUDA_PLUGIN = "jax_plugins.xla_cuda"
_INSTALL = "pip install 'scanlens[h100]'"


class Card(NamedTuple):
    """A GPU, by its maker's peak figures.

    Attributes:
        kind: The name that its driver gives it.
        memory: In bytes.
        bandwidth: Of its memory, in bytes a second.
        link: Bytes a second that it can send to the other cards of its host.
        rates: FLOPs a second of dense matrix products, by their arithmetic.
        layout: The rest of what XLA needs to know, in the text of its `GpuDeviceInfoProto`.
    """

    kind: str
    memory: int
    bandwidth: int
    link: int
    rates: dict[str, float]
    layout: str


CARDS = {
    "h100": Card(
        kind="NVIDIA H100 80GB HBM3",
        memory=84_978_434_048,
        bandwidth=3_352_320_000_000,
        link=450_000_000_000,
        rates={"16 bits": 989e12, "tensorfloat32": 495e12, "float32": 67e12},
        layout="""
            cuda_compute_capability { major: 9 }
            core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98  l2_cache_size: 52428800
            threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
            registers_per_block_limit: 65536  registers_per_core_limit: 65536
            shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
            shared_memory_per_core: 233472
            block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
        """,
    )
}


def virtual_devices(name: str, count: int = 1) -> list[jax.Device]:
    """Returns GPUs that programs can be compiled for but not run on, such as eight of "h100".

    `estimate` and `convert.outline` take them as `devices`. They need the extra `h100`, and leave
    the devices of this process as they are.
    """
    if name not in CARDS:
        raise InputError(f"There is no description of the device {name!r}. {suggest(name, CARDS)}")
    if not isinstance(count, int) or not 1 <= count <= MOST_CARDS:
        raise InputError(f"The number of cards is from 1 to {MOST_CARDS:,}, not {count!r}.")
    return list(_virtual_devices(name, count))


@functools.cache
def _virtual_devices(name: str, count: int) -> list[jax.Device]:
    plugin, card = _cuda_plugin(), CARDS[name]
    description = f"""
        platform_name: "CUDA"  device_description_str: "{card.kind}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            device_memory_size: {card.memory}  memory_bandwidth: {card.bandwidth}  {card.layout}
        }}
    """
    describe = functools.partial(
        topologies.get_topology_desc,
        name,
        "cuda",
        target_config=description,
        topology=f"1x1x{count}",
    )
    # JAX chooses its devices once. A plugin that is loaded after that cannot become their source.
    jax.devices()
    try:
        return describe().devices
    except (NotImplementedError, RuntimeError):
        # The plugin declined to load, for want of a driver and libraries that only running needs.
        with mock.patch.dict(os.environ, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1"):
            importlib.import_module(plugin).initialize()
        return describe().devices


def _cuda_plugin() -> str:
    """Returns the module of JAX's CUDA plugin, or says what to install."""
    plugin = max((name for name in _plugins() if name.startswith(_CUDA_PLUGIN)), default=None)
    if plugin is None:
        raise InputError(
            f"Compiling for a GPU needs XLA's GPU compiler, which runs on Linux: {_INSTALL}"
        )
    package = f"jax-cuda{plugin.removeprefix(_CUDA_PLUGIN)}-pjrt"
    theirs, ours = importlib.metadata.version(package), importlib.metadata.version("jaxlib")
    if theirs != ours:
        raise InputError(
            f"{package} is version {theirs} and jaxlib is {ours}. They must be the same: {_INSTALL}"
        )
    return plugin


def _plugins() -> list[str]:
    """Returns the modules that add kinds of device to JAX, without importing them."""
    found = importlib.util.find_spec("jax_plugins")
    folders = list(found.submodule_search_locations or ()) if found else []
    return [module.name for module in pkgutil.iter_modules(folders, "jax_plugins.")]


def is_virtual(device: jax.Device) -> bool:
    """Says whether a device can only be compiled for."""
    return device.client.runtime_type == "compile_only_runtime"


def require_real(device: jax.Device) -> None:
    """Refuses a virtual device, for work that would put arrays on it."""
    if is_virtual(device):
        raise InputError(
            "Virtual devices can neither run a model nor hold its weights. Give them, or "
            "device=, only to estimate, and to convert.outline for a decoder."
        )


def card_of(device: jax.Device) -> Card | None:
    """Returns what one of `virtual_devices` stands for, and None for any other device."""
    named = (card for card in CARDS.values() if card.kind == device.device_kind)
    return next(named, None) if is_virtual(device) else None


def usable_memory(size: float) -> int:
    """Returns the bytes that JAX takes of a GPU of this size: 75%, unless it is told otherwise."""
    names = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
    name = next((name for name in names if os.environ.get(name)), names[0])
    try:
        return round(size * float(os.environ.get(name) or 0.75))
    except (ValueError, OverflowError):
        raise InputError(f"{name} is a share such as 0.9, not {os.environ[name]!r}.") from None


def compiled(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Compiles a program for any devices, virtual or real."""
    try:
        return lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "tile sizes" not in str(error):
            raise
    # With a card, XLA tries tilings of each matrix product, and cuBLAS. Without one it guesses
    # a single tiling, which may not suit.
    return lowered.compile({"xla_gpu_enable_triton_gemm": False})


@contextlib.contextmanager
def not_caching() -> Iterator[None]:
    """Keeps programs out of JAX's cache on disk, which cannot read one back without its device."""
    option = "jax_persistent_cache_min_compile_time_secs"
    before = jax.config.values[option]
    jax.config.update(option, math.inf)
    try:
        yield
    finally:
        jax.config.update(option, before)


def may_find_accelerator() -> bool:
    """Says, without starting JAX, whether it could start on anything but the CPU."""
    usable = [name for name in _plugins() if _has_driver() or not name.startswith(_CUDA_PLUGIN)]
    return bool(usable or importlib.util.find_spec("libtpu"))


def _has_driver() -> bool:
    return any(Path(path).exists() for path in _DRIVER_FILES)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drops JAX's report that the CUDA plugin did not start, on a machine with no NVIDIA card."""
    about_cuda = _CUDA_PLUGIN in record.getMessage() and ".initialize()" in str(record.msg)
    return not about_cuda or _has_driver()


# With the extra `h100`, every run on a CPU would otherwise begin with a traceback.
logging.getLogger("jax._src.xla_bridge").addFilter(_is_worth_logging)
