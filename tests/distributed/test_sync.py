"""A `"dist_sync"` job gives the results of one process, or says what went wrong."""

import re
import sys

import numpy as np
import pytest

import jaxkv
from tests.hosts import jobs, model
from tests.hosts.jobs import Job
from tests.hosts.model import assert_close
from tests.train import twins
from tests.train.vocabularies import stream

COMMON = "store_calls", "replicated", "sharded", "given_gradients"


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two workers of two devices each. The job ends with rank 1 being killed."""
    more = (
        "mapped_push",
        "catching_up",
        "compressed_store",
        "made_by_functions",
        "disagreements",
        "sockets",
    )
    names = *COMMON, *more, "resumed_by_more", "interrupted", "runs_out", "killed"
    return Job(tmp_path_factory.mktemp("pair"), 2, "sync", *names, devices=2)


@pytest.fixture(scope="module")
def trio(pair):
    """Three workers that start from the pair's last checkpoint."""
    directory = pair.directory / "trio"
    directory.mkdir()
    (directory / "latest").symlink_to(pair.directory / "latest")
    job = Job(
        directory,
        3,
        "sync",
        "resumed",
        *COMMON,
        "compressed_trainer",
        "rewritten",
        "raw_ids",
        "uneven_ids",
        "grown_vocabulary",
    )
    assert job.done.returncode == 0, job.done.stderr
    return job


@pytest.fixture(params=["pair", pytest.param("trio", marks=pytest.mark.slow)])
def job(request):
    return request.getfixturevalue(request.param)


@pytest.mark.slow
def test_a_rewritten_model_trains_as_its_twin(trio):
    twins.assert_trained_as_by_hand(twins.by_rows(), *trio.result("rewritten", 2))


@pytest.mark.slow
def test_all_workers_give_a_key_the_same_row(trio):
    (params, known), *others = trio.results("raw_ids")

    stream.assert_matches_oracle(params, known, jaxkv.adam(0.01), stream.make_batches())
    assert all(own == known for _, own in others)


@pytest.mark.slow
def test_what_one_workers_part_shows_holds_for_all(trio):
    results = trio.results("uneven_ids")

    for found in results:
        assert found["weights"] == [results[0]["weights"][0], 0, 0, 0, 4]
        assert "its vocabulary's ids are text" in str(found["kind"])
        assert "has missing values" in str(found["nan"])


def test_every_call_of_the_store(job):
    size = job.workers
    total = size * (size + 1) // 2
    for rank, found in enumerate(job.results("store_calls")):
        assert found["who"] == (rank, size, "dist_sync")
        assert found["first"].tolist() == [5] * 3
        assert found["sum"].tolist() == [2 * total] * 3
        assert np.unique(found["large"]).tolist() == [total]
        assert (found["broadcast"], found["broadcast"].dtype.name) == (3, "bfloat16")
        assert found["rows"].tolist() == [total - sum(range(size)), total]
        assert found["scanned"].tolist() == [2 * total - 3 * (row < size) for row in range(3)]


def test_a_push_inside_a_map_over_all_devices(pair):
    assert_close(pair.results("mapped_push"), [np.full(2, 0 + 1 + 2 + 3)] * 2)


def test_each_worker_keeps_and_saves_its_own_residual(pair):
    # The errors are (0.6, -0.3) and (1.2, -0.6), and then (1.2, -0.6) and (1.4, -1.2).
    for first, second in pair.results("compressed_store"):
        assert (first.tolist(), second.tolist()) == ([1, 0], [2, -1])


def test_replicated_tables_equal_one_process(job):
    trainer, batches = model.alone(model.lazy_optimizer()), model.make_batches()
    state, history = trainer.fit(trainer.init(model.make_params()), batches, progress=False)
    expected = (
        trainer.params(state),
        history["loss"],
        trainer.apply(model.predict, state, batches[0]),
    )
    assert_close(job.results("replicated"), [expected] * job.workers)


def test_sharded_tables_equal_optax_on_the_whole_batch(job):
    batches = model.make_batches()
    expected, saved = model.with_optax(batches), model.with_optax(batches[:3])
    saved["users"] = np.concatenate([saved["users"], model.make_params(7, 14)["users"][11:]])
    for params, rows_held, grown in job.results("sharded"):
        assert_close(params, expected)
        assert rows_held == 12 // job.workers
        assert_close(grown, saved)


def test_catching_up_needs_nothing_more(pair):
    assert_close(pair.results("catching_up"), [model.with_optax(model.make_batches())] * 2)


def test_a_checkpoint_that_all_wrote_goes_on_in_one_process(job):
    path, batches = job.directory / "sharded", model.make_batches()
    assert list(path.glob(f"*/*/c.{job.workers - 1}.0"))
    trainer = model.alone(model.with_momentum("dense"))
    state = jaxkv.restore(path, trainer.init(model.make_params(3)))
    state, _ = trainer.fit(state, batches[3:], progress=False)
    assert_close(trainer.params(state), model.with_optax(batches))


def test_parameters_come_from_rank_0(pair):
    expected = [model.draw_params(), model.draw_params(), model.make_params()]
    assert_close(pair.results("made_by_functions"), [expected] * 2)


def test_given_gradients_are_summed_over_the_workers(job):
    table = [-max(job.workers - row, 0) / 2 for row in range(4)]
    expected = {"table": np.array(table), "bias": -job.workers / 2}
    assert_close(job.results("given_gradients"), [expected] * job.workers)


@pytest.mark.slow
def test_compression_equals_that_over_as_many_devices(trio):
    store = jaxkv.create("device").set_gradient_compression("2bit", 0.5)
    trainer = model.alone(jaxkv.sgd(0.01), store, devices=3)
    expected = model.trained(trainer, model.make_params(), model.make_batches())
    assert_close(trio.results("compressed_trainer"), [expected] * 3)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("key", r"the key \['k0'\] is float32\[2\] on rank 0 but absent on rank 1"),
        ("shape", r"is float32\[2\] on rank 0 but float32\[3\] on rank 1"),
        ("push", "the push to 'a' is dense .* on rank 0 but absent on rank 1"),
        ("optimizer", "the optimizer is .*1.0.* on rank 0 but .*2.0.* on rank 1"),
        ("schedule", "the digest of the optimizer's rates and arithmetic for 'a' is"),
        ("program", "at apply after step 0: the digest of the program"),
        ("call", r"rank 0 is at step \d+ \(a push\), but rank 1 is at a barrier"),
        ("params", r"params\['users'\] is float32\[11, 4\] on rank 0 but float32\[12, 4\]"),
        ("batch", r"step 1: batch\['item'\] is int32\[4\] on rank 0 but int32\[6\] on rank 1"),
        ("scalar", r"batch\['rate'\] is 0.0 on rank 0 but 1.0 on rank 1"),
        ("path", "is not the directory that rank 0 saves to"),
    ],
)
def test_a_disagreement_is_named_on_every_worker(pair, case, message):
    for found in pair.results("disagreements"):
        assert re.search(message, found[case]), found[case]
        assert not found["saved"]


@pytest.mark.skipif(not jobs.unshare(), reason="other programs' sockets would be listed too")
def test_all_listens_on_loopback(pair):
    assert set() < pair.result("sockets", 0) <= jobs.LOOPBACK


def test_a_worker_that_runs_out_of_batches_is_named(pair):
    for message in pair.results("runs_out"):
        assert message.startswith("WorkerError: rank 0 is at step 4, but rank 1 is at the end of")


def test_more_workers_resume_only_if_they_share_the_same_batches(pair):
    for refusal, counts in pair.results("resumed_by_more"):
        assert "not the batches" in refusal and counts == [1] * 16


def test_ctrl_c_on_one_worker_ends_fit_on_all_and_saves(pair):
    assert pair.results("interrupted") == [(3, 3)] * 2


def test_a_killed_worker_is_named_with_the_step(pair):
    assert pair.result("killed", 0).startswith("WorkerError: step 4 failed: rank 1 was killed")
    assert pair.done.returncode == 1
    assert "jaxkv.launch: rank 1 was killed by SIGKILL" in pair.done.stderr


@pytest.mark.slow
def test_a_restart_from_the_last_checkpoint_equals_an_unbroken_run(trio):
    assert_close(trio.results("resumed"), [model.with_optax(model.make_batches())] * 3)


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        pytest.param(
            "stalls", "timed out after 4 s; rank 1 has not come to it", marks=pytest.mark.slow
        ),
        pytest.param("freezes", "timed out after 4 s; rank 1 is silent", marks=pytest.mark.slow),
        pytest.param("exits", "rank 1 has ended", marks=pytest.mark.slow),
    ],
)
def test_a_worker_that_never_comes_is_named_with_the_step(tmp_path, trouble, message):
    done = Job(tmp_path, 2, "sync", trouble).done
    assert f"[rank 0] WorkerError: step 3 (a push) failed: {message}" in done.stdout, done.stderr
    assert done.returncode == 1


# As on Debian, rank 0's name is a loopback address to itself.
TWO_NETWORKS = """
set -e
named() { echo "$1 first" > "$DIRECTORY/hosts-$1"; }
named 127.0.1.1; named 192.0.2.1
knowing='mount --bind "$DIRECTORY/hosts-$0" /etc/hosts; exec "$@"'
unshare -n sleep 600 & other=$!
trap 'kill $other' EXIT
while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.05; done
there="nsenter --net=/proc/$other/ns/net"
ip link add near type veth peer name far netns $other
ip address add 192.0.2.1/24 dev near; ip link set near up
$there sh -c 'ip link set lo up; ip address add 192.0.2.2/24 dev far; ip link set far up'
export JAXKV_NUM_WORKERS=2 JAXKV_COORDINATOR=first:7000
JAXKV_RANK=1 $there unshare -m sh -ec "$knowing" 192.0.2.1 "$@" & second=$!
JAXKV_RANK=0 unshare -m sh -ec "$knowing" 127.0.1.1 "$@"
wait $second
"""


@pytest.mark.skipif(not jobs.unshare(), reason="network namespaces are not permitted")
@pytest.mark.slow
def test_workers_in_separate_networks(tmp_path):
    def start(_, *script):
        return [
            "env",
            f"DIRECTORY={tmp_path}",
            "sh",
            "-c",
            TWO_NETWORKS,
            "sh",
            sys.executable,
            *script,
        ]

    job = Job(tmp_path, 2, "sync", "sharded", "sockets", start=start)
    assert job.done.returncode == 0, job.done.stderr
    for params, _, _ in job.results("sharded"):
        assert_close(params, model.with_optax(model.make_batches()))
    assert job.result("sockets", 1) == {"020200C0"}


BY_HAND = """
export JAXKV_NUM_WORKERS=2 JAXKV_COORDINATOR=127.0.0.1:7000
JAXKV_RANK=1 "$@" & second=$!
JAXKV_RANK=0 "$@" && wait $second
"""


@pytest.mark.skipif(not jobs.unshare(), reason="JAX's own start listens on every address")
@pytest.mark.slow
def test_a_runtime_that_is_already_initialised_is_joined(tmp_path):
    def start(_, *script):
        return ["sh", "-c", BY_HAND, "sh", sys.executable, *script]

    job = Job(tmp_path, 2, "sync", "initialised_by_hand", "given_gradients", start=start)
    assert job.done.returncode == 0, job.done.stderr
    assert job.results("initialised_by_hand") == [2, 2]
    assert job.result("given_gradients", 1)["table"].tolist() == [-1, -0.5, 0, 0]


def test_without_a_launcher_the_job_has_one_worker():
    trainer = model.alone(model.with_momentum("dense"), "dist_sync")
    assert (trainer.kvstore.rank, trainer.kvstore.num_workers) == (0, 1)
    params = model.trained(trainer, model.make_params(), model.make_batches())
    assert_close(params, model.with_optax(model.make_batches()))


@pytest.mark.slow
def test_workers_that_restore_a_larger_vocabulary_blank_its_new_rows(trio):
    for weights in trio.results("grown_vocabulary"):
        assert weights[0] != 0 and weights[1:] == [0] * 6 + [4]  # The last row is for unknown ids.
