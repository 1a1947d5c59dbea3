"""`fit` says when batches changed no weight."""

import warnings

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from tests.train.plain_loop import make_trainer


def fit(trainer, batches, start=0.0, state=None):
    """Returns the state, the history, and each warning with the number of batches taken by then."""
    taken, told = [], []

    def counted():
        for batch in batches:
            taken.append(batch)
            yield batch

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda text, _, file, *rest: told.append(
            (len(taken), str(text), file)
        )
        state = trainer.init(start) if state is None else state
        state, history = trainer.fit(state, counted(), progress=False)
    assert {file for *_, file in told} <= {__file__}
    return state, history, [(at, text) for at, text, _ in told]


def linear(w, x):
    return w * x


@pytest.mark.parametrize(
    ("loss_fn", "cause"),
    [
        (lambda t, i: jnp.take(t, i).sum(), "id past the end"),
        (lambda t, i: jnp.sqrt(t[i - 1]).sum(), "gradient was not finite, though the loss was"),
    ],
)
@pytest.mark.parametrize("num_devices", [1, 2])
def test_skipped_steps_warn_early_and_at_the_end(loss_fn, cause, num_devices):
    trainer = make_trainer(loss_fn, jaxkv.sgd(0.1), num_devices)
    _, _, (early, last) = fit(trainer, [np.array([1, 4])] * 100, np.zeros(4))
    assert early[0] < 40 and "batch number 1" in early[1] and cause in early[1]
    assert "skipped 100 of 100 steps" in last[1] and cause in last[1]


def test_steps_that_the_optimizer_drops_are_counted_for_each_fit():
    overflowing = optax.chain(optax.scale(1e30), jaxkv.apply_if_finite(jaxkv.sgd(1e-30), 1000))
    trainer = make_trainer(linear, overflowing)
    state, _, (early, last) = fit(trainer, [1e30, 1.0] * 50)
    assert early[0] == 32 and "dropped 16 of the first 32" in early[1]
    assert "dropped 50 of 100 steps" in last[1]
    assert fit(trainer, [1.0], state=state)[2] == []


@pytest.mark.parametrize(
    "optimizer",
    [
        jaxkv.apply_if_finite(jaxkv.accumulate(jaxkv.sgd(1.0), 4), 1),
        optax.MultiSteps(optax.sgd(1.0), 4).gradient_transformation(),
    ],
)
def test_gradients_left_accumulated_warn_and_are_not_lost(optimizer):
    trainer = make_trainer(linear, optimizer, 2)
    state, _, ((_, text),) = fit(trainer, [1.0] * 7)
    assert "last 3 gradients were accumulated but not applied" in text
    state, _, told = fit(trainer, [1.0], state=state)
    assert (trainer.params(state), told) == (-2, [])


def test_a_loss_scale_may_skip_steps_until_it_fits_but_not_for_ever():
    def loss_fn(w, x):
        return jnp.sqrt(w * x.astype(w.dtype))

    scale = jaxkv.DynamicLossScale(2.0**18, min_loss_scale=2.0**10)
    trainer, start = make_trainer(loss_fn, jaxkv.sgd(1e-3), loss_scale=scale), np.float16(1)

    _, history, told = fit(trainer, [1.0] * 9, start)
    assert history["skipped"].any() and told == []
    assert "skipped the last 2 of 2 steps" in fit(trainer, [1.0] * 2, start)[2][0][1]
    assert "skipped 1 of 10 steps" in fit(trainer, [1.0] * 9 + [np.nan], start)[2][0][1]
    assert "though the loss was" in fit(trainer, [0.0] * 12, start)[2][0][1]


def test_a_generator_that_is_used_up_is_refused():
    with pytest.raises(ValueError, match="gave no batches") as caught:
        fit(make_trainer(linear, jaxkv.sgd(1.0)), [])
    assert not caught.value.state.is_consumed


def test_a_run_that_keeps_skipping_batches_ends():
    trainer = make_trainer(linear, jaxkv.sgd(1.0))
    assert trainer.params(fit(trainer, [1.0, np.nan] * 999)[0]) == -999
    with pytest.raises(FloatingPointError, match=r"skipped 1000 of the 1999 .* was not finite"):
        fit(trainer, [1.0, np.nan] * 1000)
