"""Bags by offsets, and their largest numbers, against a loop over the bags."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from tests.sparse.helpers import TABLE, WIDTH, checked_grad, listed, normal, score

IDS = np.array([9, 3, -1, 7, 3, 0, 5, 5, 10, 99], np.int32)
OFFSETS = np.array([1, 4, 4, 5, 8], np.int32)
WEIGHTS = 1 + np.abs(normal(len(IDS)))


def pooled(ids, weights, combiner):
    rows, weights = TABLE[ids[ids >= 0]], weights[ids >= 0]
    if not len(rows):
        return np.zeros(WIDTH)
    divisors = {"sum": 1, "mean": weights.sum(), "sqrtn": np.linalg.norm(weights)}
    return rows.max(0) if combiner == "max" else weights @ rows / divisors[combiner]


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn", "max"])
def test_offsets_cut_the_ids_into_bags(combiner):
    def bags(table, ids, offsets):
        weights = None if combiner == "max" else WEIGHTS
        return jaxkv.embedding_bag(table, ids, weights, combiner, offsets=offsets)

    cuts = [slice(*bounds) for bounds in itertools.pairwise(OFFSETS)]
    expected = [pooled(IDS[cut], WEIGHTS[cut], combiner) for cut in cuts]

    np.testing.assert_allclose(jax.jit(bags)(TABLE, IDS, OFFSETS), expected, atol=1e-6)
    gradient = checked_grad(lambda *x: score(bags(*x)), TABLE, IDS, OFFSETS)
    assert listed(gradient) == [0, 3, 3, 5, 5, 7]


def test_padding_is_never_the_largest():
    ids, table = np.array([[2, -1, 4], [-1, -1, -1]]), -1 - np.abs(TABLE)

    found = jaxkv.embedding_bag(table, ids, combiner="max")

    np.testing.assert_array_equal(found, [table[[2, 4]].max(0), np.zeros(WIDTH)])


@pytest.mark.parametrize("offsets", [[0, 3, 2], [0, 5], [-1, 2]])
def test_disordered_offsets_raise_or_give_nan(offsets):
    def bags(offsets):
        return jaxkv.embedding_bag(TABLE, np.arange(4), offsets=offsets)

    with pytest.raises(ValueError, match="must not decrease"):
        bags(offsets)
    assert jnp.isnan(jax.jit(bags)(np.array(offsets))).all()


def test_other_wrong_arguments_are_refused():
    with pytest.raises(ValueError, match="must be vectors"):
        jaxkv.embedding_bag(TABLE, [[1]], offsets=[0, 1])
    with pytest.raises(ValueError, match="takes no weights"):
        jaxkv.embedding_bag(TABLE, [1], [1.0], "max")
