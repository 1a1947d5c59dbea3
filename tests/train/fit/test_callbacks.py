"""Callbacks see every step and evaluation, and end a `fit` alike with or without a resume."""

import contextlib
import gc
import pickle
import weakref

import numpy as np
import pytest

import jaxkv
from jaxkv import EarlyStopping
from tests.train.fit.test_resume import (
    BATCHES,
    SIZE,
    fit,
    handling_sigterm,
    leave,
    saved_step,
    terminate,
    trainer_for,
    until,
)

# By the step, in twos. The best is at step 8, and the third in a row that is no better at 14.
SCORES = [None, 5, np.nan, 6, 2, 2, 3, -np.inf, 1, 1, 1]
EVALUATING = {"evaluate": lambda state: SCORES[int(state.step) // 2], "evaluate_every": 2}


@pytest.fixture(scope="module")
def trainer():
    return trainer_for()


class Log(jaxkv.Callback):
    def __init__(self):
        self.events = []

    def on_step(self, step, metrics):
        assert isinstance(metrics["loss"], np.ndarray)
        self.events.append(step)
        return len(self.events)  # No True.

    def on_evaluation(self, step, results, state):
        self.events.append([step, results["value"], int(state.step)])

    def get_state(self):
        return self.events

    def set_state(self, saved):
        self.events = saved


def test_it_sees_each_event_once_and_in_order_through_a_resume(trainer, tmp_path):
    options = {"evaluate": lambda state: -state.step, "evaluate_every": 2, "steps": 7}
    with pytest.raises(OSError):
        fit(trainer, until(6), tmp_path, callbacks=[Log()], **options)
    for _ in range(2):
        fit(trainer, BATCHES, tmp_path, callbacks=[log := Log()], **options)
        assert log.events == [1, 2, [2, -2, 2], 3, 4, [4, -4, 4], 5, 6, [6, -6, 6], 7, [7, -7, 7]]


def test_it_sees_the_last_steps_before_an_error(trainer, tmp_path):
    with pytest.raises(OSError) as caught:
        fit(trainer, until(6), tmp_path, callbacks=[log := Log()])
    assert log.events == list(range(1, 7))
    fit(trainer, BATCHES, tmp_path, caught.value.state, callbacks=[log := Log()])
    assert log.events == list(range(1, SIZE + 1))


def test_its_request_ends_no_other_fit_of_the_same_trainer(trainer):
    def run(batches, stop):
        options = {"callbacks": [lambda step, _: step == stop], "progress": False}
        return trainer.fit(trainer.init(np.zeros(SIZE, np.float32)), batches, **options)[0].step

    assert run(until(2, action=lambda: run(BATCHES, 1)), 9) == 13


def test_nothing_keeps_the_last_state_alive(trainer, tmp_path):
    stopping = EarlyStopping(best=tmp_path / "best")
    gc.disable()
    try:
        state, _ = fit(trainer, BATCHES[:4], tmp_path / "last", callbacks=[stopping], **EVALUATING)
        last = weakref.ref(state)
        del state
        assert last() is None
    finally:
        gc.enable()
    assert pickle.loads(pickle.dumps(stopping)).best_step == 2


def test_steps_keep_rising_over_calls_and_a_log_can_be_flushed_before_a_save(trainer, tmp_path):
    log, state = Log(), None
    log.on_checkpoint = lambda step: log.events.append(-step)
    for _ in range(2):
        state, _ = fit(trainer, BATCHES[:2], tmp_path, state, callbacks=[log])
    assert log.events == [1, 2, -2, 3, 4, -4]


def test_it_sees_a_step_only_once_later_ones_have_started(trainer):
    started, lags = [], []
    batches = (started.append(batch) or batch for batch in BATCHES)
    fit(
        trainer,
        batches,
        None,
        checkpoint_every=None,
        resume=False,
        callbacks=[lambda step, _: lags.append(len(started) - step)],
    )
    assert lags == [3] * (SIZE - 3) + [2, 1, 0]


@pytest.mark.parametrize("preempted", [None, 5, 6, 7, 8])
@pytest.mark.parametrize(("every", "last"), [(None, 10), (8, 8)])
def test_a_request_to_stop_ends_at_one_step_whenever_sigterm_comes(
    trainer, tmp_path, preempted, every, last
):
    options = {"callbacks": [lambda step, _: step == 6], "checkpoint_every": every}
    with handling_sigterm(leave), contextlib.suppress(SystemExit):
        fit(trainer, until(preempted, action=terminate), tmp_path, **options)
    assert fit(trainer, BATCHES, tmp_path, **options)[0].step == saved_step(tmp_path) == last
    assert fit(trainer, BATCHES, tmp_path)[0].step == SIZE


@pytest.mark.parametrize("crash", [None, 5, 9, 13])
def test_early_stopping_keeps_the_best_and_its_count(trainer, tmp_path, crash):
    def script(batches, patience=3):
        stopping = EarlyStopping(patience=patience, best=tmp_path / "best")
        state, history = fit(
            trainer, batches, tmp_path / "last", callbacks=[stopping], **EVALUATING
        )
        assert history["evaluation"]["step"][-1] == state.step
        return state.step, saved_step(tmp_path / "best"), stopping.best_step, stopping.stopped

    with contextlib.suppress(OSError):
        script(until(crash))
    assert script(BATCHES) == script(BATCHES) == (14, 8, 8, True)
    assert script(BATCHES, patience=4) == (20, 16, 16, False)


def test_one_object_counts_over_the_calls_of_a_run_and_starts_anew_with_the_next(trainer):
    stopping = EarlyStopping("auc", patience=2, mode="max", min_delta=1.5)
    options = {"evaluate": lambda state: {"auc": state.step / 2}, "progress": False}
    for _ in range(2):
        state, stops = trainer.init(np.zeros(SIZE, np.float32)), []
        for batch in BATCHES[:5]:
            state, _ = trainer.fit(state, [batch], callbacks=[stopping], **options)
            stops.append(stopping.stopped)
        assert (stops.index(True), stopping.best_value, state.step) == (2, 0.5, 3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda _: {"callbacks": Log()}, TypeError, "must be a list"),
        (lambda _: {"callbacks": [Log]}, TypeError, "an instance of"),
        (lambda _: {"callbacks": [EarlyStopping()]}, ValueError, "Pass `evaluate`"),
        (lambda _: {"callbacks": [EarlyStopping("auc")], **EVALUATING}, ValueError, "'auc'"),
        (lambda _: {"callbacks": [EarlyStopping(mode="maximum")]}, ValueError, "mode must be"),
        (
            lambda x: {"callbacks": [EarlyStopping(best=x / "best")], **EVALUATING},
            ValueError,
            "of its own",
        ),
    ],
)
def test_bad_callbacks_are_refused(trainer, tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        fit(trainer, BATCHES, tmp_path, **options(tmp_path))
