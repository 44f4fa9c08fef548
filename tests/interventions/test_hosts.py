"""Putting weights on several devices makes no needless copy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from interventions.devices import hosts


def layout(*axes):
    return NamedSharding(Mesh(np.array(jax.devices()), ("lane",)), PartitionSpec(*axes))


def addresses(x):
    return {shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards}


@pytest.fixture
def weight():
    return jnp.asarray(np.random.default_rng(0).normal(size=(1024, 512)), jnp.bfloat16) + 0


def test_cpu_devices_share_one_copy_which_a_donation_does_not_change(weight):
    before = np.array(weight)
    placed = hosts.place(weight, layout())
    assert len(placed.addressable_shards) == 4
    assert addresses(placed) == addresses(weight)
    doubled = jax.jit(lambda x: 2 * x, donate_argnums=0)(placed)
    np.testing.assert_array_equal(doubled, 2 * before)
    np.testing.assert_array_equal(weight, before)


def test_the_route_for_several_hosts_reuses_the_buffer_that_holds_a_weight(weight):
    whole, split = (hosts._from_device(weight, layout(*axes)) for axes in ((), ("lane",)))
    assert addresses(weight) < addresses(whole)
    for placed in (whole, split):
        np.testing.assert_array_equal(placed, weight)
