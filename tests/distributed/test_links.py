"""The workers' own connections, with a thread for each worker."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxkv.distributed._links import BrokenLinkError, UnreachableError, linked


def on_workers(size, work, relay=lambda rank, notes: notes):
    """What `work(rank, links)` returns or raises on each. `relay` stands for the coordinator."""
    posted, barrier = [b""] * size, threading.Barrier(size, timeout=60)

    def worker(rank):
        def exchange(note):
            posted[rank] = note
            barrier.wait()
            notes = relay(rank, list(posted))
            barrier.wait()
            return notes

        links = linked(rank, size, "127.0.0.1", exchange)
        try:
            return work(rank, links)
        finally:
            for link in links._sockets.values():
                link.close()

    with ThreadPoolExecutor(size) as pool:
        return [x.exception() or x.result() for x in [pool.submit(worker, r) for r in range(size)]]


def swapped(links, note):
    swap = links.swap(note)
    while not swap.is_done(0.001):
        pass
    return [bytes(note) for note in swap.notes]


def own_rank(rank, links):
    return swapped(links, bytes([rank]))


@pytest.mark.parametrize("size", [2, 5])
def test_all_get_every_note_whatever_its_length(size):
    random = np.random.default_rng(size)
    lengths = random.choice([0, 1, 7, 8, 9, 70_000], (20, size))
    lengths[3] = 5_000_000  # More than a socket holds, from all at once.
    rounds = [[random.bytes(length) for length in own] for own in lengths]

    def work(rank, links):
        return [swapped(links, notes[rank]) == notes for notes in rounds]

    assert on_workers(size, work) == [[True] * len(rounds)] * size


def test_a_worker_that_has_gone_is_named():
    error, _ = on_workers(2, lambda rank, links: rank or swapped(links, b"note"))

    assert isinstance(error, BrokenLinkError) and error.rank == 1


def test_a_length_that_cannot_be_right_is_refused():
    def work(rank, links):
        if rank == 0:
            return swapped(links, b"")
        links._sockets[0].setblocking(True)
        links._sockets[0].sendall(b"\xff" * 8)
        return links._sockets[0].recv(8)

    error, _ = on_workers(2, work)

    assert isinstance(error, BrokenLinkError) and "would not fit" in str(error)


def test_a_caller_without_the_password_takes_no_workers_place():
    def relay(rank, notes):
        if rank == 0 and (place := json.loads(notes[0])[1]):
            with socket.create_connection(tuple(place[:2])) as stranger:
                stranger.sendall(bytes(23) + b"\1")
        return notes

    assert on_workers(2, own_rank, relay) == [[b"\0", b"\1"]] * 2


def test_all_give_up_if_one_cannot_reach_another():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))

        def relay(rank, notes):
            if rank == 2 and json.loads(notes[1])[1]:
                notes[1] = json.dumps([None, [*deaf.getsockname(), ""]]).encode()
            return notes

        errors = on_workers(3, own_rank, relay)

    for error in errors:
        assert isinstance(error, UnreachableError) and "rank 2 could not call" in str(error)
