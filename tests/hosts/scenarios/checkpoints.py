"""Checkpoints and exports of several processes. Each scenario takes a rank and a directory."""

import fcntl
import os
import shutil
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from jaxkv.io.storage import _directory, _zarr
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


def bytes_moved(owner, method, call):
    """The size of the pieces that pass through a method during a call."""
    with mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method)) as spy:
        return call(), sum(given.args[-1].nbytes for given in spy.call_args_list)


def shared_evenly(rank, directory):
    """The parts of a table's size that this worker writes and reads."""
    table = np.random.default_rng(0).normal(size=(200_001, 13)).astype("f")
    trainer = jaxkv.Trainer(None, jaxkv.sgd(0.1), "dist_sync", shard=True, pack=True)
    state, path = trainer.init(table), directory / "even"
    like = trainer.template(table)
    _, written = bytes_moved(_zarr.Writer, "write", lambda: jaxkv.save(path, state))
    restored, read = bytes_moved(_zarr._ZarrArray, "verified", lambda: jaxkv.restore(path, like))
    np.testing.assert_array_equal(trainer.params(restored), table)
    alone = jaxkv.restore(path, {"params": table * 0}, partial=True)["params"]
    np.testing.assert_array_equal(alone, table)
    trainer.kvstore.barrier()
    if rank == 0:
        max(path.glob("*/*/c.*.0"), key=lambda file: int(file.name.split(".")[1])).unlink()
    trainer.kvstore.barrier()
    return written / table.nbytes, read / table.nbytes, failure_of(jaxkv.restore, path, like)


def any_sharding(rank, directory):
    """Arrays that a user has split, and one that differs between the workers."""
    store, mesh = (
        jaxkv.create("dist_sync"),
        jax.sharding.Mesh(np.reshape(jax.devices(), (2, -1)), ("a", "b")),
    )
    array, specs = (
        np.arange(480.0, dtype="f").reshape(12, 4, 10),
        [("a",), (None, "a"), ("b", "a"), ()],
    )

    def placed(spec):
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    jaxkv.save(directory / "any", [*map(placed, specs), array + rank])
    like = [*map(placed, specs[1:] + specs[:1]), array]
    *found, own = jaxkv.restore(directory / "any", like)
    for shard in (shard for leaf in found for shard in leaf.addressable_shards):
        np.testing.assert_array_equal(shard.data, array[shard.index])
    jaxkv.export(directory / "any.safetensors", found)
    store.barrier()
    return [
        np.array_equal(x, array) for x in [own, *jaxkv.load(directory / "any.safetensors").params()]
    ]


def exported(trainer, path):
    state = trained(trainer, trainer.init(np.ones((ROWS, 2), "f")), BATCHES)
    trainer.export(path, state)
    return jaxkv.load(path).params(), trainer.params(state)


def exported_from_hosts(rank, directory):
    return exported(trainer_for("dist_sync", shard=True), directory / "model")


def exported_from_servers(rank, directory):
    return exported(trainer_for(jaxkv.create("dist_async", num_servers=2)), directory / "model")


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

    for module, name in (_directory.Directory, "check_shared"), (_zarr.Writer, "write"):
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
