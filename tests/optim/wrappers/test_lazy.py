"""`jaxkv.lazy` against the stock transformation on the touched rows alone."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from tests.optim.sparse_runs import (
    ROWS,
    dense,
    make_batches,
    make_params,
    run,
    scan_steps,
    scratch_megabytes,
    sparse,
)


def stateless(function):
    return optax.stateless_with_tree_map(lambda grad, _: function(grad))


def unit_rows(x):
    return -x / (1 + jnp.sqrt(jnp.sum(x * x, axis=tuple(range(1, x.ndim)), keepdims=True)))


ACCEPTED = {
    "adabelief": optax.adabelief(0.1),
    "adadelta": optax.adadelta(1.0),
    "adagrad": optax.adagrad(0.1),
    "adamax": optax.adamax(0.1),
    "adamw": optax.adamw(optax.linear_schedule(0.1, 0.01, 4), weight_decay=0.1),
    "adan": optax.adan(0.1),
    "amsgrad": optax.amsgrad(0.1),
    "chain": optax.chain(optax.clip(0.5), optax.sgd(0.1, 0.9, nesterov=True), optax.ema(0.5)),
    "injected": optax.inject_hyperparams(optax.nadam)(0.1),
    "lion": optax.lion(0.1),
    "masked": optax.adamw(0.1, weight_decay=0.5, mask={"table": True, "bias": False}),
    "optimistic": optax.optimistic_gradient_descent(0.1),
    "radam": optax.radam(0.1),
    "rmsprop": optax.rmsprop(0.1, centered=True, momentum=0.5),
    "rowwise": stateless(unit_rows),
    "rprop": optax.rprop(0.1),
    "yogi": optax.yogi(0.1),
}
MIXING = {
    "adafactor": optax.adafactor(0.1),
    "block_rms": optax.clip_by_block_rms(1.0),
    "cumsum": stateless(lambda g: jnp.cumsum(g, axis=0)),
    "global_norm": optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1)),
    "lamb": optax.lamb(0.1),
    "lars": optax.lars(0.1),
    "novograd": optax.novograd(0.1),
    "roll": stateless(lambda g: jnp.roll(g, 1, axis=0)),
    "row_numbers": stateless(lambda g: g * jax.lax.broadcasted_iota(g.dtype, g.shape, 0)),
    "sm3": optax.sm3(0.1),
}
TOUCHED = [1, 4, ROWS - 2]


@pytest.mark.parametrize("name", ACCEPTED)
def test_touched_rows_equal_optax_and_the_rest_keep_their_bits(name):
    tx, params = ACCEPTED[name], make_params()
    batches = make_batches(ids=[4, 1, -1, 4, ROWS - 2, *[ROWS] * (ROWS - 5)])

    @jax.jit
    def both(params, batches):
        ours = scan_steps(jaxkv.lazy(tx), params, batches)[:2]
        return (params, tx.init(params)), ours, scan_steps(tx, params, batches, dense)[:2]

    start, ours, theirs = jax.device_get(both(params, batches))
    is_touched = np.isin(np.arange(ROWS), TOUCHED)
    for old, found, expected in zip(*map(jax.tree.leaves, (start, ours, theirs)), strict=True):
        if old.shape[:1] == (ROWS,):
            np.testing.assert_array_equal(found[~is_touched], old[~is_touched])
            found, expected = found[is_touched], expected[is_touched]
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def test_rows_rest_between_their_batches():
    params, batches = make_params(), make_batches()
    found = run(jaxkv.lazy(optax.sgd(0.1, momentum=0.9)), params, batches)[0]["table"]
    table = params["table"].copy()
    trace = np.zeros_like(table)
    for ids, values in zip(batches["ids"], batches["values"], strict=True):
        for row in np.unique(ids[ids >= 0]):
            trace[row] = 0.9 * trace[row] + values[ids == row].sum(0)
            table[row] -= 0.1 * trace[row]
    np.testing.assert_allclose(found, table, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", MIXING)
def test_refuses_mixing_rows(name):
    with pytest.raises(ValueError, match="mixes rows"):
        jaxkv.lazy(MIXING[name]).init(make_params())


@pytest.mark.parametrize(
    "tx", [optax.MultiSteps(optax.adam(0.1), 2).gradient_transformation(), optax.apply_every(2)]
)
def test_refuses_holding_gradients_back(tx):
    with pytest.raises(ValueError, match=r"jaxkv\.accumulate"):
        jaxkv.lazy(optax.chain(tx, optax.scale(-1))).init(make_params())


def test_refuses_state_with_rows_on_a_later_axis():
    def init(params):
        return jax.tree.map(lambda p: jnp.zeros((2, *p.shape)), params)

    tx = optax.GradientTransformation(init, lambda grads, state, params: (grads, state))
    with pytest.raises(ValueError, match="first axis"):
        jaxkv.lazy(tx).init(make_params())


def test_refuses_the_state_of_other_weights():
    tx, params = jaxkv.lazy(optax.adam(0.1)), make_params()
    batch = jax.tree.map(lambda x: x[0], make_batches())
    for other in (params | {"table": params["table"][:5]}, params["bias"]):
        with pytest.raises(ValueError, match="Call `init`"):
            jax.eval_shape(lambda other=other: tx.update(sparse(batch), tx.init(other)))


def test_narrow_weights_keep_their_type_and_get_float32_state():
    params = make_params(np.float16)
    found, state, _ = run(jaxkv.lazy(optax.adam(0.1)), params, make_batches(1))
    wide = jax.tree.map(lambda p: p.astype(np.float32), params)
    expected = run(optax.adam(0.1), wide, make_batches(1), dense)[0]
    chex.assert_trees_all_equal(found, jax.tree.map(np.float16, expected), strict=True)
    assert state[0].nu["table"].dtype == np.float32


def test_leaves_with_no_gradient_pass_through():
    params = {"activation": jnp.tanh, "steps": np.int32(3), "table": np.ones((4, 2), np.float32)}
    tx = jaxkv.lazy(optax.sgd(0.5, momentum=0.9))
    grads = jaxkv.grad(lambda p: p["table"][np.array([2])].sum(), allow_int=True)(params)
    updates, _ = tx.update(grads, tx.init(params), params)
    new = jaxkv.apply_updates(params, updates)
    assert new["activation"] is jnp.tanh and new["steps"] == 3
    np.testing.assert_array_equal(new["table"][:, 0], [1, 1, 0.5, 1])


@pytest.mark.parametrize(("name", "in_scan"), [("adamw", True), ("optimistic", False)])
def test_stays_in_place(name, in_scan):
    assert scratch_megabytes(jaxkv.lazy(ACCEPTED[name]), in_scan) < 16
