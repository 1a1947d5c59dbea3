"""The wrappers against optax's namesakes, with each other, and under JAX's transformations."""

import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxkv
from jaxkv import RowSparse
from tests.optim.sparse_runs import (
    dense,
    make_batches,
    make_params,
    run,
    scan_steps,
    scratch_megabytes,
    sparse,
)
from tests.optim.table import OPTIMIZERS

LABELS = {"table": "tables", "bias": "rest"}


def nested(rate=0.1, library=jaxkv):
    """Every wrapper at once. Adagrad is the same whether lazy or not."""
    parts = {"tables": library.adagrad(rate), "rest": optax.sgd(rate, momentum=0.9)}
    tx = optax.chain(library.clip_by_global_norm(1.0), library.partition(parts, LABELS))
    tx = jaxkv.accumulate(tx, 2) if library is jaxkv else optax.MultiSteps(tx, 2)
    return library.apply_if_finite(tx, 3)


def with_a_nan(batches, step=1):
    batches["ids"][step, 0], batches["values"][step, 0] = 2, np.nan
    return batches


def first(tree):
    return jax.tree.map(lambda x: x[0], tree)


@pytest.mark.parametrize(
    "name", ["apply_if_finite", "apply_updates", "clip_by_global_norm", "global_norm", "partition"]
)
def test_arguments_are_optax_s(name):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (getattr(jaxkv, name), getattr(optax, name))
    )
    assert ours == theirs


def test_norm_and_clipping_equal_optax():
    batch = first(make_batches())
    batch["ids"] = np.int32([3, -1, 3, 0, 99, 3, 5])
    batch["values"][[1, 4]] = np.nan  # Padding.

    @jax.jit
    def both(batch, max_norm):
        ours = jaxkv.clip_by_global_norm(max_norm).update(sparse(batch), optax.EmptyState())[0]
        theirs = optax.clip_by_global_norm(max_norm).update(dense(batch), optax.EmptyState())[0]
        ours["table"] = ours["table"].todense()
        return (jaxkv.global_norm(sparse(batch)), ours), (optax.tree.norm(dense(batch)), theirs)

    for max_norm in (0.0, 0.5, 100.0, np.inf):
        ours, theirs = both(batch, max_norm)
        chex.assert_tree_all_finite(ours)
        chex.assert_trees_all_close(ours, theirs, rtol=1e-6)


@pytest.mark.parametrize(
    ("ids", "values", "norm", "clipped"),
    [
        ([1, 1], np.float32([3, 4]), 7, [0, 1]),
        ([1, 1], np.float32([3, -3]), 0, [0, 0]),
        ([0, 1], np.float16([3000, 4000]), 5000, [0.6, 0.8]),
        (None, np.float16([3000, 4000]), 5000, [0.6, 0.8]),
        (None, np.int32([300_000, 400_000]), 500_000, [0.6, 0.8]),
    ],
)
def test_clipping_to_norm_one(ids, values, norm, clipped):
    @jax.jit
    def clip(values):
        grad = values if ids is None else RowSparse(ids, values, (2,))
        found = jaxkv.clip_by_global_norm(1.0).update(grad, optax.EmptyState())[0]
        return jaxkv.global_norm(grad), jnp.zeros(2) + found

    np.testing.assert_allclose(np.hstack(clip(values)), [norm, *clipped], rtol=1e-6)


def test_all_finite_ignores_padding_and_missing_gradients():
    check = jax.jit(lambda ids: jaxkv.all_finite([RowSparse(ids, [1.0, np.inf], (3,)), None]))
    assert check(np.int32([0, -1])) and check(np.int32([0, 3])) and not check(np.int32([0, 2]))


def test_apply_if_finite_equals_optax_up_to_giving_up():
    batches = with_a_nan(make_batches(8))
    batches["bias"][[3, 4, 6], 0] = np.inf
    batches["bias"][5, 0] = np.nan
    ours = jaxkv.apply_if_finite(jaxkv.adam(0.1, sparse_mode="dense"), max_consecutive_errors=3)
    _, state, history = run(ours, make_params(), batches)
    theirs = optax.apply_if_finite(optax.adam(0.1), max_consecutive_errors=3)
    _, expected_state, expected = run(theirs, make_params(), batches, dense)
    assert np.isfinite(history["bias"][5]).all() and np.isnan(history["bias"][6, 0])
    chex.assert_trees_all_close(history, expected, atol=1e-5)
    assert state[:3] == expected_state[:3]


@pytest.mark.parametrize("multi_precision", [True, "stochastic"])
def test_a_skipped_step_changes_no_bit(multi_precision):
    inner = jaxkv.adamw(0.1, multi_precision=multi_precision)
    params, batches = make_params(np.float16), with_a_nan(make_batches(3))
    train = jax.jit(lambda b: scan_steps(jaxkv.apply_if_finite(inner, 3), params, b)[:2])
    found, state = train(batches)
    expected, expected_state = train(jax.tree.map(lambda x: x[[0, 2, 1]], batches))
    assert state.inner_state.count == 2
    chex.assert_trees_all_equal((found, state.inner_state), (expected, expected_state.inner_state))


def test_partition_takes_a_function_and_can_freeze_a_table():
    def label(params):
        return jax.tree.map(lambda p: "tables" if p.ndim == 2 else "rest", params)

    tx = jaxkv.partition({"tables": optax.set_to_zero(), "rest": jaxkv.sgd(1.0)}, label)
    params, batch = make_params(), first(make_batches())

    @jax.jit
    def step(params, batch):
        return optax.apply_updates(params, tx.update(sparse(batch), tx.init(params))[0])

    expected = params | {"bias": params["bias"] - batch["bias"]}
    chex.assert_trees_all_equal(step(params, batch), expected)


def test_partition_masks_extra_arguments_shaped_like_the_parameters():
    def scale(grads, state, params=None, *, factors):
        return jax.tree.map(lambda factor, grad: grad * factor, factors, grads), state

    inner = optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), scale)
    tx = jaxkv.partition({"tables": inner, "rest": inner}, LABELS, mask_compatible_extra_args=True)
    params, batch = make_params(), first(make_batches())
    factors = {"table": 2.0, "bias": 4.0}
    updates = jax.jit(lambda b: tx.update(sparse(b), tx.init(params), params, factors=factors)[0])
    np.testing.assert_array_equal(updates(batch)["table"].values, 2 * batch["values"])
    np.testing.assert_array_equal(updates(batch)["bias"], 4 * batch["bias"])


def test_partition_refuses_a_label_with_no_optimizer():
    with pytest.raises(ValueError, match="rest"):
        jaxkv.partition({"tables": jaxkv.sgd(1.0)}, LABELS).init(make_params())


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_apply_updates_equals_optax(dtype):
    params, batch = make_params(dtype), first(make_batches())
    found = jax.jit(lambda p, b: jaxkv.apply_updates(params=p, updates=sparse(b)))(params, batch)
    expected = jax.jit(lambda p, b: optax.apply_updates(p, dense(b)))(params, batch)
    chex.assert_trees_all_equal_dtypes(found, params)
    chex.assert_trees_all_close(found, expected, atol=1e-6)


def test_apply_updates_leaves_none_unchanged_and_refuses_a_mismatch():
    params = {"layer": make_params(), "activation": jnp.tanh, "scale": 1.0}
    found = jaxkv.apply_updates(params, {"layer": None, "activation": None, "scale": 0.5})
    assert found["layer"] is params["layer"] and found["activation"] is jnp.tanh
    assert found["scale"] == 1.5
    with pytest.raises(ValueError, match="has shape"):
        jaxkv.apply_updates(np.zeros(3, np.float32), RowSparse([0], [1.0], (4,)))
    with pytest.raises(ValueError, match="structure"):
        jaxkv.apply_updates(params, {"scale": 0.5})


@pytest.mark.parametrize("tx", [optax.clip_by_global_norm(1.0), optax.adam(0.1), optax.scale(2.0)])
def test_stock_arithmetic_on_a_sparse_gradient_raises(tx):
    with pytest.raises((TypeError, ValueError)):
        run(optax.chain(tx, jaxkv.sgd(0.1)), make_params(), make_batches())


FACTORIES = [name for name in (*OPTIMIZERS, "lazy_adam") if hasattr(jaxkv, name)]


@pytest.mark.parametrize("name", FACTORIES)
def test_every_optimizer_takes_injected_hyperparameters(name):
    make = getattr(jaxkv, name)
    tx = optax.inject_hyperparams(make, hyperparam_dtype=jnp.float32)(
        lambda count: 0.1 / (count + 1)
    )
    table = np.ones((2, 2), jnp.bfloat16)

    def step(table, state):
        return tx.update(RowSparse([0, 1], table, table.shape), state, table)[1]

    state = jax.eval_shape(tx.init, table)
    chex.assert_trees_all_equal_shapes_and_dtypes(jax.eval_shape(step, table, state), state)
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        jax.eval_shape(optax.inject_hyperparams(make)(0.1).init, make_params(jnp.bfloat16))


def test_an_injected_schedule_equals_optax():
    rate, params, batches = optax.linear_schedule(0.1, 0.01, 3), make_params(), make_batches()
    ours = optax.inject_hyperparams(jaxkv.adamw)(rate, sparse_mode="dense")
    expected = run(optax.inject_hyperparams(optax.adamw)(rate), params, batches, dense)[2]
    chex.assert_trees_all_close(run(ours, params, batches)[2], expected, atol=2e-6)


def test_every_wrapper_takes_injected_hyperparameters():
    def stack(wrap):
        tx = wrap(jaxkv.lazy)(optax.sgd(0.1, momentum=0.5))
        tx = wrap(jaxkv.partition)({"tables": tx, "rest": optax.sgd(0.1)}, LABELS)
        tx = optax.chain(wrap(jaxkv.clip_by_global_norm)(1.0), tx)
        tx = wrap(jaxkv.accumulate, static_args="every")(tx, 2)
        return wrap(jaxkv.apply_if_finite)(tx, 3)

    found, expected = (
        run(stack(wrap), make_params(), with_a_nan(make_batches()))[2]
        for wrap in (optax.inject_hyperparams, lambda make, **_: make)
    )
    chex.assert_trees_all_close(found, expected, atol=1e-6)


@pytest.fixture(scope="module")
def stock_run():
    """The same stack as `nested`, in optax on dense gradients."""
    return jax.jit(lambda rate, b: scan_steps(nested(rate, optax), make_params(), b, dense)[2])


def test_nested_wrappers_equal_optax_in_a_sweep_of_rates(stock_run):
    rates, batches = np.float32([0, 0.01, 0.3]), with_a_nan(make_batches())
    sweep = jax.jit(jax.vmap(lambda rate: scan_steps(nested(rate), make_params(), batches)[2]))
    expected = [stock_run(rate, batches) for rate in rates]
    expected = jax.tree.map(lambda *runs: np.stack(runs), *expected)
    chex.assert_trees_all_close(sweep(rates), expected, atol=2e-6)


@pytest.mark.parametrize("transform", ["vmap", "pmap", "shard_map"])
def test_each_replica_steps_and_skips_by_itself(transform, stock_run):
    replicas = [with_a_nan(make_batches(), step) for step in (1, 4)]
    params, tx = make_params(), nested()
    inputs = [(params, tx.init(params), batches) for batches in replicas]
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *inputs)

    def train(params, state, batches):
        return scan_steps(tx, params, batches, state=state)[2]

    if transform == "shard_map":
        mesh = jax.sharding.Mesh(jax.devices()[:2], "i")
        one = lambda *args: jax.tree.map(lambda x: x[None], train(*first(args)))  # noqa: E731
        mapped = jax.jit(jax.shard_map(one, mesh=mesh, in_specs=P("i"), out_specs=P("i")))
    else:
        mapped = jax.pmap(train) if transform == "pmap" else jax.jit(jax.vmap(train))
    expected = [stock_run(np.float32(0.1), batches) for batches in replicas]
    expected = jax.tree.map(lambda *runs: np.stack(runs), *expected)
    chex.assert_trees_all_close(jax.device_get(mapped(*stacked)), expected, atol=2e-6)


def test_replicated_state_takes_each_device_s_own_gradient():
    tx = jaxkv.apply_if_finite(jaxkv.accumulate(jaxkv.lazy(optax.sgd(1.0, 0.5)), 1), 3)
    table = np.zeros(100, np.float32)

    @jax.jit
    @jax.shard_map(
        mesh=jax.sharding.Mesh(jax.devices()[:2], "i"), in_specs=P("i"), out_specs=P("i")
    )
    def step(ids, values):
        return table + tx.update(RowSparse(ids, values, table.shape), tx.init(table), table)[0]

    found = step(np.int32([3, 3, 5, 6]), np.float32([1, 2, np.nan, 1]))
    np.testing.assert_array_equal(found, np.where(np.arange(200) == 3, -3, 0))


IN_PLACE = {
    "apply_if_finite": lambda: jaxkv.apply_if_finite(jaxkv.adamw(0.1), 3),
    "accumulate": lambda: jaxkv.accumulate(jaxkv.adamw(0.1), 2),
    "chain": lambda: optax.chain(jaxkv.clip_by_global_norm(1.0), jaxkv.adam(0.1)),
    "injected": lambda: optax.inject_hyperparams(jaxkv.adam)(optax.linear_schedule(0.1, 0, 9)),
    "partition": lambda: jaxkv.partition(
        {"tables": jaxkv.rowwise_adagrad(0.1), "rest": optax.adamw(0.1)}, LABELS
    ),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_each_wrapper_stays_in_place(name):
    assert scratch_megabytes(IN_PLACE[name](), in_scan=False) < 16


@pytest.mark.parametrize(
    ("in_scan", "dtype"), [(False, jnp.float32), (True, jnp.float32), (True, jnp.float16)]
)
@pytest.mark.slow
def test_nested_wrappers_stay_in_place(in_scan, dtype):
    assert scratch_megabytes(nested(), in_scan, dtype) < 16
