"""Each operation that a rule may use gives XLA's bits in a kernel, or is declined."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from jaxkv import RowSparse, sparse
from tests.kernels.helpers import bits, both, on_cpu, paths

pytestmark = pytest.mark.usefixtures("backend")

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 1.5, 2.5, -2.5, 1 / 3, 31.0, 33.0, 2.0**23 + 1, 65520.0]
SPECIAL += [1e-7, 3e38, -3e38, np.inf, -np.inf, np.nan]
X, Y = np.float32([*itertools.product(SPECIAL, repeat=2)]).T.reshape(2, -1, len(SPECIAL))


def as_type(dtype):
    return lambda x: lax.bitcast_convert_type(x, dtype)


def integers(dtype):
    """Each result is read in two halves, which float32 holds exactly."""
    operations = [lax.add, lax.sub, lax.mul, lax.max, lax.min, lax.bitwise_and, lax.bitwise_or]
    operations += [lax.bitwise_xor, lambda x, y: ~x, lambda x, y: -x, lambda x, y: (x < y) * y]
    for shift in [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]:
        operations += [shift, lambda x, y, shift=shift: shift(x, y >> 20 & 63)]

    def function(x, y):
        x, y = (as_type(dtype)(jnp.where(jnp.isnan(z), 7, z)) for z in (x, y))
        results = [operation(x, y) for operation in operations]
        return [half.astype("float32") for z in results for half in (z >> 16, z & 0xFFFF)]

    return function


def comparisons(x, y):
    flags = [x == y, x != y, x < y, x <= y, x > y, x >= y, jnp.isfinite(x), x.astype(bool)]
    flags += [(x > 0) & (y > 0), (x > 0) | (y > 0), (x > 0) ^ (y > 0), ~(x > 0)]
    return [flag.astype("float32") for flag in flags] + [jnp.where(x > y, x, y)]


def arithmetic(x, y):
    # Which of two zeros is the larger differs between XLA's own platforms.
    bounded = [jnp.abs(z) for z in (lax.max(x, y), lax.min(x, y), lax.clamp(-2.0, x, 2.0))]
    moved = jnp.where(x == 0, 0, lax.nextafter(x, y))
    return [x + y, x - y, x * y, x / y, -x, x**2, jnp.square(x), jnp.sqrt(x), moved, *bounded]


def powers(x, y):
    return [x**0.5, x**2.0, x**1.0]


def rounding(x, y):
    functions = [jnp.abs, jnp.sign, jnp.floor, jnp.ceil, jnp.round, lax.stop_gradient]
    functions.append(lambda x: lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7))
    return [function(x) for function in functions] + [jnp.copysign(x, jnp.nan_to_num(y))]


def stepped(function, dtype="float32"):
    """Calls `function` as a rule: on two tables' rows, and into as many as it has results."""

    def step(x, y):
        def rule(ids, sums, weight, state):
            return sums, [z.astype(dtype) for z in function(sums, weight)]

        state = [jnp.zeros(z.shape, dtype) for z in jax.eval_shape(function, x, y)]
        grad = RowSparse(jnp.arange(len(x)), x, x.shape)
        return sparse.step_rows([sparse.RowStep(grad, y, state, rule)])[0][1]

    return step


@pytest.mark.parametrize(
    "function", [comparisons, arithmetic, powers, rounding, integers("int32"), integers("uint32")]
)
def test_special_values_give_the_bits_that_xla_gives(function, backend):
    native, _ = both(stepped(function), X, Y)

    assert paths(stepped(function), X, Y) == {"stepping rows": None}
    for i, expected in enumerate(on_cpu(function, X, Y)):
        if backend != "CPU":  # XLA's CPU code gives zero for a subnormal number.
            is_subnormal = np.abs(native[i]) < np.finfo("float32").tiny
            native[i] = np.where(
                is_subnormal & (expected == 0), np.copysign(0, native[i]), native[i]
            )
        assert_array_equal(bits(native[i]), bits(expected), err_msg=f"result {i}")


def test_exponentials_and_logarithms_are_within_rounding_of_float64():
    rng = np.random.default_rng(0)
    sizes = np.concatenate([2 ** rng.uniform(-120, 127, 1900), rng.uniform(0, 87, 1900)])
    x = np.concatenate([SPECIAL, sizes, -sizes, rng.uniform(-1, 2, 3800)]).astype("float32")
    x = x.reshape(-1, len(SPECIAL))
    step = stepped(lambda x, y: [jnp.exp(x), jnp.log(x), jnp.log1p(x), lax.erf_inv(x)])

    *found, inverse = jax.jit(step)(x, x)

    assert paths(step, x, x) == {"stepping rows": None}
    for own, function in zip(found, [np.exp, np.log, np.log1p], strict=True):
        with np.errstate(all="ignore"):
            expected = function(x.astype("float64")).astype("float32")
        assert_allclose(own, expected, rtol=2.5e-7, atol=np.finfo("float32").tiny)
    # Near 1, it shows whether x * x is rounded before it is subtracted.
    assert_allclose(inverse, on_cpu(lax.erf_inv, x), rtol=1e-5)


@pytest.mark.parametrize("width", [1, 3, 19])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_narrow_number_and_tie_is_read_and_rounded_as_numpy_does(dtype, width):
    narrow = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
    with np.errstate(all="ignore"):
        exact = narrow.astype(np.float32)
        ties = exact + (np.roll(exact, -1) - exact) / 2
        ties[0x7BFF] = 65520  # The least that float16 rounds to infinity.
        wide = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        wide, narrow = (np.resize(x, (len(wide) // width + 1, width)) for x in (wide, narrow))
        expected = wide.astype(narrow.dtype)

    (rounded,) = jax.jit(stepped(lambda x, y: [x], dtype))(wide, narrow)
    (widened,) = jax.jit(stepped(lambda x, y: [y.astype("float32")]))(wide, narrow)

    assert_array_equal(bits(rounded), bits(expected))
    assert_array_equal(bits(widened), bits(narrow))


@pytest.mark.parametrize("row_shape", [(1,), (3,), (7,), (8,), (21,), (2, 5)])
def test_sums_over_a_row_count_each_number_once(row_shape):
    x = np.random.default_rng(0).integers(-9, 9, (6, *row_shape)).astype("float32")
    axes, columns = tuple(range(1, x.ndim)), x[:1] * 2

    def function(x, y):
        centred = x * columns - jnp.sum(x, axes, keepdims=True)
        return [centred, jnp.sum(centred * y, axes), jnp.sum(jnp.ones_like(x), axes)]

    assert paths(stepped(function), x, x[::-1]) == {"stepping rows": None}
    for native, expected in zip(
        jax.jit(stepped(function))(x, x[::-1]), function(x, x[::-1]), strict=True
    ):
        assert_array_equal(native, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.T,
        lambda x: x[::-1],
        lambda x: x - x.sum(0, keepdims=True),
        lambda x: x - x.sum(1)[None, :],
        lambda x: x - x.sum(1).reshape(1, -1),
        lambda x: x - x.sum(),
        lambda x: jnp.repeat(x.reshape(4, 2, 2).sum(2), 2, axis=1),
        lambda x: lax.reshape(x, (4, 4), (1, 0)),
        lambda x: x.astype("int32").astype("float32"),
        lambda x: lax.round(x / 2),
        jnp.tanh,
    ],
)
def test_what_a_kernel_cannot_do_is_left_to_xla(function):
    x = np.arange(16, dtype="float32").reshape(4, 4)  # Square, so that shapes cannot tell.
    step = stepped(lambda x, y: [function(x)])

    assert "the rule" in paths(step, x, x)["stepping rows"]
    assert_allclose(jax.jit(step)(x, x)[0], jax.jit(function)(x), rtol=1e-6)
