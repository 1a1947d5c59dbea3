import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from numpy.testing import assert_array_equal

import jaxkv
from jaxkv import KVStoreError
from jaxkv.distributed.reducers import AxisReducer, Compression
from jaxkv.store._eager import collective_sum
from tests.distributed.reducers.conformance import QUANTIZERS
from tests.store.helpers import bytes_sent, densified, draw, on_mesh, rows_of, spread

W = draw(0)


def compressed_store(kind="2bit", **options):
    return jaxkv.create("device").set_gradient_compression(kind, **options).init("w", W)


@pytest.mark.parametrize("kind", QUANTIZERS)
@pytest.mark.parametrize(("count", "shape"), [(3, (7, 5)), (4, (32,)), (4, ())])
def test_allreduce_matches_the_formula_and_feeds_the_error_back(kind, count, shape):
    def exchange(value, residual):
        reducer = AxisReducer(Compression(kind), axis_name="i")
        sums, residuals = reducer.reduce({"w": [value[0]]}, {"w": residual})
        return sums["w"].total(), residuals["w"]

    step = on_mesh(exchange, count, P("i"), (P(), P("i")))
    residual = error = np.zeros((count, *shape), np.float32)
    for values in np.random.default_rng(0).integers(-8, 9, (4, count, *shape)) / 8:
        total, residual = step(values.astype(np.float16), np.asarray(residual))
        sent = QUANTIZERS[kind](error + values)
        error = error + values - sent
        assert_array_equal(total, sent.sum(0))
        assert_array_equal(residual, error)


def test_the_first_value_takes_the_top_bits():
    words, _ = jax.jit(Compression("2bit").encode)(np.float32([0.5, -0.5, 0.4, 2]), np.zeros(4))
    assert words.tolist() == [0b11_10_00_11 << 24]


@pytest.mark.parametrize(("kind", "words"), [("2bit", 4096 // 16), ("1bit", 4096 // 32 + 1)])
def test_only_packed_words_are_exchanged(kind, words):
    values = np.zeros((4 * 64, 64), np.float32)
    plain = jaxkv.create("device").init("w", values[:64])

    def sent_by_push(kv):
        specs = kv.partition_specs("i")
        step = on_mesh(lambda kv, x: kv.push("w", x, axis_name="i"), 4, (specs, P("i")), specs)
        return bytes_sent(step, kv, values)

    assert sent_by_push(plain) == 4 * 4096
    assert sent_by_push(plain.set_gradient_compression(kind)) == 4 * words
    eager = collective_sum(tuple(jax.devices()), Compression(kind))
    assert bytes_sent(eager, values, values.reshape(4, 64, 64)) == 4 * words


def test_eager_residuals_stay_with_their_devices_and_other_pushes_still_work():
    kv = compressed_store().push("w", spread([0.375 + 0 * W] * 4))
    _, residual = jax.tree.leaves(kv)
    assert [shard.data.shape for shard in residual.addressable_shards] == [(1, *W.shape)] * 4
    assert_array_equal(kv.pull("w"), 0 * W)
    assert_array_equal(kv.push("w", spread([0.125 + 0 * W] * 2)).pull("w"), 1 + 0 * W)
    assert_array_equal(jax.jit(lambda kv: kv.push("w", 0.125 + 0 * W))(kv).pull("w"), 0.5 + 0 * W)


@pytest.mark.parametrize("kind", QUANTIZERS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_overflow_is_visible_and_does_not_poison_the_residual(kind, bad):
    overflowed = 0 * W
    overflowed[1, 1] = bad
    kv = compressed_store(kind).push("w", [W, overflowed])
    assert np.isnan(kv.pull("w")[1, 1])
    assert np.isfinite(kv.push("w", [W, W]).pull("w")).all()


def test_rows_integers_and_excluded_keys_are_not_compressed():
    rows = rows_of([0, 3], 0.125)
    kv = compressed_store(exclude=["table"]).init(["table", "n"], [W, 0])
    kv = kv.push(["w", "table", "n"], [[rows, W], W, 7])
    assert_array_equal(kv.pull("w"), densified(rows) + QUANTIZERS["2bit"](W))
    assert_array_equal(kv.pull("table"), W)
    assert kv.pull("n") == 7
    assert len(jax.tree.leaves(kv)) == 4  # Three values and one residual.


def test_a_longer_list_gets_residuals_of_its_own():
    kv = compressed_store(num_devices=1)
    for expected in (0, 1.5):
        kv = kv.push("w", [0.25 + 0 * W] * 3)
        assert_array_equal(kv.pull("w"), expected + 0 * W)


def test_replicated_residuals_are_refused_with_the_remedy():
    step = on_mesh(lambda kv, x: kv.push("w", x[0], axis_name="i"), 4, (P(), P("i")), P())
    with pytest.raises(KVStoreError, match=r"kv\.partition_specs\('i'\)"):
        step(compressed_store(), jnp.stack([W] * 4))


def test_the_setting_is_visible_and_compares_by_value():
    assert jaxkv.create("device").compression is None
    assert {compressed_store(threshold=1).compression} == {Compression("2bit", 1.0)}
