"""Batches split over `Explicit` mesh axes, which `jax.make_mesh` makes by default."""

import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkv
from tests.sparse.helpers import densify, listed, normal, run

BAGS = np.int32([[1, 2], [4, 39], [2, 9], [7, 7]])
OPTIMIZER = jaxkv.adam(0.1)


def get(table, ids, split):
    return table.at[ids].get(out_sharding=split)


READS = {
    "get": get,
    "cast first": lambda t, i, s: t.astype(jnp.float16).at[i].get(mode="fill", out_sharding=s),
    "bag": lambda t, i, s: jaxkv.embedding_bag(t, i, combiner="mean"),
    "cond": lambda t, i, s: lax.cond(i.sum() > 0, lambda: get(t, i, s), lambda: get(t, i + 1, s)),
}


@pytest.mark.parametrize(("set_mesh", "width"), [(True, 16), (False, 64)])
def test_a_step_equals_that_on_one_device(set_mesh, width):
    table = normal(40, width)

    def loss(table, ids, split):
        return sum(jnp.sin(read(table, ids, split).astype(float)).sum() for read in READS.values())

    def step(table, ids, split):
        gradient = jaxkv.grad(loss)(table, ids, split)
        updates, _ = OPTIMIZER.update(gradient, OPTIMIZER.init(table), table)
        return gradient.coalesce(), gradient.todense(), optax.apply_updates(table, updates)

    mesh = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))
    whole, split = NamedSharding(mesh, P()), NamedSharding(mesh, P("i"))
    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        actual = run(lambda t, i: step(t, i, split), *jax.device_put((table, BAGS), (whole, split)))
    assert listed(actual[0]) == sorted(set(BAGS.flat)) and actual[2].sharding.is_fully_replicated
    expected = run(lambda t, i: step(t, i, None), table, BAGS)
    chex.assert_trees_all_close(densify(actual), densify(expected), atol=1e-6)
