"""Growing a hashed table, and overlapping saves. Each scenario takes a rank and a directory."""

import fcntl
import os
import shutil
from unittest import mock

import jax.numpy as jnp
import numpy as np

import jaxkv
from jaxkv.checkpoint.storage import _directory, _zarr
from tests.hosts.model import assert_close, failure_of

ROWS = 19
# The save comes with the fifth pending. No later batch lists its rows, and some rows lag.
BATCHES = np.array([[0, 1], [2, 5], [1, 3], [3, 18], [2, 7], [1, 4], [0, 0], [5, 6]])
SAVED = 5
SIZE = 20_000  # Enough for each worker to write a piece.


def loss_fn(table, ids):
    """Of each id's copies, so that all have the gradient that its one row would."""
    copies = table[ids[:, None] + jnp.arange(0, len(table), ROWS)[None]]
    return jnp.sum((copies - 1) ** 2) / len(ids)


def trainer_for(store=None, **options):
    inner = jaxkv.sgd(0.1, momentum=0.9, weight_decay=0.1, sparse_mode="catch_up")
    return jaxkv.Trainer(loss_fn, jaxkv.accumulate(inner, 2), store, **options)


def trained(trainer, state, batches):
    for batch in batches:
        state, _ = trainer.step(state, np.tile(batch, 2))
    return state


def saved_halfway(trainer, path):
    """Returns the table that the run ends with."""
    table = np.arange(2.0 * ROWS, dtype="f").reshape(ROWS, 2) / ROWS
    state = trained(trainer, trainer.init(table), BATCHES[:SAVED])
    jaxkv.save(path, state)
    return trainer.params(trained(trainer, state, BATCHES[SAVED:]))


def resumed(trainer, path, copies):
    like = trainer.init(np.zeros((copies * ROWS, 2), "f"))
    state = jaxkv.restore(path, like, grow=copies > 1 and "repeat")
    return trainer.params(trained(trainer, state, BATCHES[SAVED:]))


def assert_repeats(grown, table, copies):
    assert_close(np.asarray(grown), np.tile(table, (copies, 1)))


def grown_on_hosts(rank, directory):
    trainer = trainer_for("dist_sync", shard=True)
    return saved_halfway(trainer, directory / "half"), resumed(trainer, directory / "half", 3)


def grown_on_servers(rank, directory):
    found = []
    for servers in (1, 2):
        store, path = jaxkv.create("dist_async", num_servers=servers), directory / str(servers)
        trainer = trainer_for(store)
        found.append((saved_halfway(trainer, path), resumed(trainer, path, 3)))
    return found


def store_at(step):
    return jaxkv.create("dist_sync").init("w", np.full(SIZE, step, np.float32))


def interfering(module, name, is_active, action):
    """Runs `action`, as a host outside the job would, before the first call of a function."""
    call, pending = getattr(module, name), [action] * is_active

    def wrapper(*args):
        while pending:
            pending.pop()()
        return call(*args)

    return mock.patch.object(module, name, wrapper)


@mock.patch.object(fcntl, "flock", lambda *_: None)
def overlaps(rank, directory):
    kv, found = store_at(1), {}
    outsider = jaxkv.create("local").init("w", np.full(SIZE, 2, np.float32))

    def step_at(path):
        return np.unique(jaxkv.restore(path, kv).pull("w")).tolist()

    def delete_unfinished():
        for draft in path.glob("*.draft"):
            draft.unlink()
            shutil.rmtree(draft.with_suffix(""), ignore_errors=True)

    def overtake():
        jaxkv.save(path, outsider)

    for module, name in (_directory, "check_shared"), (_zarr.Writer, "write"):
        path = directory / name
        for start in "first", "again":
            with interfering(module, name, rank == 1, overtake):
                ending = failure_of(jaxkv.save, path, kv)
            found[name, start] = ending, step_at(path), len(os.listdir(path))
            kv.barrier()  # Or the next save's files could be counted.
    with interfering(_zarr.Writer, "write", rank == 1, delete_unfinished):
        deleted = failure_of(jaxkv.save, path, kv), step_at(path)
    jaxkv.save(path, kv)
    with interfering(_zarr.Arrays, "read", rank == 1, overtake):
        return found, deleted, step_at(path)
