"""Child processes whose output is relayed, and which end with the launcher."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

_SECONDS_TO_STOP = 3.0
_SET_CHILD_SUBREAPER = 36
_printing = threading.Lock()

# Runs in the child, since a `preexec_fn` is unsafe in a process with threads.
_DIE_WITH_PARENT = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); "
    "os.getppid() == int(sys.argv[1]) and os.execv(sys.executable, [sys.executable, *sys.argv[2:]])"
)


class Child:
    """A Python process in a group of its own, which Ctrl-C reaches only through the launcher.

    Attributes:
        last_error: The last line of its error stream that was not indented.
    """

    def __init__(
        self, name: str, arguments: Sequence[str], env: Mapping[str, str], is_tied: bool = True
    ) -> None:
        """With `is_tied` it dies with the launcher. Otherwise it must see its input close."""
        self.name, self.last_error = name, ""
        tie = ["-S", "-c", _DIE_WITH_PARENT, str(os.getpid())]
        self.process = subprocess.Popen(
            [sys.executable, *(tie if is_tied and sys.platform == "linux" else []), *arguments],
            env={**env, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL if is_tied else subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        streams = (self.process.stdout, sys.stdout), (self.process.stderr, sys.stderr)
        self._relays = [threading.Thread(target=self._relay, args=s, daemon=True) for s in streams]
        for relay in self._relays:
            relay.start()

    def ending(self) -> str | None:
        """How it ended, or None while it runs."""
        status = self.process.poll()
        if status is None or status == 0:
            return None if status is None else "has ended"
        if status < 0:
            return f"was killed by {signal.Signals(-status).name}"
        self.drain(seconds=0.5)
        return f"exited with status {status}" + (f": {self.last_error}" if self.last_error else "")

    def signal(self, number: int) -> None:
        """Signals it, and whatever it started in its group."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def drain(self, seconds: float) -> None:
        for relay in self._relays:
            relay.join(seconds)

    def _relay(self, source: IO[bytes], target: Any) -> None:
        prefix, rest = f"[{self.name}] ".encode(), b""
        with source:
            while data := source.read1() or (b"\n" if rest else b""):  # type: ignore[attr-defined]
                lines, rest = (rest + data).splitlines(keepends=True), b""
                if not lines[-1].endswith((b"\n", b"\r")):  # A progress bar's lines end in \r.
                    rest = lines.pop()
                with _printing, contextlib.suppress(OSError):  # Reading must go on after `| head`.
                    target.buffer.write(b"".join(prefix + x for x in lines if x != b"\r"))
                    target.flush()
                said = [line.strip() for line in lines if line[:1].strip()]
                if said and target is sys.stderr:
                    self.last_error = said[-1].decode(errors="replace")


def say(text: str) -> None:
    with _printing, contextlib.suppress(OSError):
        print(f"jaxkv.launch: {text}", file=sys.stderr, flush=True)


def adopt_orphans() -> None:
    """Makes descendants that lose their parent children of this process, for `kill_orphans`."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)


def stop(children: Sequence[Child], number: int) -> None:
    """Asks the children to end with a signal, and then kills them."""
    for child in children:
        if child.process.poll() is None:
            child.signal(number)
    deadline = time.monotonic() + _SECONDS_TO_STOP
    for child in children:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.process.wait(max(deadline - time.monotonic(), 0))
    for child in children:
        if child.process.poll() is None or sys.platform != "linux":
            child.signal(signal.SIGKILL)
            child.process.wait()


def kill_orphans() -> None:
    """Kills every process that is left below this one."""
    while orphans := _own_children():
        for orphan in orphans:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(orphan, signal.SIGKILL)
                os.waitpid(orphan, 0)


def _own_children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found
