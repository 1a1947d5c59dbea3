"""A `fit` replaces only a checkpoint that its state came of, and only a worse best state."""

import contextlib

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv import EarlyStopping
from jaxkv.io.storage import Writer
from tests.train.fit.test_callbacks import EVALUATING
from tests.train.fit.test_resume import BATCHES, SIZE, fit, restored, saved_step, trainer_for, until

PARAMS = np.zeros(SIZE, np.float32)


@pytest.fixture(scope="module")
def trainer():
    return trainer_for()


def stepped(trainer, state, count):
    for batch in BATCHES[:count]:
        state, _ = trainer.step(state, batch)
    return state


@pytest.mark.parametrize("kind", ["new", "longer", "earlier", "sibling", "copy"])
def test_a_state_that_did_not_come_of_the_checkpoint_is_refused(trainer, tmp_path, kind):
    root = stepped(trainer, trainer.init(PARAMS), 2)
    copy = jax.tree.map(jax.numpy.copy, root)
    jaxkv.save(tmp_path / "root", root)
    fit(trainer, BATCHES[:3], path := tmp_path / "run", root)
    state = {
        "new": lambda: trainer.init(PARAMS),
        "longer": lambda: stepped(trainer, trainer.init(PARAMS), 9),
        "earlier": lambda: restored(trainer, tmp_path / "root"),
        "sibling": lambda: stepped(trainer, restored(trainer, tmp_path / "root"), 9),
        "copy": lambda: stepped(trainer, copy, 9),
    }[kind]()
    step, batches = int(state.step), iter(BATCHES)

    with pytest.raises(ValueError, match=r"step 5.*resume=True.*overwrite=True"):
        fit(trainer, batches, path, state, resume=False)
    assert saved_step(path) == 5
    fit(trainer, batches, path, state, resume=False, overwrite=True)
    assert saved_step(path) == step + SIZE


def test_one_that_did_goes_on_through_steps_and_restores(trainer, tmp_path):
    state = stepped(trainer, trainer.init(PARAMS), 1)
    jaxkv.save(path := tmp_path / "run", state)
    state, _ = fit(trainer, BATCHES[:1], path, stepped(trainer, state, 1), resume=False)
    for _ in range(3):
        jaxkv.save(tmp_path / "other", stepped(trainer, state, 1))
        state = restored(trainer, tmp_path / "other")
    fit(trainer, BATCHES[:1], path, state, resume=False)
    assert saved_step(path) == 7


def test_descent_is_proved_through_31_restores(trainer, tmp_path):
    state, _ = fit(trainer, BATCHES[:1], tmp_path, resume=False)
    for _ in range(31):
        state = stepped(trainer, jax.tree.map(jax.numpy.copy, state), 1)
    beyond = stepped(trainer, jax.tree.map(jax.numpy.copy, state), 1)
    with pytest.raises(ValueError, match="overwrite=True"):
        fit(trainer, [], tmp_path, beyond, resume=False)
    assert fit(trainer, [], tmp_path, state, resume=False)[0].step == saved_step(tmp_path) == 32


@pytest.mark.parametrize("content", ["arrays", "damaged"])
def test_what_cannot_be_told_to_be_of_this_run_is_kept(trainer, tmp_path, content):
    state = trainer.init(PARAMS)
    jaxkv.save(tmp_path, {"table": PARAMS} if content == "arrays" else state)
    if content == "damaged":
        (tmp_path / "jaxkv-checkpoint.json").write_text("{")
    with pytest.raises(ValueError, match="damaged, or is not of a trainer's state"):
        fit(trainer, BATCHES, tmp_path, state, resume=False)


def test_of_two_jobs_that_start_at_once_with_one_path_the_later_saver_ends(trainer, tmp_path):
    other_job = lambda: fit(trainer, BATCHES[:9], tmp_path)  # noqa: E731
    with pytest.raises(ValueError, match="Another job has saved") as caught:
        fit(trainer, until(2, action=other_job), tmp_path)
    assert (saved_step(tmp_path), caught.value.state.step) == (9, 4)


def with_best(trainer, folder, batches=BATCHES, state=None, mode="min", **options):
    stopping = EarlyStopping(patience=9, mode=mode, best=folder / "best")
    options = EVALUATING | {"checkpoint": None, "resume": False, "checkpoint_every": None} | options
    return fit(trainer, batches, None, state, callbacks=[stopping], **options)[0]


def test_the_best_of_another_run_or_by_another_goal_is_kept(trainer, tmp_path):
    state = with_best(trainer, tmp_path, steps=10)
    with pytest.raises(ValueError, match=r"of another run.*overwrite=True"):
        with_best(trainer, tmp_path, until(0))
    with pytest.raises(ValueError, match="is not the best by 'value'"):
        with_best(trainer, tmp_path, until(0), state, mode="max")
    assert saved_step(tmp_path / "best") == 8
    with_best(trainer, tmp_path, steps=2, overwrite=True)
    assert saved_step(tmp_path / "best") == 2


def test_a_new_callback_of_the_same_run_saves_only_a_better_state(trainer, tmp_path):
    state = with_best(trainer, tmp_path, steps=10)
    state = with_best(trainer, tmp_path, state=state, steps=2)
    assert saved_step(tmp_path / "best") == 8
    with_best(trainer, tmp_path, state=state, steps=4)
    assert saved_step(tmp_path / "best") == 16


def test_a_best_that_is_ahead_of_the_checkpoint_stays(trainer, tmp_path):
    options = {"checkpoint": tmp_path / "last", "resume": True}
    for crash in 9, 5:
        with contextlib.suppress(OSError):
            with_best(trainer, tmp_path, until(crash), **options)
        assert (saved_step(tmp_path / "last"), saved_step(tmp_path / "best")) == (2, 8)


def test_a_finished_script_that_is_run_again_writes_nothing(trainer, tmp_path, monkeypatch):
    fit(trainer, iter(BATCHES[:8]), tmp_path)
    monkeypatch.setattr(Writer, "write", None)
    assert fit(trainer, iter(BATCHES[:8]), tmp_path)[0].step == 8
