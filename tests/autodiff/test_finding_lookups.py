"""Which code gets a sparse gradient, and that every gradient equals `jax.grad`'s."""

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
    normal,
    run,
    score,
)

WILD_IDS = np.int32([2, -1, -ROWS, -ROWS - 1, ROWS, 2**31 - 1, -(2**31), 2])


def take(table, ids):
    return table[ids]


def cases(table):
    return pytest.mark.parametrize("read", table.values(), ids=table.keys())


def scanned(read, ids, **options):
    def body(carry, i):
        carry = jnp.tanh(carry + read(i))
        return carry, carry

    return lax.scan(body, jnp.zeros(WIDTH), ids, **options)[1]


def carried(table, ids):
    return lax.scan(lambda table, i: (table, table[i]), table, ids)[1]


@jax.custom_vjp
def reverse_gradient(x):
    return x


reverse_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))


@jax.custom_jvp
def take_with_doubled_gradient(table, ids):
    return table[ids]


take_with_doubled_gradient.defjvp(lambda x, dx: (x[0][x[1]], 2 * dx[0][x[1]]))

LOOKUPS = {
    "index": take,
    "matrix of ids": lambda t, i: t[i.reshape(2, 1, 2)],
    "constant ids": lambda t, i: t[IDS],
    "constant scalars": lambda t, i: t[3] * t[7] + t[0] + t[3 - ROWS],
    "traced scalars": lambda t, i: t[i[0]] * t[i[1]] + t[i[2] - ROWS] + t[i[3]],
    "take of scalars": lambda t, i: jnp.stack([jnp.take(t, one, axis=0) for one in i]),
    "several lookups": lambda t, i: t[i[:2]] * jnp.take(t, i[2:], axis=0),
    "cast first": lambda t, i: t.astype(jnp.float16)[i[:2]] * t[i[2:]],
    "copy first": lambda t, i: jnp.array(t)[i],
    "uint8 ids": lambda t, i: t[i.astype(jnp.uint8)],
    "custom derivative of the rows": lambda t, i: reverse_gradient(jax.nn.relu(t[i])),
    "jit": lambda t, i: jax.jit(take)(t, i),
    "jit closure": lambda t, i: jax.jit(lambda: t[i])(),
    "jit called twice": lambda t, i: jax.jit(take)(t, i[:2]) * jax.jit(take)(t, i[2:]),
    "table returned by jit": lambda t, i: jax.jit(lambda t: t)(t)[i],
    "table passed twice": lambda t, i: jax.jit(lambda a, b: a[i[:2]] * b[i[2:]])(t, t),
    "vmap": lambda t, i: jax.vmap(lambda one: t[one])(i),
    "vmap of vmap": lambda t, i: jax.vmap(jax.vmap(lambda one: t[one]))(i.reshape(2, 2)),
    "vmap over columns": lambda t, i: jax.vmap(take, (None, 1), 2)(t, i.reshape(2, 2)),
    "remat": lambda t, i: jax.checkpoint(lambda t: jnp.sin(t[i]))(t),
    "scan": lambda t, i: scanned(lambda one: t[one], i),
    "scan reversed": lambda t, i: scanned(lambda one: t[one], i, reverse=True, unroll=2),
    "scan in scan": lambda t, i: lax.map(lambda j: scanned(lambda k: t[k], j), i.reshape(2, 2)),
    "table in the carry": carried,
    "fori_loop": lambda t, i: lax.fori_loop(0, 4, lambda k, x: x * t[i[k]], jnp.ones(WIDTH)),
    "cond": lambda t, i: lax.cond(i[0] > 0, lambda: t[i], lambda: t[i + 1] * t[5].sum()),
    "switch": lambda t, i: lax.switch(i[0], [lambda: t[i + 1], lambda: t[i + 2], lambda: t[i]]),
}


@cases(LOOKUPS)
def test_a_lookup_lists_exactly_the_rows_it_read(read):
    gradient = checked_grad(lambda t, i: score(read(t, i)), TABLE, IDS)
    assert is_sparse(gradient) and listed(gradient) == sorted(IDS)


OUT_OF_RANGE = {
    "index": take,
    "traced scalar": lambda t, i: lax.map(lambda one: t[one], i),
    "dynamic_index_in_dim": lambda t, i: lax.map(lambda k: lax.dynamic_index_in_dim(t, k), i),
    "vmapped scalar": lambda t, i: jax.vmap(lambda one: t[one])(i),
    "vmapped dynamic_slice": lambda t, i: jax.vmap(lambda k: lax.dynamic_index_in_dim(t, k))(i),
    "unsigned": lambda t, i: t[i.astype(jnp.uint32)],
    "unsigned clip": lambda t, i: t.at[i.astype(jnp.uint32)].get(mode="clip"),
    "unsigned scalar": lambda t, i: lax.map(lambda one: t[one], i.astype(jnp.uint32)),
    "int8": lambda t, i: t[i.astype(jnp.int8)],
    "take": lambda t, i: jnp.nan_to_num(jnp.take(t, i, axis=0)),
    "take fill": lambda t, i: jnp.take(t, i, axis=0, mode="fill", fill_value=2),
    "take clip": lambda t, i: jnp.take(t, i, axis=0, mode="clip"),
    "take wrap": lambda t, i: jnp.take(t, i, axis=0, mode="wrap"),
    "get clip": lambda t, i: t.at[i].get(mode="clip"),
    "get drop": lambda t, i: t.at[i].get(mode="drop", fill_value=0),
    "get promise": lambda t, i: t.at[i].get(mode="promise_in_bounds"),
    "get unwrapped": lambda t, i: t.at[i].get(mode="clip", wrap_negative_indices=False),
}


@cases(OUT_OF_RANGE)
def test_negative_and_out_of_range_ids(read):
    gradient = checked_grad(lambda t, i: score(read(t, i)), TABLE, WILD_IDS)
    assert set(listed(gradient)) == set(np.flatnonzero(densify(gradient).any(axis=1)))


@cases({name: OUT_OF_RANGE[name] for name in ("index", "traced scalar", "take clip", "take fill")})
def test_64_bit_ids_and_tables(read):
    with jax.enable_x64():
        table, ids = TABLE.astype(np.float64), np.int64([2, -1, 2**32 + 4, -(2**32) + 5, 2])
        assert is_sparse(checked_grad(lambda t, i: score(read(t, i)), table, ids, tolerance=1e-12))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_ids_narrower_than_the_number_of_rows(dtype):
    def loss(t, i):
        return score(jnp.take(t, i, axis=0, mode="clip")) + score(lax.dynamic_index_in_dim(t, i[0]))

    table, ids = normal(300, 2), [127, 3]
    found = run(jaxkv.value_and_grad(loss), table, dtype(ids))
    # JAX gets wide ids, as XLA's older generator clips a scatter's ids to 299 in their own type.
    expected = run(jax.value_and_grad(loss), table, np.int32(ids))
    chex.assert_trees_all_close(densify(found), expected, rtol=1e-5, atol=1e-5)
    assert listed(found[1]) == [3, 127, 127]


@pytest.mark.parametrize("shape", [(ROWS,), (ROWS, 1), (ROWS, 2, 3)])
def test_tables_of_every_rank(shape):
    gradient = checked_grad(lambda t, i: score(t[i]) * score(t[i[1]]), normal(*shape), IDS)
    assert listed(gradient) == [0, 3, 3, 7, 7]


def test_ids_computed_from_other_rows():
    def loss(tables, i):
        first = tables["a"][i]
        nearest = jnp.argmax(first, axis=1)
        return score(first * tables["a"][nearest] * tables["b"][nearest + 1])

    gradients = checked_grad(loss, {"a": TABLE, "b": -TABLE}, IDS)
    nearest = TABLE[IDS].argmax(axis=1)
    assert listed(gradients["a"]) == sorted([*IDS, *nearest])
    assert listed(gradients["b"]) == sorted(nearest + 1)


NO_GRADIENT = {
    "stopped rows": lambda t, i: lax.stop_gradient(t[i]),
    "stopped table": lambda t, i: lax.stop_gradient(t)[i],
    "stopped whole read": lambda t, i: lax.stop_gradient(t @ t.T),
    "stopped outside jit": lambda t, i: lax.stop_gradient(jax.jit(take)(t, i)),
    "stopped inside jit": lambda t, i: jax.jit(lax.stop_gradient)(t[i]),
    "stopped inside scan": lambda t, i: scanned(lambda one: lax.stop_gradient(t[one]), i),
    "stopped outside scan": lambda t, i: lax.stop_gradient(scanned(lambda one: t[one], i)),
    "stopped in the taken branch": lambda t, i: lax.cond(
        i[0] > 0, lambda: lax.stop_gradient(t[i]), lambda: t[i]
    ),
    "unused rows": lambda t, i: (t[i], jnp.ones(2))[1],
    "unused whole read": lambda t, i: (t.sum(), jnp.ones(2))[1],
    "compared": lambda t, i: jnp.where(t > 0, 1.0, 2.0),
    "argmax": lambda t, i: jnp.argmax(t[i]) * 1.0,
    "cast to integers": lambda t, i: t.astype(jnp.int32)[i] * 1.0,
    "branch not taken": lambda t, i: lax.cond(i[0] < 0, lambda: t[i].sum(), lambda: 1.0),
    "no ids": lambda t, i: t[i[:0]],
    "scan of no steps": lambda t, i: scanned(lambda one: t[one], i[:0]),
}


@cases(NO_GRADIENT)
def test_a_read_that_carries_no_gradient_lists_no_rows(read):
    gradient = checked_grad(lambda t, i: score(read(t, i)) * score(t[i[1] + 1]), TABLE, IDS)
    assert listed(gradient) == [8]


def test_a_table_that_is_unread_or_only_stopped_has_no_entries():
    grad = jaxkv.grad(lambda p: lax.stop_gradient(p["stopped"][IDS]).sum())
    for gradient in run(grad, {"stopped": TABLE, "unread": TABLE}).values():
        assert gradient.shape == TABLE.shape and gradient.values.shape == (0, WIDTH)


def test_a_lookup_whose_gradient_happens_to_be_zero_still_touches_its_rows():
    assert listed(checked_grad(lambda t, i: 0 * t[i].sum(), TABLE, IDS)) == sorted(IDS)


def swapped_in_the_carry(t, i):
    return lax.scan(lambda c, one: (c[::-1], c[0][one]), (t, jnp.ones_like(t)), i)[1]


FALLBACKS = {
    "whole read": lambda t, i: t,
    "columns": lambda t, i: t[:, i % WIDTH],
    "flat take": lambda t, i: jnp.take(t, i),
    "one id per row": lambda t, i: jax.vmap(take)(t, jnp.arange(ROWS) % WIDTH),
    "reshaped first": lambda t, i: t.reshape(WIDTH, ROWS)[i % WIDTH],
    "tied projection": lambda t, i: t[i] @ t.T,
    "custom_vjp of the table": lambda t, i: reverse_gradient(t)[i],
    "custom_jvp of the lookup": take_with_doubled_gradient,
    "whole read in a branch": lambda t, i: lax.cond(i[0] > 0, lambda: t[i].sum(), t.sum),
    "whole read in scan": lambda t, i: scanned(lambda one: t[one] * t.mean(), i),
    "scanned over": lambda t, i: lax.map(jnp.sin, t),
    "changed in the carry": lambda t, i: lax.scan(lambda t, one: (2 * t, t[one]), t, i)[1],
    "swapped in the carry": swapped_in_the_carry,
}


@cases(FALLBACKS)
def test_anything_else_gets_a_correct_dense_gradient(read):
    assert not is_sparse(checked_grad(lambda t, i: score(read(t, i)), TABLE, IDS))


NEAR_LOOKUPS = {
    "elements": lambda t, i: t[i, i % WIDTH],
    "take_along_axis": lambda t, i: jnp.take_along_axis(t, jnp.tile(i[:3], (2, 1)), axis=0),
    "scaled first": lambda t, i: (2 * t)[i],
    "written first": lambda t, i: t.at[3].set(0)[i],
    "chosen by cond": lambda t, i: lax.cond(i[0] > 0, lambda: t, lambda: jnp.ones_like(t))[i],
    "part of each row": lambda t, i: t[i, 1:],
    "one column of each row": lambda t, i: t[i, 1],
    "part of one row": lambda t, i: t[i[0], :2],
    "static window": lambda t, i: t[2:5],
    "strided window": lambda t, i: t[1:8:3],
    "traced window": lambda t, i: lax.dynamic_slice_in_dim(t, i[1] + 3, 3),
    "vmapped windows": lambda t, i: jax.vmap(lambda k: lax.dynamic_slice_in_dim(t, k + 3, 2))(i),
    "shifted full row": lambda t, i: lax.dynamic_slice(t, (i[0], i[1]), (1, WIDTH)),
    "cond under vmap": lambda t, i: jax.vmap(
        lambda k: lax.cond(k > 0, lambda: t[k], lambda: 2 * t[k + 1])
    )(i),
    "table returned by scan": lambda t, i: lax.scan(lambda t, k: (t, t[k]), t, i)[0][i],
    "table stacked by scan": lambda t, i: lax.map(lambda _: t, i)[1][i],
    "gradient taken inside": lambda t, i: jax.grad(lambda t: score(t[i] ** 2))(t),
    "stopped while_loop": lambda t, i: (
        t[i] * lax.while_loop(lambda x: x < 3, lambda x: x + abs(lax.stop_gradient(t)[1, 1]), 0.0)
    ),
}


@cases(NEAR_LOOKUPS)
def test_near_lookups_are_correct_whether_sparse_or_dense(read):
    assert densify(checked_grad(lambda t, i: score(read(t, i)), TABLE, IDS)).any()


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_rows_keep_their_dtype_and_sum_accurately(dtype):
    grad = jaxkv.grad(lambda t, i: t[i].astype(jnp.float32).sum())
    table, ids = TABLE.astype(dtype), np.ones(4096, np.int32)
    dense = np.asarray(run(lambda t, i: grad(t, i).todense(), table, ids))
    assert dense.dtype == dtype and dense[1].astype(float).tolist() == [4096] * WIDTH


def test_a_complex_table_gets_a_correct_dense_gradient():
    table = (TABLE + 1j * TABLE[::-1]).astype(np.complex64)
    assert not is_sparse(checked_grad(lambda t, i: score(abs(t[i] + 1j)), table, IDS))
