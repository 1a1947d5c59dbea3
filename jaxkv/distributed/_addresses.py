"""The addresses that the coordinator and the workers listen on."""

import contextlib
import ipaddress
import os
import socket
import time

from jaxkv.common import KVStoreError, WorkerError

from ._membership import COORDINATOR

_BIND = "JAX_COORDINATOR_BIND_ADDRESS"


def bind_address(coordinator: str) -> str:
    """Where rank 0 listens. Raises if it cannot, since XLA would end the process."""
    host, port = _parts(coordinator)
    # On Debian a host's own name is 127.0.1.1 to itself, which the other hosts cannot reach.
    is_own_name = (
        host != "localhost" and not _is_number(host) and is_loopback(resolved(coordinator))
    )
    address = os.environ.get(_BIND) or (f"0.0.0.0:{port}" if is_own_name else coordinator)
    try:
        family, _, _, _, place = socket.getaddrinfo(*_parts(address), type=socket.SOCK_STREAM)[0]
        socket.create_server(place, family=family).close()
    except OSError as error:
        raise WorkerError(
            f"The start failed: rank 0 cannot listen on {address}: {error.strerror}. Set "
            f"{COORDINATOR} to rank 0's host and a free port, or {_BIND} to one of its addresses."
        ) from None
    return address


def wait_for_coordinator(coordinator: str, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(_parts(coordinator), 5):
            return
        time.sleep(0.1)
    raise WorkerError(
        f"The start failed: nothing has answered at {coordinator} in {timeout:g} s. Check that "
        f"rank 0 has started, that {COORDINATOR} names it, and that {_BIND}, if set, is reachable."
    )


def resolved(coordinator: str) -> str:
    """The coordinator's IP address, as this host knows it."""
    try:
        return str(socket.getaddrinfo(*_parts(coordinator), type=socket.SOCK_DGRAM)[0][4][0])
    except OSError as error:
        raise WorkerError(
            f"The start failed: the host in {coordinator} is unknown here ({error.strerror}). Set "
            f"{COORDINATOR} to a name or an address of rank 0."
        ) from None


def own_address(seen_by_all: list[str], rank: int) -> str:
    """This host's address on the route to the coordinator. Nothing is sent.

    A worker that knows the coordinator by a loopback address goes by what another host knows.
    """
    target = next(
        (x for x in (seen_by_all[rank], *seen_by_all) if not is_loopback(x)), seen_by_all[rank]
    )
    with socket.socket(
        socket.AF_INET6 if ":" in target else socket.AF_INET, socket.SOCK_DGRAM
    ) as probe:
        probe.connect((target, 1))
        return str(probe.getsockname()[0])


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _is_number(host: str) -> bool:
    return ":" in host or host.replace(".", "").isdecimal()


def _parts(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal():
        raise KVStoreError(f"The coordinator's address must be host:port, but is {address!r}.")
    return host.strip("[]"), int(port)
