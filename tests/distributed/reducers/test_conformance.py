"""Every Reducer in this process conforms. That of several workers is in `tests/distributed`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jaxkv
from jaxkv.distributed import meshes
from jaxkv.distributed.reducers import (
    AxisReducer,
    Compression,
    CustomStoreReducer,
    LocalReducer,
    MeshReducer,
    Stacked,
)
from tests.distributed.reducers import conformance

MESH = meshes.mesh_over(jax.devices())


def total_of(reducer, values, residuals):
    sums, residuals = reducer.reduce({"w": values}, {"w": residuals})
    return sums["w"].total(), residuals["w"]


def stacked(values):
    return jax.tree.map(lambda *own: jnp.stack(own), *values)


def of_list(compression, values, residuals):
    return jax.jit(total_of, static_argnums=0)(LocalReducer(compression), values, residuals)


def over_axis(compression, values, residuals):
    @jax.jit
    @jax.shard_map(mesh=MESH, in_specs=P(meshes.AXIS), out_specs=(P(), P(meshes.AXIS)))
    def reduce(values, residuals):
        own = jax.tree.map(lambda x: x[0], values)
        return total_of(AxisReducer(compression, axis_name=meshes.AXIS), [own], residuals)

    return reduce(stacked(values), residuals)


def over_mesh(compression, values, residuals):
    reducer = MeshReducer(compression, mesh=MESH)
    return jax.jit(total_of, static_argnums=0)(reducer, Stacked(stacked(values)), residuals)


class Custom(jaxkv.KVStoreBase):
    """A custom store compresses by itself, so its residuals are a part of the store."""

    supports_sparse = True

    def __init__(self, compression, residuals):
        self.compression, self.residuals = compression, residuals

    def broadcast(self, key, value):
        return self, value

    def pushpull(self, key, value):
        total, residuals = of_list(self.compression, value, self.residuals)
        answer = total.todense() if isinstance(total, jaxkv.RowSparse) else total
        return Custom(self.compression, residuals), answer


def through_custom_store(compression, values, residuals):
    reducer = CustomStoreReducer(mesh=MESH, updates_weights=False)
    sums, store = reducer.reduce({"w": values}, Custom(compression, residuals))
    return sums["w"].total(), store.residuals


@pytest.mark.parametrize("check", conformance.CHECKS)
@pytest.mark.parametrize("reduce", [of_list, over_axis, over_mesh, through_custom_store])
def test_it_conforms(reduce, check):
    conformance.CHECKS[check](reduce)


@pytest.mark.parametrize("check", conformance.STEP_CHECKS)
@pytest.mark.parametrize(
    ("reducer", "state"),
    [
        (MeshReducer(mesh=MESH), None),
        (CustomStoreReducer(mesh=MESH, updates_weights=False), Custom(None, None)),
    ],
)
def test_it_serves_a_step(reducer, state, check):
    conformance.STEP_CHECKS[check](reducer, state)


def test_a_mesh_compresses_before_it_divides_and_keeps_nothing_of_a_skipped_step():
    reducer, values = MeshReducer(Compression("2bit"), mesh=MESH), conformance.draw(0)
    parts, sent = reducer.given(list(values), np.float32(8), [0]), conformance.QUANTIZERS["2bit"]
    grads, state, _ = jax.jit(reducer.mean)(parts, {}, True)
    assert_array_equal(grads[""].total(), sent(values).sum(0) / 8)
    assert_array_equal(state[""], values - sent(values))
    assert_array_equal(jax.jit(reducer.mean)(parts, state, False)[1][""], state[""])
