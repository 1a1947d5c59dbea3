"""A connection from each worker to every other, so that a rendezvous takes one hop.

XLA's collectives cannot do this job. All workers must enter one with the same shapes, which is the
very thing to be checked, and a program that is running cannot start another. A note on a link
gives its own length, so whatever two workers are about to do, each can read what the other says.
"""

import contextlib
import hmac
import json
import secrets
import select
import socket
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import psutil

MOST_WORKERS = 128  # Each takes a descriptor, and a place in the queue of a listening socket.
_SECONDS_TO_CONNECT = 10.0
_LENGTH_BYTES, _PASSWORD_BYTES = 8, 16

Note = bytes | memoryview
Exchange = Callable[[bytes], Sequence[Note]]
"""Posts a note, and returns those of all ranks."""


class UnreachableError(Exception):
    """Some workers could not connect to each other. All of them raise this."""


class BrokenLinkError(ConnectionError):
    """The connection to the worker of this `rank` has failed."""

    def __init__(self, rank: int, cause: OSError) -> None:
        super().__init__(f"the connection to rank {rank} has failed: {cause}")
        self.rank = rank


class Links:
    """One worker's connections, by the rank at the other end."""

    def __init__(self, sockets: Mapping[int, socket.socket]) -> None:
        self._sockets, self._most_bytes = sockets, psutil.virtual_memory().total
        for link in sockets.values():
            link.setblocking(False)

    def swap(self, note: bytes) -> list[Note]:
        """Sends a note to all others, and returns those of all ranks. It may wait for ever.

        All transfers go on at once, since two workers who both only sent would block each other.
        """
        notes: list[Note] = [note] * (len(self._sockets) + 1)

        def receiving(rank: int, link: socket.socket) -> Iterator[None]:
            length = int.from_bytes((yield from _receiving(link, _LENGTH_BYTES)))
            if length > self._most_bytes:
                raise ConnectionError(f"a note of {length} bytes would not fit in memory")
            notes[rank] = yield from _receiving(link, length)

        links = self._sockets.items()
        transfers = {(rank, select.POLLOUT): _sending(link, note) for rank, link in links}
        transfers |= {(rank, select.POLLIN): receiving(rank, link) for rank, link in links}
        ready = list(transfers)
        while True:
            for key in ready:
                try:
                    next(transfers[key])
                except StopIteration:
                    del transfers[key]
                except OSError as error:
                    raise BrokenLinkError(key[0], error) from None
            if not transfers:
                return notes
            ready = self._wait(list(transfers))

    def _wait(self, waiting: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Waits for any of these ranks' events, and returns the pairs of the links that stirred."""
        events: dict[int, int] = {}
        for rank, event in waiting:
            events[rank] = events.get(rank, 0) | event
        poll = select.poll()
        for rank, event in events.items():
            poll.register(self._sockets[rank], event)
        stirred = dict(poll.poll())
        return [key for key in waiting if self._sockets[key[0]].fileno() in stirred]


def linked(rank: int, size: int, address: str, exchange: Exchange) -> Links:
    """Connects all workers, each of which gives its own `address`.

    A worker listens only meanwhile, and takes only callers who bring the password that it posted.
    """
    password = secrets.token_bytes(_PASSWORD_BYTES)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    sockets: dict[int, socket.socket] = {}

    def listen(server: socket.socket) -> tuple[str, int, str]:
        server.bind((address, 0))
        server.listen(MOST_WORKERS)
        return address, server.getsockname()[1], password.hex()

    def call(places: Sequence[tuple[str, int, str]]) -> None:
        for other, (host, port, theirs) in enumerate(places[:rank]):
            sockets[other] = socket.create_connection((host, port), _SECONDS_TO_CONNECT)
            sockets[other].sendall(bytes.fromhex(theirs) + rank.to_bytes(_LENGTH_BYTES))

    def answer(server: socket.socket) -> None:
        deadline = time.monotonic() + _SECONDS_TO_CONNECT
        while len(sockets) < size - 1:
            if time.monotonic() > deadline:
                raise TimeoutError("timed out")
            server.settimeout(_SECONDS_TO_CONNECT)
            link, _ = server.accept()
            if (other := _caller(link, password)) is None:
                link.close()
            else:
                sockets[other] = link

    try:
        with socket.socket(family) as server:
            places = _on_all(exchange, "listen", lambda: listen(server))
            _on_all(exchange, "call the others", lambda: call(places))
            _on_all(exchange, "hear from the others", lambda: answer(server))
    except BaseException:
        for link in sockets.values():
            link.close()
        raise
    for link in sockets.values():
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Links(sockets)


def _on_all(exchange: Exchange, what: str, task: Callable[[], Any]) -> list[Any]:
    """Every worker's result of a task. If the network fails one of them, all raise."""
    try:
        own = [None, task()]
    except OSError as error:
        own = [str(error), None]
    outcomes = [json.loads(bytes(note)) for note in exchange(json.dumps(own).encode())]
    for rank, (problem, _) in enumerate(outcomes):
        if problem is not None:
            raise UnreachableError(f"rank {rank} could not {what} ({problem})")
    return [result for _, result in outcomes]


def _caller(link: socket.socket, password: bytes) -> int | None:
    """The rank of the worker who has called, or None for a stranger."""
    greeting, size = b"", _PASSWORD_BYTES + _LENGTH_BYTES
    link.settimeout(_SECONDS_TO_CONNECT / 4)
    with contextlib.suppress(OSError):
        while len(greeting) < size and (more := link.recv(size - len(greeting))):
            greeting += more
    is_known = len(greeting) == size and hmac.compare_digest(greeting[:_PASSWORD_BYTES], password)
    return int.from_bytes(greeting[_PASSWORD_BYTES:]) if is_known else None


def _sending(link: socket.socket, note: bytes) -> Iterator[None]:
    """Sends a note after its length, and yields whenever the link is full."""
    length, body = len(note).to_bytes(_LENGTH_BYTES), memoryview(note)
    while length or body:
        try:
            count = link.sendmsg([length, body])
        except BlockingIOError:
            yield
        else:
            length, body = length[count:], body[max(count - len(length), 0) :]


def _receiving(link: socket.socket, size: int) -> Generator[None, None, memoryview]:
    """Reads `size` bytes, and none of the next note. Yields whenever the link is empty."""
    whole = rest = np.empty(size, np.uint8).data
    while rest:
        try:
            count = link.recv_into(rest)
        except BlockingIOError:
            yield
        else:
            if not count:
                raise ConnectionError("it was closed")
            rest = rest[count:]
    return whole
