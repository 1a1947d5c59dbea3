"""A step of `accumulate` that has more rows than its last call was compiled for."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec

import jaxkv

ROWS = 12_001
SIZES = 9000, 3, 3, 9000, 9000, 3  # With `every=2`, the first and last steps take two rounds.
START = {"table": np.linspace(-1, 1, 2 * ROWS, dtype="f").reshape(ROWS, 2), "bias": np.float32(1)}


def gradients():
    rng = np.random.default_rng(0)
    for size in SIZES:
        rows = rng.uniform(0.5, 1, (size, 2)).astype("f")
        table = jaxkv.RowSparse(rng.integers(ROWS, size=size), rows, (ROWS, 2))
        yield {"table": table, "bias": np.float32(rng.normal())}


def train(tx, grads, wrap=jax.jit, start=START):
    @wrap
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    carry = start, tx.init(start)
    for one in grads:
        carry = step(*carry, one)
    return jaxkv.settle(*carry)[0]


def means():
    grads = list(gradients())
    for a, b in zip(grads[::2], grads[1::2], strict=True):
        yield {name: (a[name] + b[name]) / 2 for name in a}


def frozen_table():
    return jaxkv.partition({0: optax.set_to_zero(), 1: optax.sgd(0.1)}, {"table": 0, "bias": 1})


def catching_up():
    return jaxkv.sgd(0.1, 0.9, weight_decay=0.5, sparse_mode="catch_up")


INNER = {
    "clipped": lambda: optax.chain(jaxkv.clip_by_global_norm(1.0), jaxkv.sgd(9.0, 0.9)),
    "norms": lambda: jaxkv.lamb(0.1, weight_decay=0.1),
    "entries": lambda: jaxkv.sgd(0.1, weight_decay=0.5, decay_per="entry"),
    "catching up": catching_up,
    "clipped, catching up": lambda: optax.chain(jaxkv.clip_by_global_norm(1.0), catching_up()),
    "lazy and finite": lambda: jaxkv.apply_if_finite(jaxkv.lazy(optax.adamw(0.1)), 1),
    "frozen": lambda: jaxkv.apply_if_finite(frozen_table(), 1),
    "nested": lambda: jaxkv.accumulate(jaxkv.adam(0.1), 3),
    "dense": lambda: jaxkv.adam(0.1, weight_decay=0.1, decay_per="entry", sparse_mode="dense"),
}


@pytest.mark.parametrize("name", INNER)
@pytest.mark.slow
def test_rounds_equal_one_step_on_the_joined_batches(name):
    found = train(jaxkv.accumulate(INNER[name](), 2), gradients())
    chex.assert_trees_all_close(found, train(INNER[name](), means()), atol=1e-5)


@pytest.mark.parametrize("name", sorted(INNER.keys() - {"dense"}))
@pytest.mark.slow
def test_rounds_stay_in_place(name):
    tx = jaxkv.accumulate(INNER[name](), 2)
    params = {"table": jax.ShapeDtypeStruct((2_000_000, 16), "f"), "bias": START["bias"]}

    def step(params, state, ids):
        loss_fn = lambda p: jnp.sum(jnp.sin(p["table"][ids]) * p["bias"])  # noqa: E731
        updates, state = tx.update(jaxkv.grad(loss_fn)(jaxkv.current(params, state)), state, params)
        return optax.apply_updates(params, updates), state

    arguments = params, jax.eval_shape(tx.init, params), np.arange(1024)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2_000_000 * 4
    assert not re.findall(r"\[2000000[\d,]*\]\S* (?:copy|broadcast)\(", compiled.as_text())


@pytest.mark.parametrize("wrap", [jax.jit, lambda step: step], ids=["compiled", "eager"])
@pytest.mark.slow
def test_any_order_of_sizes_equals_multi_steps(wrap):
    dense = [grads | {"table": grads["table"].todense()} for grads in gradients()]
    found = train(jaxkv.accumulate(jaxkv.adagrad(0.1), 2), gradients(), wrap)
    expected = train(optax.MultiSteps(optax.adagrad(0.1), 2), dense)
    chex.assert_trees_all_close(found, expected, atol=1e-6)


@pytest.mark.slow
def test_a_nan_in_the_last_round_skips_the_whole_step():
    grads = list(gradients())
    spoilt = grads[1] | {"table": grads[1]["table"] * np.nan}
    tx = jaxkv.accumulate(jaxkv.apply_if_finite(jaxkv.sgd(1.0), 1), 2)
    chex.assert_trees_all_equal(train(tx, [grads[0], spoilt, *grads[2:]]), train(tx, grads[2:]))


def test_updates_leave_jit_as_a_row_sparse():
    tx, (first, second, *_) = jaxkv.accumulate(jaxkv.sgd(1.0), 2), gradients()
    update = jax.jit(tx.update)
    updates = update(second, update(first, tx.init(START))[1])[0]["table"]
    expected = -(first["table"] + second["table"]).todense() / 2
    assert isinstance(updates, jaxkv.RowSparse)
    plain = jaxkv.RowSparse(updates.indices, updates.values, updates.shape)
    for form in (updates, plain, updates.coalesce(), (updates * 2).astype(jnp.float32) / 2):
        np.testing.assert_allclose(form.todense(), expected, atol=1e-6)


def test_a_large_update_that_leaves_jit_warns_of_its_cost():
    tx, table = jaxkv.accumulate(jaxkv.sgd(1.0), 2), jnp.zeros(100_000)
    with pytest.warns(UserWarning, match="cost the whole table.*returned from `jit`"):
        jax.jit(tx.update)(jaxkv.RowSparse([1], [1.0], table.shape), tx.init(table))


def test_code_that_reads_the_entries_is_right_and_warns_of_its_cost():
    def halve(grads, _):
        rows = grads["table"]
        return grads | {"table": jaxkv.RowSparse(rows.indices, rows.values / 2, rows.shape)}

    with pytest.warns(UserWarning, match="cost the whole table"):
        found = train(jaxkv.accumulate(optax.stateless(halve), 2), gradients())
    chex.assert_trees_all_close(found, train(optax.stateless(halve), means()), atol=1e-6)


@pytest.mark.slow
def test_rounds_inside_shard_map():
    tx, whole = jaxkv.accumulate(INNER["clipped"](), 2), PartitionSpec()

    def on_each_device(step):
        def own(params, state, grads):
            scale = jax.lax.axis_index("i") * 0.0 + 1  # Typed as differing between devices.
            new = step(params, state, {name: grad * scale for name, grad in grads.items()})
            return jax.tree.map(lambda x: jax.lax.pmax(x, "i"), new)

        mesh = Mesh(jax.devices()[:2], ("i",))
        return jax.jit(jax.shard_map(own, mesh=mesh, in_specs=whole, out_specs=whole))

    found = train(tx, gradients(), on_each_device)
    chex.assert_trees_all_close(found, train(INNER["clipped"](), means()), atol=1e-5)


@pytest.mark.slow
def test_rounds_leak_no_tracer():
    tx, grads = jaxkv.accumulate(INNER["norms"](), 2), list(gradients())[1]
    with jax.checking_leaks():
        found = jax.eval_shape(lambda: train(tx, [grads], lambda step: step))
    assert found["table"].shape == START["table"].shape


def test_reverse_mode_differentiates_through_rounds():
    grads = list(gradients())[:2]

    @jax.jit
    @jax.grad
    def slope(rate):
        tx = jaxkv.accumulate(jaxkv.sgd(rate), 2)
        return train(tx, grads, lambda step: step)["table"].sum()

    expected = -sum(one["table"].values.sum() for one in grads) / 2
    np.testing.assert_allclose(slope(0.1), expected, rtol=1e-5)
