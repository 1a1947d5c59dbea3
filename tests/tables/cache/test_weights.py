"""A run with a cache has a plain run's weights."""

import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv.tables.cache import _lagging
from jaxkv.tables.offload import _routes
from tests.tables.cache import runs
from tests.tables.cache.runs import OPTIMIZERS, make_batches, make_params, make_trainer, stepped
from tests.train import twins

ADAM, slow, exhaustive = jaxkv.adam(0.05), pytest.mark.slow, pytest.mark.exhaustive
pytestmark = pytest.mark.filterwarnings("ignore:`fit` skipped", "ignore:The last . gradients")


def assert_close(found, expected):
    wide = jax.tree.map(lambda x: np.asarray(x, np.float32), (found, expected))
    chex.assert_trees_all_close(*wide, rtol=1e-5, atol=1e-5)


class Killed(Exception):
    pass


def killed_at(number, batches):
    yield from batches[:number]
    raise Killed


def cases():
    quick, longer = [("rounded at random", 0)], [("catching up accumulated", 1)]
    for name in OPTIMIZERS:
        for seed in range(4):
            marks = [] if (name, seed) in quick else [slow]
            marks += [] if (name, seed) in quick + longer else [exhaustive]
            yield pytest.param(name, seed, marks=marks)


@pytest.mark.parametrize(("name", "seed"), list(cases()))
def test_a_run_that_is_killed_and_resumed_has_a_plain_runs_weights(name, seed, tmp_path):
    rng, (optimizer, dtype) = np.random.default_rng([seed, *name.encode()]), OPTIMIZERS[name]
    params, batches = make_params(rng, dtype), make_batches(rng)
    plain = make_trainer(optimizer)
    expected = stepped(plain, plain.init(params), batches)
    offload = tmp_path / "rows" if seed % 2 else True
    trainer = make_trainer(optimizer, offload=offload, cache=int(rng.integers(55, 80)))
    options = {"checkpoint": tmp_path / "run", "checkpoint_every": 4, "resume": True}

    with contextlib.suppress(Killed):
        source = killed_at(rng.integers(5, 12), batches)
        trainer.fit(trainer.init(params), source, progress=False, **options)
    state, history = trainer.fit(trainer.init(params), batches, progress=False, **options)

    assert_close(
        *(x.apply(runs.predict, y, batches[0]) for x, y in [(trainer, state), (plain, expected)])
    )
    assert_close(trainer.params(state), plain.params(expected))
    assert 0 < history["cache/hit_rate"][-1] < 1
    restored = jaxkv.restore(tmp_path / "run", plain.template(params))
    ends = (plain.params(stepped(plain, x, batches[:3])) for x in (restored, expected))
    assert_close(*ends)


@pytest.fixture(scope="module")
def plain():
    return make_trainer(ADAM)


@pytest.fixture(scope="module")
def cached():
    return make_trainer(ADAM, offload=True, cache=64)


@pytest.fixture(scope="module")
def problem():
    rng = np.random.default_rng(0)
    return make_params(rng), make_batches(rng)


def test_all_that_reads_a_state_sees_the_cached_rows(plain, cached, problem, tmp_path):
    params, batches = problem
    expected, state = plain.init(params), cached.init(params)

    def exported(trainer, state):
        trainer.export(tmp_path / "model", state)
        return jax.tree.map(np.array, jaxkv.load(tmp_path / "model").params())

    readers = [
        lambda trainer, state: trainer.apply(runs.predict, state, batches[0]),
        lambda trainer, state: trainer.apply(lambda p, ids: p["users"][ids], state, np.arange(701)),
        lambda trainer, state: trainer.apply(lambda p, _: p["items"].sum(0), state, None),
        lambda trainer, state: trainer.params(state),
        lambda trainer, state: trainer.params(jax.tree.map(jnp.copy, state)),
        exported,
    ]
    for number, read in enumerate(readers):
        own = batches[2 * number : 2 * number + 2]
        expected, state = stepped(plain, expected, own), stepped(cached, state, own)
        assert_close(read(cached, state), read(plain, expected))


def test_an_evaluation_may_come_between_a_plan_and_its_step(plain, cached, problem):
    (params, batches), states = problem, []

    def source():
        for batch in batches:
            if states:
                cached.apply(runs.predict, states[0].newest(), batches[0])
            yield batch

    states.append(stepped(cached, cached.init(params), batches[:1]))
    state, _ = cached.fit(states[0], source(), progress=False)

    expected = stepped(plain, plain.init(params), batches[:1] + batches)
    assert_close(cached.params(state), plain.params(expected))


def test_new_weights_replace_the_cached_rows_and_leave_the_old_state_valid(plain, cached, problem):
    params, batches = problem

    def trained(trainer):
        old = stepped(trainer, trainer.init(params), batches[:3])
        new = trainer.set_params(old, params)
        seen = [trainer.apply(runs.predict, old, batch) for batch in batches[4:8]]
        return seen, trainer.params(stepped(trainer, new, batches[3:6]))

    assert_close(trained(cached), trained(plain))


def squares(table, ids):
    return jnp.sum((table[ids] - 1) ** 2)


def assert_like_plain(optimizer, loss, params, batches, key=None, **options):
    """Returns the cached run's history."""
    ends = []
    for own in ({}, {"offload": True, "cache": 16}):
        trainer = make_trainer(optimizer, loss, **(own | options))
        state, history = trainer.fit(trainer.init(params, key=key), batches, progress=False)
        ends.append((trainer.params(state), history["loss"]))
    assert_close(*ends)
    return history


TABLE = np.random.default_rng(0).normal(size=(300, 2)).astype("f")
IDS = np.random.default_rng(1).integers(300, size=(12, 8), dtype=np.int32)


def test_a_batch_may_have_more_distinct_rows_than_the_cache():
    many = [np.arange(40) % 5, np.arange(40), np.arange(40) * 7, np.arange(40) % 5]

    assert_like_plain(ADAM, squares, TABLE, many)


@pytest.mark.parametrize("cache", [None, pytest.param(16, marks=slow)])
def test_the_weights_of_a_bag_may_be_trained(cache):
    def loss(params, ids):
        return jnp.sum(jaxkv.embedding_bag(params["table"], ids, params["weights"]) ** 2)

    params, found = {"table": TABLE, "weights": TABLE[:2].repeat(2, 1)}, []
    for options in {}, {"offload": True, "cache": cache}:
        trainer = make_trainer(ADAM, loss, **options)
        batches = np.where(IDS % 5, IDS, -1).reshape(-1, 2, 4)[:3]
        found.append(trainer.params(stepped(trainer, trainer.init(params), batches)))

    assert_close(*found)


@slow
def test_evaluating_in_the_middle_of_an_accumulation_does_not_grow_the_cache():
    optimizer, found = jaxkv.accumulate(jaxkv.sgd(0.1), 3), []
    for options in {}, {"offload": True, "cache": 64}:
        trainer = make_trainer(optimizer, squares, **options)
        state = trainer.init(TABLE)
        for batches in IDS.reshape(6, 2, 8):
            state = stepped(trainer, state, batches)
            for ids in np.arange(160, dtype=np.int32).reshape(-1, 8):
                trainer.apply(squares, state, ids)
        found.append(trainer.params(state))

    assert list(state.table.cache.capacities.values()) == [64]
    assert_close(*found)


@slow
def test_a_table_may_be_unused_frozen_or_of_integers():
    params = {"a": TABLE, "unused": TABLE, "frozen": TABLE, "codes": np.ones((60_000, 2), np.int8)}

    def loss(params, ids):
        frozen = jax.lax.stop_gradient(params["frozen"])[ids + 1] * params["codes"][ids]
        return jnp.sum((params["a"][ids] - frozen) ** 2)

    assert_like_plain(ADAM, loss, params, IDS % 99)


@slow
def test_ids_may_be_drawn_in_the_loss_on_several_devices():
    def loss(table, ids, key):
        return (
            squares(table, ids)
            - table[jax.random.categorical(key, jnp.zeros(300), shape=(4,))].sum()
        )

    history = assert_like_plain(
        ADAM, loss, TABLE, IDS % 20, jax.random.key(0), devices=jax.devices()[:2]
    )

    assert history["cache/hit_rate"].max() > 0


def chosen(table, ids):
    return squares(table, ids + jnp.argmax(table[ids], axis=1))


def in_a_loop(table, ids):
    return jax.lax.map(lambda own: squares(table, own), ids.reshape(2, -1)).sum()


BY_SIZE = jaxkv.adamw(0.1, weight_decay=0.5, mask=lambda table: len(table) > 100)
LABELLED = jaxkv.partition(
    {"long": ADAM, "short": jaxkv.sgd(0.1)}, lambda table: "long" if len(table) > 100 else "short"
)


@pytest.mark.parametrize(
    ("optimizer", "loss", "reason"),
    [
        (jaxkv.adam(0.1, sparse_mode="dense"), squares, "moves all rows of params"),
        pytest.param(BY_SIZE, squares, "goes by the number of", marks=slow),
        pytest.param(LABELLED, squares, "goes by the number of", marks=slow),
        pytest.param(ADAM, chosen, "choose which ids are looked up", marks=slow),
        pytest.param(ADAM, in_a_loop, "is looked up inside `scan`", marks=slow),
    ],
)
def test_steps_that_a_cache_cannot_serve_are_right_and_warn(optimizer, loss, reason):
    with pytest.warns(UserWarning, match=f"pass the cache by.*{reason}"):
        history = assert_like_plain(optimizer, loss, TABLE, IDS[:4] % 299)

    assert not history["cache/hit_rate"].any()


@slow
def test_given_gradients_go_through_the_cache_and_a_new_rate_keeps_it():
    def trained(**options):
        trainer = make_trainer(optax.inject_hyperparams(jaxkv.adagrad)(0.1), squares, **options)
        state = trainer.init(TABLE)
        for ids in IDS:
            state = trainer.apply_gradients(state, jaxkv.RowSparse(ids, TABLE[ids], TABLE.shape))
            state = trainer.set_learning_rate(state, ids[0] / 300)
        state, metrics = trainer.step(state, IDS[-1])
        return trainer.params(state), metrics.get("cache/hit_rate", 1)

    assert_close(trained(offload=True, cache=16), trained())


@pytest.mark.parametrize(
    "name",
    ["masters", *(pytest.param(x, marks=[slow, exhaustive]) for x in OPTIMIZERS if x != "masters")],
)
def test_a_vocabulary_that_evicts_starts_cached_rows_afresh(name):
    def loss(table, batch):
        return squares(table.astype(jnp.float32), batch["id"]) * batch["scale"]

    rng, (optimizer, dtype) = np.random.default_rng(2), OPTIMIZERS[name]
    scales = np.where(np.arange(24) % 7 == 6, np.nan, 1).astype("f")
    batches = [{"id": 10**10 + rng.integers(60, size=8), "scale": x} for x in scales]
    vocabularies = {"id": jaxkv.Vocabulary(24)}

    history = assert_like_plain(
        optimizer, loss, TABLE[:24].astype(jnp.dtype(dtype)), batches, vocabularies=vocabularies
    )

    assert history["id/evicted"].sum() > 24


@slow
def test_a_stack_is_cached_as_one_table():
    trainer = make_trainer(ADAM, twins.loss_of(twins.predict), offload=True, cache=32)

    twins.assert_trained_as_by_hand(ADAM, *twins.trained(trainer))


@slow
def test_rows_at_home_catch_up_before_they_outlive_the_history(monkeypatch):
    monkeypatch.setattr(_lagging, "SWEEP_STEPS", 8)
    for module in (_lagging, _routes):
        monkeypatch.setattr(module, "SWEEP_INTERVAL", 2)
    optimizer, batches = OPTIMIZERS["catching up"][0], [*IDS, *IDS % 9]
    plain, cached = (
        make_trainer(optimizer, squares),
        make_trainer(optimizer, squares, offload=True, cache=16),
    )

    state = stepped(cached, cached.init(TABLE), batches)

    [backlog] = state.table.arrays()[1].backlogs.values()
    assert np.max(np.asarray(backlog.history.now) - np.asarray(backlog.lags.last_step)) <= 8
    assert_close(cached.params(state), plain.params(stepped(plain, plain.init(TABLE), batches)))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"cache": 0.1}, jaxkv.KVStoreError),
        *(({"offload": True, "cache": x}, ValueError) for x in (0, 0.0, -3, 1.5, np.nan)),
        *(({"offload": True, "cache": x}, TypeError) for x in (True, "0.1")),
    ],
    ids=str,
)
def test_a_cache_that_cannot_be_is_refused(options, error):
    with pytest.raises(error, match="cache"):
        make_trainer(ADAM, **options)
