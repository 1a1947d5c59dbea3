"""Several hosts give one process's weights and warnings for batches of any sizes."""

import sys

import jax
import numpy as np
import optax
import pytest

from tests.hosts.jobs import Job
from tests.hosts.scenarios import uneven

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def with_servers(tmp_path_factory):
    start = lambda _, *script: [sys.executable, *script]  # noqa: E731
    directory = tmp_path_factory.mktemp("servers")
    return Job(directory, 1, "uneven", "on_a_server", "by_place", start=start)


def check(weights, told):
    optimizer, expected = optax.MultiSteps(optax.adagrad(0.1), 2), np.zeros(uneven.ROWS, "f")
    state = optimizer.init(expected)
    for ids in uneven.BATCHES:
        updates, state = optimizer.update(jax.grad(uneven.loss_fn)(expected, ids), state)
        expected = optax.apply_updates(expected, updates)

    np.testing.assert_allclose(weights, expected, atol=1e-6)
    for text in ("last 1 gradients were accumulated", "has missing values", "skipped 1 of 2 steps"):
        assert any(text in message for message in told), told


def test_synchronous_workers(tmp_path):
    for result in Job(tmp_path, 2, "uneven", "synchronous").results("synchronous"):
        check(*result)


def test_a_server(with_servers):
    check(*with_servers.result("on_a_server", 0))


def test_several_servers_refuse_a_rule_that_goes_by_place_and_go_on(with_servers):
    dense, sparse, after = with_servers.result("by_place", 0)
    assert dense.startswith("KVStoreError") and "goes by their order" in dense
    assert sparse.startswith("KVStoreError") and "goes by the ids" in sparse
    assert after.tolist() == [0, 1, 2, 3]
