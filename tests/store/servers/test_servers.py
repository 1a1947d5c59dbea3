"""A `"dist_async"` job applies each push once, with the result that one process would get."""

import re
import sys

import jax
import numpy as np
import pytest

import jaxkv
from tests.hosts import jobs, model
from tests.hosts.jobs import Job
from tests.hosts.model import assert_close
from tests.hosts.scenarios import servers
from tests.tables import conformance
from tests.train import twins

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    """A script that runs without the launcher, and so starts Ray itself."""
    training = "lazy_training", "moving_between_servers", "unforeseen_rows", "other_trainer_calls"
    names = (
        "large_table",
        "store_calls",
        *training,
        "rewritten",
        "order_of_exchanges",
        "class_in_the_script",
        "refusals",
        "conforming",
        "accumulating",
        "compressing",
        "told_to_shard",
        "niceness",
        "sockets",
        "dead_server",
    )
    start = lambda _, *script: [sys.executable, *script]  # noqa: E731
    return Job(tmp_path_factory.mktemp("single"), 1, "servers", *names, start=start)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    names = (
        "concurrent_pushes",
        "staleness",
        "niceness",
        "disagreements",
        "sockets",
        "momentum",
        "uneven_fits",
        "owned_checkpoints",
        "one_leaves",
    )
    return Job(tmp_path_factory.mktemp("pair"), 2, "servers", *names)


@pytest.fixture(scope="module")
def restarted(pair):
    return Job(pair.directory, 2, "servers", "momentum_resumed", "one_is_killed")


def test_every_call_gives_what_a_local_store_gives(single):
    found, saved, restored = single.result("store_calls", 0)
    local, expected = servers.calls_on(jaxkv.create("device"))
    assert_close(found, expected)
    assert_close(restored, saved)
    blank = jax.tree.map(np.zeros_like, local)
    assert_close(jaxkv.restore(single.directory / "store", blank).pull(3), saved)


def test_a_checkpoint_on_servers_takes_an_edit_and_belongs_to_one_branch(pair):
    for weights, refusal in pair.results("owned_checkpoints"):
        assert weights == [2 * 5, 3 * 5] and "overwrite=True" in refusal


def test_one_worker_trains_as_one_process_does(single):
    trainer, batches = model.alone(model.lazy_optimizer()), model.make_batches()
    state, history = trainer.fit(trainer.init(model.make_params()), batches, progress=False)
    outputs = trainer.apply(model.predict, state, batches[0])
    expected = trainer.params(state), history["loss"], outputs, True
    assert_close(single.result("lazy_training", 0), expected)


def test_a_rewritten_model_trains_as_its_twin(single):
    twins.assert_trained_as_by_hand(twins.by_rows(), *single.result("rewritten", 0))


def test_fit_pulls_for_the_next_step_before_this_one_is_pushed(single):
    order = single.result("order_of_exchanges", 0)
    for step in 2, 3:  # Only the answer to the first push tells that pulling ahead is safe.
        assert order.index(("start_pull", step + 1)) < order.index(("push", step))


BESIDE_A_CLUSTER = """
import os, subprocess, sys
from jaxkv.store.servers import start_on_loopback
os.environ["RAY_ADDRESS"] = start_on_loopback()
sys.exit(subprocess.call(sys.argv[1:]))
"""


@pytest.mark.skipif(not jobs.unshare(), reason="Ray may look for an outside address")
def test_workers_join_a_cluster_that_is_already_running(tmp_path):
    def start(*job):
        return [sys.executable, "-c", BESIDE_A_CLUSTER, *jobs.launcher(*job)]

    job = Job(tmp_path, 2, "servers", "on_given_cluster", start=start)
    for total, joined, given in job.results("on_given_cluster"):
        assert total.tolist() == [2, 2]
        assert joined == given


def test_a_checkpoint_goes_on_with_other_servers_or_none(single):
    batches = model.make_batches()
    expected, saved = model.with_optax(batches), model.with_optax(batches[:3])
    saved["users"] = np.concatenate([saved["users"], model.make_params(7, 14)["users"][11:]])
    assert_close(single.result("moving_between_servers", 0), (expected, saved))
    trainer = model.alone(model.with_momentum())
    state = jaxkv.restore(single.directory / "trainer", trainer.init(model.make_params(3)))
    assert_close(trainer.params(trainer.fit(state, batches[3:], progress=False)[0]), expected)


def test_rows_that_the_weights_choose_are_pulled_too(single):
    trainer = jaxkv.Trainer(servers.hard_loss, jaxkv.sgd(0.05))
    expected = model.trained(trainer, model.make_params(), servers.HARD_BATCHES)
    assert_close(single.result("unforeseen_rows", 0), expected)


def test_a_change_of_rate_reaches_the_servers_and_keeps_their_state(single):
    expected = np.array([0, -0.1 - 0.01 * 1.5, 0]), np.arange(3)
    assert_close(single.result("other_trainer_calls", 0), expected)


def test_a_model_whose_class_the_servers_cannot_import(single):
    assert single.result("class_in_the_script", 0).tolist() == [0, -1, -2, 3]


def test_a_save_does_not_wait_for_ever_for_another(single):
    assert "another worker is still saving" in single.result("refusals", 0)["lock"]


def test_a_worker_never_holds_the_table(single):
    read, growth = single.result("large_table", 0)
    assert read.tolist() == [1, -1, -1]
    assert growth < 2**21 * 64 * 4 / 4


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("shape", r"The key 'w' has shape \(4, 2\)"),
        ("raw shape", "server 0 refused a push: Part of a push does not fit"),
        ("raw id", "server 0 refused a push: Part of a push does not fit"),
        ("raw text", "server 0 refused a push: Part of a push does not fit"),
        ("size", "goes by the number of an array's rows"),
        ("norm", "combines an array's rows .* Use num_servers=1"),
        ("accumulate", "combines an array's rows .* Use num_servers=1"),
        ("stock", r"server 0 refused step 1 \(a push\)"),
    ],
)
def test_what_is_refused_leaves_the_servers_serving(single, case, message):
    found = single.result("refusals", 0)
    assert re.match(f"KVStoreError: .*{message}", found[case]), found[case]
    assert np.unique(found["after"]).tolist() == [-1]


def test_a_servers_refusal_of_stock_optax_names_the_remedy(single):
    assert "stock optax optimizers cannot take" in single.result("refusals", 0)["stock"]


@pytest.mark.parametrize("check", conformance.CHECKS)
@pytest.mark.parametrize("num_servers", [1, 2])
def test_a_table_on_servers_conforms(single, num_servers, check):
    found = single.result("conforming", 0)[num_servers, check]
    is_refused = (num_servers, check) == (2, "the_optimizer_sees_the_whole_tree")
    assert re.match("KVStoreError: .* Use num_servers=1" if is_refused else "no error", found), (
        found
    )


def test_several_servers_accumulate_and_save_what_is_pending(single):
    found, warning = single.result("accumulating", 0)
    trainer, batches = model.alone(servers.ACCUMULATING), model.make_batches(8)
    expected = model.trained(trainer, model.make_params(), batches)
    state = jaxkv.restore(single.directory / "pending", trainer.init(model.make_params(1)))

    assert_close(found, expected)
    assert_close(trainer.params(trainer.fit(state, batches[3:], progress=False)[0]), expected)
    assert "The last 3 gradients were accumulated" in warning


def test_gradients_are_compressed_before_they_are_divided_as_on_devices(single):
    expected = [servers.compressed_gradients(jaxkv.create("device"), x) for x in ("2bit", "1bit")]
    assert_close(single.result("compressing", 0), expected)


def test_shard_is_said_to_have_no_effect(single):
    (warning,), weights = single.result("told_to_shard", 0)
    assert "`shard` has no effect" in warning
    assert weights.tolist() == [0, -1, 0]


def test_servers_have_the_priority_of_their_workers(single, pair):
    for server, worker in single.results("niceness") + pair.results("niceness"):
        assert server <= worker


def test_a_frozen_or_killed_server_is_named(single):
    frozen, killed = single.result("dead_server", 0)
    assert frozen.startswith("WorkerError: step 2 (a pull) failed: timed out after 5 s; server 1")
    assert re.match("WorkerError: .* failed: server 1 is gone", killed)


@pytest.mark.skipif(not jobs.unshare(), reason="other programs' sockets would be listed too")
def test_all_listens_on_loopback(single, pair):
    assert set() < single.result("sockets", 0) | pair.result("sockets", 0) <= jobs.LOOPBACK


def test_concurrent_and_repeated_pushes_are_each_applied_once(pair):
    ids, tables = zip(*pair.results("concurrent_pushes"), strict=True)
    expected = -(np.bincount(np.ravel(ids)) + 2)
    assert [table.tolist() for table in tables] == [expected.tolist()] * 2


def test_staleness_is_bounded(pair):
    leads, stalled = pair.result("staleness", 0)
    assert max(leads) <= 2
    assert re.match(r"WorkerError: step 3 .* 1 s; rank 1 is more than max_staleness=0", stalled)


def test_workers_with_uneven_batches_start_their_next_steps_level(pair):
    assert_close(pair.results("uneven_fits"), [np.array([-11, -2])] * 2)


def test_a_disagreement_is_named_on_every_worker(pair):
    for shape, key in pair.results("disagreements"):
        assert "is float32[2] on rank 0 but float32[3] on rank 1" in shape
        assert "the key [0] is float32[] on rank 0 but absent on rank 1" in key


def test_a_worker_may_push_once_and_leave(pair):
    assert pair.result("one_leaves", 1).tolist() == [6, 6]
    assert pair.done.returncode == 0, pair.done.stderr


def test_momentum_survives_a_restart_of_everything(restarted):
    velocities = np.cumsum(0.9 ** np.arange(12))
    assert_close(restarted.results("momentum_resumed"), [np.full(3, -0.1 * velocities.sum())] * 2)


def test_the_job_outlives_a_killed_worker(restarted):
    assert restarted.result("one_is_killed", 1).tolist() == [6, 6]
    assert "rank 0 was killed by SIGKILL" in restarted.done.stderr
    assert restarted.done.returncode == 1


def test_a_frozen_worker_that_comes_back_does_not_undo_the_others_work(tmp_path):
    failure, value = Job(tmp_path, 2, "servers", "comes_back").results("comes_back")
    assert failure.startswith("WorkerError: init failed: rank 0 was silent for so long")
    assert value == 5
