"""The note on stock optax's errors appears once, and only where sparse rows may be the cause."""

import jax
import jax.numpy as jnp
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
