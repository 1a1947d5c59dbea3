"""This process's place in a job, as the launcher or the site's scheduler gives it."""

import dataclasses
import os
import re
import time
from pathlib import Path

import jax

from jaxkv.core import KVStoreError, WorkerError
from jaxkv.core.files import replacing_file

DEFAULT_TIMEOUT = 300.0
SECONDS_TO_START = 60.0  # Processes start far less evenly than they step.
RESTART = "Start all workers again from the last checkpoint."
RANK, SIZE, COORDINATOR = "JAXKV_RANK", "JAXKV_NUM_WORKERS", "JAXKV_COORDINATOR"
NAME, MAILBOX = "JAXKV_JOB", "JAXKV_MAILBOX"
LOCAL_RANK, LOCAL_SIZE = "JAXKV_LOCAL_RANK", "JAXKV_LOCAL_NUM_WORKERS"
# Open MPI comes before Slurm, as in JAX: under `mpirun`, Slurm's tasks are Open MPI's daemons.
_RANK_AND_SIZE = {
    None: (RANK, SIZE),
    "ompi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
}


@dataclasses.dataclass(frozen=True)
class Mailbox:
    """A directory in which the launcher and its workers leave each other notes."""

    path: Path

    def post(self, name: str, text: str = "") -> None:
        with replacing_file(self.path / name, len(text)) as file:
            file.write(text.encode())

    def read(self, name: str) -> str | None:
        try:
            return (self.path / name).read_bytes().decode()
        except FileNotFoundError:
            return None

    def ask_for_ray(self) -> str:
        """Returns the address of the job's Ray, which the launcher starts when first asked."""
        self.post("wants-ray")
        deadline = time.monotonic() + DEFAULT_TIMEOUT
        while (address := self.read("ray")) is None:
            if time.monotonic() > deadline:
                raise WorkerError(f"The launcher did not start Ray in {DEFAULT_TIMEOUT:g} s.")
            time.sleep(0.05)
        return address


@dataclasses.dataclass(frozen=True)
class Membership:
    """A worker's number, and what it needs to find the others.

    Attributes:
        scheduler: JAX's name for the scheduler that gave the rank, if one did.
        local: Its number among the workers that see the same GPUs, and how many those are.
        is_one_host: Whether all workers are on this host, if a scheduler says.
        attempt: How often Slurm has requeued the job whose id is in `name`.
    """

    rank: int
    size: int
    coordinator: str | None
    name: str | None
    mailbox: Mailbox | None
    scheduler: str | None = None
    local: tuple[int, int] = (0, 1)
    is_one_host: bool | None = None
    attempt: int = 0

    def tell_launcher(self, note: str) -> None:
        if self.mailbox is not None:
            self.mailbox.post(note)

    def wait_for_all(self, timeout: float) -> None:
        """Waits until each of the launcher's workers has called this."""
        assert self.mailbox is not None
        self.mailbox.post(f"started-{self.rank}")
        deadline = time.monotonic() + timeout
        for rank in range(self.size):
            while self.mailbox.read(f"started-{rank}") is None:
                is_late = time.monotonic() > deadline
                fault = self.ending_of(rank) or (is_late and f"has not come in {timeout:g} s")
                if fault:
                    raise WorkerError(f"The start failed: rank {rank} {fault}.")
                time.sleep(0.01)

    def ending_of(self, rank: int) -> str | None:
        """How a worker ended, if a launcher has seen it end."""
        return self.mailbox.read(f"ended-{rank}") if self.mailbox else None


def membership() -> Membership:
    """Reads the environment. A process that nothing started as a worker is a job of one."""
    get = os.environ.get
    scheduler, rank, size = _rank_and_size()
    name = get("SLURM_JOB_ID") and f"slurm-{get('SLURM_JOB_ID')}.{get('SLURM_STEP_ID')}"
    if scheduler == "ompi":  # The hosts of one `mpirun` may be in different steps.
        own = get("PMIX_NAMESPACE") or get("OMPI_MCA_ess_base_jobid")
        name = f"ompi-{get('SLURM_JOB_ID', '')}-{own}" if own else name
    mailbox = Mailbox(Path(os.environ[MAILBOX])) if get(MAILBOX) else None
    coordinator = get(COORDINATOR) or get("JAX_COORDINATOR_ADDRESS")
    attempt = 0 if get(NAME) else int(get("SLURM_RESTART_COUNT") or 0)
    name = get(NAME) or name
    if jax.distributed.is_initialized():
        rank, size = jax.process_index(), jax.process_count()
        return Membership(rank, size, coordinator, name, mailbox, attempt=attempt)
    local_rank, local_size = _on_this_host(scheduler)
    is_one_host = local_size == size if scheduler and local_size else None
    local = local_rank, max(local_rank + 1, local_size or 1)
    if scheduler == "slurm" and _slurm_binds_gpus():
        local = 0, 1
    return Membership(
        rank, size, coordinator, name, mailbox, scheduler, local, is_one_host, attempt
    )


def _rank_and_size() -> tuple[str | None, int, int]:
    for scheduler, (rank_name, size_name) in _RANK_AND_SIZE.items():
        if size_name in os.environ or RANK in os.environ:
            rank, size = os.environ.get(rank_name, ""), os.environ.get(size_name, "")
            if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
                return scheduler, int(rank), int(size)
            if not jax.distributed.is_initialized():
                raise KVStoreError(
                    f"{rank_name}={rank!r} and {size_name}={size!r} do not describe a worker. Set "
                    "the second to the number of workers, and the first to one below it."
                )
    return None, 0, 1


def _on_this_host(scheduler: str | None) -> tuple[int, int | None]:
    """This worker's number among its host's, and how many those are, if that is given."""
    get = os.environ.get
    if scheduler == "slurm":  # A list such as "4(x2),3" has the tasks of each node.
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", get("SLURM_STEP_TASKS_PER_NODE", ""))
        sizes = [int(size) for size, times in runs for _ in range(int(times or 1))]
        return int(get("SLURM_LOCALID", 0)), dict(enumerate(sizes)).get(int(get("SLURM_NODEID", 0)))
    rank, size = (
        ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")
        if scheduler
        else (LOCAL_RANK, LOCAL_SIZE)
    )
    return int(get(rank, 0)), int(os.environ[size]) if size in os.environ else None


def _slurm_binds_gpus() -> bool:
    """Whether Slurm shows each task only its own GPUs.

    A binding reads like "gres/gpu:verbose,closest+gres/nic:none". `SLURMD_TRES_BIND` is the one in
    force. The other variables are the options that it is made from.
    """
    get = os.environ.get
    binding = get("SLURMD_TRES_BIND") or get("SLURM_TRES_BIND", "")
    if "SLURMD_TRES_BIND" not in os.environ:
        binding += f"+gres/gpu:{own}" if (own := get("SLURM_GPU_BIND")) else ""
        binding += "+gres/gpu:per_task" if get("SLURM_GPUS_PER_TASK") else ""
        binding = binding or ("gres/gpu:single" if get("SLURM_NTASKS_PER_GPU") else "")
    # Shards and MPS are shares of GPUs.
    kinds = dict(re.findall(r"gres/(gpu|shard|mps):(?:verbose,)?(\w+)", binding.lower())[::-1])
    return any(kind != "none" for kind in kinds.values())
