"""The reducer of several workers conforms, and each of their stores keeps its own timeout."""

import pytest

from tests.distributed.reducers import conformance
from tests.hosts.jobs import Job

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("pair"), 2, "sync", "conforming", "own_timeouts")


@pytest.mark.parametrize("check", conformance.CHECKS)
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_the_reducer_conforms(pair, mode, check):
    assert [found[mode, check] for found in pair.results("conforming")] == ["no error"] * 2


def test_a_later_store_does_not_shorten_an_earlier_ones_timeout(pair):
    for pushed, trained in pair.results("own_timeouts"):
        assert (pushed.tolist(), trained.tolist()) == ([2], [-2])
