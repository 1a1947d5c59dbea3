"""`ema` against the average of a run's weights, and `max_norm` against a NumPy twin."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from tests.sparse.helpers import normal
from tests.tables.mesh import runs
from tests.tables.mesh.runs import assert_close

DECAY = 0.8
BATCHES = [runs.batch_of(ids) for ids in ([1, 1, 5, -1], [2, 5, 5, 9], [-1] * 4, [1, 7, 8, 9])] * 2


def averaged_over(weights):
    average, *later = (jax.tree.map(lambda x: np.asarray(x, np.float64), x) for x in weights)
    for own in later:
        average = jax.tree.map(lambda a, w: DECAY * a + (1 - DECAY) * w, average, own)
    return average


def run(optimizer, params):
    @jax.jit
    def step(params, state, batch):
        updates, state = optimizer.update(jaxkv.grad(runs.loss_fn)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    weights, state = [params], optimizer.init(params)
    for batch in BATCHES:
        params, state = step(weights[-1], state, batch)
        weights.append(params)
    return weights, state


@pytest.mark.parametrize(
    "inner",
    [jaxkv.adam(0.1), jaxkv.adam(0.1, sparse_mode="dense"), jaxkv.accumulate(jaxkv.sgd(9.0), 2)],
    ids=["lazy", "dense", "accumulating"],
)
def test_the_average_is_exact_for_absent_rows_too(inner):
    weights, state = run(jaxkv.ema(inner, DECAY), runs.make_params(["table"]))

    assert_close(weights[-1], run(inner, weights[0])[0][-1])
    assert_close(jaxkv.averaged(weights[-1], state), averaged_over(weights))


@pytest.mark.parametrize(
    "options", [{"shard": True, "pack": True}, pytest.param({}, marks=pytest.mark.slow)], ids=str
)
def test_a_trainers_average_lasts_through_a_checkpoint(options, tmp_path):
    optimizer, params = jaxkv.ema(jaxkv.adam(0.1), DECAY), runs.make_params(["table"])
    trainer = runs.make_trainer(optimizer, **options)
    jaxkv.save(tmp_path / "run", runs.stepped(trainer, trainer.init(params), BATCHES[:3]))
    state = jaxkv.restore(tmp_path / "run", like=trainer.template(params))

    state = runs.stepped(trainer, state, BATCHES[3:])

    expected = averaged_over(run(jaxkv.adam(0.1), params)[0])
    assert_close(jaxkv.averaged(trainer.params(state), state), expected)


def test_a_step_costs_only_its_rows():
    trainer = runs.make_trainer(jaxkv.ema(jaxkv.adam(0.1), DECAY), 1)
    template = trainer.template(lambda: {"table": jnp.ones((200_000, 3)), "dense": jnp.ones(3)})

    assert jaxkv.audit(trainer.lower(template, BATCHES[0])).ok


def test_what_cannot_be_exact_is_refused():
    params = runs.make_params(["table"])
    with pytest.raises(ValueError, match="no exact form around"):
        jaxkv.ema(jaxkv.adam(0.1, sparse_mode="catch_up"), DECAY).init(params)
    with pytest.raises(ValueError, match=r"jaxkv\.ema"):
        run(optax.chain(jaxkv.ema(jaxkv.sgd(0.1), DECAY), jaxkv.lazy(optax.scale(2.0))), params)
    with pytest.raises(ValueError, match="holds no average"):
        jaxkv.averaged(params, jaxkv.sgd(0.1).init(params))
    with pytest.raises(ValueError, match="decay must be"):
        jaxkv.ema(jaxkv.sgd(0.1), 1.5)


@pytest.mark.parametrize("step", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_max_norm_scales_back_the_touched_rows_that_are_too_long(step):
    table, optimizer = 2 * normal(6, 3), jaxkv.sgd(1.0, max_norm=1.5)
    table[[0, 1, 4]] = [[3], [-2], [0.1]]
    grad = jaxkv.RowSparse([1, 4, 1, -1], 0.1 * normal(4, 3, seed=1), table.shape)
    expected = table - np.asarray(grad.todense())
    expected[1] *= 1.5 / np.linalg.norm(expected[1])

    found = step(lambda x: x + optimizer.update(grad, optimizer.init(x), x)[0])(jnp.asarray(table))

    assert_close(found, expected)
