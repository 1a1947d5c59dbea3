"""What every Reducer must do.

Each check takes `reduce(compression, values, residuals)`. That is given the values of all four
parties for one key, with their residuals or None, and returns the total and the new residuals.
A `StepReducer` also passes `STEP_CHECKS`, which take it and its first state.
"""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_array_equal

import jaxkv
from jaxkv.distributed.reducers import Compression, as_gradient

PARTIES, SHAPE = 4, (7, 5)
QUANTIZERS = {
    "2bit": lambda error: 0.5 * np.sign(error) * (np.abs(error) >= 0.5),
    "1bit": lambda error: np.where(error > 0.5, 1.0, -1.0),
}


def draw(seed, shape=SHAPE):
    """Eighths, whose sums are exact in any order."""
    return np.float32(np.random.default_rng(seed).integers(-8, 9, (PARTIES, *shape)) / 8)


def rows_and_their_sum():
    ids, total = np.random.default_rng(0).integers(-1, 4, (PARTIES, 3)), np.zeros(SHAPE)
    values = draw(1, (3, 5))
    np.add.at(total, ids[ids >= 0], values[ids >= 0])
    return [jaxkv.RowSparse(*own, SHAPE) for own in zip(ids, values, strict=True)], total


def check_dense_values_are_summed(reduce):
    for shape in SHAPE, (), (9000,):
        assert_array_equal(reduce(None, list(draw(0, shape)), None)[0], draw(0, shape).sum(0))


def check_narrow_values_are_summed_in_float32(reduce):
    values = [np.full(2, x, jnp.bfloat16) for x in (256, 1, 1, 1)]
    assert_array_equal(reduce(None, values, None)[0], np.float32([259, 259]), strict=True)


def check_rows_stay_rows(reduce):
    rows, expected = rows_and_their_sum()
    total, _ = reduce(None, rows, None)
    assert isinstance(total, jaxkv.RowSparse)
    assert_array_equal(total.todense(), expected)


def check_compression_feeds_each_partys_error_back(reduce):
    for kind, quantize in QUANTIZERS.items():
        residuals = error = np.zeros((PARTIES, *SHAPE), np.float32)
        for values in map(draw, range(3)):
            total, residuals = reduce(Compression(kind), list(values), residuals)
            sent = quantize(error + values)
            error = error + values - sent
            assert_array_equal(total, sent.sum(0))
            assert_array_equal(residuals, error)


def check_compression_leaves_rows_and_their_residuals_alone(reduce):
    rows, expected = rows_and_their_sum()
    total, residuals = reduce(Compression("2bit"), rows, draw(2))
    assert_array_equal(total.todense(), expected)
    assert_array_equal(residuals, draw(2))


def check_compression_shows_an_overflow_and_keeps_it_out_of_the_residuals(reduce):
    values = draw(0)
    values[2, 1, 1] = np.inf
    for kind in QUANTIZERS:
        total, residuals = reduce(Compression(kind), list(values), draw(1))
        assert np.isnan(np.asarray(total)[1, 1])
        assert np.asarray(residuals)[2, 1, 1] == draw(1)[2, 1, 1]


def mean_of(reducer, parts, state, finite=True):
    if reducer.is_compiled:
        return jax.jit(lambda parts, state: reducer.mean(parts, state, finite))(parts, state)
    return reducer.mean(parts, state, finite)


def step_given_gradients_are_summed_and_divided(reducer, state):
    (rows, total), dense = rows_and_their_sum(), draw(0)
    trees = [{"a": x, "b": y, "c": None} for x, y in zip(dense, rows, strict=True)]
    grads, _, finite = mean_of(reducer, reducer.given(trees, np.float32(8), [0, 3]), state)
    assert finite and list(grads) == ["['a']", "['b']"]
    assert_array_equal(as_gradient(grads["['a']"]), dense.sum(0) / 8)
    assert_array_equal(as_gradient(grads["['b']"]).todense(), total / 8)


def step_the_devices_gradients_are_averaged(reducer, state):
    grads, _, _ = mean_of(reducer, reducer.of_devices(jnp.asarray(draw(0))), state)
    assert_array_equal(as_gradient(grads[""]), draw(0).mean(0))


def step_a_loss_part_or_sum_that_is_not_finite_is_reported(reducer, state):
    one_nan, overflowing = draw(0), np.full((PARTIES, *SHAPE), 3e38, np.float32)
    one_nan[2, 1, 1] = np.nan
    for values, finite in (draw(0), False), (one_nan, True), (overflowing, True):
        parts = reducer.given(list(values), np.float32(1), [0])
        assert not mean_of(reducer, parts, state, finite)[2]


CHECKS = {name[6:]: check for name, check in dict(vars()).items() if name.startswith("check_")}
STEP_CHECKS = {name[5:]: check for name, check in dict(vars()).items() if name.startswith("step_")}
