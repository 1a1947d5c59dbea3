"""`lookup` and `embedding_bag` against NumPy and `jax.grad`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.experimental import checkify
from numpy.testing import assert_allclose, assert_array_equal

import jaxkv
from tests.sparse.helpers import ROWS, TABLE, checked_grad, densify, listed, normal, run, score

BAGS = np.int32([[1, 4, 4], [-1, 2, -1], [-1, -1, -1]])
WEIGHTS = np.abs(normal(*BAGS.shape)) + 0.1


class TestWithAndWithoutJit(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_negative_and_padding_ids_read_zeros(self):
        lookup = self.variant(lambda table, ids: jaxkv.lookup(table, ids, padding_id=2))
        rows = lookup(TABLE, np.int32([[0, -1], [2, ROWS - 1]]))
        assert_array_equal(rows, [[TABLE[0], np.zeros(3)], [np.zeros(3), TABLE[-1]]])

    @chex.variants(with_jit=True, without_jit=True)
    def test_the_padding_row_is_not_trained(self):
        grad = jaxkv.grad(lambda table, ids: jaxkv.lookup(table, ids, padding_id=0).sum())
        gradient = self.variant(grad)(TABLE, np.int32([0, 3, 0, -1]))
        assert listed(gradient) == [3]
        assert_array_equal(densify(gradient)[3], [1, 1, 1])


@pytest.mark.parametrize("ids", [3, [], [3, 1], pd.Series([3, 1]), np.uint8([[3], [1]])])
def test_ids_in_any_container(ids):
    rows = run(lambda table: jaxkv.lookup(table, ids), TABLE)
    assert_array_equal(rows, TABLE[np.asarray(ids, int)], strict=True)


@pytest.mark.parametrize("table", [TABLE[:, 0], normal(ROWS, 2, 2), TABLE.astype(jnp.bfloat16)])
def test_tables_of_any_rank_and_precision(table):
    rows = np.asarray(run(jaxkv.lookup, table, np.int32([2, -1])))
    assert_array_equal(rows, np.stack([table[2], np.zeros_like(table[2])]), strict=True)


def test_padding_reads_zeros_even_if_the_table_is_not_finite():
    rows = run(lambda t, i: jaxkv.lookup(t, i, padding_id=1), TABLE * np.nan, np.int32([-1, 1]))
    assert_array_equal(rows, np.zeros((2, 3)))


def test_the_padding_id_may_lie_past_the_end():
    rows = run(lambda t: jaxkv.lookup(t, [1, ROWS], padding_id=ROWS), TABLE)
    assert_array_equal(rows, [TABLE[1], np.zeros(3)])


def test_narrow_ids_are_widened_before_they_are_compared():
    table = np.arange(300, dtype=np.float32)
    rows = run(lambda t, i: jaxkv.lookup(t, i, padding_id=299), table, np.uint8([43, 255]))
    assert_array_equal(rows, [43, 255])


@pytest.mark.parametrize("read", [jaxkv.lookup, jaxkv.embedding_bag])
@pytest.mark.parametrize("container", [list, np.array, jnp.array])
def test_a_concrete_id_past_the_end_raises(read, container):
    with pytest.raises((IndexError, ValueError), match="3 rows"):
        read(TABLE[:3], container([0, 3, 4]))


@pytest.mark.parametrize(
    "ids", [np.int32([1, 3, 4]), np.uint32([1, 3, 2**32 - 1]), np.int64([1, 3, 2**32])]
)
def test_a_traced_id_past_the_end_reads_nan_and_trains_nothing(ids):
    def loss(table, ids):
        rows = jaxkv.lookup(table, ids)
        return rows.sum(), rows

    with jax.enable_x64(ids.dtype == np.int64):
        gradient, rows = run(jaxkv.grad(loss, has_aux=True), TABLE[:3], ids)
        assert listed(gradient) == [1]
    assert_array_equal(rows[0], TABLE[1])
    assert np.isnan(rows[1:]).all()


@pytest.mark.parametrize("transform", [lambda fn: fn, jaxkv.grad])
def test_checkify_names_an_id_past_the_end(transform):
    checked = jax.jit(checkify.checkify(transform(lambda t, i: jaxkv.lookup(t, i).sum())))
    assert checked(TABLE, np.int32([1, -1]))[0].get() is None
    assert "4321" in checked(TABLE, np.int32([1, 4321]))[0].get()


@pytest.mark.parametrize("read", [jaxkv.lookup, jaxkv.embedding_bag])
@pytest.mark.parametrize(
    ("ids", "message"),
    [([1.0], "float"), ([True], "bool"), ([2**32 + 1], "hash_ids"), (np.array([-(2**32)]), "hash")],
)
def test_bad_ids_are_named(read, ids, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read(TABLE, ids)


def bag_twin(weights, combiner):
    pooled = np.zeros((len(BAGS), TABLE.shape[1]))
    for bag, (ids, bag_weights) in enumerate(zip(BAGS, weights, strict=True)):
        w = bag_weights[ids >= 0]
        if w.size:
            divisor = {"sum": 1, "mean": w.sum(), "sqrtn": np.sqrt(np.sum(w**2))}[combiner]
            pooled[bag] = w @ TABLE[ids[ids >= 0]] / divisor
    return pooled


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_bags_match_numpy_and_an_empty_one_gives_zeros(combiner):
    def pool(table, ids, weights):
        return [jaxkv.embedding_bag(table, ids, w, combiner) for w in (None, weights, 0 * weights)]

    plain, weighted, weightless = run(pool, TABLE, BAGS, WEIGHTS)
    assert_allclose(plain, bag_twin(np.ones(BAGS.shape), combiner), atol=1e-6)
    assert_allclose(weighted, bag_twin(WEIGHTS, combiner), atol=1e-6)
    assert_array_equal(weightless, np.zeros((3, 3)))


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_bag_gradients_are_sparse_and_finite_whatever_the_paddings_weight(combiner):
    def loss(table, weights, ids):
        return score(jaxkv.embedding_bag(table, ids, weights, combiner))

    weights = np.where(BAGS < 0, np.float32(np.nan), WEIGHTS)
    gradients = checked_grad(loss, TABLE, weights, BAGS, argnums=(0, 1))
    assert listed(gradients[0]) == [1, 2, 4, 4]
    chex.assert_tree_all_finite(densify(gradients))


@pytest.mark.parametrize("row_shape", [(), (2, 3)])
@pytest.mark.parametrize("ids_shape", [(4,), (2, 5, 4), (2, 0)])
def test_bags_pool_the_last_axis_of_ids(row_shape, ids_shape):
    table, ids = np.ones((ROWS, *row_shape), np.float32), np.ones(ids_shape, np.int32)
    pooled = run(lambda t, i: jaxkv.embedding_bag(t, i, combiner="sqrtn"), table, ids)
    assert_array_equal(pooled, np.full(ids_shape[:-1] + row_shape, np.sqrt(ids_shape[-1])))


def test_a_long_half_precision_bag_is_pooled_in_float32():
    table, ids = np.full((2, 1), 100, np.float16), np.ones(1000, np.int32)
    pooled = run(lambda t, i: jaxkv.embedding_bag(t, i, combiner="mean"), table, ids)
    assert_array_equal(pooled, np.float16([100]), strict=True)


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        (BAGS, {"combiner": "avg"}, "sqrtn"),
        (BAGS, {"weights": np.ones((3, 2))}, r"\(3, 2\)"),
        (1, {}, "axis"),
    ],
)
def test_bad_bags_are_named(ids, options, message):
    with pytest.raises(ValueError, match=message):
        jaxkv.embedding_bag(TABLE, ids, **options)


def ragged(table, ids):
    return jaxkv.embedding_bag(table, ids.reshape(-1), offsets=jnp.array([0, 1]) * ids.shape[0])


@pytest.mark.parametrize(
    "read",
    [
        jaxkv.lookup,
        jaxkv.embedding_bag,
        ragged,
        jax.vmap(jaxkv.lookup, (None, 0)),
        jax.grad(lambda table, ids: jaxkv.lookup(table, ids).sum()),
    ],
)
def test_an_exported_read_is_serialized_for_any_batch_size(read):
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2"), np.int32)
    data = jax.export.export(jax.jit(read))(TABLE, like).serialize()
    for ids in np.int32([[1, -1]]), np.int32([[0, 4321], [2, 2]]):
        found = jax.export.deserialize(data).call(TABLE, ids)
        np.testing.assert_array_equal(found, jax.jit(read)(TABLE, ids))


def test_checkify_finds_bad_offsets_and_tells_the_members_of_a_vmap_apart():
    pool = checkify.checkify(jax.jit(lambda x: jaxkv.embedding_bag(TABLE, [0, 1], offsets=x)))
    assert pool(jnp.array([0, 2]))[0].get() is None
    assert "must not decrease" in pool(jnp.array([2, 0]))[0].get()
    error, _ = jax.vmap(checkify.checkify(jax.jit(jaxkv.lookup)), (None, 0))(
        TABLE, jnp.array([1, 4321])
    )
    assert "index 1: Id 4321" in error.get() and "index 0" not in error.get()
