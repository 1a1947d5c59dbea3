"""All that depends on Ray: finding or starting it, its actors, and how calls are handed to it."""

import functools
import logging
import os
import pickle
from types import ModuleType
from typing import Any

import jax

from jaxkv.common import RAY, KVStoreError
from jaxkv.distributed import Membership, environment

from ._server import Server

# Without these Ray looks for an outside address to listen on, and reports its use.
LOOPBACK_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_LOOPBACK = "127.0.0.1"
_OBJECT_STORE_BYTES = 512 * 2**20  # Only messages pass through it; tables are in the actors.
_RETRIES = 3
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR}


def load() -> ModuleType:
    return RAY.load()


def start_on_loopback(directory: str | None = None) -> str:
    """Starts a Ray of this machine alone, which ends with this process. Returns its address."""
    os.environ.update(LOOPBACK_ENVIRONMENT)
    # At Ray's default of 15, any busy process starves the servers, for which all workers wait.
    os.environ.setdefault("RAY_worker_niceness", "0")
    context = load().init(
        address="local",
        include_dashboard=False,
        num_cpus=1,  # Ray starts a spare process for each, and servers reserve none.
        num_gpus=0,
        object_store_memory=_OBJECT_STORE_BYTES,
        _node_ip_address=_LOOPBACK,
        _temp_dir=directory,
        **_QUIET,
    )
    return context.address_info["gcs_address"]


def connect(member: Membership) -> ModuleType:
    """Joins the Ray that the program, the launcher or `RAY_ADDRESS` gives, or else starts one."""
    if member.size > 1 and member.name is None:
        raise KVStoreError(
            f"This is one of {member.size} workers, which find their servers by the job's name. "
            f"Set {environment.NAME} to the same new name on all of them."
        )
    address = os.environ.get("RAY_ADDRESS")
    if address is None and member.size == 1 and member.mailbox is None:
        for name, value in LOOPBACK_ENVIRONMENT.items():  # Ray reads them when it is imported.
            os.environ.setdefault(name, value)
    ray = load()
    if ray.is_initialized():
        return ray
    if address is not None:
        ray.init(address, **_QUIET)
    elif member.mailbox is not None:
        ray.init(member.mailbox.ask_for_ray(), _node_ip_address=_LOOPBACK, **_QUIET)
    elif member.size == 1:
        start_on_loopback()
    else:
        raise KVStoreError(
            f"This is one of {member.size} workers, but it knows of no Ray cluster. Set "
            "RAY_ADDRESS, or call `ray.init` first."
        )
    return ray


def server(member: Membership, index: int) -> Any:
    """A handle of one of the job's servers, which the first worker to ask for starts."""
    shared = {}
    if member.size > 1:  # It must outlive the worker that starts it.
        name = f"{member.name}/server-{index}"
        shared = {"name": name, "namespace": "jaxkv", "lifetime": "detached", "get_if_exists": True}
    actor = _actor_class().options(
        num_cpus=0,
        scheduling_strategy="SPREAD",
        max_task_retries=_RETRIES,
        enable_task_events=False,
        **shared,
    )
    return actor.remote(index, member.size, jax.config.read("jax_enable_x64"))


@functools.cache
def _actor_class() -> Any:
    class ParameterServer:
        def __init__(self, *arguments: Any) -> None:
            self._server = Server(*arguments)

        def serve(self, call: Any) -> Any:
            ticket, method, arguments = unwrap(call)
            return wrap(method, self._server.serve(ticket, method, *arguments))

    return load().remote(ParameterServer)


_FREQUENT = "push", "pull"  # These hold only arrays and numbers, which plain pickle can take.
_SMALL_BYTES = 64 * 1024


def wrap(method: str, message: Any) -> Any:
    """Ray passes bytes on much sooner than objects, but can share large arrays without a copy."""
    if method in _FREQUENT:
        size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(message))
        if size <= _SMALL_BYTES:
            return pickle.dumps(message, protocol=5)
    return message


def unwrap(sent: Any) -> Any:
    return pickle.loads(sent) if isinstance(sent, bytes) else sent
