"""What the workers of a `"dist_sync"` job do. Each function takes a rank and a directory."""

import functools
import os
import signal
import time
from pathlib import Path

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import jaxkv
from jaxkv.distributed import all_gather, sync_group
from jaxkv.distributed.reducers import WorkerReducer
from tests.distributed.reducers import conformance
from tests.hosts import model
from tests.hosts.model import failure_of
from tests.train import twins
from tests.train.vocabularies import stream

EARLY = jnp.ones(3)  # Scripts make arrays before they make their store.


def trainer_for(optimizer, store="dist_sync", **options):
    return jaxkv.Trainer(model.loss_fn, optimizer, store, **options)


@functools.cache
def sharding_trainer(mode):
    return trainer_for(model.with_momentum(mode), shard=True)


def parts(batches):
    store = jaxkv.create("dist_sync")
    return [model.part(batch, store.rank, store.num_workers) for batch in batches]


def store_calls(rank, directory):
    kv = jaxkv.create("dist_sync")
    kv = kv.init(["w", "big"], [EARLY * (rank + 5), np.zeros((300, 40), np.float32)])
    found = {"who": (kv.rank, kv.num_workers, kv.type), "first": kv.pull("w")}
    kv, found["sum"] = kv.pushpull("w", [EARLY * (rank + 1)] * 2)
    kv, found["large"] = kv.pushpull("big", jnp.full((300, 40), rank + 1.0))
    kv, found["broadcast"] = kv.broadcast("b", jnp.bfloat16(rank + 3))
    kv = kv.set_optimizer(optax.inject_hyperparams(jaxkv.sgd, hyperparam_dtype="f")(1.0))
    ids = np.arange(250 * rank)  # None on rank 0, and on the others too many for a rendezvous.
    kv = kv.push(
        "big",
        jaxkv.RowSparse(ids // rank if rank else ids, np.ones((len(ids), 40), "f"), (300, 40)),
    )
    found["rows"] = kv.barrier().row_sparse_pull("big", [0, 299]).values[:, 0]

    def push(kv, scale):
        return kv.push("w", jaxkv.RowSparse(jnp.array([rank]), scale[None], (3,))), None

    kv = jax.lax.scan(push, kv.set_learning_rate(0.5), jnp.array([2.0, 4.0]))[0]
    return found | {"scanned": kv.pull("w")}


def mapped_push(rank, directory):
    kv = jaxkv.create("dist_sync").init("w", np.zeros(2, np.float32))
    mesh = jax.make_mesh((jax.device_count(),), ("i",))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P(), out_specs=P())
    def push(kv):
        return kv.pushpull("w", jnp.ones(2) * jax.lax.axis_index("i"), axis_name="i")[1]

    return push(jax.device_get(kv))


def compressed_store(rank, directory):
    def fresh():
        kv = jaxkv.create("dist_sync").set_gradient_compression("2bit", 1.0, num_devices=1)
        return kv.init("w", jnp.zeros(2))

    value = jnp.array([0.6, -0.3]) * (rank + 1)
    kv, first = fresh().pushpull("w", value)
    jaxkv.save(directory / "store", kv)
    return first, jaxkv.restore(directory / "store", fresh()).pushpull("w", value)[1]


def replicated(rank, directory):
    trainer = trainer_for(model.lazy_optimizer())
    batches = parts(model.make_batches())
    state, history = trainer.fit(trainer.init(model.make_params(rank)), batches, progress=False)
    return trainer.params(state), history["loss"], trainer.apply(model.predict, state, batches[0])


def rewritten(rank, directory):
    loss_fn, optimizer = twins.loss_of(twins.predict), twins.by_rows()
    trainer = jaxkv.Trainer(loss_fn, optimizer, "dist_sync", shard=True)
    part = lambda batch: np.split(batch, jax.process_count())[rank]  # noqa: E731
    return twins.trained(trainer, part, directory / "stack")


def raw_ids(rank, directory):
    def part(batch):
        return {name: np.split(x, jax.process_count())[rank] for name, x in batch.items()}

    trainer = stream.make_trainer(jaxkv.adam(0.01), kvstore="dist_sync", shard=True)
    batches = stream.make_batches()
    state, known = stream.trained(trainer, trainer.init(stream.make_params()), batches[:4], part)
    jaxkv.save(directory / "raw", state)
    state = jaxkv.restore(directory / "raw", trainer.template(stream.make_params))
    state, later = stream.trained(trainer, state, batches[4:], part)
    return trainer.params(state), known + later


def uneven_ids(rank, directory):
    """Only rank 0's part of a batch shows the kind of id, or has a NaN."""

    def loss(params, batch):
        return params["ids"][batch["id"]].sum() + params["hours"][batch["hour"].astype(int)].sum()

    vocabularies = {"id": jaxkv.Vocabulary(5)}
    trainer = jaxkv.Trainer(loss, jaxkv.sgd(0.0), "dist_sync", vocabularies=vocabularies)
    params = {"ids": np.arange(5, dtype="f"), "hours": np.ones(3, "f")}
    batch = {"id": [None if rank else "a"], "hour": [1.0]}
    state, _ = trainer.step(trainer.init(params), batch)
    return {
        "weights": trainer.params(state)["ids"].tolist(),
        "kind": failure_of(trainer.step, state, batch | {"id": [7]}),
        "nan": failure_of(trainer.step, state, batch | {"hour": [1.0 if rank else np.nan]}),
    }


def grown_vocabulary(rank, directory):
    def trainer_for(rows):
        loss = lambda table, batch: table[batch["id"]].sum()  # noqa: E731
        options = {"shard": True, "vocabularies": {"id": jaxkv.Vocabulary(rows)}}
        return jaxkv.Trainer(loss, jaxkv.sgd(1.0), "dist_sync", **options)

    small, large = trainer_for(4), trainer_for(8)
    state, _ = small.step(small.init(np.arange(1, 5, dtype="f")), {"id": [7]})
    jaxkv.save(directory / "small", state)
    template = large.template(np.zeros(8, "f"))
    return large.params(jaxkv.restore(directory / "small", template, grow=True)).tolist()


def sharded(rank, directory):
    trainer = sharding_trainer("dense")
    batches = parts(model.make_batches())
    state, _ = trainer.fit(trainer.init(model.make_params(rank)), batches[:3], progress=False)
    jaxkv.save(directory / "sharded", state)
    state, _ = trainer.fit(state, batches[3:], progress=False)
    held = sum(len(x.data) for x in state.table.params["users"].stored.addressable_shards)
    grown = jaxkv.restore(
        directory / "sharded", trainer.init(model.make_params(7, 14)), grow="append"
    )
    return trainer.params(state), held, trainer.params(grown)


def catching_up(rank, directory):
    batches = parts(model.make_batches())
    return model.trained(sharding_trainer("catch_up"), model.make_params(), batches)


def made_by_functions(rank, directory):
    trainer = trainer_for(jaxkv.sgd(1.0), shard=True)
    same, different = trainer.init(model.draw_params), trainer.init(lambda: model.draw_params(rank))
    changed = trainer.set_params(same, model.make_params(rank))
    return [trainer.params(state) for state in (same, different, changed)]


def given_gradients(rank, directory):
    trainer = trainer_for(jaxkv.sgd(1.0))
    state = trainer.init({"table": np.zeros(4), "bias": np.zeros(())})
    rows = jaxkv.RowSparse(np.arange(rank + 1), np.ones(rank + 1, "f"), (4,))
    return trainer.params(trainer.apply_gradients(state, {"table": rows, "bias": 1.0}, 2))


def compressed_trainer(rank, directory):
    store = jaxkv.create("dist_sync").set_gradient_compression("2bit", 0.5)
    trainer, batches = trainer_for(jaxkv.sgd(0.01), store), parts(model.make_batches())
    state, _ = trainer.fit(trainer.init(model.make_params()), batches[:3], progress=False)
    jaxkv.save(directory / "compressed", state)
    state = jaxkv.restore(directory / "compressed", trainer.init(model.make_params(1)))
    return trainer.params(trainer.fit(state, batches[3:], progress=False)[0])


def disagreements(rank, directory):
    kv = jaxkv.create("dist_sync").init(["a", "b"], [np.zeros(2, "f")] * 2)
    trainer = trainer_for(jaxkv.sgd(1.0))
    state, one = trainer.init(model.make_params()), np.ones(2, "f")
    batch = {name: column[: 4 + 2 * rank] for name, column in model.make_batches()[0].items()}
    scheduled = optax.sgd(optax.linear_schedule(1.0, 0.0, 5 + rank))
    own_directory = directory / f"of-{rank}" / "checkpoint"
    return {
        "key": failure_of(kv.init, f"k{rank}", one),
        "shape": failure_of(kv.init, "c", np.zeros(2 + rank, "f")),
        "push": failure_of(kv.push, "ab"[rank > 0], one),
        "optimizer": failure_of(kv.set_optimizer(jaxkv.sgd(rank + 1.0)).push, "a", one),
        "schedule": failure_of(kv.set_optimizer(scheduled).push, "a", one),
        "program": failure_of(trainer.apply, lambda params, _: params["offset"] + rank, state, ()),
        "call": failure_of(kv.barrier) if rank else failure_of(kv.push, "a", one),
        "params": failure_of(trainer.init, model.make_params(users=11 + rank)),
        "batch": failure_of(trainer.step, state, batch),
        "scalar": failure_of(trainer.step, state, {"rate": float(rank)}),
        "path": failure_of(jaxkv.save, own_directory, state),
        "saved": own_directory.exists(),
    }


def conforming(rank, directory):
    group = sync_group(None)
    own = np.array_split(np.arange(conformance.PARTIES), group.size)[rank]

    def reduce(compile, compression, values, residuals):
        @compile
        def total(values, residual):
            reducer = WorkerReducer(compression, group=group, signature={})
            sums, residuals = reducer.reduce({"w": values}, {"w": residual})
            return sums["w"].total(), residuals["w"]

        found, left = total([values[i] for i in own], None if residuals is None else residuals[own])
        if left is None:
            return found, None
        return found, np.concatenate(
            [x for (x,) in all_gather(group, "check", {}, [np.array(left)])]
        )

    return {
        (mode, name): failure_of(check, functools.partial(reduce, compile))
        for mode, compile in {"eager": lambda f: f, "compiled": jax.jit}.items()
        for name, check in conformance.CHECKS.items()
    }


def own_timeouts(rank, directory):
    """A store and a trainer keep their timeout when another store is given a shorter one."""
    patient = jaxkv.create("dist_sync", timeout=300)
    trainer = jaxkv.Trainer(None, jaxkv.sgd(1.0), patient)
    kv, state = patient.init("w", np.zeros(1, "f")), trainer.init(np.zeros(1, "f"))
    jaxkv.create("dist_sync", timeout=0.2)
    time.sleep(rank)
    pushed = kv.push("w", np.ones(1, "f")).pull("w")
    time.sleep(rank)
    state = trainer.apply_gradients(state, np.ones(1, "f"))
    jaxkv.create("dist_sync", timeout=300)
    return pushed, trainer.params(state)


def sockets(rank, directory):
    """The addresses that anything in this network listens on."""
    tables = (Path("/proc/net", name).read_text().splitlines()[1:] for name in ("tcp", "tcp6"))
    rows = [line.split() for table in tables for line in table]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A"}


def _troubled(rank, directory, trouble):
    """Trains with checkpoints. In place of its fourth batch, rank 1 meets `trouble`."""
    trainer = sharding_trainer("dense")

    def batches():
        for number, batch in enumerate(parts(model.make_batches())):
            if number == 3 and rank == 1 and trouble() == "stop":
                return
            yield batch

    state = trainer.init(model.make_params())
    options = {"checkpoint": directory / "latest", "checkpoint_every": 3, "progress": False}
    return failure_of(trainer.fit, state, batches(), overwrite=True, **options)


def killed(rank, directory):
    return _troubled(rank, directory, lambda: os.kill(os.getpid(), signal.SIGKILL))


def runs_out(rank, directory):
    return _troubled(rank, directory, lambda: "stop")


def resumed_by_more(rank, directory):
    """One process begins the run. Its batches are then shared by rows, or dealt out whole."""
    loss_fn, params = lambda table, ids: -table[ids].sum(), np.zeros(16, "f")
    batches = np.arange(16).reshape(4, 4)
    options = {"checkpoint": directory / "by more", "resume": True, "progress": False}
    if rank == 0:
        alone = jaxkv.Trainer(loss_fn, jaxkv.sgd(1.0), devices=jax.local_devices()[:1])
        alone.fit(alone.init(params), batches, steps=2, **options)
    trainer = jaxkv.Trainer(loss_fn, jaxkv.sgd(1.0), "dist_sync")
    refusal = failure_of(trainer.fit, trainer.init(params), batches[rank::2], **options)
    state, _ = trainer.fit(trainer.init(params), np.split(batches, 2, axis=1)[rank], **options)
    return refusal, trainer.params(state).tolist()


def interrupted(rank, directory):
    def batches():
        for number, batch in enumerate(parts(model.make_batches())):
            if (number, rank) == (2, 1):
                signal.raise_signal(signal.SIGINT)
            yield batch

    signal.signal(signal.SIGINT, signal.default_int_handler)
    trainer = sharding_trainer("dense")
    state, path = trainer.init(model.make_params()), directory / "interrupted"
    try:
        trainer.fit(state, batches(), progress=False, checkpoint=path)
    except KeyboardInterrupt:
        saved = jaxkv.restore(path, {"step": 0}, partial=True)["step"]
        return trainer.recover(state).step.item(), saved


def resumed(rank, directory):
    trainer = sharding_trainer("dense")
    state = jaxkv.restore(directory / "latest", trainer.init(model.make_params(5)))
    rest = parts(model.make_batches()[int(state.step) :])
    return trainer.params(trainer.fit(state, rest, progress=False)[0])


def _pushes_until(rank, trouble):
    kv = jaxkv.create("dist_sync").init("w", np.zeros(1, "f"))
    kv = kv.push("w", np.ones(1, "f")).barrier()
    jaxkv.create("dist_sync", timeout=4)
    time.sleep(rank)  # A delay within the timeout does no harm.
    kv = kv.push("w", np.ones(1, "f"))
    if rank == 1:
        trouble()
    print(failure_of(kv.push, "w", np.ones(1, "f")))
    kv.barrier()


def stalls(rank, directory):
    _pushes_until(rank, lambda: time.sleep(1000))


def freezes(rank, directory):
    _pushes_until(rank, lambda: os.kill(os.getpid(), signal.SIGSTOP))


def exits(rank, directory):
    _pushes_until(rank, lambda: exit(0))


def initialised_by_hand(rank, directory):
    """Runs first, and joins the runtime as a site's own script would."""
    jax.extend.backend.clear_backends()
    address, size = os.environ.pop("JAXKV_COORDINATOR"), int(os.environ.pop("JAXKV_NUM_WORKERS"))
    jax.distributed.initialize(address, size, rank, cluster_detection_method="deactivate")
    return jaxkv.create("dist_sync").num_workers
