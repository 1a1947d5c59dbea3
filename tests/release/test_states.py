"""What the releases saved or pickled still opens, and leads to the weights that they reached.

The tests are in one file, and so in one process, because they compile the same programs.
"""

import dataclasses
import pickle
import sys
from pathlib import Path

import pytest

import jaxkv
from jaxkv.compat import load_pickle
from tests.hosts import jobs
from tests.release import cases
from tests.release.cases import RELEASES
from tests.release.stored import assert_recorded, sampled


@pytest.mark.parametrize(
    ("release", "name"), sampled(lambda release, name: name not in cases.BY_FIELD)
)
def test_a_checkpoint_leads_to_the_recorded_weights(stored, release, name):
    case, directory = RELEASES[release][name], stored / release / name

    state = jaxkv.restore(directory / "checkpoint", like=case.start())

    assert_recorded(case.finish(state), directory / "outcome.npz")


def is_compared(release, name):
    return name not in cases.ON_SERVERS | cases.BY_FIELD


@pytest.mark.parametrize(("release", "name"), sampled(is_compared))
def test_a_pickled_state_and_optimizer_lead_to_the_recorded_weights(
    stored, release, name, tmp_path
):
    case, directory = RELEASES[release][name], stored / release / name
    if isinstance(case, cases.Loop) and name not in cases.HOLD_CLOSURES and not case.is_stack:
        optimizer = load_pickle(directory / "optimizer.pickle")
        case = dataclasses.replace(case, make_optimizer=lambda: optimizer)

    state = case.placed(load_pickle(directory / "state.pickle"), tmp_path)

    assert_recorded(case.finish(state), directory / "outcome.npz")


@pytest.mark.parametrize("name", ["trainer", "trainer_on_store", "trainer_offloaded", "store_2bit"])
def test_a_pickled_state_can_be_kept_as_a_checkpoint(stored, name, tmp_path):
    case, directory = RELEASES["81e6be5"][name], stored / "81e6be5" / name

    jaxkv.save(tmp_path, load_pickle(directory / "state.pickle"))

    assert_recorded(case.finish(jaxkv.restore(tmp_path, case.start())), directory / "outcome.npz")


@pytest.mark.slow
@pytest.mark.parametrize(
    "release", ["6a60baa", pytest.param("81e6be5", marks=pytest.mark.exhaustive)]
)
def test_servers_take_up_the_checkpoints(stored, release, tmp_path):
    script, result = Path(__file__).with_name("on_servers.py"), tmp_path / "result.pickle"

    done = jobs.run(
        [sys.executable, "-m", "jaxkv.launch", "--num-workers=1", script, stored / release, result]
    )

    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = pickle.loads(result.read_bytes())
    for name in cases.ON_SERVERS:
        assert_recorded(outcomes[name], stored / release / name / "outcome.npz")
