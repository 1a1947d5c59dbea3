"""A synchronous round is one exchange, and all workers take it with the same kernels or none."""

import os
import platform
import re

import numpy as np
import optax
import pytest

from tests.hosts import jobs
from tests.hosts.jobs import Job
from tests.hosts.scenarios import rounds

CXX = os.environ.get("CXX") or "c++"
in_a_namespace = pytest.mark.skipif(not jobs.unshare(), reason="needs a network of its own")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")


def with_optax(width, steps=rounds.STEPS):
    """Lazy Adam on the sum of the workers' rows, by stock optax on the whole table."""
    adam, table = optax.adam(0.1), rounds.first_table(width)
    state = adam.init(table)
    for step in range(steps):
        total = np.zeros_like(table)
        for rank in range(rounds.WORKERS):
            np.add.at(total, *rounds.entries(rank, step, width))
        update, (new, rest) = adam.update(total, state)
        is_listed, old = total.any(axis=1, keepdims=True), state[0]
        mu, nu = np.where(is_listed, new.mu, old.mu), np.where(is_listed, new.nu, old.nu)
        table, state = table + np.where(is_listed, update, 0), (new._replace(mu=mu, nu=nu), rest)
    return table


def assert_equal_replicas(replicas, expected):
    np.testing.assert_array_equal(*replicas)
    np.testing.assert_allclose(replicas[0], expected, rtol=1e-5, atol=1e-5)


def job_of(directory, *names, **options):
    return Job(directory, rounds.WORKERS, "rounds", *names, **options)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    names = "steady", "a_handler_calls", "a_build_fails_in_a_push", "into_a_program"
    return job_of(tmp_path_factory.mktemp("pair"), *names)


def test_a_push_or_a_step_meets_once_and_not_at_the_coordinator(pair):
    for found in pair.results("steady"):
        assert found["exchanges"] == ((1, 0, 0), (1, 0, 0))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("another key", "the push to 'w' is rows .* on rank 0 but absent on rank 1"),
        ("a dense value", "the push to 'w' is rows .* on rank 0 but dense .* on rank 1"),
        ("a save", r"rank 0 is at step \d+ \(a push\), but rank 1 is at save"),
        ("a step", r"rank 0 is at step \d+ \(a push\), but rank 1 is at step 4\."),
        ("a shorter batch", r"batch\[0\] is int32\[250\] on rank 0 but int32\[8\] on rank 1"),
        ("apply", "rank 0 is at step 4, but rank 1 is at apply after step 3"),
    ],
)
def test_a_worker_that_goes_on_to_another_call_is_named(pair, case, message):
    for found in pair.results("steady"):
        assert re.search(message, found["failures"][case]), found["failures"][case]


def test_so_is_one_that_pushes_inside_a_program(pair):
    for message in pair.results("into_a_program"):
        assert re.search(r"rank 0 is at .*\(a push\), but rank 1 .*\(a compiled push\)", message)


def test_the_refused_calls_change_nothing(pair):
    for replicas in zip(*(found["weights"] for found in pair.results("steady")), strict=True):
        assert_equal_replicas(replicas, with_optax(40, rounds.STEPS + 1))


def test_a_signal_handler_cannot_come_between_the_halves_of_a_round(pair):
    replicas, ([refusal], _) = zip(*pair.results("a_handler_calls"), strict=True)

    assert "A signal handler has called a barrier in the middle of step" in refusal
    assert_equal_replicas(replicas, with_optax(40, rounds.STEPS + 1))


@pytest.mark.parametrize("user", ["kernels", "the store's kernels"])
def test_like_workers_use_kernels(pair, user):
    for found in pair.results("steady"):
        assert ("stepping rows", None) in found[user]


def assert_all_give_kernels_up(results):
    assert_equal_replicas([weights for weights, _ in results], with_optax(21))
    for _, warnings in results:
        assert sum(bool(re.search("rank 1 has .* failed to build", x)) for x in warnings) == 1


def test_a_kernel_that_one_worker_cannot_build_is_left_out_of_all_pushes(pair):
    assert_all_give_kernels_up(pair.results("a_build_fails_in_a_push"))


@pytest.fixture(scope="module")
def second_pair(tmp_path_factory):
    return job_of(tmp_path_factory.mktemp("second"), "a_build_fails_in_a_step", "a_handler_raises")


@pytest.mark.slow
def test_or_out_of_all_steps(second_pair):
    assert_all_give_kernels_up(second_pair.results("a_build_fails_in_a_step"))


@pytest.mark.slow
def test_a_round_that_is_left_halfway_ends_the_job(second_pair):
    (first, _), _ = results = second_pair.results("a_handler_raises")

    assert first.startswith("ZeroDivisionError")
    for _, later in results:
        assert re.match(r"WorkerError: .*rank 0 was interrupted at step \d+ \(a push\)", later)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_compiled_push_without_that_kernel_is_refused(tmp_path):
    name = "a_build_fails_in_a_program"
    for message in job_of(tmp_path, name).results(name):
        assert re.search("the set of kernels, .* failed to build .* on rank 1", message), message


def on_unlike_workers(directory, *own_variables):
    """Each worker's weights from a store and from a trainer, its paths, and its warnings."""

    def variables(rank):
        place = {"JAXKV_RANK": rank, "JAXKV_NUM_WORKERS": 2, "JAXKV_COORDINATOR": "127.0.0.1:7000"}
        return place | own_variables[rank]

    job = job_of(directory, "on_unlike_workers", start=jobs.scheduler(variables))
    results, warnings = zip(*job.results("on_unlike_workers"), strict=True)
    return *zip(*results, strict=True), warnings


@pytest.mark.slow
@pytest.mark.exhaustive
@in_a_namespace
@on_x86
def test_processors_that_differ_in_nothing_that_kernels_ask_for_keep_them(tmp_path):
    targets = [{"CXX": f"{CXX} -march={name}"} for name in ("x86-64", "x86-64-v2")]
    *weights, paths, warnings = on_unlike_workers(tmp_path, *targets)

    for replicas in weights:
        assert_equal_replicas(replicas, with_optax(21))
    assert all(("stepping rows", None) in own for own in paths) and warnings == ([], [])


@pytest.mark.slow
@in_a_namespace
@pytest.mark.parametrize(
    ("unlike", "has"),
    [
        ({"CXX": "no-such-compiler"}, r"none \(there is no C\+\+ compiler\)"),
        pytest.param(
            {"CXX": f"{CXX} -march=x86-64"}, "CPU", marks=[pytest.mark.exhaustive, on_x86]
        ),
        pytest.param({"JAXKV_KERNELS": "0"}, r"none \(they are sw", marks=pytest.mark.exhaustive),
        pytest.param({"JAXKV_KERNELS": "emulate"}, "emulated", marks=pytest.mark.exhaustive),
    ],
)
def test_unlike_workers_keep_equal_copies(tmp_path, unlike, has):
    *weights, paths, warnings = on_unlike_workers(tmp_path, {}, unlike)

    for replicas in weights:
        assert_equal_replicas(replicas, with_optax(21))
    assert all(own and all("the same kernels" in reason for _, reason in own) for own in paths)
    for [warning] in warnings:
        assert re.search(f"rank 0 has CPU kernels .* rank 1 has {has}", warning)


@pytest.mark.slow
def test_workers_that_cannot_connect_meet_at_the_coordinator(tmp_path):
    job = job_of(tmp_path, "behind_a_firewall", "store_calls")

    for [warning] in job.results("behind_a_firewall"):
        assert "through the coordinator" in warning and "could not listen (refused)" in warning
    for found in job.results("store_calls"):
        assert found["rows"].tolist() == [2, 3] and np.unique(found["large"]).tolist() == [3]
