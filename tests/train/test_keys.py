"""The random keys that a trainer hands to its loss."""

import jax
import jax.numpy as jnp
import pytest

import jaxkv


@pytest.mark.parametrize(("make_key", "devices"), [(jax.random.key, 1), (jax.random.PRNGKey, 2)])
def test_a_draw_that_skips_a_step_is_not_repeated(make_key, devices):
    def loss_fn(weight, batch, key):
        draw = jax.random.uniform(key)
        return weight * jnp.log(draw - 0.5), {"draw": draw}

    trainer = jaxkv.Trainer(loss_fn, jaxkv.sgd(0.1), devices=jax.devices()[:devices], has_aux=True)
    state = trainer.init(1.0, key=make_key(0))
    with pytest.warns(UserWarning, match="skipped"):
        state, history = trainer.fit(state, [None] * 20, progress=False)
    assert len(set(history["draw"])) == 20
    assert 0 < state.step == (history["draw"] > 0.5).sum() < 20
