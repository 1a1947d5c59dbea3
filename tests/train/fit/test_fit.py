"""The training loop."""

import concurrent.futures
import functools
import itertools
import signal
import subprocess
import sys
import time
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxkv
from jaxkv.train.fit import _history, _signals
from tests.train.plain_loop import (
    assert_close,
    make_batches,
    make_params,
    make_trainer,
    mean_loss,
    plain_loop,
)

MANY = 40  # More steps than `fit` keeps in flight.


@functools.cache
def sgd_trainer(num_devices):
    return make_trainer(mean_loss, jaxkv.sgd(0.01), num_devices)


@functools.cache
def reference():
    return plain_loop(mean_loss, optax.sgd(0.01), make_params(), make_batches(MANY))


@pytest.fixture(scope="module")
def counter():
    """Its one weight is the sum of the batches so far, and its loss the negative of that."""
    return make_trainer(lambda w, x: -w * x, jaxkv.sgd(1.0))


def count(trainer, batches, **options):
    return trainer.fit(trainer.init(0.0), batches, **{"progress": False} | options)


def frames(batches):
    return [pd.DataFrame(batch).astype({"id": "int64", "y": "float64"}) for batch in batches]


def series(batches):
    return [dict(frame.set_axis(frame.index[::-1]).items()) for frame in frames(batches)]


def nullable(batches):
    return [frame.astype({"id": "Int64", "y": "Float64"}) for frame in frames(batches)]


def generator(batches):
    yield from batches


@pytest.mark.parametrize("num_devices", [1, 3])
@pytest.mark.parametrize("source", [list, jax.device_put, frames, series, nullable, generator])
def test_any_batches_give_the_plain_loop(source, num_devices):
    trainer, batches = sgd_trainer(num_devices), source(make_batches(MANY))
    state, history = trainer.fit(trainer.init(make_params()), batches, progress=False)
    assert_close((trainer.params(state), history["loss"].tolist()), reference())
    assert history["skipped"].tolist() == [False] * MANY


@pytest.mark.parametrize("num_devices", [1, 2])
def test_a_generator_may_refill_one_buffer(num_devices):
    def loss_fn(w, batch):  # Slow enough that the loop runs ahead of the device.
        delay = jax.lax.fori_loop(0, 20_000, lambda _, x: jnp.sin(x), jax.lax.stop_gradient(w))
        return w * jnp.mean(batch) + 0 * delay

    def refilled():
        memory = np.zeros(1024 + 16, np.float32)
        start = -memory.ctypes.data % 64 // 4  # JAX reads an aligned array without copying it.
        buffer = memory[start : start + 1024]
        for value in range(10):
            buffer[:] = value
            yield buffer
        buffer[:] = np.nan

    trainer = make_trainer(loss_fn, jaxkv.sgd(1.0), num_devices)
    assert trainer.params(count(trainer, refilled())[0]) == -45


def test_steps_takes_no_batch_too_many(counter):
    batches = itertools.count(1.0)
    state, history = count(counter, batches, steps=3)
    assert (counter.params(state), len(history["loss"]), next(batches)) == (6, 3, 4)


def test_no_batches_give_an_empty_history(counter):
    state, history = count(counter, [])
    assert (state.step, history["loss"].shape) == (0, (0,))


def test_a_skipped_step_is_in_the_history(counter):
    with pytest.warns(UserWarning, match="skipped 1 of 3 steps"):
        state, history = count(counter, [1.0, np.inf, 2.0])
    assert history["skipped"].tolist() == [False, True, False]
    assert (counter.params(state), state.step) == (3, 2)


def test_metrics_of_a_shorter_last_batch_stay_a_list():
    trainer = make_trainer(lambda w, x: (w, {"x": x, "n": x.size}), jaxkv.sgd(1.0), has_aux=True)
    _, history = count(trainer, [np.ones(2), np.ones(1)])
    assert history["n"].tolist() == [2, 1]
    assert [x.tolist() for x in history["x"]] == [[1, 1], [1]]


@pytest.mark.parametrize("shown", [True, False])
def test_progress_bar(counter, capsys, shown):
    count(counter, [1.0] * 3, progress=shown)
    printed = capsys.readouterr()
    assert printed.out == ""
    assert ("3/3" in printed.err) == shown
    assert ("loss=-2" in printed.err) == shown


@pytest.mark.parametrize("steps, every, due", [(5, 2, [2, 4, 5]), (4, 2, [2, 4]), (3, None, [3])])
def test_evaluates_at_intervals_and_once_at_the_end(counter, steps, every, due):
    _, history = count(counter, [1.0] * steps, evaluate=counter.params, evaluate_every=every)
    np.testing.assert_equal(history["evaluation"], {"step": due, "value": due})


def test_an_evaluation_may_be_a_dict(counter):
    _, history = count(counter, [2.0], evaluate=lambda state: {"w": counter.params(state)})
    np.testing.assert_equal(history["evaluation"], {"step": [1], "w": [2]})


def test_checkpoints_at_intervals_and_at_the_end(counter, tmp_path):
    path, seen = tmp_path / "run", []

    def saved():
        return float(counter.params(jaxkv.restore(path, like=counter.init(0.0))))

    def batches():
        for _ in range(5):
            seen.append(saved() if path.exists() else None)
            yield 1.0

    count(counter, batches(), checkpoint=path, checkpoint_every=2)
    assert [*seen, saved()] == [None, None, 2, 2, 4, 5]


def failing_after(steps, error):
    yield from [1.0] * steps
    raise error


def fail(state):
    raise RuntimeError("Evaluation failed.")


@pytest.mark.parametrize(
    "batches, options, error",
    [
        (lambda: failing_after(2, OSError()), {}, OSError),
        (lambda: failing_after(2, SystemExit()), {}, SystemExit),
        (lambda: [1.0, 1.0, "text"], {}, TypeError),
        (lambda: [1.0, 1.0, np.ones(2)], {}, TypeError),
        (lambda: [1.0] * 3, {"evaluate": fail, "evaluate_every": 2}, RuntimeError),
    ],
)
def test_an_exception_carries_the_last_good_state(counter, batches, options, error):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(error) as caught:
        count(counter, batches(), **options)
    assert counter.params(counter.step(caught.value.state, 1.0)[0]) == 3
    assert signal.getsignal(signal.SIGINT) is handler


def interrupted(trainer, batches, **options):
    with pytest.raises(KeyboardInterrupt) as caught:
        count(trainer, batches, **options)
    return trainer.params(caught.value.state), len(caught.value.history["loss"])


def test_an_interrupt_from_the_batches_is_raised_with_the_state(counter):
    assert interrupted(counter, failing_after(2, KeyboardInterrupt())) == (2, 2)


def test_ctrl_c_just_after_the_state_was_consumed_loses_nothing(counter, monkeypatch, ctrl_c):
    def step(state, batch, step=counter._runner.on_batch):
        stepped = step(state, batch)
        ctrl_c()
        return stepped

    monkeypatch.setattr(counter._runner, "on_batch", step)
    assert interrupted(counter, [1.0] * 3) == (1, 1)


def test_ctrl_c_leaves_a_generator_whole(counter, ctrl_c):
    stream = (ctrl_c() or 1.0 if index == 2 else 1.0 for index in range(9))
    assert interrupted(counter, stream) == (3, 3)
    assert len(list(stream)) == 6


@pytest.mark.parametrize("slow", ["batch", "evaluation", "callback"])
def test_ctrl_c_does_not_wait_for_ever(counter, monkeypatch, ctrl_c, slow):
    monkeypatch.setattr(_signals.Interrupt, "patience", 0.01)
    monkeypatch.setattr(_signals, "_SECONDS_TO_INSIST", 0.0)

    def stall(*_):
        for _ in range(2 if slow == "callback" else 1):
            ctrl_c()
        time.sleep(60)
        pytest.fail("It went on.")

    batches = (stall() if (slow, index) == ("batch", 4) else 1.0 for index in range(4 + 1))
    options = {"evaluation": {"evaluate": stall, "evaluate_every": 4}, "batch": {}}
    assert interrupted(counter, batches, **options.get(slow, {"callbacks": [stall]}))[0] == 4


def test_a_handler_of_ctrl_c_that_returns_lets_it_go_on(counter, ctrl_c):
    seen = []
    signal.signal(signal.SIGINT, lambda *_: seen.append("Ctrl-C"))
    state, _ = count(counter, (ctrl_c() or 1.0 for _ in range(3)))
    assert (counter.params(state), seen) == (3, ["Ctrl-C"] * 3)


def test_a_long_history_takes_little_more_than_its_numbers():
    history = _history.MetricHistory(lambda *_: None, lag=0)
    tracemalloc.start()
    for step in range(5000):
        history.add(
            {"loss": np.float32(step), "skipped": np.False_, "x": np.ones(1 + (step == 4999))}
        )
        history.fetch()
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    found = history.as_arrays()
    assert used < 5000 * 2 * (4 + 1 + 8)
    assert found["loss"].tolist() == list(range(5000))
    assert [x.shape for x in found["x"]] == [(1,)] * 4999 + [(2,)]


def test_metrics_are_read_only_long_after_their_step(counter, monkeypatch):
    started, lags = [], []

    class Watched:
        def __init__(self):
            started.append(self)

        def __array__(self, dtype=None, copy=None):
            if len(started) < MANY:
                lags.append(len(started) - 1 - started.index(self))
            return np.zeros(())

    def step(state, batch, step=counter._runner.on_batch):
        state, metrics = step(state, batch)
        return state, metrics | {"loss": Watched()}

    monkeypatch.setattr(counter._runner, "on_batch", step)
    count(counter, [1.0] * MANY)
    assert min(lags) >= 32


def test_ctrl_c_while_waiting_for_the_last_metrics_loses_nothing(counter, monkeypatch, ctrl_c):
    class Slow:
        def __array__(self, dtype=None, copy=None):
            ctrl_c()
            return np.zeros(())

    def step(state, batch, step=counter._runner.on_batch):
        state, metrics = step(state, batch)
        return state, metrics | {"slow": Slow()}

    monkeypatch.setattr(counter._runner, "on_batch", step)
    assert interrupted(counter, [1.0] * 3) == (3, 3)


ENDLESS = """
import itertools, signal
import jaxkv

def batches():
    for index in itertools.count():
        if index == 100:
            print("running", flush=True)
        yield 1.0

signal.signal(signal.SIGINT, signal.default_int_handler)
trainer = jaxkv.Trainer(lambda w, x: -w * x, jaxkv.sgd(1.0))
try:
    trainer.fit(trainer.init(0.0), batches())
except KeyboardInterrupt as error:
    state, history = error.state, error.history
print(int(trainer.params(state)), int(state.step), len(history["loss"]))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="SIGINT cannot be sent to one process.")
def test_sigint_to_a_real_process_leaves_a_whole_state():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", ENDLESS], **pipes) as process:
        try:
            assert process.stdout.readline() == "running\n"
            process.send_signal(signal.SIGINT)
            out, err = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 0, err
    weight, steps, losses = map(int, out.split())
    assert weight == steps == losses >= 100


def test_runs_outside_the_main_thread(counter):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        state, _ = pool.submit(count, counter, [1.0] * 2).result()
    assert counter.params(state) == 2


@pytest.mark.parametrize(
    "batches, options, error, message",
    [
        ({"x": np.ones(2)}, {}, TypeError, "iterable of batches"),
        (pd.DataFrame({"x": [1.0]}), {}, TypeError, "iterable of batches"),
        (generator, {}, TypeError, "iterable of batches"),
        ([1.0], {"steps": -1}, ValueError, "steps"),
        ([1.0], {"evaluate_every": 2}, ValueError, "without evaluate"),
        ([1.0], {"checkpoint_every": 2}, ValueError, "without checkpoint"),
        ([1.0], {"evaluate": fail, "evaluate_every": 0}, ValueError, "evaluate_every"),
        ([1.0], {"evaluate": [1.0]}, TypeError, "evaluate must be"),
        ([1.0], {"overwrite": "no"}, TypeError, "overwrite must be"),
        ([1.0], {"checkpoint": True}, TypeError, "checkpoint must be"),
    ],
)
def test_bad_arguments_are_refused_before_any_step(counter, batches, options, error, message):
    state = counter.init(0.0)
    with pytest.raises(error, match=message):
        counter.fit(state, batches, **options)
    assert counter.params(state) == 0
