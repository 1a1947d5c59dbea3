"""A model with a stack of tables, and its oracle: the same model with a table for each field."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkv
from tests.optim.table import OPTIMIZERS
from tests.tables.mesh.runs import on_one_device

FIELDS, ROWS, WIDTH = 3, 50, 4
IS_STACK = {"stack": True, "head": False}
BATCHES = list(np.random.default_rng(0).integers(0, ROWS, (5, 8, FIELDS), np.int32))

# The other rules go by the leaf, for its noise or its norm, and a stack is one leaf.
_ROW_WISE = ["rowwise_adam", "rowwise_adagrad"]
RULES = _ROW_WISE + sorted(OPTIMIZERS.keys() - {*_ROW_WISE, "lamb", "lars", "sgld"})
WRAPPERS = [
    lambda rule: jaxkv.accumulate(rule(), 2),
    lambda rule: optax.chain(jaxkv.clip_by_global_norm(0.5), rule(max_norm=1.5)),
    lambda _: jaxkv.adamw(0.05, weight_decay=0.2, sparse_mode="catch_up"),
    lambda rule: jaxkv.ema(rule(weight_decay=0.1), 0.5),
    lambda rule: jaxkv.apply_if_finite(rule(), 2),
    lambda rule: rule(sparse_mode="dense", max_norm=1.5),
    lambda _: jaxkv.accumulate(jaxkv.lazy(optax.amsgrad(0.05)), 3),
]


def make_params(row=(WIDTH,), seed=0):
    normal = functools.partial(np.random.default_rng(seed).standard_normal, dtype=np.float32)
    return {"stack": normal((FIELDS, ROWS, *row)), "head": normal(FIELDS * int(np.prod(row)))}


def loss_of_rows(params, rows):
    return jnp.mean((rows.reshape(len(rows), -1) @ params["head"] - 1) ** 2)


def loss_fn(params, ids):
    """It reads a stack and a list of tables alike."""
    rows = [params["stack"][field][ids[:, field]] for field in range(FIELDS)]
    return loss_of_rows(params, jnp.stack(rows, 1))


def drawn(seed):
    """An optimizer and first parameters. Consecutive seeds give each rule and each wrapper."""
    row = [(WIDTH,), (), (2, 3)][np.random.default_rng(seed).choice(3, p=[0.5, 0.25, 0.25])]
    wrap, rule = WRAPPERS[seed % len(WRAPPERS)], OPTIMIZERS[RULES[seed % len(RULES)]]
    return wrap(rule), make_params(row, seed)


def apart(optimizer, params):
    """The weights that separate tables reach, stacked."""
    found = on_one_device(optimizer, params | {"stack": list(params["stack"])}, BATCHES, loss_fn)
    return found | {"stack": np.stack(jax.device_get(found["stack"]))}


@functools.cache
def trained_apart(seed):
    return apart(*drawn(seed))
