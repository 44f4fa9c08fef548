"""What `join_processes` asks of JAX. JAX, names and interfaces are faked: no socket opens."""

import os
import socket
import types

import jax
import psutil
import pytest

import interventions as iv
from interventions.devices import joining, slurm

STEP = {
    "SLURM_JOB_ID": "4099",
    "SLURM_STEP_NODELIST": "gpu[01-02]",
    "SLURM_NTASKS": "2",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
    "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
    "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7",
}
NAMES = {
    "gpu01": ["fe80::1", "192.0.2.1"],
    "gpu02": ["192.0.2.2"],
    "localhost": ["::1", "127.0.0.1"],
}
OWN_NAME_IS_LOOPBACK = {"gpu01": ["127.0.1.1"]}


@pytest.fixture
def join(monkeypatch):
    """Joins as gpu01, which is on two networks. Returns the arguments that JAX would get."""
    asked = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: asked.update(options))
    monkeypatch.setattr(jax.config, "update", asked.__setitem__)
    monkeypatch.setattr(joining, "_drop_cache_unless_shared", lambda: None)
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu01")
    interfaces = {
        ip: [types.SimpleNamespace(family=socket.AF_INET, address=ip, netmask="255.255.255.0")]
        for ip in ("127.0.0.1", "198.51.100.1", "192.0.2.1")
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)

    def run(*arguments, names=None, **variables):
        def resolve(host, *_, **__):
            found = (NAMES | (names or {})).get(host, [] if host[0].isalpha() else [host])
            if not found:
                raise socket.gaierror
            return [(0, 0, 0, "", (ip, 0)) for ip in found]

        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        monkeypatch.setattr(os, "environ", variables)
        iv.join_processes(*arguments)
        return asked

    return run


def addresses(asked):
    return asked["coordinator_address"], asked["coordinator_bind_address"]


def test_one_task_a_node_gets_every_gpu_and_the_coordinator_one_address(join):
    asked = join(**STEP)
    assert addresses(asked) == ("gpu01:61443", "192.0.2.1:61443")
    assert (asked["num_processes"], asked["process_id"], asked["local_device_ids"]) == (2, 0, None)
    assert asked["cluster_detection_method"] == "deactivate"


@pytest.mark.parametrize("arguments", [(), ("gpu01:61443", 2, 0)])
def test_a_node_that_calls_itself_loopback_listens_on_the_other_nodes_network(join, arguments):
    asked = join(*arguments, names=OWN_NAME_IS_LOOPBACK, **STEP)
    assert addresses(asked) == ("192.0.2.1:61443", "192.0.2.1:61443")


def test_with_no_sign_of_another_host_it_stays_on_loopback(join):
    assert addresses(join("localhost:9", 2, 0)) == ("localhost:9", "127.0.0.1:9")
    assert addresses(join("[::1]:9", 2, 0)) == ("[::1]:9", "[::1]:9")
    with pytest.warns(UserWarning, match="only processes on this host can join"):
        asked = join("gpu01:9", 2, 0, names=OWN_NAME_IS_LOOPBACK)
    assert addresses(asked) == ("gpu01:9", "127.0.1.1:9")


def test_where_jax_finds_the_coordinator_it_still_listens_on_one_address(join):
    assert join()["coordinator_bind_address"] == "192.0.2.1:8482"
    assert os.environ["JAX_COORDINATOR_PORT"] == "8482"
    assert join(JAX_COORDINATOR_PORT="9")["coordinator_bind_address"] == "192.0.2.1:9"
    assert join(JAX_COORDINATOR_ADDRESS="gpu01:7")["coordinator_bind_address"] == "192.0.2.1:7"
    with pytest.raises(iv.InputError, match=r"it has 198\.51\.100\.1, 192\.0\.2\.1.*IP:PORT"):
        join(names=OWN_NAME_IS_LOOPBACK)
    assert join(OMPI_COMM_WORLD_LOCAL_SIZE="1")["jax_cuda_visible_devices"] == "all"


@pytest.mark.parametrize(("arguments", "step"), [((), {}), ((), STEP), (("gpu01:9", 2, 0), {})])
def test_the_user_may_choose_where_it_listens(join, arguments, step):
    asked = join(*arguments, JAX_COORDINATOR_BIND_ADDRESS="[::]:9", **step)
    assert asked["coordinator_bind_address"] == "[::]:9"


def test_process_0_finds_itself_at_the_address_that_the_user_chose(join):
    chosen = {"JAX_COORDINATOR_BIND_ADDRESS": "192.0.2.1:9"}
    asked = join("gpu01:9", 2, 0, names=OWN_NAME_IS_LOOPBACK, **chosen)
    assert addresses(asked) == ("192.0.2.1:9", "192.0.2.1:9")


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        ({}, [4, 5, 6, 7]),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2)"}, [1]),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x2),4", "SLURM_NODEID": "2"}, [2, 3]),
        ({"SLURM_GPUS_PER_TASK": "4"}, [4, 5, 6, 7]),
        ({"CUDA_VISIBLE_DEVICES": "3"}, None),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "h100:2"}, None),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_ON_NODE": "4"}, None),
        ({"CUDA_VISIBLE_DEVICES": ""}, [1]),
        ({"JAX_LOCAL_DEVICE_IDS": "5"}, None),
    ],
)
@pytest.mark.parametrize("arguments", [(), ("gpu01:9", 2, 1)])
def test_tasks_on_one_node_share_out_its_gpus(join, arguments, variables, gpus):
    second = {"SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_PROCID": "1", "SLURM_LOCALID": "1"}
    assert join(*arguments, **STEP | second | variables)["local_device_ids"] == gpus


def test_mistakes_are_named(join):
    with pytest.raises(iv.InputError, match=r"3 tasks .* its 8 GPUs"):
        join(**STEP | {"SLURM_STEP_TASKS_PER_NODE": "3"})
    with pytest.raises(iv.InputError, match="typo, has no address"):
        join("typo:9", 2, 0)
    with pytest.raises(iv.InputError, match="HOST:PORT or auto"):
        join("gpu01", 2, 0)


@pytest.mark.parametrize(
    ("nodes", "ends"),
    [
        ("a", ("a", "a")),
        ("a,b-1", ("a", "b-1")),
        ("n[001,007-015],big2", ("n001", "big2")),
        ("r[1-2]n[08-12]-ib", ("r1n08-ib", "r2n12-ib")),
    ],
)
def test_a_list_of_nodes_is_read(nodes, ends, monkeypatch):
    monkeypatch.setattr(os, "environ", STEP | {"SLURM_STEP_NODELIST": nodes})
    assert (slurm.task().first_node, slurm.task().last_node) == ends
