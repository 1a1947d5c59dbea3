"""A batch that is read ahead is trained on, and by the thread that read it."""

import concurrent.futures
import contextlib
import threading

import jax
import numpy as np
import pytest

import jaxkv

SIZE = 16


@pytest.fixture(scope="module")
def trainer():
    loss_fn = lambda table, ids: ((table[ids] - 1) ** 2).sum() / 2  # noqa: E731
    return jaxkv.Trainer(loss_fn, jaxkv.sgd(0.5), devices=jax.devices()[:1], offload=True)


class StopAtEvaluation(jaxkv.Callback):
    def on_evaluation(self, step, results, state):
        return True


def fail_at_2(step, _):
    if step == 2:
        raise OSError


@pytest.mark.parametrize("ending", ["callback", "evaluation", "Ctrl-C", "error", "bad batch"])
def test_a_second_fit_gets_all_that_the_first_did_not_train(trainer, ctrl_c, ending):
    def batches():
        for index in range(SIZE):
            if (index, ending) == (5, "Ctrl-C"):
                ctrl_c()
            if (index, ending) == (5, "bad batch"):
                yield np.array([0.5])
            yield np.array([index])

    options = {
        "callback": {"callbacks": [lambda step, _: step == 1]},
        "evaluation": {"callbacks": [StopAtEvaluation()], "evaluate": id, "evaluate_every": 5},
        "error": {"callbacks": [fail_at_2]},
    }
    state, stream = trainer.init(np.zeros(SIZE, np.float32)), batches()
    with contextlib.suppress(KeyboardInterrupt, OSError, TypeError):
        trainer.fit(state, stream, progress=False, **options.get(ending, {}))
    state = trainer.recover(state)
    assert 5 <= state.step <= 6
    assert trainer.params(trainer.fit(state, stream, progress=False)[0]).tolist() == [0.5] * SIZE


def test_threads_that_share_a_trainer_get_the_weights_of_separate_runs(trainer):
    batches = jax.device_put(list(np.random.default_rng(0).integers(SIZE, size=(20, 4))))

    def run(start, before_each=lambda: None):
        own = ((before_each(), batch)[1] for batch in batches)
        state, _ = trainer.fit(trainer.init(np.full(SIZE, start, "f")), own, progress=False)
        return trainer.params(state).tolist()

    in_turn = threading.Barrier(2, timeout=60)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        found = list(pool.map(run, [3, -7], [in_turn.wait] * 2))
    assert found == [run(3), run(-7)]
