"""What the releases saved still opens, and leads to the weights that they reached."""

import pickle
import sys
from pathlib import Path

import pytest

import jaxkv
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
