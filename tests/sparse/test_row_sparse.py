"""`RowSparse` against NumPy."""

import copy
import operator
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxkv import RowSparse
from tests.sparse.helpers import ROWS, TABLE, WIDTH, densify, listed, normal, run

MESSY_IDS = np.array([7, -1, 2, 7, ROWS, 4, 2**31 - 1, -(2**31)], np.int32)
VALUES = normal(len(MESSY_IDS), WIDTH)
DENSE = np.zeros((ROWS, WIDTH), np.float32)
DENSE[[7, 2, 4]] = VALUES[0] + VALUES[3], VALUES[2], VALUES[5]


@pytest.fixture
def messy():
    return RowSparse(MESSY_IDS, VALUES, DENSE.shape)


def ones(ids, rows=ROWS):
    return RowSparse(ids, np.ones((len(ids), WIDTH), np.float32), (rows, WIDTH))


class TestWithAndWithoutJit(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_repeats_add_up_and_padding_is_dropped(self):
        todense = self.variant(lambda ids, values: RowSparse(ids, values, DENSE.shape).todense())
        assert_array_equal(todense(MESSY_IDS, VALUES), DENSE)
        assert_array_equal(todense(MESSY_IDS[::-1], VALUES[::-1]), DENSE)

    @chex.variants(with_jit=True, without_jit=True)
    def test_coalesce_lists_each_touched_row_once(self):
        merged = self.variant(RowSparse.coalesce)(RowSparse(MESSY_IDS, VALUES, DENSE.shape))
        assert merged.indices.tolist() == [2, 4, 7] + [ROWS] * 5
        assert_array_equal(densify(merged), DENSE)

    @chex.variants(with_jit=True, without_jit=True)
    def test_sum_lists_the_rows_of_both(self):
        total = self.variant(operator.add)(ones([2, 5, 9]), ones([2, 5, 6]))
        assert densify(total)[:, 0].tolist() == [0, 0, 2, 0, 0, 2, 1, 0, 0, 1, 0]


def test_attributes_and_repr(messy):
    assert (messy.shape, messy.dtype, messy.indices.dtype) == ((ROWS, WIDTH), np.float32, np.int32)
    assert listed(messy) == [2, 4, 7, 7]
    assert_array_equal(messy.values, VALUES)
    text = repr(ones(np.arange(5000), rows=10**6))
    assert "RowSparse" in text and "1000000" in text and len(text) < 120


@pytest.mark.parametrize("shape", [(ROWS,), (ROWS, 2, 3), (ROWS, 0), (1, 2), (0, 2)])
def test_every_rank_and_degenerate_shape(shape):
    sparse = RowSparse([0, 4, 0], normal(3, *shape[1:]), shape)
    dense, merged = run(lambda s: (s.todense(), s.coalesce()), sparse)
    assert_array_equal(dense, densify(sparse), strict=True)
    assert_array_equal(densify(merged), densify(sparse), strict=True)


@pytest.mark.parametrize("ids", [[], [-1, ROWS]], ids=["no entries", "only padding"])
def test_nothing_listed_changes_nothing(ids):
    def use(s, table):
        return table + s, [s.coalesce(), s.retain([0]), s + s, s * 2]

    table = -np.abs(TABLE) * (TABLE > 0)
    total, results = run(use, ones(ids) * np.nan, table)
    assert np.asarray(total).tobytes() == table.tobytes()
    assert [listed(result) for result in results] == [[]] * 4


def test_a_row_that_sums_to_zero_stays_touched():
    sparse = RowSparse([1, 1, 4], np.float32([3, -3, 0]), (ROWS,))
    assert listed(run(RowSparse.coalesce, sparse)) == [1, 4]


def test_non_finite_values_stay_in_their_rows():
    sparse = RowSparse([1, 2, -1, 2], np.float32([np.inf, 1, np.nan, 1]), (4,))
    for dense in run(lambda s: (s.todense(), s.coalesce().todense()), sparse):
        assert_array_equal(dense, [0, np.inf, 2, 0])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32", "int64", "uint64"])
def test_ids_of_every_integer_type(dtype):
    limits, rows = np.iinfo(dtype), 70_000
    ids = np.array([max(limits.min, -5), 100, min(limits.max, 2**31 - 1)], dtype)
    expected = [i for i in ids.tolist() if 0 <= i < rows]
    assert listed(ones(ids, rows)) == expected
    assert listed(run(lambda ids: ones(ids, rows), ids)) == expected


def test_traced_ids_beyond_int32_are_padding_and_never_wrap():
    assert listed(run(ones, np.uint32([2**32 - 1, 2**31 + 2, 5]))) == [5]
    with jax.enable_x64():
        assert listed(run(ones, np.int64([2**32 + 2, -(2**32) + 3, 5]))) == [5]
        assert listed(run(ones, np.uint64([2**63 + 2, 2**32, 5]))) == [5]


@pytest.mark.parametrize("container", [list, tuple, pd.Series, jnp.asarray])
def test_ids_in_any_container(container):
    assert listed(ones(container([4, 1]))) == [1, 4]


def test_later_writes_to_the_callers_ids_do_not_move_rows():
    ids = np.int32([1, 2])
    sparse = ones(ids)
    ids[:] = 0
    assert listed(sparse) == [1, 2]


@pytest.mark.parametrize(
    ("dtype", "count", "value", "total"),
    [(jnp.float16, 10_000, 0.01, 100), (jnp.bfloat16, 1000, 1, 1000)],
)
def test_half_precision_repeats_are_summed_in_float32(dtype, count, value, total):
    sparse = RowSparse(np.ones(count, int), np.full(count, value, dtype), (3,))
    table = np.zeros(3, dtype)
    for dense in run(lambda s, t: (s.todense(), s.coalesce().todense(), t + s), sparse, table):
        assert dense.dtype == dtype
        assert np.asarray(dense, np.float32).tolist() == [0, total, 0]


def test_float64_keeps_its_precision():
    with jax.enable_x64():
        sparse = RowSparse([1, 1], np.array([1, 1e-12]), (2,))
        for dense in run(lambda s: (s.todense(), s.coalesce().todense()), sparse):
            assert np.asarray(dense).tolist() == [0, 1 + 1e-12]


def test_astype(messy):
    half = messy.astype(jnp.float16)
    assert half.dtype == jnp.float16 and listed(half) == listed(messy)
    assert_array_equal(half.values, VALUES.astype(np.float16))


@pytest.mark.parametrize(
    ("keep", "rows"), [([7, 9, 7, -1, ROWS], [7]), ([4, 2], [2, 4]), ([], []), ([-4], [])]
)
def test_retain_keeps_rows_that_are_both_listed_and_asked_for(messy, keep, rows):
    kept = run(RowSparse.retain, messy, np.int32(keep))
    assert sorted(set(listed(kept))) == rows
    assert_array_equal(densify(kept), DENSE * np.isin(np.arange(ROWS), rows)[:, None])


def test_retain_does_not_compare_every_pair_of_ids():
    ids = np.arange(20_000, dtype=np.int32)
    retain = jax.jit(lambda ids, keep: RowSparse(ids, ids * 1.0, (10**6,)).retain(keep))
    assert "20000x20000" not in retain.lower(ids, ids).as_text()


def test_fromdense_lists_the_non_zero_rows():
    dense = DENSE.copy()
    dense[9, 1] = np.nan
    exact = RowSparse.fromdense(dense)
    padded = run(lambda x: RowSparse.fromdense(x, size=6), dense)
    assert padded.values.shape == (6, WIDTH)
    for sparse in (exact, padded, run(RowSparse.fromdense, dense)):
        assert listed(sparse) == [2, 4, 7, 9]
        assert_array_equal(densify(sparse), dense)


def test_fromdense_does_not_drop_rows_silently():
    with pytest.raises(ValueError, match="size"):
        RowSparse.fromdense(DENSE, size=2)
    assert np.isnan(densify(run(lambda x: RowSparse.fromdense(x, size=2), DENSE))).any()


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_adding_an_array_on_either_side_gives_an_array(messy, array):
    for total in (array(TABLE) + messy, messy + array(TABLE)):
        assert_allclose(total, TABLE + DENSE, atol=1e-6, strict=True)


def test_stock_apply_updates_keeps_the_dtype_and_untouched_rows(messy):
    table = TABLE.astype(np.float16)
    updated = run(optax.apply_updates, {"w": table}, {"w": messy})["w"]
    assert_array_equal(updated, (table + DENSE).astype(np.float16), strict=True)


def test_subtraction_and_builtin_sum(messy):
    rest, total = run(lambda s, t: (t - s, sum([s, s, s]) - s), messy, TABLE)
    assert_allclose(rest, TABLE - DENSE, atol=1e-6)
    assert_allclose(densify(total), 2 * DENSE, atol=1e-6)


def test_scaling_by_a_scalar(messy):
    def scale(s, two):
        return [s * 2, 2 * s, np.float32(2) * s, two * s, s * two, s / 0.5, s / (1 / two)]

    for doubled in run(scale, messy, 2.0):
        assert listed(doubled) == listed(messy)
        assert_array_equal(densify(doubled), 2 * DENSE)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda s: s + ones([1], rows=ROWS + 1),
        lambda s: s + jnp.ones((ROWS + 1, WIDTH)),
        lambda s: jnp.ones(WIDTH) + s,
        lambda s: s + 1.0,
        lambda s: s * jnp.ones(s.values.shape),
        lambda s: s / jnp.ones(WIDTH),
        lambda s: s * s,
        lambda s: 1 / s,
    ],
)
def test_arithmetic_that_makes_no_sense_raises(messy, misuse):
    with pytest.raises((TypeError, ValueError)):
        jax.eval_shape(misuse, messy)


@pytest.mark.parametrize(
    "generic",
    [
        lambda s: jax.tree.map(jnp.add, s, s),
        lambda s: jax.tree.map(lambda x: x * 2, s),
        lambda s: jax.tree.map(jnp.negative, s),
        lambda s: jax.tree.map(lambda x: x.astype(jnp.bfloat16), s),
        lambda s: jax.vmap(lambda s: jax.lax.psum(s, "i"), axis_name="i")(stack(s)),
        lambda s: optax.scale(0.1).update(s, optax.EmptyState()),
        lambda s: optax.clip_by_global_norm(1.0).update(s, optax.EmptyState()),
        lambda s: optax.adam(0.1).update(s, optax.adam(0.1).init(TABLE)),
    ],
)
def test_generic_arithmetic_raises_instead_of_moving_rows(messy, generic):
    with pytest.raises((TypeError, ValueError)):
        jax.jit(generic).lower(messy)


def stack(sparse):
    return jax.vmap(lambda _: sparse)(jnp.arange(len(MESSY_IDS)))


def test_zeros_like_lists_no_rows(messy):
    assert listed(jax.tree.map(jnp.zeros_like, messy)) == []


@pytest.mark.parametrize(
    "method",
    [
        RowSparse.todense,
        RowSparse.coalesce,
        lambda s: s.retain([1]),
        lambda s: s + s,
        lambda s: jnp.asarray(TABLE) + s,
    ],
)
def test_methods_refuse_a_stacked_value(messy, method):
    with pytest.raises(ValueError, match="vmap"):
        jax.eval_shape(lambda s: method(stack(s)), messy)


def test_a_stacked_value_works_again_under_vmap_and_scan(messy):
    def use(s):
        stacked = stack(s)
        total, _ = jax.lax.scan(lambda t, s: (t + s, None), jnp.zeros(s.shape), stacked)
        return total / len(MESSY_IDS), jax.vmap(lambda s: s.coalesce().todense())(stacked)[1]

    for dense in run(use, messy):
        assert_allclose(dense, DENSE, atol=1e-6)


@pytest.mark.parametrize("duplicate", [lambda s: pickle.loads(pickle.dumps(s)), copy.deepcopy])
def test_survives_pickling_and_copying(messy, duplicate):
    twin = duplicate(messy)
    assert jax.tree.structure(twin) == jax.tree.structure(messy)
    assert_array_equal(densify(twin), DENSE)


def test_other_ids_and_another_spelling_of_the_shape_do_not_recompile():
    chex.clear_trace_counter()
    todense = jax.jit(chex.assert_max_traces(lambda s: s.todense(), n=1))
    todense(ones([1, 2]))
    other = RowSparse(np.uint8([5, 5]), np.ones((2, WIDTH), np.float32), [np.int64(ROWS), WIDTH])
    assert np.asarray(todense(other))[5, 0] == 2


def test_values_are_differentiable_through_coalesce():
    def loss(values):
        return jnp.vdot(RowSparse(MESSY_IDS, values, DENSE.shape).coalesce().todense(), TABLE)

    expected = np.zeros_like(VALUES)
    expected[[0, 2, 3, 5]] = TABLE[[7, 2, 7, 4]]
    assert_array_equal(run(jax.grad(loss), VALUES), expected)


@pytest.mark.parametrize(
    ("ids", "values_shape", "shape", "message"),
    [
        ([1.0, 2.0], (2, 3), (5, 3), "float"),
        (np.float32([1, 2]), (2, 3), (5, 3), "float32"),
        ([True, False], (2, 3), (5, 3), "bool"),
        (["a", "b"], (2, 3), (5, 3), "hash_ids"),
        ([1, 2**32 + 1], (2, 3), (5, 3), "hash_ids"),
        ([1, 2**70], (2, 3), (5, 3), "hash_ids"),
        (np.array([1, -(2**32)]), (2, 3), (5, 3), "hash_ids"),
        (pd.Series([1, 2**40]), (2, 3), (5, 3), "hash_ids"),
        ([1, 2, 3], (2, 3), (5, 3), r"\(2, 3\)"),
        ([1, 2], (2, 4), (5, 3), r"\(2, 4\)"),
        ([1, 2], (2,), (5, 3), r"\(2,\)"),
        ([1, 2], (2,), (), "shape"),
        ([1, 2], (2,), (-5,), "shape"),
        ([1, 2], (2,), (2**31,), "at most 2147483647 rows"),
    ],
)
def test_bad_input_is_named(ids, values_shape, shape, message):
    with pytest.raises((TypeError, ValueError), match=message):
        RowSparse(ids, np.ones(values_shape, np.float32), shape)
