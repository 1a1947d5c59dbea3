"""What workers do that a scheduler has started. Each function takes a rank and a directory."""

import ctypes
import dataclasses
import os
import signal
import subprocess

import jax
import numpy as np

import jaxkv
from jaxkv.distributed import _addresses, _runtime, membership
from tests.hosts.model import failure_of

from .sync import replicated, sharded, sockets, store_calls

__all__ = ["replicated", "sharded", "sockets", "store_calls"]


def reversed_processes(rank, directory):
    """Runs first. A TPU slice numbers its processes by itself, whatever their ranks."""
    usual = _runtime.new_client
    _runtime.new_client = lambda own, *rest: usual(dataclasses.replace(own, rank=1 - rank), *rest)
    return jaxkv.create("dist_sync").rank, jax.process_index()


def joins_with_a_handler(rank, directory):
    received = []
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    store = jaxkv.create("dist_sync")
    signal.raise_signal(signal.SIGTERM)
    return (store.rank, store.num_workers), received, jax.config.read("jax_cuda_visible_devices")


def outlives_the_coordinators_host(rank, directory):
    jaxkv.create("dist_sync").barrier()
    if rank != jax.process_index() == 1:
        ctypes.PyDLL(None).sleep(6)  # It keeps the interpreter's lock, as a long sort does.
    return "finished"


def listening(rank, directory):
    """A sum over the job, where the coordinator listens, and where anything else does."""
    _addresses._SECONDS_OF_ROLL_CALL = float(os.environ["TEST_ROLL_CALL"])
    kv = jaxkv.create("dist_sync").init("w", np.zeros(1, "f")).push("w", np.ones(1, "f"))
    listed = subprocess.run(["ss", "-Hltun"], capture_output=True, text=True, check=True).stdout
    places = [line.split()[4].rpartition(":") for line in listed.splitlines()]
    found = [(host.strip("[]").removeprefix("::ffff:"), port) for host, _, port in places]
    total = kv.barrier().pull("w").item()
    return total, *({x for x, port in found if (port == "7000") == own} for own in (True, False))


def rank_0_is_killed(rank, directory):
    kv = jaxkv.create("dist_sync").init("w", np.zeros(1, "f")).barrier()
    jaxkv.create("dist_sync", timeout=4)
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    failure = failure_of(kv.push, "w", np.ones(1, "f"))
    # It raises unless a restart could have the port.
    _addresses.bind_address(membership(), "127.0.0.2:7000")
    return failure
