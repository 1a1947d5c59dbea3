"""However a drawn script is interrupted, it has trained every batch once when it ends."""

import contextlib
import json
import random
import signal
import sys

import pytest

from tests.hosts import jobs
from tests.train.fit import drawn
from tests.train.fit.drawn import Attempt, Script, Trouble
from tests.train.fit.test_resume import handling_sigterm, leave

LOCAL = [name for name in drawn.PLACEMENTS if not name.startswith("dist_")]
CATCHABLE = ["SIGINT", "SIGTERM", "error"]


def seeds(usual, more):
    return [
        *range(usual),
        *(pytest.param(x, marks=pytest.mark.exhaustive) for x in range(usual, more)),
    ]


@pytest.fixture(scope="module")
def trainers(tmp_path_factory):
    return {name: drawn.trainer_for(name, tmp_path_factory.mktemp("rows")) for name in LOCAL}


@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize("seed", seeds(10, 400))
def test_in_one_process(trainers, tmp_path, seed):
    """The script is run again, or its call is tried again with the state that is recovered."""
    rng, attempt = random.Random(seed), None
    script = Script.draw(rng, LOCAL[seed % len(LOCAL)])
    trainer = trainers[script.placement]
    for trouble in [*(Trouble.draw(rng, CATCHABLE) for _ in range(4)), None]:
        # A timer could strike outside the test, and a used-up stream cannot be passed again.
        trouble = trouble and trouble._replace(place=trouble.place.replace("any time", "data"))
        if attempt and script.calls == "each epoch" and rng.random() < 0.5:
            attempt.trouble, attempt.state = trouble, trainer.recover(attempt.state)
        else:
            attempt = Attempt(script, trainer, tmp_path, trouble)
        attempt.has_struck = False
        with contextlib.suppress(KeyboardInterrupt, SystemExit, OSError), handling_sigterm(leave):
            attempt.go_on()
            assert not attempt.has_struck
            attempt.check()
            attempt = None
        assert attempt is None or attempt.has_struck


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(len(drawn.PLACEMENTS), 70))
def test_in_real_processes(tmp_path, seed):
    rng, placement = random.Random(seed), [*drawn.PLACEMENTS][seed % len(drawn.PLACEMENTS)]
    script, workers = Script.draw(rng, placement), 1 if placement in LOCAL else 2
    troubles = [Trouble.draw(rng, [kind], workers) for kind in [*CATCHABLE, "SIGKILL"]]
    command = [sys.executable, drawn.__file__] if workers == 1 else jobs.launcher(2, drawn.__file__)
    for trouble in [*([x] for x in rng.sample(troubles, 4)), []]:
        env = jobs.environment(devices=2 // workers, **jobs.sharing_compilations(tmp_path))
        done = jobs.run([*command, tmp_path, *map(json.dumps, [script, *trouble])], env)
        if workers == 1 and "checked" not in done.stdout:
            kind = trouble[0].kind if trouble else None
            assert done.returncode == (-signal.Signals[kind] if kind != "error" else 1), done.stderr
    assert done.returncode == 0 and done.stdout.count("checked") == workers, done.stderr
