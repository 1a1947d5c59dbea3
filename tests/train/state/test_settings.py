"""A run takes the injected settings that were edited in its script, and keeps those it was set."""

import jax
import numpy as np
import optax
import pytest

import jaxkv

PARAMS, IDS = {"table": np.zeros(9, np.float32)}, np.array([0, 1])
injecting = optax.inject_hyperparams(jaxkv.sgd)


def trainer_for(optimizer, devices=1, **options):
    loss_fn = lambda params, ids: -params["table"][ids].sum()  # noqa: E731
    return jaxkv.Trainer(loss_fn, optimizer, devices=jax.devices()[:devices], **options)


def moved_by_a_step(trainer, state):
    before = trainer.params(state)["table"][0]
    return trainer.params(trainer.step(state, IDS)[0])["table"][0] - before


@pytest.mark.parametrize("options", [{}, {"devices": 2, "shard": True}, {"offload": True}])
def test_the_latest_choice_of_a_rate_holds(tmp_path, options):
    same, edited = (trainer_for(injecting(learning_rate=x), **options) for x in (1.0, 4.0))
    jaxkv.save(tmp_path, same.set_learning_rate(same.step(same.init(PARAMS), IDS)[0], 0.5))
    restored = lambda trainer: jaxkv.restore(tmp_path, trainer.template(PARAMS))  # noqa: E731

    assert moved_by_a_step(same, restored(same)) == 0.5
    assert moved_by_a_step(edited, restored(edited)) == 4
    jaxkv.save(tmp_path, state := edited.set_learning_rate(restored(edited), 2.0))
    assert moved_by_a_step(edited, state) == moved_by_a_step(edited, restored(edited)) == 2


@pytest.mark.slow
def test_a_resumed_run_equals_one_whose_settings_are_plain(tmp_path):
    def final(make, folder):
        for steps, rate, decay in (2, 1.0, 0.125), (4, 1.0, 0.25), (6, 0.5, 0.25):
            trainer = trainer_for(jaxkv.accumulate(make(rate, weight_decay=decay), 1))
            options = {"steps": steps, "checkpoint": folder, "resume": True, "progress": False}
            state, _ = trainer.fit(trainer.init(PARAMS), [IDS] * 6, **options)
        return trainer.params(state)["table"].tolist()

    assert final(injecting, tmp_path / "injected") == final(jaxkv.sgd, tmp_path / "plain")


def test_a_live_state_takes_another_trainers_rate():
    first, second = (trainer_for(injecting(learning_rate=x)) for x in (1.0, 0.25))
    assert moved_by_a_step(second, first.step(first.init(PARAMS), IDS)[0]) == 0.25
