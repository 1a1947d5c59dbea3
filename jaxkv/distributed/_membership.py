"""This process's place in a job, as the launcher or the site's scheduler gives it."""

import dataclasses
import os
import time
from pathlib import Path

import jax

from jaxkv.common import KVStoreError, WorkerError

DEFAULT_TIMEOUT = 300.0
SECONDS_TO_START = 60.0  # Processes start far less evenly than they step.
RESTART = "Start all workers again from the last checkpoint."
RANK, SIZE, COORDINATOR = "JAXKV_RANK", "JAXKV_NUM_WORKERS", "JAXKV_COORDINATOR"
NAME, MAILBOX = "JAXKV_JOB", "JAXKV_MAILBOX"
_RANK_AND_SIZE = (
    (RANK, SIZE),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)


@dataclasses.dataclass(frozen=True)
class Mailbox:
    """A directory in which the launcher and its workers leave each other notes."""

    path: Path

    def post(self, name: str, text: str = "") -> None:
        draft = self.path / f".{name}.{os.getpid()}"
        draft.write_text(text)
        draft.replace(self.path / name)

    def read(self, name: str) -> str | None:
        try:
            return (self.path / name).read_text()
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
    """A worker's number, and what it needs to find the others."""

    rank: int
    size: int
    coordinator: str | None
    name: str | None
    mailbox: Mailbox | None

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
    rank, size = _rank_and_size()
    slurm_step = get("SLURM_JOB_ID") and f"slurm-{get('SLURM_JOB_ID')}.{get('SLURM_STEP_ID')}"
    mailbox = Mailbox(Path(os.environ[MAILBOX])) if get(MAILBOX) else None
    return Membership(rank, size, get(COORDINATOR), get(NAME) or slurm_step, mailbox)


def _rank_and_size() -> tuple[int, int]:
    if jax.distributed.is_initialized():
        return jax.process_index(), jax.process_count()
    for rank_name, size_name in _RANK_AND_SIZE:
        if size_name in os.environ or RANK in os.environ:
            rank, size = os.environ.get(rank_name, ""), os.environ.get(size_name, "")
            if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
                raise KVStoreError(
                    f"{rank_name}={rank!r} and {size_name}={size!r} do not describe a worker. Set "
                    "the second to the number of workers, and the first to one below it."
                )
            return int(rank), int(size)
    return 0, 1
