"""What the workers of a `"dist_async"` job do. Each function takes a rank and a directory."""

import fcntl
import functools
import os
import resource
import signal
import sys
import time
import warnings
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkv
from jaxkv.distributed.reducers import HostRows, Message
from jaxkv.store import settings_of
from jaxkv.store.servers import RemoteTable, _cluster
from tests.hosts import model
from tests.hosts.model import failure_of
from tests.hosts.scenarios.sync import sockets  # noqa: F401
from tests.tables import conformance
from tests.train import twins


def store(servers=2, **options):
    return jaxkv.create("dist_async", num_servers=servers, **options)


def trainer_for(optimizer, servers=2, loss_fn=model.loss_fn, **options):
    return jaxkv.Trainer(loss_fn, optimizer, store(servers), **options)


def number_of(kv):
    return kv._records["w"].optimizer_state.number


def rows(ids, shape):
    return jaxkv.RowSparse(ids, np.ones((len(ids), *shape[1:]), np.float32), shape)


def add(key, merged, stored):
    return stored + merged


def calls_on(kv):
    """Every call of a store, with what each gives."""
    table = np.arange(10, dtype=np.float32).reshape(5, 2)
    kv = kv.init([3, 1, 2], [table, np.float32(2), jnp.ones(1, jnp.bfloat16)])
    kv, replaced = kv.pushpull(3, [rows([4, 1, 4], (5, 2)), table])
    kv, added = kv.set_updater(add).pushpull(1, 0.5)
    kv = kv.set_optimizer(optax.inject_hyperparams(jaxkv.adagrad, hyperparam_dtype="f")(0.5))
    kv = kv.push([3, 2], [rows([2, 2, -1, 0], (5, 2)), np.ones(1, "f")]).set_learning_rate(0.1)

    def step(kv, ids):
        kv = kv.push(3, kv.row_sparse_pull(3, ids))
        return kv, kv.pull(3)

    kv, seen = jax.lax.scan(step, kv, jnp.array([[0, 3, 0], [1, 4, 3]]))
    kv = kv.set_gradient_compression("2bit", 0.5, num_devices=2).set_optimizer(jaxkv.sgld(0.01))
    kv = kv.push(3, [table / 20, -table / 9]).push(3, table / 20)
    kv, shared = kv.broadcast(7, np.arange(3))
    some = kv.barrier().row_sparse_pull(3, [4, -1, 1, 4])
    narrow = kv.pull(2, out=jnp.zeros(1))
    return kv, [replaced, added, seen, shared, some.indices, some.values, narrow, kv.pull([3, 1])]


def store_calls(rank, directory):
    kv, found = calls_on(store())
    jaxkv.save(directory / "store", kv)
    before = kv.pull(3)
    kv = jaxkv.restore(directory / "store", kv.push(3, rows([0], (5, 2))))
    return found, before, kv.pull(3)


def lazy_training(rank, directory):
    trainer, batches = trainer_for(model.lazy_optimizer()), model.make_batches()
    state, history = trainer.fit(trainer.init(model.make_params()), batches, progress=False)
    state, metrics = trainer.step(state, batches[0] | {"target": batches[0]["target"] * np.nan})
    outputs = trainer.apply(model.predict, state, batches[0])
    return trainer.params(state), history["loss"], outputs, metrics["skipped"]


def rewritten(rank, directory):
    trainer = trainer_for(twins.by_rows(), loss_fn=twins.loss_of(twins.predict))
    return twins.trained(trainer, checkpoint=directory / "stack")


def order_of_exchanges(rank, directory):
    trainer, batches = trainer_for(jaxkv.sgd(0.05)), model.make_batches()[:4]
    state, log = trainer.init(model.make_params()), []

    def logged(name, method):
        return lambda table, what, step: (log.append((name, step)), method(table, what, step))[1]

    start_pull, send = (
        logged("start_pull", RemoteTable.start_pull),
        logged("push", RemoteTable.send),
    )
    with mock.patch.multiple(RemoteTable, start_pull=start_pull, send=send):
        trainer.fit(state, batches, progress=False)
    return log


def on_given_cluster(rank, directory):
    kv = store().set_updater(add).init("w", np.zeros(2, "f")).push("w", np.ones(2, "f"))
    joined = _cluster.load().get_runtime_context().gcs_address
    return kv.barrier().pull("w"), joined, os.environ["RAY_ADDRESS"]


def moving_between_servers(rank, directory):
    first, second = trainer_for(model.with_momentum(), 2), trainer_for(model.with_momentum(), 1)
    batches, path = model.make_batches(), directory / "trainer"
    first.fit(first.init(model.make_params()), batches[:3], checkpoint=path, progress=False)
    state = jaxkv.restore(path, second.init(model.draw_params))
    grown = jaxkv.restore(path, first.init(model.make_params(7, 14)), grow="append")
    return second.params(second.fit(state, batches[3:], progress=False)[0]), first.params(grown)


def hard_loss(params, ids):
    """Looks up inside a loop, and at ids that the weights decide."""
    rows = jax.lax.map(lambda some: params["users"][some], ids)
    return jnp.sum(params["items"][jnp.argmax(rows, -1)] ** 2 * rows) + params["offset"]


HARD_BATCHES = np.random.default_rng(0).integers(0, 11, (3, 2, 5))


def unforeseen_rows(rank, directory):
    trainer = trainer_for(jaxkv.sgd(0.05), loss_fn=hard_loss)
    return model.trained(trainer, model.make_params(), HARD_BATCHES)


def other_trainer_calls(rank, directory):
    optimizer = optax.inject_hyperparams(jaxkv.sgd)(learning_rate=0.1, momentum=0.5)
    trainer = trainer_for(optimizer, loss_fn=lambda table, ids: table[ids].sum())
    state, _ = trainer.step(trainer.init(np.zeros(3, "f")), np.array([1]))
    state = trainer.apply_gradients(trainer.set_learning_rate(state, 0.01), rows([1], (3,)))
    stepped = trainer.params(state)
    return stepped, trainer.params(trainer.set_params(state, np.arange(3.0)))


def class_in_the_script(rank, directory):
    class Model(eqx.Module):
        table: jax.Array
        activation: object

    trainer = trainer_for(jaxkv.sgd(1.0), loss_fn=lambda m, ids: m.activation(m.table[ids]).sum())
    state = trainer.init(lambda: Model(jnp.arange(4.0), jnp.square))
    return trainer.params(trainer.step(state, np.array([1, 2]))[0]).table


def large_table(rank, directory):
    trainer = trainer_for(jaxkv.sgd(1.0), loss_fn=lambda table, ids: table[ids].sum())
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    state = trainer.init(lambda: jnp.ones((2**21, 64)))
    state, _ = trainer.fit(state, [np.array([2**21 - 1, 6])] * 2, progress=False)
    read = trainer.apply(lambda table, ids: table[ids][:, 0], state, np.array([5, 6, 2**21 - 1]))
    return read, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024


def refusals(rank, directory):
    kv = store(optimizer=jaxkv.sgd(1.0)).init("w", np.zeros((4, 2), "f"))
    link, number = settings_of(kv).servers, number_of(kv)
    ids, counts = np.array([2], np.int32), np.ones(1, np.int32)

    def send(parts):
        return failure_of(link.call_all, "a push", "push", rank, {number: (parts, (0, 0))})

    rules = {True: jaxkv.sgd(1.0), False: jaxkv.sgd(0.5)}
    by_size = jaxkv.partition(rules, lambda tree: jax.tree.map(lambda x: x.size > 6, tree))
    (directory / "locked").mkdir()
    fcntl.flock(os.open(directory / "locked", os.O_RDONLY), fcntl.LOCK_EX)  # As in a frozen save.
    clipping = optax.chain(jaxkv.clip_by_global_norm(1.0), jaxkv.sgd(1.0))
    return {
        "shape": failure_of(kv.push, "w", np.ones(3, "f")),
        "raw shape": send([Message((2, 2), np.ones((3, 2), "f"))]),
        "raw id": send([Message((2, 2), rows=HostRows(ids, counts, np.ones((1, 2), "f"), (2, 2)))]),
        "raw text": send(["rows"]),
        "size": failure_of(kv.set_optimizer, by_size),
        "lock": failure_of(jaxkv.save, directory / "locked", store(timeout=1)),
        "norm": failure_of(kv.set_optimizer, clipping),
        "accumulate": failure_of(kv.set_optimizer, jaxkv.accumulate(clipping, 2)),
        "stock": failure_of(
            store(optimizer=optax.adam(1)).init(0, ids * 1.0).push, 0, rows([0], (1,))
        ),
        "after": kv.pushpull("w", np.ones((4, 2), "f"))[1],
    }


def conforming(rank, directory):
    def make(servers, optimizer, params):
        return trainer_for(optimizer, servers).init(params).table

    return {
        (servers, name): failure_of(check, functools.partial(make, servers), directory)
        for servers in (1, 2)
        for name, check in conformance.CHECKS.items()
    }


ACCUMULATING = jaxkv.accumulate(jaxkv.adam(0.05), 4)


def accumulating(rank, directory):
    """The save comes with three gradients pending, of which each server has its own rows."""
    trainer, batches, path = trainer_for(ACCUMULATING), model.make_batches(8), directory / "pending"
    with warnings.catch_warnings(record=True) as told:
        trainer.fit(trainer.init(model.make_params()), batches[:3], checkpoint=path, progress=False)
    state = jaxkv.restore(path, trainer.init(model.make_params(1)))
    return trainer.params(trainer.fit(state, batches[3:], progress=False)[0]), str(told[0].message)


def compressed_gradients(kv, kind):
    kv = kv.set_gradient_compression(kind, 0.5)
    trainer = jaxkv.Trainer(None, jaxkv.sgd(1.0), kv, devices=jax.devices()[:1])
    state = trainer.init(np.zeros((5, 7), "f"))
    for grad in np.random.default_rng(0).normal(size=(4, 5, 7)).astype("f"):
        state = trainer.apply_gradients(state, grad, batch_size=4)
    return trainer.params(state)


def compressing(rank, directory):
    return [compressed_gradients(store(), kind) for kind in ("2bit", "1bit")]


def told_to_shard(rank, directory):
    with warnings.catch_warnings(record=True) as told:
        trainer = jaxkv.Trainer(None, jaxkv.sgd(1.0), store(), shard=True)
    state = trainer.apply_gradients(trainer.init(np.zeros(3, "f")), rows([1], (3,)))
    return [str(warning.message) for warning in told], state.kvstore.pull("params")


def process_of_server_1(kv):
    actor = settings_of(kv).servers.heartbeat.client._servers[1]
    return sys.modules["ray"].get(actor.__ray_call__.remote(lambda _: os.getpid()))


def niceness(rank, directory):
    processes = process_of_server_1(store()), os.getpid()
    return [os.getpriority(os.PRIO_PROCESS, process) for process in processes]


def dead_server(rank, directory):
    kv = store(timeout=5, optimizer=jaxkv.sgd(1.0)).init("w", np.zeros(4, "f"))
    process = process_of_server_1(kv.push("w", np.ones(4, "f")).barrier())
    os.kill(process, signal.SIGSTOP)
    frozen = failure_of(kv.pull, "w")
    os.kill(process, signal.SIGKILL)
    return frozen, failure_of(store, timeout=60)


def concurrent_pushes(rank, directory):
    kv = store(optimizer=jaxkv.sgd(1.0)).init("w", np.full(6, rank, np.float32))
    client, ids = (
        settings_of(kv).servers.heartbeat.client,
        np.random.default_rng(rank).integers(0, 6, (100, 3)),
    )
    for some in ids:
        kv = kv.push("w", rows(some, (6,)))
    ticket = client.identity, -1
    push = rank, {number_of(kv): ([Message((3,), np.ones(3, "f"))], (0, 0))}
    for server in client._servers[:2] * 3:  # As Ray sends a call again after a broken connection.
        sys.modules["ray"].get(server.serve.remote((ticket, "push", push)))
    return ids, kv.barrier().pull("w")


def staleness(rank, directory):
    kv = store(max_staleness=2).set_updater(add).init("counts", np.zeros(2, "f"))
    leads = []
    for _ in range(10):
        time.sleep(0.15 * rank)
        counts = kv.push("counts", np.eye(2, dtype="f")[rank]).pull("counts")
        leads.append(float(counts[rank] - counts[1 - rank]))
    impatient = store(max_staleness=0, timeout=60).init("w", np.zeros(2, "f"))
    impatient.push("w", np.ones(2, "f")).barrier()
    settings_of(impatient).servers.timeout = 1.0
    if rank == 0:
        stalled = failure_of(lambda: impatient.push("w", np.ones(2, "f")).pull("w"))
        (directory / "gave-up").touch()
    _wait_for(directory / "gave-up")
    kv.barrier()
    return leads, stalled if rank == 0 else None


def disagreements(rank, directory):
    kv = store()
    return failure_of(kv.init, "w", np.zeros(2 + rank, "f")), failure_of(kv.init, rank, 1.0)


def uneven_fits(rank, directory):
    """The rest at the end of a `fit` forgives the steps that a worker is behind."""
    trainer = jaxkv.Trainer(
        lambda table, ids: table[ids].sum(), jaxkv.sgd(1.0), store(max_staleness=1)
    )
    state, ids = trainer.init(np.zeros(2, "f")), np.array([rank])
    state, _ = trainer.fit(state, [ids] * (1 if rank else 9), progress=False)
    if rank == 0:
        state, _ = trainer.step(state, ids)
        trainer.params(state)  # Waits for the push. Until it lands, this worker seems to rest.
        (directory / "ahead").touch()
    _wait_for(directory / "ahead")
    if rank == 1:
        state, _ = trainer.step(state, ids)
        (directory / "level").touch()
    _wait_for(directory / "level")
    if rank == 0:
        state, _ = trainer.step(state, ids)
        (directory / "done").touch()
    _wait_for(directory / "done")
    trainer.kvstore.barrier()
    return trainer.params(state)


def comes_back(rank, directory):
    """Rank 0 is frozen for so long that rank 1 makes a key by itself."""
    kv = store(timeout=6).barrier()
    if rank == 0:
        (directory / "frozen").write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)
        return failure_of(kv.init, "w", 0.0)
    kv.init("w", 0.0).push("w", 5.0).pull("w")
    os.kill(int((directory / "frozen").read_text()), signal.SIGCONT)
    _wait_for(directory / "comes_back-0.pickle")
    return kv.pull("w")


def _wait_for(path):
    while not path.exists():
        time.sleep(0.05)


def _momentum(path=None):
    kv = store(optimizer=jaxkv.sgd(0.1, momentum=0.9)).init("w", np.zeros(3, "f"))
    kv = kv if path is None else jaxkv.restore(path, kv)
    for _ in range(3):
        kv = kv.push("w", np.ones(3, "f"))
    return kv.barrier()


def momentum(rank, directory):
    jaxkv.save(directory / "momentum", _momentum())


def momentum_resumed(rank, directory):
    return _momentum(directory / "momentum").pull("w")


def owned_checkpoints(rank, directory):
    """A run goes on with an edited rate. Then an earlier state of it is given the same path."""
    params, batches, path = np.zeros(2, "f"), [np.array([rank])] * (2 + rank), directory / "owned"
    first, edited = (
        trainer_for(optax.inject_hyperparams(jaxkv.sgd)(rate), loss_fn=lambda w, i: -w[i].sum())
        for rate in (1.0, 4.0)
    )
    first.fit(first.init(params), batches, checkpoint=directory / "early", progress=False)
    first.kvstore.barrier()

    def go_on():
        state = jaxkv.restore(directory / "early", edited.template(params))
        state, _ = edited.fit(state, batches, checkpoint=path, progress=False)
        edited.kvstore.barrier()
        return edited.params(state).tolist()

    return go_on(), failure_of(go_on)


def _loses_rank_0(rank, ending, **options):
    kv = store(**options).set_updater(add).init("w", np.zeros(2, "f"))
    if rank == 0:
        return ending(kv.push("w", np.ones(2, "f")))
    for _ in range(5):
        kv = kv.push("w", np.ones(2, "f"))
    return kv.barrier().pull("w")


def one_leaves(rank, directory):
    return _loses_rank_0(rank, lambda kv: None, max_staleness=1)


def one_is_killed(rank, directory):
    die = lambda kv: (kv.pull("w"), os.kill(os.getpid(), signal.SIGKILL))  # noqa: E731
    return _loses_rank_0(rank, die, max_staleness=1)
