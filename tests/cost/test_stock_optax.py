"""Stock optax works on the leaves that it is given, or its error gets a note with the remedy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv.cost import explaining_stock_optax

TABLE = jnp.ones((5, 2))
ROWS = jaxkv.RowSparse([1], jnp.ones((1, 2)), TABLE.shape)


def notes_on(function, grads=None):
    with pytest.raises((TypeError, ValueError)) as caught, explaining_stock_optax(grads):
        jax.eval_shape(function)
    return [note for note in getattr(caught.value, "__notes__", ()) if "stock optax" in note]


@pytest.mark.parametrize("make", [optax.adam, optax.sgd, optax.clip_by_global_norm])
def test_the_error_alone_gives_the_cause_away(make):
    optimizer = make(0.1)

    assert len(notes_on(lambda: jax.jit(optimizer.update)(ROWS, optimizer.init(TABLE)))) == 1


def test_nested_explanations_add_one_note():
    def update():
        with explaining_stock_optax(ROWS):
            optax.sgd(0.1).update(ROWS, optax.sgd(0.1).init(TABLE))

    assert len(notes_on(update)) == 1


def test_other_errors_get_no_note():
    adam = optax.adam(0.1)

    assert notes_on(lambda: jax.random.key(0) * 2.0) == []
    assert notes_on(lambda: adam.update(TABLE.T, adam.init(TABLE))) == []


PARAMS = {"items": jnp.ones((100, 4)), "positions": jnp.ones((50, 4)), "unused": jnp.ones((4, 2))}
LABELS = {"items": "table", "positions": "rest", "unused": "rest"}


def loss_fn(params, ids):
    return jnp.mean((params["items"][ids] + params["positions"][: len(ids)]) ** 2)


def test_a_stock_optimizer_trains_whatever_kind_of_gradient_its_leaves_get():
    optimizer = jaxkv.partition({"table": jaxkv.sgd(0.1), "rest": optax.adamw(0.1)}, LABELS)
    stock = optax.partition({"table": optax.sgd(0.1), "rest": optax.adamw(0.1)}, LABELS)
    trainer = jaxkv.Trainer(loss_fn, optimizer, devices=jax.devices()[:1])
    state, expected, stock_state = trainer.init(PARAMS), PARAMS, stock.init(PARAMS)

    @jax.jit
    def stock_step(params, state, ids):
        updates, state = stock.update(jax.grad(loss_fn)(params, ids), state, params)
        return optax.apply_updates(params, updates), state

    for ids in np.arange(30), np.arange(20):  # Only the shorter slice counts as a lookup.
        state, _ = trainer.step(state, ids)
        expected, stock_state = stock_step(expected, stock_state, ids)

    chex.assert_trees_all_close(trainer.params(state), expected, rtol=1e-6)


def test_a_large_table_under_a_stock_optimizer_warns():
    optimizer, table = jaxkv.partition({0: optax.sgd(0.1)}, 0), jnp.ones((50_000, 2))
    grad = jaxkv.RowSparse([1], jnp.ones((1, 2)), table.shape)

    with pytest.warns(UserWarning, match="whole of params.*stock optax"):
        jax.jit(optimizer.update).lower(grad, optimizer.init(table))


def test_any_link_that_fails_on_rows_is_given_arrays():
    doubling = optax.stateless(lambda grads, _: jax.tree.map(lambda x: 2 * x, grads))
    optimizer = jaxkv.partition({0: doubling}, 0)

    np.testing.assert_array_equal(optimizer.update(ROWS, optimizer.init(TABLE))[0][1], [2, 2])


def test_a_refusal_of_jaxkvs_own_is_not_tried_again_with_arrays():
    by_size = optax.masked(optax.scale(2.0), lambda table: len(table) > 2)
    optimizer = jaxkv.partition({0: jaxkv.lazy(by_size)}, 0)

    with pytest.raises(ValueError, match="number of rows"):
        optimizer.update(ROWS, optimizer.init(TABLE))


def by_name(params):
    return jax.tree.map_with_path(lambda path, _: LABELS[path[0].key], params)


def all_matrices(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


SGD = jaxkv.sgd(0.1)


@pytest.mark.parametrize(
    ("optimizer", "remedy"),
    [
        (optax.multi_transform({"table": SGD, "rest": SGD}, by_name), "jaxkv.partition"),
        (jaxkv.partition({0: optax.chain(optax.clip_by_global_norm(1), SGD)}, 0), "jaxkv.clip"),
        (optax.chain(SGD, optax.ema(0.9)), "jaxkv.ema"),
        (optax.chain(optax.masked(SGD, all_matrices)), "jaxkv.partition"),
    ],
)
def test_an_error_names_the_call_to_use(optimizer, remedy):
    def update(params, ids):
        return optimizer.update(jaxkv.grad(loss_fn)(params, ids), optimizer.init(params), params)

    trainer, ids = jaxkv.Trainer(loss_fn, optimizer), np.arange(4)
    with pytest.raises((TypeError, ValueError), match=remedy):
        jaxkv.jit(update)(PARAMS, ids)
    with pytest.raises((TypeError, ValueError), match=remedy):
        trainer.step(trainer.init(PARAMS), ids)
