"""MovieLens reaches the same error with every store."""

import re
import sys

import pytest

from tests.hosts import jobs

EXAMPLE = jobs.ROOT / "examples" / "movielens_trainer.py"


def errors(command):
    done = jobs.run(command, jobs.environment(JAX_DISABLE_MOST_OPTIMIZATIONS="0"))
    assert done.returncode == 0, done.stderr
    return [float(error) for error in re.findall(r"Held-out RMSE: (\S+)", done.stdout)]


@pytest.fixture(scope="module")
def alone():
    (error,) = errors([sys.executable, EXAMPLE, "--cpu-devices=2"])
    return error


@pytest.mark.slow
def test_sharded_tables_learn_well(alone):
    assert 0.8 < alone < 0.88


@pytest.mark.slow
@pytest.mark.parametrize(
    ("store", "margin"),
    [("dist_sync", 2e-4), pytest.param("dist_async", 0.01, marks=pytest.mark.exhaustive)],
)
def test_two_workers_do_as_well(alone, store, margin):
    found = errors(jobs.launcher(2, EXAMPLE, f"--kvstore={store}"))
    assert found == pytest.approx([alone] * 2, abs=margin)
