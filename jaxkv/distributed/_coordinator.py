"""The coordinator as a program of its own, which rank 0 starts.

XLA ends a worker whose coordinator goes away. So this one outlives rank 0, until the other workers
have ended too. It imports no more than it must, since they all wait for it.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import time

_MOST_SECONDS_ALONE = 3600.0  # A host that loses power closes no connection.


def has_peers() -> bool:
    """Whether this process has any TCP connection."""
    for number in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError), socket.fromfd(number, socket.AF_INET6, 0) as copy:
            if isinstance(copy.getpeername(), tuple):
                return True
    return False


if __name__ == "__main__":
    for name in "SIGHUP", "SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2":  # Workers may want to save.
        signal.signal(getattr(signal, name), signal.SIG_IGN)

    from jaxlib import _jax

    arguments, options = json.loads(sys.argv[1])
    service = _jax.get_distributed_runtime_service(*arguments, **options)
    sys.stdin.read()  # It ends with rank 0.
    deadline = time.monotonic() + _MOST_SECONDS_ALONE
    while has_peers() and time.monotonic() < deadline:
        time.sleep(0.05)
    os._exit(0)
