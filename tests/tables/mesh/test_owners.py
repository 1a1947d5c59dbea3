"""Owners who each step their own rows give one device's weights, whatever the batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv.compat import mxnet
from jaxkv.tables import RowLayout
from jaxkv.tables.mesh import _routes
from jaxkv.train.step._room import RoomFinder
from tests.optim.table import OPTIMIZERS
from tests.tables.mesh import runs
from tests.tables.mesh.runs import BATCH, ROWS, assert_close, make_params, make_trainer, trained

SHARDED, PACKED = {"shard": True}, {"devices": 1, "pack": True}
BOTH = {"shard": True, "pack": True}


def clipped(optimizer):
    return optax.chain(jaxkv.clip_by_global_norm(0.5), optimizer)


# Each table of a model has an optimizer of its own, so that one compilation tries several.
MODELS = {
    "totals": lambda: {
        "lamb": jaxkv.lamb(0.02),
        "entry": jaxkv.sgd(0.1, weight_decay=0.01, decay_per="entry"),
        "noise": jaxkv.sgld(0.01),
        "accumulate": jaxkv.accumulate(jaxkv.sgd(0.5, momentum=0.9), 2),
    },
    "wrappers": lambda: {
        "catch_up": jaxkv.adamw(0.01, weight_decay=0.1, sparse_mode="catch_up"),
        "dense_mode": jaxkv.lamb(0.01, sparse_mode="dense"),
        "finite": jaxkv.apply_if_finite(jaxkv.adagrad(0.1), 2),
        "lazy": jaxkv.lazy(optax.yogi(0.05)),
        "injected": optax.inject_hyperparams(jaxkv.adam)(0.01),
        "frozen": optax.set_to_zero(),
        "lars": mxnet.create_optimizer("lars", learning_rate=1.0, momentum=0.9),
    },
    "rounds": lambda: {
        "lamb": jaxkv.accumulate(jaxkv.apply_if_finite(clipped(jaxkv.lamb(0.02)), 2), 2),
        "catch_up": jaxkv.accumulate(jaxkv.sgd(0.1, momentum=0.9, sparse_mode="catch_up"), 2),
        "lazy": jaxkv.accumulate(jaxkv.lazy(optax.yogi(0.05)), 3),
    },
    "rules": lambda: {name: make() for name, make in OPTIMIZERS.items()},
}


@pytest.mark.usefixtures("only_owners_step")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("totals", SHARDED),
        ("totals", PACKED),
        ("wrappers", BOTH),
        pytest.param("rounds", BOTH, marks=pytest.mark.exhaustive),
        pytest.param("rules", BOTH, marks=pytest.mark.exhaustive),
    ],
)
def test_hard_batches_give_one_devices_weights(model, options, monkeypatch):
    if model == "rounds":  # One owner then takes more rounds than the others.
        monkeypatch.setattr(jaxkv.optim.wrappers._accumulate, "_LEAST_ROUND", 1)
    optimizers, batches = MODELS[model](), runs.hard_batches()
    optimizer, params = clipped(runs.for_each(optimizers)), make_params(optimizers)
    if model == "rounds":
        batches[3::2] = [runs.batch_of([1, 2, 3, 4])] * 2

    found = trained(make_trainer(optimizer, **options), params, batches)

    assert_close(found, runs.on_one_device(optimizer, params, batches))


@pytest.mark.usefixtures("only_owners_step")
@pytest.mark.parametrize("options", [SHARDED, BOTH])
@pytest.mark.slow
def test_empty_and_tiny_batches_count_as_steps(options):
    optimizer, params = jaxkv.adam(0.1), make_params(["table"])
    batches = [runs.batch_of(ids) for ids in ([], [ROWS - 1], [])]

    found = trained(make_trainer(optimizer, **options), params, batches)

    assert_close(found, runs.on_one_device(optimizer, params, batches))


@pytest.mark.slow
def test_all_sharded_tables_may_be_frozen_or_unused():
    table = np.arange(600, dtype="float32").reshape(300, 2)
    params = {"table": table, "unused": table[:, 0], "weights": np.ones((2, 4), "float32")}

    def loss_fn(params, ids):
        frozen = jax.lax.stop_gradient(params["table"])
        return jnp.sum(jaxkv.embedding_bag(frozen, ids, params["weights"]))

    trainer = jaxkv.Trainer(loss_fn, jaxkv.sgd(1.0), devices=jax.devices()[:2], shard=True)
    ids = np.arange(8).reshape(2, 4)

    state, _ = trainer.step(trainer.init(params), ids)

    assert_close(trainer.params(state), params | {"weights": 1 - table[ids].sum(-1)})


def spy_on_room(monkeypatch):
    rooms, prepared = [], RoomFinder.prepared

    def noting(*arguments):
        table = prepared(*arguments)
        rooms.append(table.room)
        return table

    monkeypatch.setattr(RoomFinder, "prepared", noting)
    return rooms


def test_only_a_batch_that_overflows_takes_the_slower_program(monkeypatch):
    rooms, trainer = spy_on_room(monkeypatch), make_trainer(jaxkv.sgd(0.1), shard=True)

    trained(trainer, make_params(["table"]), runs.hard_batches())

    assert rooms == [0, 0, 1, 0, 0, 0]


def best_of_two(params, batch):
    rows = params["table"][batch["ids"]]
    picked = jnp.where(rows[:, 0] > 0, batch["ids"], (batch["ids"] + 4) % 1000)
    return jnp.sum(params["table"][picked] ** 2)


def printing(params, batch):
    jax.debug.print("a step")
    return runs.loss_fn(params, batch)


@pytest.mark.parametrize("loss", [best_of_two, printing])
def test_ids_that_cannot_be_counted_ahead_get_room_for_any(loss, monkeypatch, capsys):
    optimizer, params, batches = jaxkv.sgd(0.1), make_params(["table"]), runs.hard_batches()[2:3]
    rooms = spy_on_room(monkeypatch)

    found = trained(make_trainer(optimizer, loss=loss, shard=True), params, batches)
    jax.effects_barrier()

    assert rooms == [None]
    assert capsys.readouterr().out.count("a step") == (loss is printing)
    assert_close(found, runs.on_one_device(optimizer, params, batches, loss))


def test_a_step_with_too_little_room_is_skipped_and_never_partial(monkeypatch):
    monkeypatch.setattr(RoomFinder, "prepared", lambda _, table, *rest: table.with_room(0))
    trainer, params = make_trainer(jaxkv.sgd(0.1), shard=True), make_params(["table"])

    state, metrics = trainer.step(trainer.init(params), runs.hard_batches()[2])

    assert metrics["skipped"]
    jax.tree.map(np.testing.assert_array_equal, trainer.params(state), params)


@pytest.mark.usefixtures("only_owners_step")
def test_an_infinity_on_one_owner_is_dropped_by_all():
    # The gradient is finite, so the trainer takes the step, but one row overflows on its owner.
    optimizer = optax.chain(jaxkv.lazy(optax.scale(1e30)), jaxkv.apply_if_finite(jaxkv.sgd(1), 5))
    values = np.float32([[1e30], [1], [1], [1]])
    trainer = make_trainer(optimizer, loss=None, shard=True)
    grad = jaxkv.RowSparse([1, 1, 2, 3], values, (8, 1))
    state = trainer.apply_gradients(trainer.init(np.zeros((8, 1), "f")), grad)

    assert not trainer.params(state).any()


@pytest.mark.usefixtures("only_owners_step")
@pytest.mark.parametrize("each_device", [False, True])
def test_given_gradients_overflow_to_one_owner(each_device):
    ids = 4 * np.arange(240).reshape(4, 60)
    grads = [jaxkv.RowSparse(own, own[:, None] * 1.0, (ROWS, 1)) for own in ids]
    trainer = make_trainer(jaxkv.sgd(1.0), loss=None, shard=True)
    state = trainer.init(np.zeros((ROWS, 1), "f"))
    state = trainer.apply_gradients(state, grads if each_device else sum(grads))

    np.testing.assert_array_equal(trainer.params(state), -sum(grads).todense())


@pytest.mark.usefixtures("only_owners_step")
def test_compression_leaves_rows_exact():
    def loss(params, batch):
        return jnp.mean(jnp.sin(params["table"][batch["ids"]]))

    store = jaxkv.create("device").set_gradient_compression("2bit")
    optimizer, params = jaxkv.sgd(10.0), {"table": make_params(["table"])["table"]}
    batches = [runs.batch_of(4 * np.arange(240)), runs.batch_of(np.arange(240))]
    found = trained(make_trainer(optimizer, loss=loss, kvstore=store, shard=True), params, batches)

    assert_close(found, runs.on_one_device(optimizer, params, batches, loss))


def clipping_entries():
    """Not linear, so it must see each entry as the loss gave it."""

    def clip(grad):
        if not isinstance(grad, jaxkv.RowSparse):
            return grad
        return jaxkv.RowSparse(grad.indices, jnp.clip(grad.values, -1e-3, 1e-3), grad.shape)

    is_leaf = lambda x: isinstance(x, jaxkv.RowSparse)  # noqa: E731
    return optax.stateless(lambda grads, _: jax.tree.map(clip, grads, is_leaf=is_leaf))


def large_only(params):
    return jax.tree.map(lambda x: x.shape[0] > ROWS // 2, params)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(clipping_entries(), jaxkv.sgd(1.0)),
        jaxkv.accumulate(optax.chain(clipping_entries(), jaxkv.sgd(1.0)), 2),
        jaxkv.adamw(0.1, weight_decay=0.5, mask=large_only),
    ],
    ids=["entries", "accumulated", "mask by size"],
)
@pytest.mark.slow
def test_an_optimizer_that_owners_would_change_gets_every_entry(optimizer):
    params, batches = make_params(["table"]), runs.hard_batches()[:4]

    found = trained(make_trainer(optimizer, **BOTH), params, batches)

    assert_close(found, runs.on_one_device(optimizer, params, batches))


def test_apply_takes_rounds_for_ids_on_one_owner():
    trainer, params = make_trainer(jaxkv.sgd(0.1), 3, shard=True), make_params(["table"])
    ids = 3 * np.arange(BATCH).reshape(-1, 2)

    rows = trainer.apply(lambda x, i: (x["table"][i], x["table"][i[0]]), trainer.init(params), ids)

    jax.tree.map(
        np.testing.assert_array_equal, rows, (params["table"][ids], params["table"][ids[0]])
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_route_gives_each_distinct_id_one_place_among_its_owners(seed):
    rng = np.random.default_rng(seed)
    layout = RowLayout(int(rng.integers(1, 60)), int(rng.integers(2, 6)))
    ids = rng.integers(-2, layout.num_rows + 2, 40, np.int32)
    is_row = (ids >= 0) & (ids < layout.num_rows)

    route = _routes.route(ids, layout)
    size = max(int(route.fullest), 1)
    places = np.asarray(route.places(layout, size))
    buckets = np.asarray(route.buckets(layout, size, places))

    asked = layout.ids_on(*np.indices(buckets.shape)[:1], buckets)
    np.testing.assert_array_equal(asked.ravel()[places[is_row]], ids[is_row])
    assert np.all(places[~is_row] == buckets.size)
    assert np.sum(buckets < layout.shard_rows) == len(set(ids[is_row]))
    assert route.fullest == np.bincount(np.unique(ids[is_row]) % layout.num_shards).max()
