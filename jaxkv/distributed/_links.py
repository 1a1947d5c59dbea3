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

    def swap(self, note: bytes) -> "Swap":
        """Begins to send a note to all others, and to read theirs. The last swap must be done."""
        return Swap(self._sockets, note, self._most_bytes)


class Swap:
    """Notes on their way. All travel at once, as two workers who only sent would block each other.

    Attributes:
        notes: Those of all ranks, once it is done.
    """

    def __init__(self, sockets: Mapping[int, socket.socket], note: bytes, most_bytes: int) -> None:
        self.notes: list[Note] = [note] * (len(sockets) + 1)
        self._sockets, self._most_bytes = sockets, most_bytes
        self._transfers = {(rank, select.POLLOUT): _sending(x, note) for rank, x in sockets.items()}
        self._transfers |= {(rank, select.POLLIN): self._reading(rank) for rank in sockets}

    def is_done(self, seconds: float) -> bool:
        """Goes on for at most about `seconds`, and says whether all has been sent and read."""
        deadline, ready = time.monotonic() + seconds, list(self._transfers)
        while True:
            for key in ready:
                try:
                    next(self._transfers[key])
                except StopIteration:
                    del self._transfers[key]
                except OSError as error:
                    raise BrokenLinkError(key[0], error) from None
            if not self._transfers or (left := deadline - time.monotonic()) <= 0:
                return not self._transfers
            ready = self._wait(left)

    def _reading(self, rank: int) -> Iterator[None]:
        length = int.from_bytes((yield from _receiving(self._sockets[rank], _LENGTH_BYTES)))
        if length > self._most_bytes:
            raise ConnectionError(f"a note of {length} bytes would not fit in memory")
        self.notes[rank] = yield from _receiving(self._sockets[rank], length)

    def _wait(self, seconds: float) -> list[tuple[int, int]]:
        """Waits until some links are ready, and returns the keys of their transfers."""
        events: dict[int, int] = {}
        for rank, event in self._transfers:
            events[rank] = events.get(rank, 0) | event
        poll = select.poll()
        for rank, event in events.items():
            poll.register(self._sockets[rank], event)
        ready = dict(poll.poll(1000 * seconds))
        return [key for key in self._transfers if self._sockets[key[0]].fileno() in ready]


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
