"""Running a job's workers, and ending them all if one fails."""

import collections
import contextlib
import os
import secrets
import signal
import socket
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from jaxkv.distributed import Mailbox, environment, gpus, start_coordinator
from jaxkv.store.servers import given_address, private_environment

from ._processes import Child, adopt_orphans, kill_orphans, say, stop

DEFAULT_GRACE = 300.0
_ENDING = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_WARNING = signal.SIGUSR1, signal.SIGUSR2
_SECONDS_AFTER_FAILURE = 5.0  # For the other workers to say where they were.
_POLL_SECONDS = 0.05
_MOST_SOCKET_DIRECTORY = 20  # Ray's sockets go below it, and such a path has 107 bytes at most.


def run_job(num_workers: int, command: Sequence[str], grace: float = DEFAULT_GRACE) -> int:
    """Runs `python *command` as each worker, and returns the job's exit status."""
    pending: collections.deque[int] = collections.deque()
    for number in *_ENDING, *_WARNING:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: pending.append(number))
    adopt_orphans()
    parent = None if len(tempfile.gettempdir()) <= _MOST_SOCKET_DIRECTORY else "/tmp"
    with tempfile.TemporaryDirectory(prefix="jaxkv-", dir=parent) as directory:
        job = _LocalJob(num_workers, Mailbox(Path(directory)))
        try:
            job.start(command)
            while job.goes_on():
                while pending:
                    job.forward(pending.popleft(), grace)
                time.sleep(_POLL_SECONDS)
        finally:
            job.stop()
    if job.ended_by:
        say(f"stopped all workers on {signal.Signals(job.ended_by).name}")
        return 128 + job.ended_by
    for failure in job.failures:
        say(failure)
    return 1 if job.failures else 0


class _LocalJob:
    """The workers on this machine, with their coordinator and, if they ask for it, a Ray."""

    def __init__(self, num_workers: int, mailbox: Mailbox) -> None:
        self.failures: list[str] = []
        self.ended_by: int | None = None
        self._num_workers, self._mailbox, self._deadline = num_workers, mailbox, float("inf")
        self._running: dict[int, Child] = {}
        self._children: list[Child] = []
        self._ray: Child | None = None
        local = environment.LOCAL_RANK, environment.LOCAL_SIZE
        self._env = {name: value for name, value in os.environ.items() if name not in local}
        if given_address() is None:
            self._env |= private_environment()

    def start(self, command: Sequence[str]) -> None:
        address = _free_address()
        self._coordinator = start_coordinator(address, self._num_workers)
        shared = {
            environment.SIZE: str(self._num_workers),
            environment.COORDINATOR: address,
            environment.NAME: secrets.token_hex(8),
            environment.MAILBOX: str(self._mailbox.path),
        }
        for rank in range(self._num_workers):
            env = self._env | shared | {environment.RANK: str(rank)} | self._gpus_of(rank)
            self._running[rank] = Child(f"rank {rank}", command, env)
            self._children.append(self._running[rank])

    def goes_on(self) -> bool:
        """Starts Ray if asked to, notes who has ended, and says whether the job still runs."""
        if self._ray is None and self._mailbox.read("wants-ray") is not None:
            arguments = ["-m", "jaxkv.launch._ray", str(self._mailbox.path)]
            self._ray = Child("ray", arguments, self._env, is_tied=False)
            self._children.append(self._ray)
        ending = self._ray and self._ray.ending()
        if ending and f"Ray {ending}" not in self.failures:
            self.failures.append(f"Ray {ending}")
            self._end_soon()
        for rank, worker in list(self._running.items()):
            if ending := worker.ending():
                del self._running[rank]
                self._mailbox.post(f"ended-{rank}", ending)
                if worker.process.returncode:
                    self._note_failure(rank, f"rank {rank} {ending}")
        # A frozen worker would otherwise keep a job that is done from ending.
        is_left = (self._mailbox.read(f"lost-{rank}") is not None for rank in self._running)
        if self._running and all(is_left):
            self.failures += [f"rank {rank} fell silent, and was stopped" for rank in self._running]
            return False
        return bool(self._running) and time.monotonic() < self._deadline

    def forward(self, number: int, grace: float) -> None:
        """Passes a signal on. One that ends the job starts the `grace`; a second Ctrl-C ends it."""
        for worker in self._running.values():
            # A warning would end a worker's children, which have no handler for it.
            (worker.signal if number in _ENDING else worker.process.send_signal)(number)
        if number == self.ended_by == signal.SIGINT:
            self._deadline = 0
        elif number in _ENDING and not self.ended_by:
            self.ended_by, self._deadline = number, time.monotonic() + grace

    def stop(self) -> None:
        stop(list(self._running.values()), signal.SIGKILL if self.ended_by else signal.SIGTERM)
        if self._ray is not None:
            stop([self._ray], signal.SIGKILL)  # It holds nothing that must be written.
        kill_orphans()
        for child in self._children:
            child.drain(seconds=1.0)

    def _gpus_of(self, rank: int) -> dict[str, str]:
        """The variables that show a worker only its own GPUs, whenever it starts JAX."""
        names, chosen = gpus.visible(), gpus.chosen()
        own = gpus.share_of(chosen or list(range(len(names))), rank, self._num_workers)
        if own and max(own) < len(names):
            return {gpus.VISIBLE: ",".join(names[x] for x in own), gpus.CHOSEN: ""}
        return {gpus.CHOSEN: ",".join(map(str, own))} if own else {}

    def _note_failure(self, rank: int, failure: str) -> None:
        self.failures.append(failure)
        has_joined = self._mailbox.read(f"asynchronous-{rank}") is not None
        if has_joined and self._running:
            say(f"the asynchronous job goes on without rank {rank}")
        else:
            self._end_soon()

    def _end_soon(self) -> None:
        if not self.ended_by:  # After a signal, one process may end long before another has saved.
            self._deadline = min(self._deadline, time.monotonic() + _SECONDS_AFTER_FAILURE)


def _free_address() -> str:
    with contextlib.closing(socket.socket()) as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"
