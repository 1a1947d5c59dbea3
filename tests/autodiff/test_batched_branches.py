"""Lookups in a `cond` whose predicate `vmap` has batched, so that JAX copies the table."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxkv
from tests.sparse.helpers import (
    IDS,
    ROWS,
    TABLE,
    WIDTH,
    checked_grad,
    densify,
    is_sparse,
    listed,
    run,
    score,
)


def if_positive(read):
    return lambda t, k: lax.cond(k > 0, lambda: read(t, k).sum(0), lambda: jnp.ones(WIDTH))


def three_ways(t, k):
    return lax.switch(k // 3, [lambda: t[k + 1], lambda: 2 * t[k], lambda: t[5] * t[k]])


def per_example(fn):
    return lambda t, i: score(jnp.sin(jax.vmap(fn, (None, 0))(t, i)))


BRANCHES = {
    "switch": (three_ways, [1, 3, 3, 5, 7]),
    "scaled first": (if_positive(lambda t, k: (2 * t)[k[None]]), [3, 3, 7]),
    "take": (
        if_positive(lambda t, k: jnp.take(t, k + np.int32([0, 4]), 0, fill_value=2)),
        [3, 3, 7, 7, 7],
    ),
    "same ids for all": (if_positive(lambda t, k: t[jnp.arange(2)]), [0, 0, 0, 1, 1, 1]),
    "cast": (if_positive(lambda t, k: t.astype(jnp.float16)[k[None]].astype(float)), [3, 3, 7]),
    "scan": (
        if_positive(lambda t, k: lax.map(lambda j: t[j], jnp.arange(1, 3))),
        [1, 1, 1, 2, 2, 2],
    ),
    "lookup": (if_positive(lambda t, k: jaxkv.lookup(t, k[None] - 4)), [3]),
    "cond in cond": (if_positive(lambda t, k: three_ways(t, k)[None]), [3, 3, 5, 7]),
    "vmap in a branch": (
        if_positive(lambda t, k: jax.vmap(three_ways, (None, 0))(t, jnp.stack([k, k // 7]))),
        [1, 1, 2, 3, 3, 5, 7],
    ),
    "vmap of vmap": (
        lambda t, k: jax.vmap(three_ways, (None, 0))(t, jnp.stack([k, k // 7])),
        [1, 1, 1, 1, 2, 3, 3, 5, 7],
    ),
}


@pytest.mark.parametrize(("fn", "rows"), BRANCHES.values(), ids=BRANCHES.keys())
def test_only_the_examples_that_take_a_branch_list_its_rows(fn, rows):
    assert listed(checked_grad(per_example(fn), TABLE, IDS)) == rows


NOT_BRANCHES = {
    "flags by element": lambda t: lax.select(t > 0, t, lax.stop_gradient(t)),
    "flags by row": lambda t: jnp.where(np.arange(ROWS)[:, None] > 4, t, lax.stop_gradient(t)),
    "other values": lambda t: lax.select(
        jnp.zeros(t.shape, bool), t, lax.stop_gradient(t.astype(jnp.float16).astype(t.dtype))
    ),
}


@pytest.mark.parametrize("select", NOT_BRANCHES.values(), ids=NOT_BRANCHES.keys())
def test_other_selections_get_a_correct_gradient(select):
    assert is_sparse(checked_grad(lambda t, i: score(select(t)[i]), TABLE, IDS))


def test_a_branch_may_read_the_whole_table_without_a_gradient():
    fn = if_positive(lambda t, k: t[k[None]] * lax.stop_gradient(t).max())
    assert listed(checked_grad(per_example(fn), TABLE, IDS)) == [3, 3, 7]


def test_a_branch_not_taken_puts_no_nan_in_either_derivative():
    loss = per_example(if_positive(lambda t, k: jnp.sqrt(t[k[None]])))
    table = abs(TABLE) * np.sign(np.arange(ROWS, dtype=np.float32))[:, None]

    def both(gradient):
        return run(lambda t: (gradient(t), jax.grad(lambda t: score(gradient(t)))(t)), table)

    actual = both(lambda t: jaxkv.grad(loss)(t, IDS).todense())
    assert np.isfinite(actual).all()
    chex.assert_trees_all_close(densify(actual), both(lambda t: jax.grad(loss)(t, IDS)), rtol=1e-4)


def test_the_copies_of_the_table_are_never_made():
    table = jax.ShapeDtypeStruct((10**6, WIDTH), np.float32)
    program = jax.make_jaxpr(jaxkv.grad(per_example(three_ways)))(table, IDS)
    assert max(var.aval.size for step in program.eqns for var in step.outvars) < 100
