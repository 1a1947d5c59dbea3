"""What a job listens on where, as on Debian, rank 0's name is loopback to rank 0."""

import pytest

from tests.hosts import jobs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not jobs.unshare(), reason="needs a network of its own"),
]


def listening(directory, workers, on_second, roll_call, more=lambda rank: {}, **hosts):
    def variables(rank):
        own = more(rank) or {"JAXKV_RANK": rank, "JAXKV_NUM_WORKERS": workers}
        return own | {"JAXKV_COORDINATOR": "first:7000", "TEST_ROLL_CALL": roll_call}

    start = jobs.two_hosts(directory, variables, on_second, **hosts)
    return jobs.Job(directory, workers, "cluster", "listening", start=start).results("listening")


def test_workers_of_one_host_listen_on_loopback(tmp_path):
    assert listening(tmp_path, 2, [], 600) == [(2, {"127.0.1.1"}, {"127.0.0.1"})] * 2


def test_they_do_so_under_a_scheduler_whatever_the_name_stands_for(tmp_path):
    def slurm(rank):
        sizes = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_TASKS_PER_NODE": 2}
        return sizes | {"SLURM_PROCID": rank, "SLURM_GPUS_PER_TASK": 1}

    found = listening(tmp_path, 2, [], 0, slurm, names="192.0.2.1 first")
    assert found == [(2, {"127.0.0.1"}, {"127.0.0.1"})] * 2


def test_with_another_host_each_listens_on_the_one_address_that_is_reached(tmp_path):
    names = r"127.0.1.1 first\n192.0.2.1 first.example"
    first, second = (3, {"192.0.2.1"}, {"192.0.2.1"}), (3, set(), {"192.0.2.2"})
    assert listening(tmp_path, 3, [2], 1, names=names, has_spare=True) == [first, first, second]


def test_several_addresses_that_no_name_tells_apart_are_refused(tmp_path):
    ranks = {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_SIZE": 1}
    variables = ranks | {"JAXKV_COORDINATOR": "first:7000"}
    start = jobs.two_hosts(tmp_path, lambda _: variables, [], has_spare=True)
    done = jobs.run(start(1, "-c", "import jaxkv; jaxkv.create('dist_sync')"))
    assert "any of 192.0.2.1:7000, 198.51.100.1:7000. Set JAXKV_COORDINATOR" in done.stderr
