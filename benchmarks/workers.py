"""Long-lived processes whose methods are called over pipes.

Peers need interpreters of their own, and libraries that share a process compete for threads.
Calls block, so only one worker runs at a time. This file needs only the standard library,
because every worker's interpreter runs it.
"""

import contextlib
import importlib
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).resolve().parent.parent

# Huge pages, and no returning memory to the system between steps: page faults would otherwise
# dominate the libraries that allocate in every step.
ALLOCATOR = (
    "glibc.malloc.hugetlb=1"
    ":glibc.malloc.mmap_threshold=33554432"
    ":glibc.malloc.trim_threshold=1073741824"
)


def isolate(environment: Mapping[str, str], *arguments: str) -> None:
    """Starts this benchmark again in a network of its own, with these variables and options."""
    if (mark := "JAXKV_BENCHMARK_IS_ISOLATED") not in os.environ:
        again = [sys.executable, "-m", "benchmarks", *sys.argv[1:], *arguments]
        script = 'ip link set lo up && exec "$@"'
        command = ["unshare", "-rn", "sh", "-c", script, "sh", *again]
        os.execvpe("unshare", command, {**environment, mark: "1"})


class WorkerError(RuntimeError):
    """A worker raised an exception, or died."""


class Worker:
    """An object that lives in another process. Arguments and results travel as JSON."""

    def __init__(
        self, target: str, python: str = sys.executable, env: Mapping[str, str] | None = None
    ) -> None:
        """Starts the process.

        Args:
            target: The class to construct there, without arguments, as "module:Class".
            python: The interpreter to run.
            env: Environment variables to set, beside the inherited ones and the allocator's.
        """
        self._target = target
        self._process = subprocess.Popen(
            [python, "-m", __name__, target],
            cwd=ROOT,
            env={**os.environ, "GLIBC_TUNABLES": ALLOCATOR, **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def call(self, method: str, **arguments: Any) -> Any:
        """Calls a method of the object and waits for its result.

        Raises:
            WorkerError: If the method raised or the process died.
        """
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        with contextlib.suppress(BrokenPipeError):  # The missing reply reports a dead worker.
            print(json.dumps([method, arguments]), file=requests, flush=True)
        line = replies.readline()
        if not line:
            raise WorkerError(
                f"{self._target} exited with status {self._process.wait()} during {method}(). "
                "Its own message, if any, is above."
            )
        reply = json.loads(line)
        if "error" in reply:
            raise WorkerError(f"{self._target} failed in {method}():\n{reply['error']}")
        return reply["result"]

    def close(self) -> None:
        """Ends the process: by closing its input, or by force if it is stuck."""
        try:
            self._process.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.communicate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _serve(target: str) -> None:
    # Libraries print, also from C. Replies get a private copy of stdout; the rest goes to stderr.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as replies:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        module, name = target.split(":")
        served = getattr(importlib.import_module(module), name)()
        for line in sys.stdin:
            method, arguments = json.loads(line)
            try:
                reply = json.dumps({"result": getattr(served, method)(**arguments)})
            except Exception:
                reply = json.dumps({"error": traceback.format_exc()})
            print(reply, file=replies, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
