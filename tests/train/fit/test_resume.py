"""A script that is run again goes on where it was. Batch `i` adds 1 to row `i`."""

import contextlib
import os
import signal
import time
from functools import partial

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv.train.fit import _checkpoints, _signals

SIZE = 20
BATCHES = [np.array([i]) for i in range(SIZE)]
ONCE = [1] * SIZE


def loss_fn(table, ids):
    """A negative id makes a step that is skipped."""
    return -table[ids].sum() / (ids[0] >= 0)


def trainer_for(**options):
    return jaxkv.Trainer(loss_fn, jaxkv.sgd(1.0), devices=jax.devices()[:1], **options)


@pytest.fixture(scope="module")
def trainer():
    return trainer_for()


def fit(trainer, batches, path, state=None, **options):
    options = {"checkpoint": path, "checkpoint_every": 4, "resume": True} | options
    state = state or trainer.init(np.zeros(SIZE, np.float32))
    return trainer.fit(state, batches, progress=False, **options)


def counts(trainer, state):
    return np.asarray(trainer.params(state)).tolist()


def saved_step(path):
    return jaxkv.restore(path, {"step": 0}, partial=True)["step"]


def restored(trainer, path):
    return jaxkv.restore(path, trainer.template(np.zeros(SIZE, np.float32)))


def until(count, batches=BATCHES, action=None):
    for number, batch in enumerate(batches):
        if number == count and action is None:
            raise OSError("The machine is gone.")
        if number == count:
            action()
        yield batch


def terminate():
    signal.raise_signal(signal.SIGTERM)


@contextlib.contextmanager
def handling_sigterm(handler):
    usual = signal.signal(signal.SIGTERM, handler)
    try:
        yield
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, usual)


def leave(*_):
    raise SystemExit(143)


class Counter:
    """An iterator that can be set to a position, and tells what it has read."""

    def __init__(self, fails_at=None, rewinds=False, batches=BATCHES):
        self.rewinds, self.batches = rewinds, batches
        self.next, self.read, self.fails_at = np.int64(0), [], fails_at

    def __iter__(self):
        self.next *= not self.rewinds
        return self

    def __next__(self):
        if self.next in (self.fails_at, len(self.batches)):
            raise OSError if self.next == self.fails_at else StopIteration
        self.read.append(self.next)
        self.next += 1
        return self.batches[self.next - 1]

    def get_state(self):
        return {"next": self.next, 3: (b"\xff",)}

    def set_state(self, state):
        assert state[3] == (b"\xff",)
        self.next = state["next"]


def test_intervals_and_the_limit_count_from_the_first_batch(trainer, tmp_path):
    options = {"steps": 17, "evaluate": lambda state: state.step, "evaluate_every": 5}
    with pytest.raises(OSError):
        fit(trainer, until(11), tmp_path, **options)
    state, history = fit(trainer, BATCHES, tmp_path, **options)

    assert counts(trainer, state) == [1] * 17 + [0] * 3
    assert len(history["loss"]) == 9
    np.testing.assert_equal(history["evaluation"], {"step": [10, 15, 17], "value": [10, 15, 17]})

    state, history = fit(trainer, BATCHES, tmp_path, **options)
    assert (state.step, len(history["loss"]), history["evaluation"]["value"]) == (17, 0, [17])


@pytest.mark.filterwarnings("ignore:`fit` skipped")
def test_skipped_steps_count_as_consumed(trainer, tmp_path):
    batches = [np.array([-1]), np.array([-1]), *BATCHES]
    with pytest.raises(OSError):
        fit(trainer, until(9, batches), tmp_path)
    assert counts(trainer, fit(trainer, batches, tmp_path)[0]) == ONCE


@pytest.mark.parametrize("offload", [False, True], ids=["plain", "reading ahead"])
def test_a_source_with_a_state_reads_no_batch_again(tmp_path, offload):
    trainer = trainer_for(offload=offload)
    with pytest.raises(OSError):
        fit(trainer, Counter(fails_at=11), tmp_path)
    state, _ = fit(trainer, source := Counter(rewinds=True), tmp_path)
    assert (counts(trainer, state), source.read) == (ONCE, list(range(8, SIZE)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["dataset", "loader"])
def test_grain_goes_on_in_its_shuffled_order(trainer, tmp_path, kind):
    grain, read = pytest.importorskip("grain"), []

    class Noting(grain.transforms.Map):
        def map(self, batch):
            read.append(batch[0])
            return batch

    def source():
        one_by_one = grain.ReadOptions(0, 0)
        if kind == "dataset":
            shuffled = grain.MapDataset.source(BATCHES).shuffle(seed=0).map(Noting())
            return shuffled.to_iter_dataset(one_by_one)
        order = grain.samplers.IndexSampler(SIZE, shuffle=True, num_epochs=1, seed=0)
        own = {"operations": [Noting()], "read_options": one_by_one}
        return grain.DataLoader(data_source=BATCHES, sampler=order, **own)

    fit(trainer, source(), tmp_path, steps=7)
    state, _ = fit(trainer, source(), tmp_path)
    assert counts(trainer, state) == ONCE
    assert sorted(read) == list(range(SIZE)) != read


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_source_that_refuses_its_saved_state_is_replayed(trainer, tmp_path):
    grain = pytest.importorskip("grain")

    class Source:  # Its `repr`, which Grain compares, holds its address.
        __len__, __getitem__ = BATCHES.__len__, BATCHES.__getitem__

    order, one_by_one = grain.samplers.IndexSampler(SIZE, num_epochs=1), grain.ReadOptions(0, 0)
    first, second = (
        grain.DataLoader(data_source=Source(), sampler=order, read_options=one_by_one) for _ in "ab"
    )
    fit(trainer, first, tmp_path, steps=7)
    with pytest.warns(UserWarning, match="reads and drops the first 7"):
        assert counts(trainer, fit(trainer, second, tmp_path)[0]) == ONCE


def test_a_state_that_cannot_be_saved_is_replayed(trainer, tmp_path):
    source = Counter()
    source.get_state = object
    with pytest.warns(UserWarning, match="cannot be saved, so resume=True will read"):
        fit(trainer, source, tmp_path, steps=3)
    assert counts(trainer, fit(trainer, Counter(), tmp_path)[0]) == ONCE


@pytest.mark.parametrize("source", ["list", "shared iterator", "shared state"])
@pytest.mark.parametrize("crash", [3, 14, 19])
def test_a_script_may_call_fit_for_each_epoch(trainer, tmp_path, crash, source):
    def script(crash):
        shared = Counter(crash) if source == "shared state" else until(crash)
        state = trainer.init(np.zeros(SIZE, np.float32))
        for start in range(0, SIZE, 5):
            own = until(crash and crash - start, BATCHES[start : start + 5])
            state, _ = fit(trainer, own if source == "list" else shared, tmp_path, state, steps=5)
        return counts(trainer, state)

    with pytest.raises(OSError):
        script(crash)
    assert script(None) == script(None) == ONCE


def test_a_call_that_is_passed_over_returns_its_own_evaluations(trainer, tmp_path, caplog):
    def script():
        state, found = trainer.init(np.zeros(SIZE, np.float32)), []
        for _ in range(3):
            options = {"evaluate": lambda state: state.step, "evaluate_every": 4}
            state, history = fit(trainer, BATCHES[:5], tmp_path, state, **options)
            found.append(history["evaluation"]["value"].tolist())
        return found

    assert script() == [[4, 5], [9, 10], [14, 15]]
    assert script() == [[4, 5], [9, 10], [15]]
    assert caplog.messages == [f"Resuming from {tmp_path}, after batch 5 of `fit` number 3."]


@pytest.mark.parametrize("crash", [2, 7])
def test_the_state_of_a_failed_call_goes_on_where_that_was(trainer, tmp_path, crash):
    with pytest.raises(OSError) as caught:
        fit(trainer, until(crash), tmp_path)
    state, history = fit(trainer, BATCHES, tmp_path, caught.value.state)
    assert (counts(trainer, state), len(history["loss"])) == (ONCE, SIZE - crash)


@pytest.mark.parametrize("copied", [jax.device_put, partial(jax.tree.map, jax.numpy.copy)])
def test_a_copy_of_the_state_knows_which_call_is_next(trainer, tmp_path, copied):
    with pytest.raises(OSError) as caught:
        fit(trainer, until(2), tmp_path)
    state, _ = fit(trainer, BATCHES, tmp_path, copied(caught.value.state))
    state, _ = fit(trainer, BATCHES, tmp_path, copied(state))
    with pytest.raises(OSError) as caught:
        fit(trainer, until(6), tmp_path, state)
    state, history = fit(trainer, BATCHES, tmp_path, copied(caught.value.state))
    assert (counts(trainer, state), len(history["loss"])) == ([3] * SIZE, SIZE - 6)


def test_a_state_that_was_saved_in_a_handler_goes_on_where_it_was(trainer, tmp_path):
    with pytest.raises(OSError) as caught:
        fit(trainer, until(6), tmp_path)
    jaxkv.save(tmp_path, caught.value.state)
    assert counts(trainer, fit(trainer, BATCHES, tmp_path, restored(trainer, tmp_path))[0]) == ONCE


def test_a_script_may_take_turns_between_two_paths(trainer, tmp_path):
    def script(crash):
        state = None
        for start in range(0, SIZE, 5):
            own = until(crash and crash - start, BATCHES[start : start + 5])
            state, _ = fit(trainer, own, tmp_path / str(start % 2), state)
        return counts(trainer, state)

    for crash in 9, 14, 16:
        with pytest.raises(OSError):
            script(crash)
    assert script(None) == script(None) == ONCE


@pytest.mark.parametrize("alike", [False, True], ids=["other batches", "the same batches"])
def test_a_day_may_have_several_epochs(trainer, tmp_path, alike):
    def job(crash):
        state = restored(trainer, tmp_path)
        for epoch in range(3):
            own = BATCHES[5:10] if alike else BATCHES[5 + 5 * epoch :][:5]
            state, _ = fit(trainer, until(crash and crash - 5 * epoch, own), tmp_path, state)
        return counts(trainer, state)

    fit(trainer, BATCHES[:5], tmp_path)
    for crash in 2, 9, 14:
        with pytest.raises(OSError):
            job(crash)
    assert job(None) == job(None) == ([1] * 5 + [3] * 5 + [0] * 10 if alike else ONCE)


def test_a_script_of_two_stages_may_get_resume_only_when_it_is_run_again(trainer, tmp_path):
    def script(resume, epochs):
        state, _ = fit(trainer, BATCHES[:5], tmp_path / "first", resume=resume)
        for _ in range(epochs):
            state, _ = fit(trainer, BATCHES[5:], tmp_path / "second", state, resume=resume)
        return counts(trainer, state)

    script(False, 2)
    assert script(True, 3) == [1] * 5 + [3] * 15


def test_an_error_while_passing_over_a_call_leaves_the_script_at_that_call(trainer, tmp_path):
    def script(*sources):
        state = None
        for source in sources:
            try:
                state, _ = fit(trainer, source, tmp_path, state)
            except OSError as error:
                state, _ = fit(trainer, BATCHES, tmp_path, error.state)
        return counts(trainer, state)

    script(BATCHES, until(2))
    assert script(until(2), until(7), BATCHES) == [3] * SIZE
    assert fit(trainer, BATCHES, tmp_path, restored(trainer, tmp_path))[0].step == 3 * SIZE


def test_a_trained_state_is_not_given_up_for_a_checkpoint(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(_checkpoints, "_FREED_BYTES", 0)
    fit(trainer, BATCHES, tmp_path)
    own, _ = trainer.step(trainer.init(np.zeros(SIZE, np.float32)), BATCHES[0])
    with pytest.raises(ValueError, match="would replace this state, at step 1"):
        fit(trainer, BATCHES, tmp_path, own)
    assert counts(trainer, own) == [1] + [0] * (SIZE - 1)


def test_batches_are_checked_as_the_saved_vocabulary_reads_them(tmp_path):
    def script(steps, **options):
        vocabularies = {"id": jaxkv.Vocabulary(4, **options)}
        own = jaxkv.Trainer(
            lambda t, x: t[x["id"]].sum(), jaxkv.sgd(1.0), vocabularies=vocabularies
        )
        batches = [{"id": np.array([-1])}] * 3
        return fit(own, batches, tmp_path, own.init(np.ones(4, "f")), steps=steps)

    script(2, padding=())
    state, history = script(None)
    assert (state.step, history["loss"].tolist()) == (3, [-1])


def test_a_failed_evaluation_does_not_cost_the_checkpoint(trainer, tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(trainer, BATCHES[:3], tmp_path, evaluate=lambda _: 1 / 0)
    _, history = fit(trainer, BATCHES[:3], tmp_path, evaluate=lambda state: state.step)
    assert (len(history["loss"]), history["evaluation"]["value"]) == (0, [3])


def test_a_first_batch_that_was_refused_may_be_mended(trainer, tmp_path):
    with pytest.raises(TypeError) as caught:
        fit(trainer, [np.array([0.5])], tmp_path)
    assert counts(trainer, fit(trainer, BATCHES, tmp_path, caught.value.state)[0]) == ONCE


def changed_at(index):
    return [np.array([0]) if number == index else batch for number, batch in enumerate(BATCHES)]


@pytest.mark.parametrize("source", [list, iter, jax.device_put])
@pytest.mark.parametrize(
    "others", [BATCHES[1:], changed_at(5), changed_at(7), [BATCHES[0], *BATCHES[7:0:-1]]]
)
def test_batches_that_were_not_trained_on_are_not_passed_over(trainer, tmp_path, others, source):
    fit(trainer, source(BATCHES), tmp_path, steps=8)
    first = trainer.init(np.zeros(SIZE, np.float32))
    with pytest.raises(ValueError, match=r"not the batches .*`jaxkv\.restore`"):
        fit(trainer, source(others), tmp_path, first)
    assert counts(trainer, fit(trainer, BATCHES, tmp_path, first)[0]) == ONCE


def test_a_call_that_is_passed_over_may_not_have_grown(trainer, tmp_path):
    state, _ = fit(trainer, BATCHES[:3], tmp_path)
    fit(trainer, BATCHES[3:], tmp_path, state)
    with pytest.raises(ValueError, match="ended after 3 batches, but there are more"):
        fit(trainer, BATCHES[:4], tmp_path)


@pytest.mark.parametrize("source", [list, iter, lambda own: Counter(batches=own)])
def test_the_daily_recipe_trains_each_days_batches_once(trainer, tmp_path, source):
    def job(batches):
        state = restored(trainer, tmp_path) if any(tmp_path.iterdir()) else None
        return counts(trainer, fit(trainer, batches, tmp_path, state)[0])

    for start, stop in (0, 4), (4, 12), (12, SIZE):
        today = BATCHES[start:stop]
        if start == 4:
            with pytest.raises(OSError):
                job(until(6, today))
            with pytest.raises(ValueError, match="not the batches"):
                job(BATCHES[12:])
        assert job(source(today)) == job(source(today)) == [1] * stop + [0] * (SIZE - stop)


@pytest.mark.parametrize("today", [changed_at(2)[:4], BATCHES[:2]])
def test_a_day_may_begin_like_the_last(trainer, tmp_path, today):
    fit(trainer, BATCHES[:4], tmp_path)
    with pytest.raises(ValueError, match="cannot be read again"):
        fit(trainer, iter(today), tmp_path, restored(trainer, tmp_path))
    state, _ = fit(trainer, today, tmp_path, restored(trainer, tmp_path))
    expected = np.bincount(np.concatenate(BATCHES[:4] + today), minlength=SIZE)
    assert counts(trainer, state) == expected.tolist()


def test_a_state_that_was_restored_by_hand_is_no_new_epoch(trainer, tmp_path):
    state, _ = fit(trainer, BATCHES, tmp_path, steps=6)
    state, _ = fit(trainer, BATCHES, tmp_path, jaxkv.restore(tmp_path, state))
    assert counts(trainer, state) == ONCE


def test_a_large_state_makes_room_for_the_restored_one(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(_checkpoints, "_FREED_BYTES", 0)
    fit(trainer, BATCHES, tmp_path, steps=6)
    other = trainer.init(np.zeros(SIZE + 1, np.float32))
    with pytest.raises(ValueError, match="does not match"):
        fit(trainer, BATCHES, tmp_path, other)
    first = trainer.init(np.zeros(SIZE, np.float32))
    assert counts(trainer, fit(trainer, BATCHES, tmp_path, first)[0]) == ONCE
    assert first.table.params.is_deleted() and not other.is_consumed


def test_what_cannot_be_resumed_is_refused(trainer, tmp_path):
    state, _ = fit(trainer, BATCHES, tmp_path)
    with pytest.raises(ValueError, match="after 20 batches, but there are only 3"):
        fit(trainer, BATCHES[:3], tmp_path)
    with pytest.raises(ValueError, match="the path as `checkpoint`"):
        trainer.fit(state, BATCHES, resume=True)
    jaxkv.save(tmp_path, state)
    with pytest.raises(ValueError, match="does not say how many batches"):
        fit(trainer, BATCHES, tmp_path)
    (tmp_path / "jaxkv-checkpoint.json").unlink()
    with pytest.raises(ValueError, match=r"damaged: .*json is missing"):
        fit(trainer, BATCHES, tmp_path)


def test_sigterm_saves_and_then_runs_the_users_handler(trainer, tmp_path):
    seen = []
    with handling_sigterm(lambda *_: seen.append(saved_step(tmp_path))):
        state, _ = fit(trainer, until(6, action=terminate), tmp_path)
    assert (seen, counts(trainer, state)) == ([7], ONCE)


def test_sigterm_saves_though_it_has_ended_the_loader_too(trainer, tmp_path):
    def fail():
        terminate()
        raise EOFError

    with handling_sigterm(leave), pytest.raises(SystemExit):
        fit(trainer, until(6, action=fail), tmp_path)
    assert saved_step(tmp_path) == 6
    assert counts(trainer, fit(trainer, BATCHES, tmp_path)[0]) == ONCE


def test_sigterm_does_not_wait_for_a_batch_that_never_comes(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(_signals.Termination, "patience", 0.01)
    monkeypatch.setattr(signal, "raise_signal", leave)

    def stall():
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)

    with handling_sigterm(signal.SIG_DFL), pytest.raises(SystemExit):
        fit(trainer, until(6, action=stall), tmp_path)
    assert saved_step(tmp_path) == 6


def test_sigterm_ends_a_process_that_the_system_spares(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "raise_signal", lambda _: None)  # As for the first of a container.
    batches = until(6, action=lambda: os.kill(os.getpid(), signal.SIGTERM))
    with handling_sigterm(signal.SIG_DFL), pytest.raises(SystemExit, match="143"):
        fit(trainer, batches, tmp_path)
    assert saved_step(tmp_path) == 7


def test_without_a_checkpoint_sigterm_is_left_alone(trainer):
    with handling_sigterm(leave), pytest.raises(SystemExit) as caught:
        trainer.fit(trainer.init(np.zeros(SIZE, "f")), until(2, action=terminate), progress=False)
    assert caught.value.state.step == 2
