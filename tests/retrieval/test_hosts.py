"""Workers and servers write deltas and answer `top_k` as one device does."""

import numpy as np
import pytest

from tests.hosts.jobs import Job
from tests.retrieval.test_top_k import assert_found, plain_search


@pytest.mark.slow
@pytest.mark.parametrize(("scenario", "workers"), [("sharded", 2), ("on_servers", 1)])
def test_each_worker_gets_its_own_answers_and_the_delta_is_exact(tmp_path, scenario, workers):
    results = Job(tmp_path, workers, "serving", scenario, devices=2).results(scenario)

    for own in results:
        np.testing.assert_array_equal(*own["exported"])
        queries, ids, exclude, count = own["request"]
        for name, size in ("of all", len(ids)), ("of some", count):
            expected = plain_search(queries, ids[:size].tolist(), own["table"][:size], 4, exclude)
            assert_found(own[name], expected)
        assert "There is no export" in own["bad base"]
        assert ("must be numbers of the shape" in own["bad query"]) == (workers == 2)
