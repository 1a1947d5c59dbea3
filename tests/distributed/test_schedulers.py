"""Workers that a scheduler starts, with no launcher to watch them."""

import signal

import pytest

from jaxkv import WorkerError
from jaxkv.distributed import _addresses, gpus, membership
from tests.hosts import jobs, model
from tests.hosts.model import assert_close

in_a_namespace = pytest.mark.skipif(not jobs.unshare(), reason="needs a network of its own")
SLURM = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}


@pytest.fixture(scope="module")
def under_mpirun(tmp_path_factory):
    def variables(rank):
        names = {"RANK": rank, "SIZE": 2, "LOCAL_RANK": rank, "LOCAL_SIZE": 2}
        return {f"OMPI_COMM_WORLD_{name}": value for name, value in names.items()} | {
            **SLURM,
            "JAX_COORDINATOR_ADDRESS": "127.0.0.2:7000",
            "JAX_COORDINATOR_BIND_ADDRESS": "0.0.0.0:7000",
            "CUDA_VISIBLE_DEVICES": "0,1,2,3",
        }

    names = "joins_with_a_handler", "sockets", "rank_0_is_killed"
    directory = tmp_path_factory.mktemp("mpirun")
    return jobs.Job(directory, 2, "cluster", *names, start=jobs.scheduler(variables))


@pytest.fixture(scope="module")
def reordered(tmp_path_factory):
    def variables(rank):
        return {"JAXKV_RANK": rank, "JAXKV_NUM_WORKERS": 2, "JAXKV_COORDINATOR": "127.0.0.1:7000"}

    names = "reversed_processes", "store_calls", "sharded", "outlives_the_coordinators_host"
    directory = tmp_path_factory.mktemp("reordered")
    return jobs.Job(directory, 2, "cluster", *names, start=jobs.scheduler(variables))


@pytest.mark.slow
@in_a_namespace
class TestJobs:
    def test_open_mpi_gives_the_rank_and_the_gpus_and_sigterm_stays_the_users(self, under_mpirun):
        assert under_mpirun.results("joins_with_a_handler") == [
            ((0, 2), [signal.SIGTERM], "0,1"),
            ((1, 2), [signal.SIGTERM], "2,3"),
        ]

    def test_the_coordinator_listens_where_it_is_told_to(self, under_mpirun):
        assert any(set(address) == {"0"} for address in under_mpirun.result("sockets", 0))

    def test_the_loss_of_rank_0_is_an_error_that_a_script_can_catch(self, under_mpirun):
        assert "WorkerError" in (error := under_mpirun.result("rank_0_is_killed", 1))
        assert "rank 0 is silent" in error
        assert "rank 1 ended with 0" in under_mpirun.done.stdout, under_mpirun.done.stderr

    def test_ranks_count_whatever_the_order_of_processes(self, reordered):
        assert reordered.results("reversed_processes") == [(0, 1), (1, 0)]
        for found in reordered.results("store_calls"):
            assert (found["first"].tolist(), found["broadcast"]) == ([5] * 3, 3)
        for params, _, _ in reordered.results("sharded"):
            assert_close(params, model.with_optax(model.make_batches()))

    def test_a_worker_that_holds_the_interpreter_is_waited_for(self, reordered):
        assert reordered.results("outlives_the_coordinators_host") == ["finished"] * 2
        assert reordered.done.stdout.count("ended with 0") == 2
        assert "UNAVAILABLE" not in reordered.done.stderr


@pytest.mark.parametrize(("node", "size"), [(0, 4), (1, 4), (2, 3)])
def test_slurm_says_how_many_workers_share_a_host(monkeypatch, node, size):
    here = {"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_NODEID": str(node), "SLURM_LOCALID": "1"}
    for name, value in (SLURM | here).items():
        monkeypatch.setenv(name, value)
    assert membership().local == (1, size)
    monkeypatch.setenv("SLURM_GPUS_PER_TASK", "2")
    assert membership().local == (0, 1)
    monkeypatch.setenv("SLURM_GPU_BIND", "none")
    assert membership().local == (1, size)


@pytest.mark.parametrize(
    ("variables", "is_bound"),
    [
        ({"SLURM_TRES_BIND": "gres/nic:closest"}, False),
        ({"SLURM_TRES_BIND": "gres/nic:none+gres/gpu:verbose,map:0,1"}, True),
        ({"SLURM_TRES_BIND": "gres/nic:none", "SLURM_GPUS_PER_TASK": "1"}, True),
        ({"SLURM_TRES_BIND": "gres/gpu:verbose,none", "SLURM_GPUS_PER_TASK": "1"}, False),
        ({"SLURM_TRES_BIND": "gres/shard:per_task:1"}, True),
        ({"SLURM_NTASKS_PER_GPU": "2"}, True),
        ({"SLURM_NTASKS_PER_GPU": "2", "SLURM_TRES_BIND": "gres/nic:closest"}, False),
        ({"SLURMD_TRES_BIND": "gres/gpu:single:2"}, True),
        ({"SLURMD_TRES_BIND": "gres/gpu:none", "SLURM_TRES_BIND": "gres/gpu:closest"}, False),
    ],
)
def test_gpus_are_divided_unless_slurm_has_bound_them(monkeypatch, variables, is_bound):
    here = {"SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_LOCALID": "1"}
    for name, value in (SLURM | here | variables).items():
        monkeypatch.setenv(name, value)
    assert membership().local == ((0, 1) if is_bound else (1, 4))


@pytest.mark.parametrize("workers", [1, 2, 3, 8, 11])
def test_every_gpu_is_in_use_and_shared_only_if_there_are_too_few(workers):
    shares = [gpus.share_of(list(range(8)), rank, workers) for rank in range(workers)]
    assert {number for share in shares for number in share} == set(range(8))
    assert sum(map(len, shares)) == max(8, workers)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_an_address_that_cannot_be_listened_on_is_named():
    with pytest.raises(WorkerError, match=r"cannot listen on 192\.0\.2\.1:7000.*BIND_ADDRESS"):
        _addresses.bind_address(membership(), "192.0.2.1:7000")
