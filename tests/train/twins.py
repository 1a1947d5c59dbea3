"""A model that needs its lookups rewritten, and its twin written by hand."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from tests.sparse.helpers import normal
from tests.tables.mesh.runs import assert_close, on_one_device

FIELDS, ROWS, WIDTH = 3, 50, 4
BATCHES = list(np.random.default_rng(0).integers(0, ROWS, (4, 12, FIELDS), np.int32))


def unit(rows):
    return rows / jnp.linalg.norm(rows, axis=-1, keepdims=True)


def make_params():
    return {"stack": normal(FIELDS, ROWS, WIDTH), "items": normal(ROWS - 1, WIDTH, seed=1)}


def predict(params, ids):
    fields = jax.vmap(lambda table, own: unit(table)[own], (0, 1))(params["stack"], ids)
    items = jnp.concatenate([jnp.zeros((1, WIDTH)), 2 * params["items"]])[ids[:, 0]]
    return jnp.sum(fields.sum(0) * items, -1)


def predict_by_hand(params, ids):
    fields = unit(params["stack"][ids + ROWS * np.arange(FIELDS)[None]])
    return jnp.sum(fields.sum(1) * 2 * jaxkv.lookup(params["items"], ids[:, 0] - 1), -1)


def loss_of(predict):
    return lambda params, ids: jnp.mean((predict(params, ids) - 1) ** 2)


def flat(params):
    return params | {"stack": params["stack"].reshape(-1, WIDTH)}


def assert_trained_as_by_hand(optimizer, params, scores):
    expected = on_one_device(optimizer, flat(make_params()), BATCHES, loss_of(predict_by_hand))
    assert_close(flat(params), expected)
    assert_close(scores, predict_by_hand(expected, BATCHES[0]))


def by_rows():
    """It keeps three kinds of number for each row, which `init` makes for each field."""
    return jaxkv.accumulate(jaxkv.rowwise_adam(0.05), 2)


def trained(trainer, part=lambda batch: batch, checkpoint=None):
    state, _ = trainer.fit(trainer.init(make_params()), map(part, BATCHES[:2]), progress=False)
    state, _ = trainer.step(state, part(BATCHES[2]))
    if checkpoint:
        jaxkv.save(checkpoint, state)
        state = jaxkv.restore(checkpoint, trainer.template(make_params()))
    state, _ = trainer.step(state, part(BATCHES[3]))
    return trainer.params(state), trainer.apply(predict, state, part(BATCHES[0]))
