"""Settings may change while rows lag: each missed step is taken as it was set at its time."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from tests.optim.catch_up import runs

RATE, STEPS = 0.01, 600
GRADS = np.geomspace(1e-13, 1e2, 31, dtype=np.float32)
STARTS = np.array([0, 3, 9, 10, 11, 250, 255, 256, 258])  # Each row's one step with a gradient.
COUNT = np.arange(STEPS)
CHANGES = {
    "larger eps": {"eps": np.where(COUNT < 10, 1e-8, 1e-3)},
    "smaller eps": {"eps": np.where(COUNT < 256, 1e-3, 1e-12)},
    "there and back": {"eps": np.where(np.isin(COUNT, [10, 11, 12, 257]), 1e-4, 1e-8)},
    "at every step": {"eps": np.geomspace(1e-10, 1e-2, STEPS)},
    "b2": {"b2": np.where(COUNT < 10, 0.9999, 0.95)},
    "both betas": {"b1": np.where(COUNT < 259, 0.5, 0.98), "b2": np.where(COUNT < 4, 0.99, 0.999)},
}


@jax.jit
def weights_after_each_step(settings):
    rows, table = jnp.arange(len(STARTS)), jnp.zeros((len(STARTS), len(GRADS)))

    def step(carry, now):
        (table, state), (count, own) = carry, now
        ids = jnp.where(count == STARTS, rows, -1)
        grad = jaxkv.RowSparse(ids, jnp.broadcast_to(GRADS, table.shape), table.shape)
        optimizer = jaxkv.adamw(RATE, **own, sparse_mode="catch_up")
        updates, state = optimizer.update(grad, state, table)
        table = optax.apply_updates(table, updates)
        return (table, state), jaxkv.current(table, state)[rows]

    start = table, jaxkv.adamw(RATE, sparse_mode="catch_up").init(table)
    return jax.lax.scan(step, start, (COUNT, settings))[1]


def stepped_in_float64(settings):
    weights, mu, nu = np.zeros((3, len(STARTS), len(GRADS)))
    for count in COUNT:
        b1, b2, eps, decay = (float(x[count]) for x in settings.values())
        grad = np.outer(count == STARTS, GRADS.astype(np.float64))
        mu, nu = b1 * mu + (1 - b1) * grad, b2 * nu + (1 - b2) * grad**2
        root = np.sqrt(nu / (1 - b2 ** (count + 1)))
        weights = weights - RATE * (mu / (1 - b1 ** (count + 1)) / (root + eps) + decay * weights)
        yield weights


@pytest.mark.parametrize("name", CHANGES)
def test_rows_that_lag_across_a_change_get_the_dense_result(name):
    settings = {"b1": 0.9, "b2": 0.999, "eps": 1e-8, "weight_decay": 0.1} | CHANGES[name]
    settings = {key: np.broadcast_to(np.float32(x), STEPS) for key, x in settings.items()}

    expected = list(stepped_in_float64(settings))

    np.testing.assert_allclose(weights_after_each_step(settings), expected, rtol=5e-5, atol=0)


BATCHES = runs.draw_batches(24, size=8)
BEFORE, AFTER = {"eps": 1e-8}, {"eps": 1e-2, "b1": 0.8, "weight_decay": 0.3}


@pytest.fixture(scope="module")
def dense_result():
    carry = runs.start(optax.adamw(0.05))
    for settings, part in (BEFORE, slice(12)), (AFTER, slice(12, None)):
        step = runs.stock_step(optax.adamw(0.05, **settings))
        carry = runs.runner(step)(carry, runs.part(BATCHES, part))
    return carry[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "placement", [{"devices": jax.devices()[:1]}, {}, {"shard": True}, {"offload": True}]
)
def test_a_trainer_resumes_under_other_settings(placement, dense_result, tmp_path):
    batches = [runs.part(BATCHES, i) for i in range(24)]
    for settings, steps in (BEFORE, 12), (AFTER, 24):
        optimizer = jaxkv.adamw(0.05, **settings, sparse_mode="catch_up")
        trainer = jaxkv.Trainer(runs.loss_fn, optimizer, **placement)
        state = trainer.init(runs.initial_params())
        state, _ = trainer.fit(
            state, batches, steps=steps, checkpoint=tmp_path, resume=True, progress=False
        )

    runs.assert_close(trainer.params(state), dense_result, atol=1e-5)


@pytest.mark.slow
def test_a_store_is_restored_under_other_settings(tmp_path):
    table = first = runs.initial_params()["table"]
    state = optax.adamw(0.05).init(table)
    for settings, steps in (BEFORE, range(12)), (AFTER, range(12, 24)):
        optimizer = jaxkv.adamw(0.05, **settings, sparse_mode="catch_up")
        kv = jaxkv.create(optimizer=optimizer).init("table", first)
        kv = jaxkv.restore(tmp_path, like=kv) if steps.start else kv
        for i in steps:
            grad = jaxkv.RowSparse(BATCHES["ids"][i], BATCHES["targets"][i], table.shape)
            kv = kv.push("table", grad)
            updates, state = optax.adamw(0.05, **settings).update(grad.todense(), state, table)
            table += updates
        jaxkv.save(tmp_path, kv)

    runs.assert_close(kv.pull("table"), table, atol=1e-5)
