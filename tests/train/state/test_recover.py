"""Ctrl-C in a loop of `step` loses nothing, at whichever line it strikes."""

import copy
import gc
import pickle
import random
import sys
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv.tables.offload._cached_steps import CachedStep
from jaxkv.tables.offload._pulled_steps import PulledStep
from jaxkv.train.step import CachedProgram

ROWS, IDS = 40, np.array([1, 2, 2, 3])
OPTIONS = {
    "plain": {},
    "sharded": {"devices": 2, "shard": True},
    "offloaded": {"offload": True},
    "cached": {"offload": True, "cache": 8},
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


@pytest.mark.parametrize("name", ["plain", "offloaded raw ids"])
def test_a_copy_of_a_state_goes_its_own_way_with_any_trainer(name):
    trainer, other = trainer_for(**OPTIONS[name]), trainer_for(**OPTIONS[name])
    state, _ = trainer.step(trainer.init(np.ones(ROWS, np.float32)), {"id": IDS})
    copies = pickle.loads(pickle.dumps(state)), copy.deepcopy(state), jax.tree.map(jnp.copy, state)

    for own in *copies, state:
        following, _ = other.step(own, {"id": IDS})
        assert other.apply(summed, following, {"id": IDS[:2]}) == 2 + 3 * 2
        assert other.recover(own) is following


@pytest.mark.parametrize(
    ("placement", "program"),
    [
        ({}, (CachedProgram, "__call__")),
        ({"offload": True}, (PulledStep, "run")),
        pytest.param({"offload": True, "cache": 8}, (CachedStep, "run"), marks=pytest.mark.slow),
    ],
    ids=["plain", "offloaded", "cached"],
)
def test_recover_gives_the_state_whose_first_step_failed(placement, program, tmp_path):
    options = {"vocabularies": {"id": jaxkv.Vocabulary(ROWS)}, **placement}
    trainer, first = trainer_for(**options), np.arange(ROWS, dtype=np.float32)
    stepped, _ = trainer.step(trainer.init(first), {"id": IDS})
    jaxkv.save(tmp_path, stepped)
    expected, restored = trainer.params(stepped), jaxkv.restore(tmp_path, trainer.template(first))
    state = trainer.init(first)
    with mock.patch.object(*program, side_effect=MemoryError):
        with pytest.raises(MemoryError):
            trainer.step(state, {"id": IDS})
        with pytest.raises(MemoryError):
            trainer.step(restored, {"id": IDS + 9})
        with pytest.raises(MemoryError) as caught:
            trainer.fit(trainer.init(first), [{"id": IDS}], progress=False)

    np.testing.assert_array_equal(trainer.params(trainer.recover(restored)), expected)
    for own in trainer.recover(state), caught.value.state:
        np.testing.assert_array_equal(trainer.params(trainer.step(own, {"id": IDS})[0]), expected)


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
