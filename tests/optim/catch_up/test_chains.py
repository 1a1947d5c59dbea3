"""What comes before an optimizer that catches up, and scaling its steps, are exact or refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from tests.optim.catch_up import runs

STEPS = 60
BATCHES = runs.draw_batches(STEPS)
ADAM = jaxkv.adam(0.05, sparse_mode="catch_up")
RISING_DECAY = optax.add_decayed_weights(optax.linear_schedule(0.0, 0.1, 5, transition_begin=9))


@pytest.mark.parametrize(
    "earlier",
    [
        jaxkv.lazy(optax.add_decayed_weights(0.1)),
        jaxkv.lazy(RISING_DECAY),
        jaxkv.lazy(optax.trace(0.9)),
        jaxkv.lazy(optax.add_noise(0.1, 0.5, key=0)),
        jaxkv.sgd(1.0, momentum=0.9),
        jaxkv.apply_if_finite(jaxkv.lazy(optax.ema(0.9)), 1),
        optax.chain(jaxkv.lazy(optax.trace(0.9)), jaxkv.lazy(optax.clip(1.0))),
        optax.chain(jaxkv.lazy(optax.trace(0.9)), jaxkv.clip_by_global_norm(1.0)),
        optax.inject_hyperparams(lambda decay: jaxkv.lazy(optax.trace(decay)))(0.9),
    ],
)
@pytest.mark.parametrize(
    "last", [ADAM, jaxkv.accumulate(ADAM, 2), jaxkv.adagrad(0.1, sparse_mode="catch_up")]
)
def test_an_earlier_link_that_moves_absent_rows_is_refused(earlier, last):
    tx = optax.chain(earlier, last)
    with pytest.raises(ValueError, match=r"no exact form for an earlier link.*params\['table'\]"):
        jax.eval_shape(lambda: runs.our_step(tx)(runs.start(tx), runs.part(BATCHES, 0)))


def test_after_a_rule_that_needs_no_catching_up_only_such_a_link_is_refused():
    first = jaxkv.adagrad(0.1, sparse_mode="catch_up")
    halved = optax.chain(first, jaxkv.lazy(optax.scale(0.5)))
    for later in jaxkv.lazy(optax.add_decayed_weights(-0.02)), jaxkv.sgd(1.0, momentum=0.9):
        with pytest.raises(ValueError, match="no exact form for a later link"):
            runs.train_ours(optax.chain(halved, later), BATCHES)
    runs.assert_close(
        runs.train_ours(halved, BATCHES), runs.train_stock(optax.adagrad(0.05), BATCHES)
    )


@pytest.mark.slow
def test_earlier_links_that_leave_absent_rows_alone_are_exact():
    only_dense = {"table": False, "head": True, "offset": True}
    earlier = optax.chain(
        optax.add_decayed_weights(0.1, only_dense), optax.clip(0.1), optax.scale_by_rss()
    )
    found = runs.train_ours(optax.chain(jaxkv.lazy(earlier), ADAM), BATCHES)
    runs.assert_close(found, runs.train_stock(optax.chain(earlier, optax.adam(0.05)), BATCHES))


@pytest.mark.parametrize(
    ("name", "settings"), [("adamw", {"weight_decay": 0.1}), ("rmsprop", {"momentum": 0.9})]
)
def test_update_scale_equals_scaling_dense_updates_by_hand(name, settings):
    ours = functools.partial(getattr(jaxkv, name), 0.02, **settings, sparse_mode="catch_up")
    stock = getattr(optax, name)(0.02, **settings)
    batches = BATCHES | {"scale": np.repeat(np.float32([1, 0.1, 0.5]), STEPS // 3)}

    def our_step(carry, batch):
        params, state = carry
        grads = jaxkv.grad(runs.loss_fn)(jaxkv.current(params, state), batch)
        updates, state = ours(update_scale=batch["scale"]).update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def stock_step(carry, batch):
        params, state = carry
        updates, state = stock.update(jax.grad(runs.loss_fn)(params, batch), state, params)
        return optax.apply_updates(params, optax.tree.scale(batch["scale"], updates)), state

    found = runs.settled(runs.runner(our_step)(runs.start(ours()), batches))
    runs.assert_close(found, runs.runner(stock_step)(runs.start(stock), batches)[0])


def gradient_at(table):
    return jaxkv.grad(lambda table: table[1] ** 2)(table)


@pytest.mark.parametrize(
    "tx",
    [ADAM, optax.chain(jaxkv.lazy(optax.clip(1.0)), ADAM), jaxkv.accumulate(ADAM, 2)],
    ids=["alone", "chain", "accumulate"],
)
def test_a_gradient_at_the_stored_table_is_refused_in_one_function_or_two(tx):
    table = jax.ShapeDtypeStruct((4,), jnp.float32)
    state, update = jax.eval_shape(tx.init, table), jax.jit(tx.update)
    # A trace for the right gradient must not serve the wrong one.
    right = jax.eval_shape(lambda *x: gradient_at(jaxkv.current(*x)), table, state)
    update.trace(right, state, table)

    def doubled(table):
        grad = jax.tree.map(lambda leaf: leaf, jax.jit(gradient_at)(table))
        return (grad + grad * 1.0).coalesce()

    for step in (
        lambda table, state: tx.update(gradient_at(table), state, table),
        lambda table, state: update(jax.jit(gradient_at)(table), state, table),
        lambda table, state: update(doubled(table), state, table),
    ):
        with pytest.raises(TypeError, match=r"Differentiate at `jaxkv\.current"):
            jax.eval_shape(step, table, state)


def test_a_store_takes_a_gradient_at_the_weights_that_it_gave():
    optimizer = jaxkv.sgd(0.25, weight_decay=1.0, sparse_mode="catch_up")
    kv = jaxkv.create(optimizer=optimizer).init("w", jnp.ones(4))

    kv = kv.push("w", gradient_at(kv.pull("w")))

    assert kv.pull("w").tolist() == [0.75, 0.25, 0.75, 0.75]
