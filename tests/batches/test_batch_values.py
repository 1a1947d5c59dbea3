"""Batches that would be misread are refused."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxkv
from jaxkv.core.tracing import _program_cache
from tests.train.plain_loop import make_trainer, step_program

MASKED = np.ma.masked_equal([1, 3], 3)


def trained_rows(loss_fn, batch, num_devices=1):
    trainer = make_trainer(loss_fn, jaxkv.sgd(1.0), num_devices)
    state, _ = trainer.step(trainer.init(np.zeros(5, np.float32)), batch)
    return np.flatnonzero(trainer.params(state)).tolist()


def indexing(table, ids):
    return table[ids.astype(jnp.int32)].sum()


@pytest.mark.parametrize("num_devices", [1, 2])
@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"ids": MASKED}, r"batch\['ids'\] is a masked array.*filled"),
        (pd.DataFrame([[1, 2, 3]], columns=["a", "b", "a"]), r"\['a'\] repeat.*Rename"),
        (pd.Series([1, None], dtype="Int64"), r"missing values.*jaxkv.lookup.*the last row"),
    ],
)
def test_refused_batches(batch, message, num_devices):
    with pytest.raises(ValueError, match=message):
        trained_rows(indexing, batch, num_devices)


def test_the_advice_for_missing_ids_trains_no_other_row():
    ids = pd.Series([1, None], dtype="Int64").fillna(-1)
    assert trained_rows(lambda table, ids: jaxkv.lookup(table, ids).sum(), ids) == [1]


def test_masks_are_refused_everywhere_unless_they_hide_nothing():
    kv, trainer = jaxkv.create().init(0, np.zeros(2, int)), jaxkv.Trainer(None, jaxkv.sgd(1.0))
    for call in (
        lambda: jaxkv.lookup(jnp.ones(5), MASKED),
        lambda: jaxkv.RowSparse(MASKED, np.ones(2), (5,)),
        lambda: kv.push(0, MASKED),
        lambda: kv.row_sparse_pull(0, MASKED - 1),
        lambda: trainer.init(MASKED * 1.0),
        lambda: trainer.apply_gradients(trainer.init(np.zeros(2)), MASKED * 1.0),
    ):
        with pytest.raises(ValueError, match="masked array"):
            call()
    assert trained_rows(indexing, np.ma.masked_equal([1, 3], 0)) == [1, 3]


SPOILING = {
    "remainder": lambda x: x % 5,
    "hash": lambda x: (x.astype(jnp.uint32) * 40503 >> 7 ^ 3) % 5,
    "cross": lambda x: (abs(-x) * 31 + x[::-1]) % 5,
    "second digit": lambda x: x // 10 % 5,
    "running sum": lambda x: jnp.cumsum(x.astype(int)) % 5,
}


@pytest.mark.parametrize("spoil", SPOILING.values(), ids=SPOILING)
def test_an_index_made_of_digits_that_float32_has_lost_is_refused(spoil):
    with pytest.raises(ValueError, match="too large to have kept their last digits"):
        trained_rows(lambda table, x: indexing(table, spoil(x)), np.array([2.0**24 + 1, 0]))


def test_other_large_floats_are_only_rounded():
    def loss_fn(table, x):
        buckets = jnp.clip(x, 0, 4), x / 2**23, x * 2.0**-24, jnp.log10(x) - 4
        return table[0] * x[0] + indexing(table, jnp.concatenate(buckets))

    assert trained_rows(loss_fn, np.array([2.0**24 + 1])) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("offload", [False, True])
def test_rounded_ids_are_refused_at_every_entry(tmp_path, offload):
    def loss_fn(table, batch):
        return indexing(table, batch["id"] % 5)

    trainer = make_trainer(loss_fn, jaxkv.sgd(1.0), offload=offload)
    good, bad = pd.DataFrame({"id": [6.0]}), pd.DataFrame({"id": [2.0**24 + 1]})
    state, _ = trainer.step(trainer.init(np.zeros(5, np.float32)), good)
    trainer.export(tmp_path / "model", state)
    for call in (
        lambda: jaxkv.load(tmp_path / "model").apply(loss_fn, bad),
        lambda: trainer.apply(loss_fn, state, bad),
        lambda: trainer.step(state, bad),
        lambda: trainer.fit(state, [good, bad], progress=False),
    ):
        with pytest.raises(ValueError, match=r"batch\['id'\] .* last digits"):
            call()
    assert jaxkv.explain(loss_fn, np.zeros(5, np.float32), bad).leaves[0].sparse  # It reads no row.


@pytest.mark.parametrize(
    ("loss_fn", "place", "num_devices"),
    [
        (indexing, pd.Series, 1),
        (indexing, jnp.array, 2),
        (lambda t, x: jaxkv.lookup(t, jnp.round(x).astype(int) % 5).sum(), np.array, 1),
        (lambda t, x: t[(jnp.where(x >= 9, 0, x) % 5).astype(int)].sum(), np.array, 1),
        (lambda t, x: (jax.nn.one_hot(x.astype(int), 5) @ t).sum(), np.array, 1),
        (lambda t, x: jax.lax.map(lambda one: t[one.astype(int)], x).sum(), np.array, 1),
    ],
)
def test_a_nan_that_becomes_an_id_is_refused_in_any_batch(loss_fn, place, num_devices):
    trainer = make_trainer(loss_fn, jaxkv.sgd(1.0), num_devices)
    state, _ = trainer.step(trainer.init(np.zeros(5, np.float32)), place([1.0, 2.0]))
    with pytest.raises(ValueError, match=r"missing values.*cast to integer ids"):
        trainer.step(state, place([1.0, np.nan]))
    assert not state.is_consumed


def test_gaps_are_named_when_they_make_floats_of_an_index():
    with pytest.raises(TypeError, match=r"(?s)float.*batch\['id'\] has missing values"):
        trained_rows(lambda table, batch: table[batch["id"]].sum(), {"id": [1, None]})


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda t, x: jaxkv.lookup(t, jnp.nan_to_num(x, nan=-1).astype(int)).sum(),
        lambda t, x: jaxkv.lookup(t, jnp.where(jnp.isnan(x), -1, x.astype(int))).sum(),
        lambda t, x: t[1] * jnp.nansum(x),
        lambda t, x: jaxkv.lookup(t, jnp.where(x >= 0, x, -1).astype(int)).sum(),
    ],
)
def test_a_nan_that_the_loss_deals_with_is_quiet(loss_fn):
    assert trained_rows(loss_fn, np.array([1.0, np.nan])) == [1]


@pytest.mark.parametrize("num_devices", [1, 2])
def test_in_a_matrix_only_the_column_of_ids_counts(num_devices):
    def loss_fn(table, x):
        return jnp.sum(table[x[:, 0].astype(int)] * (1 + jnp.nan_to_num(x[:, 1])))

    assert trained_rows(loss_fn, np.array([[1, np.nan], [2, 0]]), num_devices) == [1, 2]
    with pytest.raises(ValueError, match="missing values"):
        trained_rows(loss_fn, np.array([[1, 0], [np.nan, 0]]), num_devices)


@pytest.mark.slow
def test_many_shapes_warn_once_and_only_the_last_programs_are_kept(monkeypatch):
    monkeypatch.setattr(_program_cache, "MOST_PROGRAMS", 10)
    trainer = make_trainer(lambda table, ids: table[ids].sum(), jaxkv.sgd(1.0))
    state, programs = trainer.init(np.zeros(20, np.float32)), []

    def step(size):
        nonlocal state
        state, _ = trainer.step(state, np.arange(size))
        programs.append(weakref.ref(step_program(trainer, state, np.arange(size))[0]))

    for size in [*range(1, 9)] * 2:
        step(size)
    with pytest.warns(UserWarning, match="more than 8 shapes.*Pad them") as caught:
        for size in range(9, 14):
            step(size)
    with pytest.warns(UserWarning, match="cycle through more shapes"):
        step(1)
    gc.collect()

    assert len(caught) == 1
    assert len({program() for program in programs} - {None}) == 10
    assert np.take(np.asarray(trainer.params(state)), [0, 12, 13]).tolist() == [-22, -1, 0]


def test_sparse_pushes_of_many_sizes_warn():
    kv = jaxkv.create(optimizer=jaxkv.sgd(1.0)).init("ragged", np.zeros(9, np.float32))
    with pytest.warns(UserWarning, match="sparse pushes have come in more than 8 shapes"):
        for size in range(1, 10):
            kv = kv.push("ragged", jaxkv.RowSparse(np.arange(size), np.ones(size, "f"), (9,)))
    assert kv.pull("ragged").tolist() == list(range(-9, 0))
