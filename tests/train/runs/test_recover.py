"""Ctrl-C in a loop of `step` loses nothing, at whichever line it strikes."""

import gc
import pickle
import random
import sys
import weakref

import jax
import numpy as np
import optax
import pytest

import jaxkv

ROWS, IDS = 40, np.array([1, 2, 2, 3])
OPTIONS = {
    "plain": {},
    "sharded": {"devices": 2, "shard": True},
    "offloaded": {"offload": True},
    "raw ids": {"vocabularies": {"id": jaxkv.Vocabulary(ROWS)}},
    "offloaded raw ids": {"vocabularies": {"id": jaxkv.Vocabulary(ROWS)}, "offload": True},
}


def trainer_for(devices=1, **options):
    loss_fn = lambda table, batch: -table[batch["id"]].sum()  # noqa: E731
    return jaxkv.Trainer(loss_fn, jaxkv.sgd(1.0), devices=jax.devices()[:devices], **options)


def at_line(count, action, function):
    """Runs `action` before a line of jaxkv's. Returns how many there were."""
    seen = 0

    def trace(frame, event, _):
        nonlocal seen
        seen += event == "line"
        if event == "line" and seen == count:
            action()
        return trace if frame.f_globals.get("__name__", "").startswith("jaxkv.") else None

    usual = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(usual)
    return seen


@pytest.mark.parametrize("name", OPTIONS)
def test_recover_gives_a_whole_state(ctrl_c, name):
    trainer = trainer_for(**OPTIONS[name])
    first = state = trainer.init(np.ones(ROWS, np.float32))
    total = lambda state: trainer.apply(summed, state, {"id": IDS[:2]})  # noqa: E731
    for _ in range(3):
        lines = at_line(0, None, lambda: trainer.step(state, {"id": IDS}))  # noqa: B023
        state = trainer.recover(state)
    taken = set()
    for line in [1, lines - 9, *random.Random(0).sample(range(1, lines - 9), 60)]:
        before = int(state.step)
        with pytest.raises(KeyboardInterrupt):
            at_line(line, ctrl_c, lambda: trainer.step(state, {"id": IDS}))  # noqa: B023
        state = trainer.recover(state)
        assert total(state) == 2 + 3 * int(state.step)
        taken.add(int(state.step) - before)
    assert taken == {0, 1} and trainer.recover(first) is state


def summed(table, batch):
    return table[batch["id"]].sum()


def test_a_second_ctrl_c_ends_a_step_that_has_not_begun(ctrl_c):
    def loss_fn(table, ids):
        ctrl_c()
        ctrl_c()
        pytest.fail("It went on.")

    trainer = jaxkv.Trainer(loss_fn, jaxkv.sgd(1.0))
    state = trainer.init(np.zeros(ROWS, np.float32))
    with pytest.raises(KeyboardInterrupt):
        trainer.step(state, IDS)
    assert trainer.recover(state) is state


@pytest.mark.parametrize("devices", [1, 2])
def test_a_step_that_fails_as_it_runs_leaves_the_checkpoint_and_the_trainer(tmp_path, devices):
    eps = lambda count: jax.numpy.where(count < 3, 1e-8, 0)  # noqa: E731
    optimizer = optax.inject_hyperparams(jaxkv.adam)(0.1, eps=eps, sparse_mode="catch_up")
    loss_fn = lambda table, ids: table[ids].sum()  # noqa: E731
    trainer = jaxkv.Trainer(loss_fn, optimizer, devices=jax.devices()[:devices])
    state, options = trainer.init(np.zeros(ROWS, "f")), {"checkpoint": tmp_path, "progress": False}
    with pytest.raises(Exception, match="no exact form") as caught:
        trainer.fit(state, [IDS] * 9, checkpoint_every=2, **options)

    assert not hasattr(caught.value, "state")
    with pytest.raises(ValueError, match="a running step failed"):
        trainer.recover(state)
    state = jaxkv.restore(tmp_path, trainer.template(np.zeros(ROWS, "f")))
    assert trainer.fit(state, [IDS], **options)[0].step == 3


def test_every_use_of_a_used_up_state_names_recover(tmp_path):
    trainer = trainer_for()
    old = trainer.init(np.zeros(ROWS, np.float32))
    state = trainer.apply_gradients(old, np.ones(ROWS, np.float32))
    for use in trainer.params, lambda x: trainer.fit(x, []), lambda x: jaxkv.save(tmp_path, x):
        with pytest.raises(ValueError, match=r"trainer\.recover\(state\)"):
            use(old)
    jaxkv.save(tmp_path, state)
    assert jaxkv.restore(tmp_path, like=old).step == 1
    state = trainer.set_params(state, np.ones(ROWS, np.float32))
    assert trainer.recover(old) is state
    copy = pickle.loads(pickle.dumps(state.succession))
    assert copy.trainer is None and copy.newest() is None


def test_only_a_used_up_state_keeps_the_newest_alive():
    trainer = trainer_for()
    first = trainer.init(np.zeros(ROWS, np.float32))
    gc.disable()
    try:
        second = weakref.ref(state := trainer.step(first, {"id": IDS})[0])
        third = weakref.ref(state := trainer.step(state, {"id": IDS})[0])
        del state
        assert second() is None and third() is not None
        del first
        assert third() is None
    finally:
        gc.enable()
