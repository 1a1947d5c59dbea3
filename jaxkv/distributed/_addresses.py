"""The addresses that the coordinator and the workers listen on.

On Debian a host's own name is 127.0.1.1 to itself, which other hosts cannot reach. If that name is
the coordinator's, rank 0 has to find out whether there are other hosts, and which address they use.
"""

import contextlib
import ipaddress
import os
import socket
import time

import psutil

from jaxkv.core import KVStoreError, WorkerError

from ._membership import COORDINATOR, Membership

_BIND = "JAX_COORDINATOR_BIND_ADDRESS"
_LOOPBACK = "127.0.0.1"
_SECONDS_OF_ROLL_CALL = 15.0


def for_job(member: Membership, coordinator: str) -> str:
    """The coordinator's address, with loopback for a host's name if no other host is in the job."""
    host, port = _parts(coordinator)
    is_private = member.is_one_host and not _is_number(host) and not os.environ.get(_BIND)
    return f"{_LOOPBACK}:{port}" if is_private else coordinator


def bind_address(member: Membership, coordinator: str) -> str:
    """Where rank 0 listens. Raises if it cannot, since XLA would end the process."""
    address = os.environ.get(_BIND) or coordinator
    try:
        if not os.environ.get(_BIND) and _hides_address(coordinator):
            address = _hidden_address(member, coordinator)
        family, _, _, _, place = socket.getaddrinfo(*_parts(address), type=socket.SOCK_STREAM)[0]
        socket.create_server(place, family=family).close()
    except OSError as error:
        raise WorkerError(
            f"The start failed: rank 0 cannot listen on {address}: {error.strerror}. Set "
            f"{COORDINATOR} to rank 0's host and a free port, or {_BIND} to one of its addresses."
        ) from None
    return address


def wait_for_coordinator(rank: int, coordinator: str, timeout: float) -> str:
    """Waits until the coordinator accepts a connection, and returns the address that did."""
    places, is_hidden = [coordinator], _hides_address(coordinator)
    if is_hidden:
        given = os.environ.get(_BIND)
        places += [given] if given else _outside_places(coordinator)
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        if is_hidden:
            with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as call:
                call.sendto(str(rank).encode(), (_LOOPBACK, _parts(coordinator)[1]))
        for place in places:
            with contextlib.suppress(OSError), socket.create_connection(_parts(place), 5):
                return place
        time.sleep(0.1)
    raise WorkerError(
        f"The start failed: nothing has answered at {coordinator} in {timeout:g} s. Check that "
        f"rank 0 has started, that {COORDINATOR} names it, and that {_BIND}, if set, is reachable."
    )


def resolved(coordinator: str) -> str:
    """The coordinator's IP address, as this host knows it."""
    try:
        found = str(socket.getaddrinfo(*_parts(coordinator), type=socket.SOCK_DGRAM)[0][4][0])
    except OSError as error:
        raise WorkerError(
            f"The start failed: the host in {coordinator} is unknown here ({error.strerror}). Set "
            f"{COORDINATOR} to a name or an address of rank 0."
        ) from None
    return _LOOPBACK if ipaddress.ip_address(found).is_unspecified else found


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


def _hides_address(coordinator: str) -> bool:
    """Whether the coordinator is named as this host, and not by one of the host's addresses."""
    host = _parts(coordinator)[0]
    is_open = host in ("0.0.0.0", "::") or not (host == "localhost" or _is_number(host))
    return is_open and is_loopback(resolved(coordinator))


def _hidden_address(member: Membership, coordinator: str) -> str:
    """The address to listen on: loopback if all workers are here, or else the outside one."""
    port, places = _parts(coordinator)[1], _outside_places(coordinator)
    if not places or (member.is_one_host is None and _are_all_here(member.size, port)):
        own = resolved(coordinator)
        return f"[{own}]:{port}" if ":" in own else f"{own}:{port}"
    if len(places) > 1:
        raise WorkerError(
            f"The start failed: not all workers are on rank 0's host, where {coordinator} is "
            f"loopback, and the others may reach it at any of {', '.join(places)}. Set "
            f"{COORDINATOR} to the right one."
        )
    return places[0]


def _outside_places(coordinator: str) -> list[str]:
    """This host's addresses. Of several, any that resolve to the coordinator's name are chosen."""
    (host, port), own = _parts(coordinator), _outside_addresses()

    def is_named(address: str) -> bool:
        with contextlib.suppress(OSError):
            name, aliases, _ = socket.gethostbyaddr(address)
            return any(f"{x}.".lower().startswith(f"{host}.".lower()) for x in [name, *aliases])
        return False

    named = list(filter(is_named, own)) if len(own) > 1 else own
    return [f"{address}:{port}" for address in named or own]


def _outside_addresses() -> list[str]:
    """The IPv4 addresses of the links that are running, but for loopback."""
    running = {name for name, link in psutil.net_if_stats().items() if link.isup}
    found = (x for name, own in psutil.net_if_addrs().items() if name in running for x in own)
    addresses = {x.address for x in found if x.family == socket.AF_INET}
    return sorted(address for address in addresses if not is_loopback(address))


def _are_all_here(size: int, port: int) -> bool:
    """Whether all other workers are on this host.

    A worker in `wait_for_coordinator` sends its rank to the loopback address, where this listens.
    """
    missing = {str(rank).encode() for rank in range(1, size)}
    deadline = time.monotonic() + _SECONDS_OF_ROLL_CALL
    with socket.socket(type=socket.SOCK_DGRAM) as roll, contextlib.suppress(TimeoutError):
        roll.bind((_LOOPBACK, port))
        while missing and (left := deadline - time.monotonic()) > 0:
            roll.settimeout(left)
            missing.discard(roll.recv(16))
    return not missing


def _is_number(host: str) -> bool:
    return ":" in host or host.replace(".", "").isdecimal()


def _parts(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal():
        raise KVStoreError(f"The coordinator's address must be host:port, but is {address!r}.")
    return host.strip("[]"), int(port)
