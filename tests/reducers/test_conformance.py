"""Every Reducer in this process conforms. That of several workers is in `tests/distributed`."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import jaxkv
from jaxkv.distributed import meshes
from jaxkv.reducers import AxisReducer, CustomStoreReducer, LocalReducer, MeshReducer, Stacked
from tests.reducers import conformance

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
