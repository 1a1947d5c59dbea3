"""Under `accumulate`, a gradient of None loses none of those that came before it in the step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv

TABLE = np.arange(1, 7, dtype=np.float32).reshape(3, 2)
ROW = jaxkv.RowSparse([1], np.ones((1, 2), np.float32), TABLE.shape)
PARAMS = {"part": {"dense": TABLE, "rows": TABLE}, "frozen": TABLE}
FIRST = {"part": {"dense": np.ones_like(TABLE), "rows": ROW}, "frozen": None}
LAST = {"part": None, "frozen": None}


def after_a_step(tx, params, grads, wrap=lambda step: step):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return jaxkv.apply_updates(params, updates), state

    carry, step = (params, tx.init(params)), wrap(step)
    for one in grads:
        carry = step(*carry, one)
    return jax.block_until_ready(carry[0])


def decaying(mode):
    return jaxkv.accumulate(jaxkv.sgd(0.5, weight_decay=0.25, sparse_mode=mode), 2)


def assert_stepped(found, is_lazy):
    decayed = TABLE * 0.875
    touched = ROW.todense() > 0
    rows = np.where(touched, decayed - 0.25, TABLE if is_lazy else decayed)
    expected = {"part": {"dense": decayed - 0.25, "rows": rows}, "frozen": TABLE}
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_a_compiled_lazy_step_takes_what_was_gathered_and_leaves_frozen_leaves_alone():
    assert_stepped(after_a_step(decaying("lazy"), PARAMS, [FIRST, LAST], jax.jit), is_lazy=True)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["lazy", "dense"])
def test_an_eager_step_does_so_in_any_mode(mode):
    assert_stepped(after_a_step(decaying(mode), PARAMS, [FIRST, LAST]), mode == "lazy")


@pytest.mark.slow
@pytest.mark.parametrize("placement", [{}, {"shard": True}, {"offload": True}])
def test_a_trainer_does_so(placement):
    trainer = jaxkv.Trainer(None, decaying("lazy"), **placement)
    state = trainer.apply_gradients(trainer.init(PARAMS), FIRST)
    state = trainer.apply_gradients(state, {"part": dict.fromkeys(FIRST["part"]), "frozen": None})

    assert_stepped(trainer.params(state), is_lazy=True)


def test_a_scalar_is_stepped_eagerly_and_fails_a_compiled_step():
    tx, one = jaxkv.accumulate(optax.sgd(1.0), 2), jnp.float32(1)

    assert after_a_step(tx, one, [one, None]) == 0.5
    assert after_a_step(tx, one, [None, None, None, one], jax.jit) == 0.5
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="None in its last call"):
        after_a_step(tx, one, [one, None], jax.jit)
