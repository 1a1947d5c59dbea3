"""A `Trainer`, a `KVStore` and checkpoints give dense optax's result with no help from the user."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from tests.optim.catch_up import runs

STEPS = 60
BATCHES = runs.draw_batches(STEPS, size=8)
HALVES = runs.part(BATCHES, slice(STEPS // 2)), runs.part(BATCHES, slice(STEPS // 2, None))
RATE = runs.warm_cosine(0.05, STEPS)
OURS = jaxkv.adamw(RATE, weight_decay=0.3, sparse_mode="catch_up")
STOCK = optax.adamw(RATE, weight_decay=0.3)
RUN_STOCK = runs.runner(runs.stock_step(STOCK))
TRAINERS = {
    "one device": jaxkv.Trainer(runs.loss_fn, OURS, devices=jax.devices()[:1]),
    "replicated": jaxkv.Trainer(runs.loss_fn, OURS),
    "sharded": jaxkv.Trainer(runs.loss_fn, OURS, shard=True),
}


def trained(trainer, state, batches):
    for i in range(len(batches["ids"])):
        state, _ = trainer.step(state, runs.part(batches, i))
    return state


@pytest.fixture(scope="module")
def halfway():
    return RUN_STOCK(runs.start(STOCK), HALVES[0])


@pytest.mark.parametrize(
    ("first", "second"), [("replicated", "sharded"), ("sharded", "one device")]
)
@pytest.mark.slow
def test_a_run_resumes_in_another_layout(first, second, halfway, tmp_path):
    first, second = TRAINERS[first], TRAINERS[second]
    state = trained(first, first.init(runs.initial_params()), HALVES[0])
    runs.assert_close(first.params(state), halfway[0], atol=1e-5)

    jaxkv.save(tmp_path / "run", state)
    state = jaxkv.restore(tmp_path / "run", like=second.init(runs.initial_params()))
    state = trained(second, state, HALVES[1])

    runs.assert_close(second.params(state), RUN_STOCK(halfway, HALVES[1])[0], atol=1e-5)


@pytest.mark.slow
def test_apply_sees_current_rows_and_set_params_leaves_no_debt(halfway):
    trainer, ids = TRAINERS["sharded"], np.arange(runs.ROWS)
    state = trained(trainer, trainer.init(runs.initial_params()), HALVES[0])
    rows = trainer.apply(lambda params, ids: params["table"][ids], state, ids)
    runs.assert_close(rows, halfway[0]["table"], atol=1e-5)

    state = trained(trainer, trainer.set_params(state, runs.initial_params()), HALVES[1])

    expected, _ = RUN_STOCK((runs.initial_params(), halfway[1]), HALVES[1])
    runs.assert_close(trainer.params(state), expected, atol=1e-5)


@pytest.mark.slow
def test_grown_rows_owe_none_of_the_saved_steps(tmp_path):
    trainer, params = TRAINERS["sharded"], runs.initial_params()
    fewer = params | {"table": params["table"][: runs.UNTOUCHED]}
    small = TRAINERS["one device"]
    jaxkv.save(tmp_path / "run", trained(small, small.init(fewer), HALVES[0]))

    state = jaxkv.restore(tmp_path / "run", like=trainer.init(params), grow="append")
    state = trained(trainer, state, HALVES[1])

    weights, stock_state = RUN_STOCK(runs.start(STOCK), HALVES[0])
    table = jnp.concatenate([weights["table"][: runs.UNTOUCHED], params["table"][runs.UNTOUCHED :]])
    expected, _ = RUN_STOCK((weights | {"table": table}, stock_state), HALVES[1])
    runs.assert_close(trainer.params(state), expected, atol=1e-5)


@pytest.mark.slow
def test_a_store_pulls_current_rows_before_and_after_a_checkpoint(tmp_path):
    table = runs.initial_params()["table"]
    empty = jaxkv.create(optimizer=OURS).init("table", table)
    kv, state = empty, STOCK.init(table)
    for i in range(STEPS // 2):
        grad = jaxkv.RowSparse(BATCHES["ids"][i], BATCHES["targets"][i], table.shape)
        kv = kv.push("table", grad)
        updates, state = jax.jit(STOCK.update)(grad.todense(), state, table)
        table += updates
        if i == STEPS // 4:
            jaxkv.save(tmp_path / "store", kv)
            kv = jaxkv.restore(tmp_path / "store", like=empty)

    runs.assert_close(kv.pull("table"), table, atol=1e-5)
    rows = kv.row_sparse_pull("table", np.arange(runs.ROWS))
    runs.assert_close(rows.todense(), table, atol=1e-5)
    runs.assert_close(kv.set_optimizer(jaxkv.sgd(0.1)).pull("table"), table, atol=1e-5)
