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


def tcp_sockets(are_listening: bool) -> list[int]:
    """The descriptors of this process's listening sockets, or of its connections."""
    found = []
    for number in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # It is no socket, or has been closed since.
            view = socket.socket(fileno=number)
            try:
                listens = bool(view.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
                if view.family in (socket.AF_INET, socket.AF_INET6) and listens == are_listening:
                    found.append(number)
            finally:
                view.detach()
    return found


if __name__ == "__main__":
    for name in "SIGHUP", "SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2":  # Workers may want to save.
        signal.signal(getattr(signal, name), signal.SIG_IGN)

    from jaxlib import _jax

    rank_0, arguments, options = json.loads(sys.argv[1])
    service = _jax.get_distributed_runtime_service(*arguments, **options)
    while os.getppid() == rank_0:
        time.sleep(0.05)
    unused = socket.socket(socket.AF_UNIX)
    for number in tcp_sockets(are_listening=True):  # The job's next run needs the port.
        os.dup2(unused.fileno(), number)
    deadline = time.monotonic() + _MOST_SECONDS_ALONE
    while tcp_sockets(are_listening=False) and time.monotonic() < deadline:
        time.sleep(0.05)
    os._exit(0)
