"""Each rule against its NumPy twin, and against cases worked out on paper."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkv
from jaxkv import RowSparse
from tests.optim import twins
from tests.optim.table import OPTIMIZERS
from tests.optim.training import (
    every_row,
    normal,
    sgld_noise,
    sparse_steps,
    step,
    train,
    train_eagerly,
)

SHAPE = (9, 3)
IDS = np.array(
    [
        [2, 5, 2, 9, 0, 2],  # Repeats, and padding past the end.
        [-1, 9, 100, -3, 9, 9],  # Only padding.
        [7, 5, -1, 3, 3, 0],
        [2, 2, 2, 2, 2, 2],
        [5, 1, 3, 7, 0, 2],  # Rows 4, 6 and 8 are never listed.
    ],
    np.int32,
)
STEPS = len(IDS)
ADAM = {"b1": 0.8, "b2": 0.9, "eps": 0.01, "eps_root": 0.02}
ADAGRAD = {"initial_accumulator_value": 0.3, "eps": 0.05}
SETTINGS = {
    "adabelief": ADAM | {"weight_decay": 0.1},
    "adadelta": {"rho": 0.8, "eps": 0.01},
    "adagrad": ADAGRAD,
    "adam": ADAM,
    "adamax": {"b1": 0.8, "b2": 0.9, "eps": 0.01},
    "adamw": ADAM | {"weight_decay": 0.1},
    "dcasgd": {"momentum": 0.7, "compensation": 0.5},
    "ftml": {"b1": 0.8, "b2": 0.9, "eps": 0.01},
    "ftrl": {
        "l1": 0.5,
        "l2": 0.2,
        "beta": 0.4,
        "initial_accumulator_value": 0.3,
        "learning_rate_power": -0.7,
    },
    "lamb": ADAM | {"weight_decay": 0.1},
    "lars": {"trust_coefficient": 0.5, "eps": 0.1, "momentum": 0.7},
    "lion": {"b1": 0.8, "b2": 0.6, "weight_decay": 0.1},
    "nadam": ADAM,
    "proximal_adagrad": {"l1": 0.5, "l2": 0.2, "initial_accumulator_value": 0.3},
    "rmsprop": {"decay": 0.8, "eps": 0.01, "centered": True, "momentum": 0.7},
    "rowwise_adagrad": ADAGRAD,
    "rowwise_adam": ADAM | {"nesterov": True},
    "sgd": {},
    "sgd_momentum": {"momentum": 0.7, "nesterov": True},
    "sgld": {},
    "signum": {"momentum": 0.7, "decoupled_weight_decay": 0.1},
}


def rate(count):
    return 0.2 / (1 + count)


def assert_matches_twin(name, leaf, start, steps, result, **options):
    if name == "sgld":
        options["noise"] = sgld_noise(leaf, start.shape, STEPS)
    weights, slots = twins.train(name, start, steps, rate, **options)
    params, state = result
    assert_allclose(params[leaf], weights, rtol=1e-5, atol=1e-5, err_msg=leaf)
    assert set(state.slots) == set(slots)
    for slot, expected in slots.items():
        found = state.slots[slot][leaf].reshape(len(start), -1)
        found = np.broadcast_to(found, expected.shape)
        # In float32, 1 - 0.999^t is good to about 3e-5 of itself.
        assert_allclose(found, expected, rtol=1e-4, atol=1e-5, err_msg=f"{slot} of {leaf}")


def test_the_table_lists_every_optimizer():
    documented = {n for n in jaxkv.__all__ if "Shared keyword" in (getattr(jaxkv, n).__doc__ or "")}
    assert set(OPTIMIZERS) - {"sgd_momentum"} == documented - {"lazy_adam"}


@pytest.mark.parametrize("sparse_mode", ["lazy", "dense"])
@pytest.mark.parametrize("defaults", [True, False], ids=["defaults", "settings"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_rule_matches_its_twin(name, defaults, sparse_mode):
    settings = {} if defaults else SETTINGS[name]
    start, values = normal(0, SHAPE), normal(1, (*IDS.shape, 3))
    values[(IDS < 0) | (SHAPE[0] <= IDS)] = np.nan  # The values of padding must not be read.
    dense = normal(2, (STEPS, *SHAPE))
    cases = {
        "sparse": (sparse_steps(IDS, values, SHAPE), list(zip(IDS, values, strict=True))),
        "empty": (sparse_steps(IDS[:, :0], values[:, :0], SHAPE), [((), ())] * STEPS),
    }
    if sparse_mode == "lazy":
        cases["dense"] = dense, every_row(dense)
    optimizer = OPTIMIZERS[name](rate, sparse_mode=sparse_mode, **settings)
    gradients = [{leaf: case[0][i] for leaf, case in cases.items()} for i in range(STEPS)]

    result = jax.device_get(train_eagerly(optimizer, dict.fromkeys(cases, start), gradients))

    assert result[1].count == STEPS
    for leaf, (_, steps) in cases.items():
        assert_matches_twin(name, leaf, start, steps, result, sparse_mode=sparse_mode, **settings)


def run(optimizer, weights, ids, values):
    """Trains one table on a list of ids and a list of values for each step."""
    weights, values = np.asarray(weights, np.float32), np.asarray(values, np.float32)

    def gradient(weights, entries):
        return RowSparse(*entries, weights.shape)

    whole = jax.jit(lambda weights, entries: train(optimizer, weights, entries, gradient))
    return jax.device_get(whole(weights, (np.asarray(ids, np.int32), values)))


@pytest.mark.parametrize(
    ("optimizer", "rows", "dense"),
    [
        (
            jaxkv.ftrl(0.1, weight_decay=0.9, loss_scale=2.0, decay_per="entry"),
            [0.7884067, 0.68213105, 1],
            0.6821311,
        ),
        (jaxkv.lazy_adam(0.1, weight_decay=0.9, loss_scale=2.0), [0.9, 0.9, 1], 0.9),
    ],
    ids=["ftrl", "lazy_adam"],
)
def test_the_sparse_example_of_mindspore(optimizer, rows, dense):
    params = {"weight1": np.ones((3, 1, 2), np.float32), "weight2": np.ones((3, 1, 2), np.float32)}

    @jax.jit
    def first_step(params):
        grads = jaxkv.grad(lambda p: jnp.sum(p["weight1"][jnp.array([0, 0, 1])] + p["weight2"]))(
            params
        )
        assert isinstance(grads["weight1"], RowSparse)
        return step(optimizer, params, optimizer.init(params), grads)[0]

    new = first_step(params)
    assert_allclose(new["weight1"], np.repeat(rows, 2).reshape(3, 1, 2), atol=1e-6)
    assert_allclose(new["weight2"], dense, atol=1e-6)


def test_repeats_are_summed_before_they_are_squared():
    optimizer = jaxkv.adagrad(0.1, initial_accumulator_value=0.0, eps=1e-12)
    weights, state = run(optimizer, np.zeros(4), [[2, 2]], [[1, 1]])
    assert_array_equal(state.slots["sum_of_squares"], [0, 0, 4, 0])
    assert_allclose(weights, [0, 0, -0.1, 0], rtol=1e-6)


def test_the_padding_id_and_its_state_never_change():
    optimizer, table = jaxkv.adamw(0.1, weight_decay=0.5), np.ones((5, 2), np.float32)

    def gradient(table, ids):
        return jaxkv.grad(lambda t: jaxkv.lookup(t, ids, padding_id=0).sum())(table)

    new, state = jax.jit(lambda t: train(optimizer, t, np.array([[0, 3, 0]]), gradient))(table)
    assert_allclose(new[3], 0.85, rtol=1e-5)
    assert_array_equal(np.delete(new, 3, axis=0), 1)
    assert_allclose(np.asarray(state.slots["mu"])[:, 0], [0, 0, 0, 0.1, 0], rtol=1e-6)


def test_a_row_touched_once_freezes_if_lazy_and_coasts_if_dense():
    ids, values = [[0]] + [[1]] * 9, np.ones((10, 1))
    lazy, _ = run(jaxkv.adam(0.1), [1, 1], ids, values)
    dense, _ = run(jaxkv.adam(0.1, sparse_mode="dense"), [1, 1], ids, values)
    filled = np.eye(2, dtype=np.float32)[np.ravel(ids)]
    expected, _ = train(optax.adam(0.1), jnp.ones(2), filled)
    assert_allclose(lazy[0], 0.9, rtol=1e-5)
    assert_allclose(dense, expected, atol=1e-5)


@pytest.mark.parametrize(("sparse_mode", "expected"), [("lazy", 1), ("dense", 0.99**100)])
def test_an_absent_row_decays_only_in_dense_mode(sparse_mode, expected):
    optimizer = jaxkv.adamw(0.1, weight_decay=0.1, sparse_mode=sparse_mode)
    weights, _ = run(optimizer, [1, 1], [[1]] * 100, np.ones((100, 1)))
    assert_allclose(weights[0], expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16])
def test_the_count_is_exact_past_the_integers_of_float32(dtype):
    optimizer, table = jaxkv.adam(0.125, b1=0.0, b2=0.0), jnp.ones(2, dtype)
    state = optimizer.init(table)._replace(count=jnp.int32(2**24))
    advance = jax.jit(lambda *args: step(optimizer, *args))
    for _ in range(3):
        table, state = advance(table, state, RowSparse([1], np.ones(1, dtype), (2,)))
    assert int(state.count) == 2**24 + 3
    assert_allclose(np.float32(table), [1, 0.625], rtol=1e-6)


def test_a_bfloat16_weight_follows_steps_smaller_than_its_last_place():
    params = {"dense": jnp.ones(2, jnp.bfloat16), "table": jnp.ones(2, jnp.bfloat16)}
    grads = {"dense": params["dense"], "table": RowSparse([0], params["table"][:1], (2,))}
    new, _ = jax.jit(lambda p: train(jaxkv.adam(1e-4), p, jnp.arange(1000), lambda *_: grads))(
        params
    )
    assert_allclose(np.float32(new["dense"]), 0.9, atol=2**-8)
    assert_allclose(np.float32(new["table"]), [0.9, 1], atol=2**-8)


def test_ftrl_forgets_the_warm_start_of_touched_rows_only():
    weights, _ = run(jaxkv.ftrl(0.1), [3, 4, 5], [[1]], [[0]])
    assert_array_equal(weights, [3, 0, 5])


def test_the_rate_of_ftrl_scales_the_whole_weight():
    optimizer = jaxkv.ftrl(lambda count: 0.1**count, initial_accumulator_value=0.0)
    weights, _ = run(optimizer, [0], [[0], [0]], [[2], [0]])
    assert_allclose(weights, -0.1, rtol=1e-6)  # It was -1 after the first step.


def test_ftrl_can_keep_a_warm_start():
    start = [3, -4, 0.01, 0]
    optimizer = jaxkv.ftrl(0.1, l1=0.5, l2=0.2, beta=1.0, keep_warm_start=True)
    weights, _ = run(optimizer, start, [range(4)] * 2, np.zeros((2, 4)))
    assert_allclose(weights, start, rtol=1e-5)


def test_ftrl_with_a_warm_start_and_no_penalty_is_adagrad():
    start, values = normal(0, SHAPE), normal(1, (*IDS.shape, 3))
    weights, _ = run(jaxkv.ftrl(0.1, keep_warm_start=True), start, IDS, values)
    expected, _ = twins.train("adagrad", start, zip(IDS, values, strict=True), 0.1, eps=0)
    assert_allclose(weights, expected, atol=1e-6)


@pytest.mark.parametrize("name", ["ftrl", "proximal_adagrad"])
def test_the_l1_penalty_gives_exact_zeros(name):
    weights, _ = run(OPTIMIZERS[name](0.1, l1=5.0), [0.1, -0.3], [[0, 1]], [[0.2, 0.1]])
    assert_array_equal(weights, 0)


@pytest.mark.parametrize("name", ["ftrl", "ftml"])
def test_rules_that_divide_by_the_rate_rest_at_zero(name):
    optimizer = OPTIMIZERS[name](optax.linear_schedule(0.0, 0.1, 10))
    weights, state = run(optimizer, [1, 2], [[0, 1]], [[1, 0]])
    assert_array_equal(weights, [1, 2])
    jax.tree.map(assert_array_equal, state.slots, optimizer.init(weights).slots)


@pytest.mark.parametrize("name", ["ftrl", "proximal_adagrad", "adagrad", "rowwise_adagrad"])
def test_an_empty_accumulator_and_a_zero_gradient_change_nothing(name):
    optimizer = OPTIMIZERS[name](initial_accumulator_value=0.0)
    weights, state = run(optimizer, [1, 0], [[0, 1]], [[0, 0]])
    assert_array_equal(weights, [1, 0])
    assert_array_equal(list(state.slots.values()), 0)


@pytest.mark.parametrize("mode", ["lazy", "dense", "catch_up"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("eps", [1e-7, 0.0])
def test_row_wise_adagrad_starts_at_zero_and_leaves_rows_without_a_gradient(mode, dtype, eps):
    optimizer = jaxkv.rowwise_adagrad(0.25, eps=eps, sparse_mode=mode)
    table, slopes = jnp.ones((4, 8), dtype), jnp.array([[0.0], [2.0], [1e-30]])

    @jax.jit(donate_argnums=(0, 1))
    def stepped(table, state):
        grad = jaxkv.grad(lambda t: (t[jnp.arange(3)].astype(jnp.float32) * slopes).sum())
        updates, state = optimizer.update(grad(jaxkv.current(table, state)), state, table)
        return jaxkv.settle(optax.apply_updates(table, updates), state)

    table, state = stepped(table, optimizer.init(table))

    assert_allclose(np.float32(table), np.repeat([[1], [0.75], [1], [1]], 8, axis=1), rtol=1e-6)
    assert_array_equal(state.slots["sum_of_squares"], [0, 4, 0, 0])


def test_sgld_draws_independent_standard_normal_noise():
    draws = np.concatenate([sgld_noise(leaf, (200, 100), 2) for leaf in "ab"])
    samples = draws.reshape(4, -1)
    limit = 5 / np.sqrt(samples.shape[1])
    assert_allclose(samples.mean(axis=1), 0, atol=limit)
    assert_allclose(np.cov(samples), np.eye(4), atol=limit * np.sqrt(2))
    assert abs(np.mean(draws[:, 1:] * draws[:, :-1])) < limit
    assert abs(np.mean(draws[..., 1:] * draws[..., :-1])) < limit


def test_the_seed_of_sgld_decides_its_noise():
    zeros = np.zeros((1, 4), np.float32)
    sample = jax.jit(lambda seed: train(jaxkv.sgld(1.0, seed), zeros[0], zeros)[0])
    assert_array_equal(sample(1), sample(1))
    assert np.all(sample(1) != sample(2))


@pytest.mark.slow
def test_the_last_row_of_a_table_with_more_than_2_to_the_31_weights():
    shape, optimizer = (2**25 + 1, 64), jaxkv.rowwise_adagrad(0.5, 0.0, eps=0.0)
    table = jax.jit(lambda: jnp.zeros(shape))()

    def advance(table, state, ids):
        return step(optimizer, table, state, jaxkv.grad(lambda t: t[ids].sum())(table))

    state = jax.jit(optimizer.init)(table)
    table, state = jax.jit(advance, donate_argnums=(0, 1))(table, state, np.int32([2**25]))
    table = np.asarray(table)
    assert_allclose(table[-1], -0.5, rtol=1e-6)
    assert not table[:-1].any()
    assert_array_equal(np.flatnonzero(np.asarray(state.slots["sum_of_squares"])), [2**25])
