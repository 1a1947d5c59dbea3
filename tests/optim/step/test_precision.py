"""Masters, rounding and exact bounds."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv import RowSparse
from jaxkv.optim.step import _precision
from tests.optim.sparse_runs import make_batches, make_params, run, scan_steps
from tests.optim.table import OPTIMIZERS

narrow_types = pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])

pytestmark = pytest.mark.usefixtures("full_optimisation")


def cast(x, dtype):
    """NumPy's and ml_dtypes' rounding, as float32."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(x).astype(dtype).astype(np.float32)


def all_values(dtype):
    """Every finite value of the type from zero up."""
    values = cast(np.arange(2**15, dtype=np.uint16).view(dtype), np.float32)
    return values[np.isfinite(values)]


def as_rows(values):
    return RowSparse(jnp.arange(values.shape[0]), values, values.shape)


def step_once(tx, weight, grad, state=None):
    updates, state = tx.update(grad, tx.init(weight) if state is None else state, weight)
    return optax.apply_updates(weight, updates), state


@narrow_types
def test_rounding_equals_numpy_at_every_value_and_tie(dtype):
    values = all_values(dtype)
    gaps = np.diff(values)
    ties = values + np.append(gaps, gaps[-1]) / 2
    x = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    x = x[(x == 0) | (x >= np.finfo(np.float32).tiny)]  # XLA reads float32 subnormals as zero.
    x = np.concatenate([x, -x, np.float32([1e5, 3.4e38, np.inf, -np.inf, np.nan])])
    found = jax.jit(lambda x: _precision.round_to_nearest(x, dtype))(x)
    np.testing.assert_array_equal(found, cast(x, dtype))


@narrow_types
@pytest.mark.parametrize("multi_precision", [True, False])
def test_a_step_lands_where_numpy_rounds_it(dtype, multi_precision):
    rng = np.random.default_rng(0)
    size = 2.0 ** rng.integers(-27, 15, 4000)  # From below float16's subnormals to its overflow.
    weight = (size * rng.uniform(-3, 3, size.shape)).astype(dtype)
    grad = (size * rng.normal(size=size.shape) * 2).astype(np.float32)
    tx = jaxkv.sgd(1.0, multi_precision=multi_precision)
    step = jax.jit(lambda w, g: (step_once(tx, w, g)[0], step_once(tx, w, as_rows(g))[0]))
    expected = cast(cast(weight, np.float32) - grad, dtype)
    assert dtype != jnp.float16 or np.isinf(expected).any()
    for found in step(weight, grad):
        assert found.dtype == dtype
        np.testing.assert_array_equal(cast(found, np.float32), expected)


@narrow_types
def test_the_master_is_the_float32_run_and_the_weight_is_its_rounding(dtype):
    tx, params = jaxkv.adamw(1e-3, weight_decay=0.1), make_params(dtype)
    found, state, _ = run(tx, params, make_batches(20))
    wide = jax.tree.map(lambda p: cast(p, np.float32), params)
    chex.assert_trees_all_close(state.master, run(tx, wide, make_batches(20))[0], rtol=1e-6)
    for name, master in state.master.items():
        np.testing.assert_array_equal(cast(found[name], np.float32), cast(master, dtype))


@narrow_types
@pytest.mark.parametrize("wrap", [jnp.asarray, as_rows])
def test_the_master_follows_a_weight_changed_from_outside(dtype, wrap):
    tx = jaxkv.sgd(2.0**-14)

    @jax.jit
    def two_steps(weight, grad):
        weight, state = step_once(tx, weight, wrap(grad))
        return step_once(tx, weight.at[0].set(5), wrap(grad), state)

    weight, state = two_steps(np.ones(2, dtype), np.ones(2, np.float32))
    np.testing.assert_array_equal(cast(weight, np.float32), [5, 1])
    np.testing.assert_array_equal(state.master, [5 - 2.0**-14, 1 - 2.0**-13])


@pytest.mark.parametrize(
    ("multi_precision", "expected", "tolerance"),
    [(True, 0.9, 2e-3), ("stochastic", 0.9, 5e-3), (False, 1.0, 0)],
)
def test_a_thousand_small_steps_of_a_bfloat16_weight(multi_precision, expected, tolerance):
    params = {"table": np.ones((3, 256), jnp.bfloat16), "bias": np.ones(256, jnp.bfloat16)}
    grads = {"table": RowSparse([1], params["table"][:1], (3, 256)), "bias": params["bias"]}
    tx = jaxkv.adam(1e-4, multi_precision=multi_precision)
    found = run(tx, params, np.zeros(1000), lambda _: grads)[0]
    table, bias = cast(found["table"], np.float32), cast(found["bias"], np.float32)
    np.testing.assert_allclose([table[1].mean(), bias.mean()], expected, rtol=0, atol=tolerance)
    assert (table[[0, 2]] == 1).all()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_stochastic_rounding_is_unbiased_and_keeps_no_master(name):
    tx = OPTIMIZERS[name](multi_precision="stochastic")
    rng = np.random.default_rng(0)
    start = rng.uniform(1, 2, (2, 64, 128))
    grad = rng.normal(size=start.shape[1:]).astype(np.float32)
    narrow = {"half": start[0].astype(jnp.float16), "brain": start[1].astype(jnp.bfloat16)}

    @jax.jit
    def step(params, grad):
        grads = {"half": grad, "brain": grad}
        wide = jax.tree.map(lambda p: p.astype(jnp.float32), params)
        return step_once(tx, params, grads), step_once(tx, wide, grads)[0]

    (found, state), exact = jax.device_get(step(narrow, grad))
    assert not jax.tree.leaves(state.master)
    for key, weight in narrow.items():
        assert found[key].dtype == weight.dtype
        values = all_values(weight.dtype)
        size = np.abs(exact[key])
        place = np.searchsorted(values, size, side="right")
        below, gap = values[place - 1], values[place] - values[place - 1]
        chance = (size - below) / gap
        went_up = (np.abs(cast(found[key], np.float32)) - below) / gap
        assert np.isin(went_up, [0, 1]).all()
        # Rounding to nearest errs in opposite ways in the two halves, so each is checked alone.
        for half in (chance < 0.5, chance >= 0.5):
            deviation = np.sqrt(np.sum((chance * (1 - chance))[half]))
            assert abs(np.sum((went_up - chance)[half])) <= 4.5 * deviation


def test_rounding_draws_differ_by_step_row_column_and_leaf_but_not_by_storage():
    tx = jaxkv.sgd(2.0**-8, multi_precision="stochastic")
    params = dict.fromkeys("ab", np.ones((100, 100), jnp.bfloat16))
    grad = np.full((100, 100), -1, np.float32)  # Half of one place.
    backwards = RowSparse(np.arange(100)[::-1], grad, grad.shape)
    history = run(tx, params, np.zeros(2), lambda _: {"a": grad, "b": grad})[2]
    mixed = run(tx, params, np.zeros(2), lambda _: {"a": backwards, "b": grad})[2]
    chex.assert_trees_all_equal(history, mixed)
    a, b = (np.diff(cast(history[key], np.float32), axis=0, prepend=1) for key in "ab")
    pairs = [(a[0], a[1]), (a, b), (a[:, 1:], a[:, :-1]), (a[..., 1:], a[..., :-1])]
    for first, second in pairs:
        assert abs(np.mean(first == second) - 0.5) < 0.025


@pytest.mark.parametrize(
    ("dtype", "multi_precision"),
    [(jnp.float32, True)]
    + [(t, mode) for t in (jnp.float16, jnp.bfloat16) for mode in (True, False, "stochastic")],
)
def test_clip_weights_is_exact_through_stock_apply_updates(dtype, multi_precision):
    rng = np.random.default_rng(0)
    weight, grad = rng.normal(size=(2, 5000)) * 10.0 ** rng.integers(-4, 5, (2, 5000))
    weight, grad = weight.astype(dtype), (5 * grad).astype(np.float32)

    @jax.jit
    def step(weight, grad, bound):
        tx = jaxkv.sgd(1.0, clip_weights=bound, multi_precision=multi_precision)
        return step_once(tx, weight, grad)[0], step_once(tx, weight, as_rows(grad))[0]

    wide = cast(weight, np.float32)
    for bound in np.float32([1e-5, 0.01, 0.3, 1, 77.7, 1e5]):
        expected = np.clip(
            wide - grad, *np.array([-1, 1]) * min(bound, float(jnp.finfo(dtype).max))
        )
        one_place = np.maximum(float(jnp.finfo(dtype).eps) * np.abs(expected), 2.0**-24)
        for found in step(weight, grad, bound):
            found = cast(found, np.float32)
            assert np.abs(found).max() <= bound
            assert (np.abs(found - expected) <= one_place + 2.0**-22 * np.abs(wide)).all()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_zero_gradient_leaves_float16_weights_and_state_finite(name):
    weight = np.float16([[0, 0], [1, -1]])
    step = jax.jit(lambda weight, grad: step_once(OPTIMIZERS[name](), weight, grad))
    chex.assert_tree_all_finite(jax.device_get(step(weight, np.zeros_like(weight))))


@narrow_types
def test_the_count_is_exact_past_two_to_the_24(dtype):
    tx, params = jaxkv.adam(0.1), make_params(dtype)

    @jax.jit
    def train(params, batches):
        state = tx.init(params)._replace(count=jnp.int32(2**24))
        return scan_steps(tx, params, batches, state=state)[1]

    assert train(params, make_batches(3)).count == 2**24 + 3
