"""The defects of MXNet's store are absent. Each test is named for the recordings' `quirk`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxkv
from jaxkv import KVStoreError
from jaxkv.compat.mxnet import create_optimizer
from tests.recordings import load
from tests.store.helpers import SHAPE, TYPES, densified, draw, rows_of, spread

W, A, B = draw(0, 3)


@pytest.fixture(params=[(kind, donate) for kind in TYPES for donate in (False, True)], ids=str)
def kv(request):
    kind, donate = request.param
    return jaxkv.create(kind, donate=donate).init(3, W)


def test_every_recorded_quirk_has_a_test():
    quirks = {case["quirk"] for case in load("mxnet_kvstore")["cases"] if "quirk" in case}
    assert {f"test_no_{quirk}" for quirk in quirks} <= set(globals())


def test_no_partial_init(kv):
    with pytest.raises(KVStoreError, match="starts from one array"):
        kv.init([4, 5], [A, [A, B]])
    assert kv.keys() == [3]


def test_no_unchecked_push(kv):
    for key, value, message in [
        (3, A[:3], "shape"),
        (3, rows_of([0], shape=(3, 2)), "shape"),
        (3, A.astype(np.float16), "float16"),
        (5, spread([A, B]), "no key 5"),
    ]:
        with pytest.raises(KVStoreError, match=message):
            kv.push(key, value)
    assert_array_equal(kv.pull(3), W)


def test_no_unchecked_row_ids(kv):
    with pytest.raises(KVStoreError, match="holds 7"):
        kv.row_sparse_pull(3, [1, 7])
    traced = jax.jit(lambda kv, ids: kv.row_sparse_pull(3, ids))(kv, jnp.array([7, 1]))
    for rows in (traced, kv.row_sparse_pull(3, [-1, 1]), kv.row_sparse_pull(3, [5, 1])):
        assert rows.indices.tolist() == [1, 5]
        assert_array_equal(rows.values, [W[1], [0, 0]])


@pytest.mark.parametrize("make", [np.array, jnp.array])
def test_no_aliasing(kv, make):
    first, pushed = make(A), make(B)
    kv = kv.init(4, first).push(3, pushed)
    for array in (first, pushed):
        array.fill(0) if isinstance(array, np.ndarray) else array.delete()
    assert_array_equal(kv.pull([4, 3]), [A, B])

    kv = kv.push(3, spread([A, B])).set_updater(lambda key, merged, stored: stored + merged)
    assert_array_equal(kv.push(3, spread([W, A])).pull(3), A + B + W + A)


def test_no_swallowed_error(kv):
    def updater(key, merged, stored):
        if key == 4:
            raise ZeroDivisionError
        return merged

    with pytest.raises(KVStoreError, match="shape"):
        kv.set_optimizer(jaxkv.adam(0.1)).push(3, A[:3])
    for device in jax.devices()[:2]:  # Keys on different devices are updated by different calls.
        failing = kv.init(4, jax.device_put(W, device)).set_updater(updater)
        with pytest.raises(ZeroDivisionError):
            failing.push([3, 4], [A, B])
        assert_array_equal(failing.pull([3, 4]), [W, W])


def test_no_ftrl_not_lazy(kv):
    kv = kv.set_optimizer(create_optimizer("ftrl")).push(3, rows_of([0, 2]))
    changed = np.asarray(kv.pull(3)) != W
    assert_array_equal(changed, densified(rows_of([0, 2])) != np.zeros(SHAPE))
