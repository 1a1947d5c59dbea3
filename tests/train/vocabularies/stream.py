"""A model on raw ids, and an oracle: a plain loop that never uses a row twice."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkv
from jaxkv import Vocabulary, to_keys
from tests.sparse.helpers import normal
from tests.tables.mesh.runs import assert_close

ROWS, WIDTH, BATCH = 41, 3, 12
TABLES = {"users": "user", "items": "item", "bias": "item"}


def vocabularies(rows=ROWS, **options):
    return {"user": Vocabulary(rows, min_count=2), ("item", "history"): Vocabulary(rows, **options)}


def make_params(rows=ROWS, dtype="float32"):
    shapes = {"users": (rows, WIDTH), "items": (rows, WIDTH), "bias": (rows,)}
    return {k: np.zeros(x, dtype) for k, x in shapes.items()} | {"mix": normal(WIDTH, WIDTH)}


def make_batches(count=8):
    rng, batches = np.random.default_rng(0), []
    for _ in range(count):
        items = (rng.integers(90, size=(BATCH, 3)) << 40) + 7
        history = [own[1 : 1 + i % 3] for i, own in enumerate(items.tolist())]
        users = np.array([f"名{k}" for k in rng.integers(25, size=BATCH)])
        keys = to_keys(history, length=2)
        batches.append({"user": users, "item": items[:, 0], "history": keys, "y": normal(BATCH)})
    return batches


def predict(params, batch):
    history = jaxkv.embedding_bag(params["items"], batch["history"])
    hidden = (params["users"][batch["user"]] + history) @ params["mix"]
    return 30 * jnp.sum(hidden * params["items"][batch["item"]], -1) + params["bias"][batch["item"]]


def loss_fn(params, batch):
    return jnp.mean((predict(params, batch) - batch["y"]) ** 2)


def make_trainer(optimizer, devices=1, rows=ROWS, **options):
    options = {
        "vocabularies": vocabularies(rows),
        "devices": jax.local_devices()[:devices],
    } | options
    return jaxkv.Trainer(loss_fn, optimizer, **options)


def numbers(ids):
    return to_keys(ids).view(np.uint64)[..., 0]


def rows_by_key(state):
    listed = {column: state.vocabularies[column].items() for column in ("user", "item")}
    return {
        k: dict(zip(numbers(x).tolist(), rows.tolist(), strict=True))
        for k, (x, rows) in listed.items()
    }


def trained(trainer, state, batches, part=lambda batch: batch):
    """Returns the state, and the keys that had a row after each step."""
    known = []
    for batch in batches:
        state, _ = trainer.step(state, part(batch))
        known.append(rows_by_key(state))
    return state, known


def weights_by_key(params, rows):
    """With the unknown row as the key 0."""
    tables = {k: np.asarray(params[k], np.float32) for k in TABLES}
    own = {
        k: {key: x[row] for key, row in (rows[TABLES[k]] | {0: -1}).items()}
        for k, x in tables.items()
    }
    return own | {"mix": params["mix"]}


@functools.cache
def first_weights(dtype):
    """By table and key."""
    columns = (batch[name] for batch in make_batches(12) for name in ("user", "item", "history"))
    known = np.unique(np.concatenate([numbers(column).ravel() for column in columns]))
    keys, params = jaxkv.Keys(known[:, None].view(np.uint32)), make_params(len(known) + 1, dtype)
    del params["mix"]
    vocabulary, rows, is_new = Vocabulary(len(known) + 1).assign(keys)
    params, _ = vocabulary.reset(None, params, None, keys, rows, is_new)
    return {
        k: dict(zip(known.tolist(), np.asarray(x)[rows], strict=True)) for k, x in params.items()
    }


@functools.partial(jax.jit, static_argnums=0)
def plain_step(optimizer, params, state, batch):
    updates, state = optimizer.update(jaxkv.grad(loss_fn)(params, batch), state, params)
    return optax.apply_updates(params, updates), state


def oracle(optimizer, batches, known, dtype="float32"):
    params, rows, unused = make_params(400, dtype), {"user": {}, "item": {}}, iter(range(399))
    state = optimizer.init(params)
    for batch, present in zip(batches, known, strict=True):
        params = jax.tree.map(np.array, params)
        for column, keys in present.items():
            new = {key: next(unused) for key in keys if key not in rows[column]}
            rows[column] = {key: (rows[column] | new)[key] for key in keys}
            for name in (name for name in TABLES if TABLES[name] == column):
                for key, row in new.items():
                    params[name][row] = first_weights(dtype)[name][key]
        owners = {"user": "user", "item": "item", "history": "item"}
        found = {
            name: np.vectorize(lambda key, own=rows[owner]: own.get(key, -1), "i")(
                numbers(batch[name]).astype(object)
            )
            for name, owner in owners.items()
        }
        params, state = plain_step(optimizer, params, state, batch | found)
    return weights_by_key(params, rows)


def assert_matches_oracle(params, known, optimizer, batches, dtype="float32"):
    assert known[2]["item"].keys() - known[-1]["item"].keys()  # Some rows have been reused.
    assert_close(weights_by_key(params, known[-1]), oracle(optimizer, batches, known, dtype))
