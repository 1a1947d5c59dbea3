"""Catching up inside the other transformations, and with each kind of leaf and gradient."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec

import jaxkv
from tests.optim.catch_up import runs

STEPS = 300
BATCHES = runs.draw_batches(STEPS)


@pytest.mark.slow
def test_under_chain_accumulate_and_skipped_steps():
    spoilt = np.arange(STEPS) % 50 >= 47  # Whole groups of three, and groups that a skip splits.
    spoilt[[7, 8, 100]] = True
    batches = BATCHES | {"targets": np.where(spoilt[:, None, None], np.nan, BATCHES["targets"])}
    inner = jaxkv.adamw(0.02, weight_decay=0.1, sparse_mode="catch_up")
    ours = jaxkv.accumulate(optax.chain(jaxkv.clip_by_global_norm(0.3), inner), every=3)
    stock = optax.chain(optax.clip_by_global_norm(0.3), optax.adamw(0.02, weight_decay=0.1))
    kept = runs.part(BATCHES, np.flatnonzero(~spoilt)[: (~spoilt).sum() // 3 * 3])
    joined = jax.tree.map(lambda x: x.reshape(-1, 3 * runs.BATCH, *x.shape[2:]), kept)

    found = runs.train_ours(jaxkv.apply_if_finite(ours, 10), batches)

    runs.assert_close(found, runs.train_stock(stock, joined))


@pytest.mark.slow
def test_partitioned_rules_with_master_weights_equal_the_dense_mode():
    ones = jnp.ones((runs.ROWS, 2))
    params = {"nadam": ones, "rowwise": ones, "narrow": ones.astype(jnp.bfloat16), "bare": ones}
    labels = {name: name for name in params} | {"bare": "narrow"}

    def train(mode):
        decay = optax.linear_schedule(0.01, 0.0, STEPS)
        rules = {
            "nadam": jaxkv.nadam(0.01, sparse_mode=mode),
            "rowwise": jaxkv.rowwise_adam(0.01, sparse_mode=mode),
            "narrow": jaxkv.sgd(0.01, 0.9, weight_decay=decay, decay_per="entry", sparse_mode=mode),
        }
        optimizer = jaxkv.partition(rules, labels)

        def step(carry, batch):
            params, state = carry
            grad = jaxkv.RowSparse(batch["ids"], batch["targets"][:, :2], ones.shape)
            updates, state = optimizer.update(dict.fromkeys(params, grad), state, params)
            return optax.apply_updates(params, updates), state

        weights, state = runs.settle(*runs.runner(step)(runs.start(optimizer, params), BATCHES))
        narrow = state.inner_states["narrow"].inner_state
        master = narrow.master["narrow"]
        np.testing.assert_array_equal(weights["narrow"], master.astype(jnp.bfloat16))
        return weights | {"narrow": master}, narrow.slots["trace"]["narrow"]

    runs.assert_close(train("catch_up"), train("dense"))


@pytest.mark.slow
def test_a_masked_table_whose_gradient_is_sparse_then_dense_then_none():
    params = {"decayed": jnp.ones(4), "masked": jnp.ones(4)}
    grads = [jaxkv.RowSparse([row], [1.0], (4,)) for row in (0, 1)]
    grads = [*grads, jnp.arange(4.0), *grads, None, *grads]

    def train(mode):
        mask = {"decayed": True, "masked": False}
        optimizer = jaxkv.adamw(0.1, weight_decay=0.5, mask=mask, sparse_mode=mode)
        weights, state = params, optimizer.init(params)
        for grad in grads:  # Outside `jit`, too.
            updates, state = optimizer.update(dict.fromkeys(params, grad), state, weights)
            weights = jaxkv.apply_updates(weights, updates)
        weights, state = jaxkv.settle(weights, state)
        return weights, state.slots

    runs.assert_close(train("catch_up"), train("dense"), atol=1e-5)


def test_a_step_copies_nothing_and_the_state_grows_by_one_integer_a_row():
    def state_bytes(mode, rows):
        table = jax.ShapeDtypeStruct((rows, 64), jnp.float32)
        state = jax.eval_shape(jaxkv.adamw(0.1, sparse_mode=mode).init, table)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))

    small, large = (state_bytes("catch_up", n) - state_bytes("lazy", n) for n in (10**6, 10**7))
    assert large - small == 4 * (10**7 - 10**6)
    assert small - 4 * 10**6 < 2.7e6

    optimizer = jaxkv.apply_if_finite(jaxkv.adamw(0.1, sparse_mode="catch_up"), 3)
    params = {"table": jax.ShapeDtypeStruct((10**6, 64), jnp.float32)}
    step = runs.our_step(optimizer, lambda params, ids: jnp.sum(params["table"][ids] ** 2))
    carry, ids = (params, jax.eval_shape(optimizer.init, params)), np.arange(64)
    compiled = jax.jit(step, donate_argnums=0).lower(carry, ids).compile()

    assert compiled.memory_analysis().temp_size_in_bytes < 500_000
    assert not re.findall(r"\[\d{5,}[\d,]*\]\S* copy\(", compiled.as_text())


def test_views_inside_shard_map_give_each_device_its_own_gradient():
    optimizer, batches = jaxkv.sgd(0.1, 0.9, sparse_mode="catch_up"), runs.draw_batches(20, size=8)

    def step(carry, batch):
        params, state = carry
        grads = jaxkv.grad(runs.loss_fn)(jaxkv.current(params, state), batch)
        updates, state = optimizer.update(jaxkv.allreduce(grads, "i", mean=True), state, params)
        return optax.apply_updates(params, updates), state

    whole, split = PartitionSpec(), PartitionSpec("i")
    mesh = Mesh(jax.devices(), ("i",))
    spread = jax.shard_map(step, mesh=mesh, in_specs=(whole, split), out_specs=whole)
    found = runs.settled(runs.runner(spread)(runs.start(optimizer), batches))

    runs.assert_close(found, runs.train_stock(optax.sgd(0.1, 0.9), batches))
