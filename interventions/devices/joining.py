"""Connects the processes of a run on several hosts, through `jax.distributed`."""

import contextlib
import ipaddress
import os
import socket
import uuid
import warnings
from pathlib import Path
from typing import Any

import jax
import psutil
from jax.experimental.compilation_cache import compilation_cache

from interventions.devices import slurm
from interventions.devices.hosts import Hosts
from interventions.errors import InputError

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
# Seconds without a sign of life, after which a process counts as dead and the others stop.
_HEARTBEAT = 60
# JAX's own choice on a Cloud TPU.
_PORT = "8482"
_LISTEN = "JAX_COORDINATOR_BIND_ADDRESS"


def join_processes(
    coordinator: str = "auto", processes: int | None = None, process: int | None = None
) -> None:
    """Connects this process to the others of its run. Call it before anything uses JAX.

    Unlike `jax.distributed.initialize`, it has the coordinator listen on one address, unless
    JAX_COORDINATOR_BIND_ADDRESS is set, and gives a Slurm task its whole share of the node's GPUs.

    Args:
        coordinator: "HOST:PORT" of process 0, or "auto" under `srun` or on a Cloud TPU.
        processes: With HOST:PORT, how many there are.
        process: With HOST:PORT, this one's number, from 0.
    """
    # That service would swallow SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        options = _options(coordinator, processes, process)
        jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT, **options)
    except InputError:
        raise
    except (ValueError, RuntimeError) as error:
        advice = " Use auto under srun or on a Cloud TPU, and elsewhere HOST:PORT."
        raise InputError(
            f"Could not join the other processes: {error}{advice if coordinator == 'auto' else ''}"
        ) from None
    if os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == "1" and not _user_chose_gpus():
        # JAX gives each of mpirun's processes one GPU, even if it is alone on its host.
        jax.config.update("jax_cuda_visible_devices", "all")
    _drop_cache_unless_shared()


def _options(coordinator: str, processes: int | None, process: int | None) -> dict[str, Any]:
    """Returns the arguments of `jax.distributed.initialize`."""
    task = slurm.task()
    if coordinator == "auto":
        given = os.environ.get("JAX_COORDINATOR_ADDRESS")
        if task is None:
            return {"coordinator_bind_address": _listening_when_detected(given)}
        port = os.environ.get("JAX_COORDINATOR_PORT") or task.port
        coordinator = given or f"{task.first_node}:{port}"
        processes, process = task.total, task.number
    peer = task.last_node if task and task.last_node != task.first_node else None
    connect, listen = _addresses(coordinator, peer, is_first=process == 0)
    is_task = task and (task.total, task.number) == (processes, process)
    return {
        "coordinator_address": connect,
        "coordinator_bind_address": listen,
        "num_processes": processes,
        "process_id": process,
        "local_device_ids": slurm.own_gpus() if is_task and not _user_chose_gpus() else None,
        "cluster_detection_method": "deactivate",
    }


def _user_chose_gpus() -> bool:
    return bool(os.environ.get("JAX_LOCAL_DEVICE_IDS"))


def _addresses(coordinator: str, peer: str | None, *, is_first: bool) -> tuple[str, str]:
    """Returns the HOST:PORT that this process connects to, and the one that process 0 listens on.

    Many hosts resolve their own name to a loopback address, which no other host can reach. If
    the run has a `peer`, the name of another host, this host's address on that network is used.
    """
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal()):
        raise InputError(f"The coordinator is HOST:PORT or auto, not {coordinator!r}.")
    address, chosen = _resolved(host), os.environ.get(_LISTEN)
    if address is None:
        if is_first and not chosen:
            raise InputError(f"The coordinator's host, {host}, has no address here.")
        return coordinator, chosen or coordinator
    is_own_name = address.is_loopback and host.strip("[]") not in ("localhost", str(address))
    if chosen:
        chosen_address = _resolved(chosen.rpartition(":")[0])
        is_one_address = chosen_address and not chosen_address.is_unspecified
        return chosen if is_own_name and is_one_address else coordinator, chosen
    if is_own_name and peer:
        reachable = _with_port(_address_towards(peer), port)
        return reachable, reachable
    if is_own_name and is_first:
        warnings.warn(
            f"{host} is {address} here, so only processes on this host can join. For others, give "
            "the coordinator as this host's IP address.",
            stacklevel=1,
        )
    return coordinator, _with_port(address, port)


def _listening_when_detected(given: str | None) -> str:
    """Returns where to listen when JAX is to find the coordinator, which is then this host."""
    if given:
        return _addresses(given, None, is_first=False)[1]
    if chosen := os.environ.get(_LISTEN):
        return chosen
    # JAX tells nobody which port it finds, so it is told which to use.
    port = os.environ["JAX_COORDINATOR_PORT"] = os.environ.get("JAX_COORDINATOR_PORT") or _PORT
    address = _resolved(socket.gethostname())
    if address is None or address.is_loopback:
        address = _address_towards(None)
    return _with_port(address, port)


def _resolved(host: str) -> Address | None:
    """Returns one of a name's addresses: if it can, one that other hosts reach, and IPv4."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        return None
    addresses = [ipaddress.ip_address(entry[4][0]) for entry in found]
    return min(addresses, key=lambda ip: (ip.is_loopback or ip.is_link_local, ip.version))


def _address_towards(peer: str | None) -> Address:
    """Returns this host's address on the peer's network, or else its only address."""
    interfaces = [
        ipaddress.ip_interface(f"{entry.address}/{entry.netmask or 32}")
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family == socket.AF_INET
    ]
    outward = [own for own in interfaces if not (own.is_loopback or own.is_link_local)]
    theirs = _resolved(peer) if peer else None
    candidates = [own for own in outward if theirs and theirs in own.network] or outward
    if len(candidates) != 1:
        listed = ", ".join(str(own.ip) for own in candidates) or "none"
        raise InputError(
            "This host's name does not say at which address the others can reach it (it has "
            f"{listed}). Give the coordinator as IP:PORT, or set {_LISTEN}."
        )
    return candidates[0].ip


def _with_port(address: Address, port: str) -> str:
    return f"[{address}]:{port}" if address.version == 6 else f"{address}:{port}"


def _drop_cache_unless_shared() -> None:
    """Turns the compilation cache off unless every process sees the same one.

    Only process 0 writes to it. GPUs share out the tuning of a program's kernels, so processes
    that compile a program would wait for ever on one that found it in its cache.
    """
    was_on = jax.config.values["jax_enable_compilation_cache"]
    folder = str(jax.config.values["jax_compilation_cache_dir"] or "") if was_on else ""
    # The programs that exchange the answer must not use it either.
    jax.config.update("jax_enable_compilation_cache", False)
    hosts = Hosts(jax.devices())
    with contextlib.ExitStack() as stack:

        def leave_marker() -> str:
            name = f".shared-{uuid.uuid4().hex}"
            with contextlib.suppress(OSError):
                if folder and "://" not in folder:
                    Path(folder).mkdir(parents=True, exist_ok=True)
                    Path(folder, name).touch()
                    stack.callback(Path(folder, name).unlink, missing_ok=True)
            return name

        marker = hosts.decide(leave_marker)
        is_visible = bool(folder) and ("://" in folder or Path(folder, marker).exists())
        is_shared = not hosts.any(not is_visible)
    jax.config.update("jax_enable_compilation_cache", was_on and is_shared)
    # JAX has noted that the cache was off.
    compilation_cache.reset_cache()
    if folder and not is_shared and hosts.is_first:
        warnings.warn(
            f"The processes do not share {folder}, so compiled programs are not kept. Set "
            "JAX_COMPILATION_CACHE_DIR to a folder that they all see.",
            stacklevel=1,
        )
