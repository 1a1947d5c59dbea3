"""Every Table in this process conforms, and a trainer takes one that it has never heard of."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv.distributed import _chunks, meshes
from jaxkv.distributed.streams import boxes
from jaxkv.tables import WHOLE, LocalTable, Policy, Runtime
from jaxkv.tables.mesh import Layouts, MeshTable, placement
from jaxkv.tables.offload import Folder, Host, OffloadedTable
from tests.hosts import model
from tests.hosts.model import assert_close
from tests.hosts.worker import few_pieces
from tests.tables import conformance, file_table
from tests.tables.file_table import FileTable

pytestmark = pytest.mark.usefixtures("shared_compilations")


def local(_, optimizer, params):
    params = jax.tree.map(jnp.array, params)
    return LocalTable(params, optimizer.init(params), Policy(optimizer))


def on_mesh(shard, pack, _, optimizer, params):
    mesh, policy = meshes.mesh_over(jax.devices()[:3]), Policy(optimizer)
    plan, state_plan = Layouts(mesh, shard, pack).plan(jax.eval_shape(lambda: params), policy)
    params = placement.place_params(params, plan, mesh)
    opt_state = placement.make_opt_state(policy, params, state_plan, mesh, lambda f, *x: f(*x))
    return MeshTable(params, opt_state, policy, mesh)


def in_files(directories, optimizer, params):
    return FileTable(directories.mktemp("table"), optimizer, params)


def offloaded(has_folder, directories, optimizer, params):
    host, policy = (
        Host(Folder(directories.mktemp("table")) if has_folder else None),
        Policy(optimizer),
    )
    arrays = host.first_arrays(jax.eval_shape(lambda: params), params, False, policy)
    table = OffloadedTable(*arrays, host, Runtime(policy, meshes.mesh_over(jax.devices()[:1])))
    return table.planned(conformance.named(conformance.gradients(0)), replan=None, run=None)


THE_TABLE = {"table": True, "w": False, "b": False}
TABLES = {
    "local": local,
    "replicated": functools.partial(on_mesh, False, False),
    "sharded": functools.partial(on_mesh, THE_TABLE, False),
    "packed": functools.partial(on_mesh, False, THE_TABLE),
    "sharded and packed": functools.partial(on_mesh, THE_TABLE, THE_TABLE),
    "files": in_files,
    "offloaded": functools.partial(offloaded, False),
    "offloaded to files": functools.partial(offloaded, True),
}
QUICK = ("replicated", "files")


@pytest.mark.parametrize("check", conformance.CHECKS)
@pytest.mark.parametrize(
    "kind", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in TABLES]
)
def test_it_conforms(kind, check, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(_chunks, "_CHUNK_BYTES", 32)
    monkeypatch.setattr(boxes, "piece_shape", few_pieces)
    conformance.CHECKS[check](functools.partial(TABLES[kind], tmp_path_factory), tmp_path)


def test_a_reset_copies_no_table():
    table = local(None, jaxkv.accumulate(conformance.CATCHING_UP, 2), np.ones((10**6, 8), "f"))
    step = jax.jit(lambda x, ids: x.reset("", ids, jnp.ones((4, 8))), donate_argnums=0)
    assert step.lower(table, np.arange(4)).compile().memory_analysis().temp_size_in_bytes < 10**6


def test_a_reset_is_refused_if_the_state_is_not_kept_by_row():
    table = local(None, optax.flatten(optax.sgd(1.0, 0.9)), conformance.make_params())
    with pytest.raises(ValueError, match="not kept by row"):
        conformance.reset(table, [3], np.ones((1, 2), "f"))


def test_a_trainer_refuses_a_table_with_another_optimizer():
    trainer = jaxkv.Trainer(None, jaxkv.sgd(100.0), None, devices=jax.devices()[:1])
    state = trainer.init(local(None, jaxkv.sgd(1.0), np.ones(3, "f")))
    with pytest.raises(ValueError, match=r"runs sgd\(learning_rate=1.0\), not the trainer's"):
        trainer.apply_gradients(state, np.ones(3, "f"))


def test_a_new_table_of_under_100_lines_trains_and_resumes(tmp_path_factory, tmp_path):
    optimizer, batches = model.lazy_optimizer(), model.make_batches()
    trainer = model.alone(optimizer)
    table, blank = (in_files(tmp_path_factory, optimizer, model.make_params(n)) for n in (0, 1))
    trainer.fit(trainer.init(table), batches[:4], checkpoint=tmp_path / "run", progress=False)
    state = jaxkv.restore(tmp_path / "run", trainer.init(blank))
    state, _ = trainer.fit(state, batches[4:], progress=False)

    expected = model.trained(trainer, model.make_params(), batches)
    assert_close(trainer.params(state), expected)
    assert_close(
        trainer.apply(model.predict, state, batches[0]), model.predict(expected, batches[0])
    )
    assert not any(wanted.get("['users']") is WHOLE for wanted in table.pulls)
    assert len(Path(file_table.__file__).read_text().splitlines()) < 100


def test_rows_that_were_fetched_ahead_are_not_used_after_new_weights(tmp_path_factory):
    optimizer, ids = jaxkv.sgd(0.1), [np.array([step % 3]) for step in range(5)]
    trainer = jaxkv.Trainer(lambda x, i: jnp.sum(x[i] ** 2), optimizer, devices=jax.devices()[:1])
    state = trainer.init(in_files(tmp_path_factory, optimizer, np.float32([1, 2, 3])))

    def restart(state):
        return trainer.set_params(state, np.float32([5, 6, 7])).step

    _, history = trainer.fit(state, ids, evaluate=restart, evaluate_every=1, progress=False)
    assert history["loss"].tolist() == [1, 36, 49, 25, 36]
