"""A trainer finds stacks by itself, and trains each as it would train its separate tables."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from tests import stacks
from tests.stacks import BATCHES, FIELDS, IS_STACK, ROWS, WIDTH, loss_fn, make_params
from tests.tables.mesh.runs import assert_close, make_trainer, stepped

PLACEMENTS = {
    "sharded": lambda _: {"shard": True},
    "packed": lambda _: {"devices": 1, "pack": True},
    "in files": lambda path: {"devices": 1, "offload": path / "rows"},
    "one device": lambda _: {"devices": 1},
    "sharded and packed": lambda _: {"devices": 2, "shard": True, "pack": True},
    "offloaded": lambda _: {"devices": 1, "offload": True},
    "replicated": lambda _: {"devices": 2, "update_on_kvstore": True},
    "compressed": lambda _: {"devices": 2, "kvstore": compressing()},
}
ROW_WISE = jaxkv.rowwise_adagrad(0.3)


def compressing():
    return jaxkv.create("device").set_gradient_compression("2bit", exclude=["['head']"])


def placed(number, optimizer, path):
    options = list(PLACEMENTS.values())[number % len(PLACEMENTS)](path)
    return make_trainer(optimizer, loss=loss_fn, **options)


def drawn_runs():
    marks = [[]] * 2 + [[pytest.mark.slow]] * 6 + [[pytest.mark.exhaustive]] * 48
    return [pytest.param(seed, marks=own) for seed, own in enumerate(marks)]


@pytest.mark.parametrize("seed", drawn_runs())
def test_a_stack_trains_as_its_tables_across_a_checkpoint(seed, tmp_path):
    optimizer, params = stacks.drawn(seed)
    trainer = placed(seed, optimizer, tmp_path)

    jaxkv.save(tmp_path / "saved", stepped(trainer, trainer.init(params), BATCHES[:3]))
    state = jaxkv.restore(tmp_path / "saved", trainer.template(params))
    state = stepped(trainer, state, BATCHES[3:])
    trainer.export(tmp_path / "model", state)

    expected = stacks.trained_apart(seed)
    assert_close(trainer.params(state), expected)
    loss = jaxkv.load(tmp_path / "model").apply(loss_fn, BATCHES[0])
    assert_close(loss, loss_fn(expected, BATCHES[0]))


def test_every_call_shows_the_stack_in_its_own_shape(tmp_path):
    trainer, params = make_trainer(ROW_WISE, loss=loss_fn, shard=True), make_params()
    state = trainer.init(make_params(seed=1))
    untrained = trainer.apply(loss_fn, state, BATCHES[0])
    for batch in BATCHES[:2]:
        grads = jaxkv.grad(loss_fn)(params, batch)
        state = trainer.apply_gradients(trainer.set_params(state, params), grads)
    jaxkv.save(tmp_path, state)
    found = trainer.params(state)

    assert_close(untrained, loss_fn(make_params(seed=1), BATCHES[0]))
    assert np.count_nonzero(np.any(found["stack"] != params["stack"], -1)) == len(
        np.unique(grads["stack"].indices)
    )
    assert_close(jaxkv.restore(tmp_path, {"params": params}, partial=True)["params"], found)
    assert_close(trainer.apply(lambda x, _: x["stack"][1], state, BATCHES[0]), found["stack"][1])
    assert str((FIELDS, ROWS, WIDTH)) in repr(state)


def test_a_store_that_holds_the_weights_shows_the_stack():
    trainer = make_trainer(ROW_WISE, 2, loss_fn, update_on_kvstore=True)

    state = stepped(trainer, trainer.init(make_params()), BATCHES[:1])

    assert_close(state.kvstore.pull("params"), trainer.params(state))


def test_rows_and_not_fields_are_dealt_to_the_devices():
    trainer = make_trainer(ROW_WISE, loss=loss_fn, shard=True)

    state = stepped(trainer, trainer.init(make_params()), BATCHES[:1])

    largest = max(x.addressable_data(0).size for x in jax.tree.leaves(state.table))
    assert largest == -(-FIELDS * ROWS // 4) * WIDTH


def test_the_average_of_a_stack_is_that_of_its_tables():
    optimizer, found = jaxkv.ema(ROW_WISE, 0.5), []
    for params in (make_params(), make_params() | {"stack": list(make_params()["stack"])}):
        trainer = make_trainer(optimizer, 1, loss_fn)
        state = stepped(trainer, trainer.init(params), BATCHES)
        found.append(np.stack(jaxkv.averaged(trainer.params(state), state)["stack"]))

    assert_close(*found)


def test_a_declaration_gives_a_dense_gradient_its_rows():
    optimizer = jaxkv.rowwise_adagrad(0.3, sparse_mode="dense")
    trainer = make_trainer(jaxkv.stacked(optimizer, IS_STACK), 1, loss_fn, sparse=False)

    state = stepped(trainer, trainer.init(make_params()), BATCHES)

    assert_close(trainer.params(state), stacks.apart(optimizer, make_params()))


def by_rank(params):
    return jax.tree.map(lambda x: "rows" if jnp.ndim(x) == 3 else "dense", params)


@pytest.mark.parametrize(
    ("optimizer", "remedy"),
    [
        (jaxkv.partition({"rows": ROW_WISE, "dense": jaxkv.adam(0.1)}, by_rank), "by name"),
        (optax.chain(jaxkv.stacked(ROW_WISE, IS_STACK)), "around the whole optimizer"),
    ],
)
def test_an_optimizer_that_needs_the_shape_of_the_stack_is_refused(optimizer, remedy):
    trainer = make_trainer(optimizer, 1, loss_fn)
    state = trainer.init(make_params())

    with pytest.raises(ValueError, match=remedy):
        trainer.step(state, BATCHES[0])
    assert_close(trainer.params(state), make_params())


@pytest.mark.parametrize("place", ["one device", "sharded", "offloaded"])
def test_the_state_given_to_a_first_step_keeps_no_copy_of_a_stack(place, tmp_path):
    trainer = placed(list(PLACEMENTS).index(place), ROW_WISE, tmp_path)
    first = trainer.init(make_params())
    stack = jax.tree.leaves(first.table.arrays()[0]["stack"])[0]

    second, _ = trainer.step(first, BATCHES[0])

    assert stack.is_deleted()
    assert trainer.recover(first) is second


def test_a_stack_becomes_a_table_in_its_own_memory_and_only_in_a_step(tmp_path):
    trainer = make_trainer(ROW_WISE, 1, loss_fn)
    state = trainer.init(make_params())
    address = state.table.arrays()[0]["stack"].unsafe_buffer_pointer()
    other = stepped(trainer, trainer.init(make_params()), BATCHES[:1])
    jaxkv.save(tmp_path, other)

    trainer.lower(state, BATCHES[0])
    restored = jaxkv.restore(tmp_path, state)
    state = stepped(trainer, state, BATCHES[:1])

    assert state.table.arrays()[0]["stack"].unsafe_buffer_pointer() == address
    assert_close(trainer.params(restored), trainer.params(state))


def test_a_first_step_that_fails_once_the_stack_has_moved_leaves_a_state():
    trainer = make_trainer(optax.adam(0.1), 1, loss_fn)
    state = trainer.init(make_params())

    with pytest.raises((TypeError, ValueError), match="stock optax"):
        trainer.step(state, BATCHES[0])
    assert_close(trainer.params(trainer.recover(state)), make_params())


@pytest.mark.parametrize(("shard", "row"), [(False, (WIDTH,)), (True, ())])
def test_apply_reads_single_rows_of_a_packed_stack_before_any_step(shard, row, monkeypatch):
    trainer, params = make_trainer(ROW_WISE, 2, loss_fn, shard=shard, pack=True), make_params(row)
    monkeypatch.setattr("jaxkv.core._errors.LARGE_TABLE", 1)  # Unpacking would warn.

    loss = trainer.apply(loss_fn, trainer.init(params), BATCHES[0])

    assert_close(loss, loss_fn(params, BATCHES[0]))


def test_a_mask_that_goes_by_rank_treats_a_stack_as_its_tables():
    def matrices(params):
        return jax.tree.map(lambda x: x.ndim == 2, params)

    optimizer = jaxkv.adamw(0.05, weight_decay=0.5, mask=matrices)
    trainer = make_trainer(optimizer, 1, loss_fn)

    state = stepped(trainer, trainer.init(make_params()), BATCHES)

    assert_close(trainer.params(state), stacks.apart(optimizer, make_params()))


def test_a_template_without_values_cannot_give_a_stack_more_fields(tmp_path):
    trainer = jaxkv.Trainer(lambda stack, ids: stack[1][ids].sum(), jaxkv.adagrad(0.1))
    jaxkv.save(tmp_path, trainer.step(trainer.init(jnp.ones((2, 9, 4))), np.arange(4))[0])

    with pytest.raises(ValueError, match="no new rows to give; pass an array"):
        jaxkv.restore(tmp_path, trainer.template(lambda: jnp.ones((3, 9, 4))), grow="append")
