"""An offloaded run has a plain run's weights, and moves only a batch's rows."""

import gc
import pickle
import resource
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv.tables._pulled_rows import PulledTable
from jaxkv.tables.offload import OffloadedTable
from jaxkv.train.step import CachedProgram
from tests.hosts import jobs
from tests.tables.mesh import runs
from tests.tables.mesh.runs import assert_close, hard_batches, make_params
from tests.train import twins

ADAM, slow = jaxkv.adam(0.05), pytest.mark.slow
DEVICE = jax.devices()[1]  # The first one stands for the host.


@pytest.fixture(params=["memory", "files"])
def offload(request, tmp_path):
    return True if request.param == "memory" else tmp_path / "tables"


def make_trainer(optimizer, offload, loss=runs.loss_fn, devices=(DEVICE,), **options):
    return jaxkv.Trainer(loss, optimizer, devices=devices, offload=offload, **options)


def fitted(trainer, params, batches):
    return trainer.fit(trainer.init(params), batches, progress=False)[0]


def clipped(optimizer):
    return optax.chain(jaxkv.clip_by_global_norm(0.5), optimizer)


OPTIMIZERS = {
    "clipped": clipped(runs.for_each({"table": jaxkv.rowwise_adam(0.05)})),
    "catching up": clipped(jaxkv.sgd(0.05, momentum=0.9, weight_decay=0.1, sparse_mode="catch_up")),
    "accumulating": jaxkv.apply_if_finite(jaxkv.accumulate(clipped(jaxkv.lamb(0.05)), 2), 3),
    "dense mode": jaxkv.adam(0.05, sparse_mode="dense"),
    "averaging": jaxkv.ema(jaxkv.lazy(optax.yogi(0.05)), 0.5),
    "noisy": jaxkv.sgld(0.01),
}


@pytest.mark.parametrize(
    "name", ["clipped", *(pytest.param(x, marks=slow) for x in [*OPTIMIZERS][1:])]
)
def test_fit_gives_a_plain_loops_weights(name, offload, monkeypatch):
    monkeypatch.setattr(jaxkv.optim.wrappers._accumulate, "_LEAST_ROUND", 1)
    params, batches = make_params(["table"]), hard_batches()
    trainer = make_trainer(OPTIMIZERS[name], offload)

    state = fitted(trainer, params, batches)

    expected = runs.on_one_device(OPTIMIZERS[name], params, batches)
    assert_close(trainer.params(state), expected)
    assert_close(trainer.apply(runs.loss_fn, state, batches[0]), runs.loss_fn(expected, batches[0]))


@slow
def test_a_rewritten_stack_trains_as_its_twin(offload):
    trainer = make_trainer(ADAM, offload, twins.loss_of(twins.predict), jax.devices())

    twins.assert_trained_as_by_hand(ADAM, *twins.trained(trainer))


def test_rows_that_the_weights_choose_are_fetched_when_they_are_read(offload):
    def loss(params, batch):
        chosen = 7 * jnp.argmax(params["table"][batch["ids"]], axis=1) + batch["ids"] // 2
        return runs.loss_fn(params, batch | {"ids": chosen})

    trainer, params, batches = (
        make_trainer(ADAM, offload, loss),
        make_params(["table"]),
        hard_batches(),
    )

    assert_close(
        trainer.params(fitted(trainer, params, batches)),
        runs.on_one_device(ADAM, params, batches, loss),
    )


def test_only_a_batchs_distinct_rows_reach_the_device(monkeypatch):
    batches = [runs.batch_of(np.arange(4000) % 50 + start) for start in (0, 10, 20)]
    trainer = make_trainer(clipped(ADAM), True)
    state = fitted(trainer, make_params(["table"], width=64), batches)
    sent, put = [], jax.device_put

    def noting(tree, place):
        if DEVICE in place.device_set:
            sent.extend(x.nbytes for x in jax.tree.leaves(tree) if x.dtype == np.float32)
        return put(tree, place)

    monkeypatch.setattr(jax, "device_put", noting)
    state, _ = trainer.fit(state, batches, progress=False)

    assert 3 * 50 * 64 * 4 <= sum(sent) < 3 * 70 * 65 * 4
    params, opt_state = state.table.arrays()
    homes = jax.tree.map(lambda x: x.devices(), (params, opt_state[1].slots["mu"]))
    assert homes == ({"dense": {DEVICE}, "table": {jax.devices()[0]}},) * 2


@slow
def test_the_next_rows_in_files_are_fetched_early(tmp_path, monkeypatch):
    order, call, pull = [], CachedProgram.__call__, OffloadedTable.start_pull

    def noting(program, table, *rest):
        if isinstance(table, PulledTable) and not table.is_listening:
            order.append("step")
        return call(program, table, *rest)

    monkeypatch.setattr(CachedProgram, "__call__", noting)
    monkeypatch.setattr(
        OffloadedTable, "start_pull", lambda x, *y: order.append(y[1]) or pull(x, *y)
    )
    batches = [runs.batch_of(np.arange(4000) % 50 + start) for start in (0, 10, 20)]

    fitted(make_trainer(ADAM, tmp_path), make_params(["table"]), batches)

    assert order == [1, "step", 2, 3, "step", 3, "step"]


@pytest.mark.parametrize("cache", [None, 300])
def test_kernels_step_the_rows(offload, cache, monkeypatch):
    monkeypatch.setenv("JAXKV_KERNELS", "1")
    trainer = make_trainer(ADAM, offload, cache=cache)

    report = jaxkv.explain_kernels(trainer, trainer.init(LARGE), runs.batch_of([1, 2]))

    assert report.native and "stepping rows" in dict(report.paths)


def test_tables_in_files_are_stepped_in_memory(tmp_path, monkeypatch):
    trainer, params = make_trainer(clipped(ADAM), tmp_path), LARGE
    state, batches = trainer.init(params), hard_batches()[:2]
    monkeypatch.delattr(jaxkv.tables.offload._files, "_call")

    state, _ = trainer.fit(state, batches, progress=False)

    assert_close(trainer.params(state), runs.on_one_device(clipped(ADAM), params, batches))


def test_a_function_makes_the_same_weights_and_state_in_chunks(offload, monkeypatch):
    def make():
        table = jax.random.normal(jax.random.key(0), (40_000, 3), jnp.bfloat16)
        return {"table": table, "dense": jnp.ones(3)}

    monkeypatch.setattr(jaxkv.distributed._chunks, "_CHUNK_BYTES", 100_000)
    trainer, optimizer = make_trainer(jaxkv.adagrad(0.1), offload), jaxkv.adagrad(0.1)

    state = trainer.init(make)

    found = jax.tree.map(np.asarray, state.table.arrays())
    assert jax.tree.all(jax.tree.map(np.array_equal, found, (make(), optimizer.init(make()))))


def test_a_restored_state_is_independent_and_takes_new_settings(offload, tmp_path):
    optimizer, params, batches = (
        optax.inject_hyperparams(jaxkv.sgd)(0.1),
        make_params(["table"]),
        hard_batches(),
    )
    trainer = make_trainer(optimizer, offload)
    state = fitted(trainer, params, batches[:1])
    jaxkv.save(tmp_path / "run", state)

    other = trainer.set_params(jaxkv.restore(tmp_path / "run", state), params)
    other, _ = trainer.step(trainer.set_learning_rate(other, 0.5), batches[1])

    assert_close(trainer.params(state), runs.on_one_device(jaxkv.sgd(0.1), params, batches[:1]))
    assert_close(trainer.params(other), runs.on_one_device(jaxkv.sgd(0.5), params, batches[1:2]))


LARGE = {"table": np.ones((50_000, 3), "f"), "dense": np.ones(3, "f")}


def test_a_whole_table_is_moved_only_with_a_warning(tmp_path):
    trainer = make_trainer(jaxkv.adam(0.1, sparse_mode="dense"), tmp_path)
    state = trainer.init(LARGE)

    with pytest.warns(UserWarning, match=r"All of the offloaded params\['table'\]"):
        trainer.apply(lambda params, _: params["table"].sum(), state, None)
    with pytest.warns(UserWarning, match="read whole from its file"):
        trainer.step(state, runs.batch_of([1, 2]))


@pytest.mark.slow
def test_a_folder_serves_one_run_at_a_time_and_is_left_clean(tmp_path):
    (tmp_path / "mine.rows").touch()
    (tmp_path / f"jaxkv-offload-{'0' * 16}.rows").touch()
    state, second = make_trainer(ADAM, tmp_path).init(LARGE), make_trainer(ADAM, tmp_path)

    with pytest.raises(FileExistsError, match="Another run is using"):
        second.init(LARGE)
    with pytest.raises(TypeError, match=r"jaxkv\.save"):
        pickle.dumps(state)
    assert len(list(tmp_path.glob("jaxkv-*.rows"))) == 3

    del state
    second.init(LARGE)
    gc.collect()
    assert [path.name for path in tmp_path.glob("*.rows")] == ["mine.rows"]


def test_a_full_disk_is_an_error_that_leaves_no_file(tmp_path):
    trainer, limits = make_trainer(ADAM, tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    trainer.init(LARGE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(OSError, match="no space for another array"):
            trainer.init(LARGE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    gc.collect()
    assert not list(tmp_path.glob("*.rows"))


@pytest.mark.parametrize(
    "options", [{"shard": True}, {"kvstore": "dist_async"}, {"pack": True}], ids=str
)
def test_other_placements_are_refused(options):
    with pytest.raises(jaxkv.KVStoreError, match="leave out"):
        make_trainer(ADAM, True, **options)


def test_a_step_that_cannot_be_traced_leaves_the_state():
    trainer = make_trainer(optax.adam(0.1), True)
    state = trainer.init(make_params(["table"]))

    with pytest.raises((TypeError, ValueError), match="stock optax"):
        trainer.step(state, runs.batch_of([1]))

    assert_close(trainer.params(state), make_params(["table"]))


FOUR_GIGABYTES = """
import re, sys, threading, time
import jax, numpy as np, jaxkv

def watch():
    while True:
        peaks.append(int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]))
        time.sleep(0.005)

peaks, rows, folder = [], 5_300_000, sys.argv[1]
threading.Thread(target=watch, daemon=True).start()
loss = lambda table, ids: (table[ids] ** 2).sum()
make = lambda: jax.random.normal(jax.random.key(0), (rows, 64))
trainer = jaxkv.Trainer(loss, jaxkv.adam(0.1), offload=f"{folder}/tables")
batches = np.random.default_rng(0).integers(rows, size=(5, 4096))
state, _ = trainer.fit(trainer.init(make), batches, progress=False, checkpoint=f"{folder}/run")
before = trainer.apply(loss, state, batches[0])
del state
state = jaxkv.restore(f"{folder}/run", trainer.template(make))
assert trainer.apply(loss, state, batches[0]) == before
print(max(peaks) / 2**20)
"""


@slow
def test_four_gigabytes_train_and_save_in_under_one(tmp_path):
    command = [sys.executable, "-c", FOUR_GIGABYTES, tmp_path]
    env = jobs.environment(JAX_DISABLE_MOST_OPTIMIZATIONS="0")
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    finally:
        shutil.rmtree(tmp_path)

    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 1e9 / 2**30


@slow
def test_accumulating_reads_no_whole_file(tmp_path):
    optimizer = jaxkv.accumulate(jaxkv.sgd(1.0), 2)
    trainer = jaxkv.Trainer(lambda table, ids: table[ids].sum(), optimizer, offload=tmp_path)

    # Reading so large a table whole would warn.
    state, _ = trainer.fit(trainer.init(np.zeros((2**17, 8))), np.int32([[0], [1]]), progress=False)

    assert trainer.params(state)[:3, 0].tolist() == [-0.5, -0.5, 0]


@slow
@pytest.mark.parametrize("cache", [None, 8])
def test_bags_are_pooled_as_in_a_plain_run(cache):
    def loss(table, batch):
        ids, weights = batch["ids"], batch["weights"]
        ragged = jaxkv.embedding_bag(table, ids.ravel(), weights.ravel(), offsets=batch["offsets"])
        clipped = table.at[ids].get(mode="clip", wrap_negative_indices=False).sum(axis=1)
        return jnp.sum((ragged - clipped + 1) ** 2)

    rng, table = np.random.default_rng(0), make_params(["table"])["table"]
    ids = rng.integers(-2, 30, size=(4, 3, 5), dtype=np.int32)
    rest = {"weights": rng.random((3, 5), np.float32), "offsets": np.int32([0, 2, 2, 13])}
    batches, trainer = (
        [{"ids": own, **rest} for own in ids],
        make_trainer(ADAM, True, loss, cache=cache),
    )

    state = fitted(trainer, table, batches)

    assert_close(trainer.params(state), runs.on_one_device(ADAM, table, batches, loss))
