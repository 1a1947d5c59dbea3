"""All that depends on Ray: finding or starting it, its actors, and how calls are handed to it."""

import contextlib
import functools
import importlib
import logging
import os
import pickle
import secrets
import signal
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

from jaxkv.core import RAY, KVStoreError, keeping_sigterm
from jaxkv.distributed import Membership, environment

from ._server import Server

# Without these Ray looks for an outside address to listen on, and reports its use.
LOOPBACK_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# A step's rows travel sooner inside a call than through Ray's object store.
LOOPBACK_ENVIRONMENT["RAY_max_direct_call_object_size"] = str(4 * 2**20)
_LOOPBACK = "127.0.0.1"
_TOKEN, _TOKEN_PATH = "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"
_OBJECT_STORE_BYTES = 512 * 2**20  # Only messages pass through it; tables are in the actors.
_RETRIES = 3
_UNDER_UV = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
_LEAST_BYTES = 256 * 2**20  # What a server takes with no table.


def load() -> ModuleType:
    return RAY.load()


def given_address() -> str | None:
    """The cluster that `RAY_ADDRESS` names. With "local", Ray would start one on every address."""
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


def private_environment() -> dict[str, str]:
    """The variables of a Ray that only this machine can reach, and only with a token."""
    token = {} if _has_own_token() else {_TOKEN: secrets.token_hex(32)}
    return LOOPBACK_ENVIRONMENT | {"RAY_AUTH_MODE": "token"} | token


def _has_own_token() -> bool:
    """Whether the user has a secret token for Ray. Ray 2.52's own file is readable by all."""
    if os.environ.get(_TOKEN, "").strip():
        return True
    given = os.environ.get(_TOKEN_PATH)
    path = Path(given or os.path.expanduser("~/.ray/auth_token"))
    with contextlib.suppress(OSError):
        if (given or not path.stat().st_mode & 0o077) and path.read_bytes().strip():
            return True
    if given:
        raise KVStoreError(
            f"{_TOKEN_PATH} is {given}, from which no token can be read. Put one there, or unset "
            "it to get a random one."
        )
    return False


def start_on_loopback(directory: str | None = None) -> str:
    """Starts a Ray of this machine alone, which ends with this process. Returns its address."""
    os.environ.update(private_environment())
    # At Ray's default of 15, any busy process starves the servers, for which all workers wait.
    os.environ.setdefault("RAY_worker_niceness", "0")
    # A scheduler signals all of a job's processes, and a worker needs its servers to save. Ray's
    # processes inherit the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        context = _init(
            "local",
            include_dashboard=False,
            num_cpus=1,  # Ray starts a spare process for each, and servers reserve none.
            num_gpus=0,
            object_store_memory=_OBJECT_STORE_BYTES,
            _node_ip_address=_LOOPBACK,
            _temp_dir=directory,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return context.address_info["gcs_address"]


def _init(address: str, **options: Any) -> Any:
    """Calls `ray.init`, after redoing the settings that Ray reads only when it is imported."""
    ray, constants = load(), importlib.import_module("ray._private.ray_constants")
    if options.get("_node_ip_address") == _LOOPBACK:  # Or Ray takes that for the outside address.
        vars(constants)["ENABLE_RAY_CLUSTER"] = False
        ray._raylet.Config.initialize("")  # Reads the mode of authentication again.
        ray._raylet.AuthenticationTokenLoader.instance().reset_cache()
    if _UNDER_UV not in os.environ:  # Ray would upload the working directory, checkpoints and all.
        vars(constants)[_UNDER_UV] = False
    with keeping_sigterm():
        return ray.init(address, logging_level=logging.ERROR, **options)


def connect(member: Membership) -> ModuleType:
    """Joins the Ray that the program, the launcher or `RAY_ADDRESS` gives, or else starts one."""
    if member.size > 1 and member.name is None:
        raise KVStoreError(
            f"This is one of {member.size} workers, which find their servers by the job's name. "
            f"Set {environment.NAME} to the same new name on all of them."
        )
    address = given_address()
    if address is None and member.size == 1 and member.mailbox is None:
        for name, value in LOOPBACK_ENVIRONMENT.items():  # Ray reads them when it is imported.
            os.environ.setdefault(name, value)
    ray = load()
    if ray.is_initialized():
        return ray
    if address is not None:
        _init(address)
    elif member.mailbox is not None:
        _init(member.mailbox.ask_for_ray(), _node_ip_address=_LOOPBACK)
    elif member.size == 1:
        start_on_loopback()
    else:
        raise KVStoreError(
            f"This is one of {member.size} workers, but it knows of no Ray cluster. Set "
            "RAY_ADDRESS, or call `ray.init` first."
        )
    return ray


def server(member: Membership, run: str, index: int) -> Any:
    """A handle of one of a run's servers, which the first worker to ask for starts."""
    shared = {}
    if member.size > 1:  # It must outlive the worker that starts it.
        shared = _named(member, run, index) | {"lifetime": "detached", "get_if_exists": True}
    actor = _actor_class().options(
        num_cpus=0,
        scheduling_strategy=_on_own_node(member, index),
        max_task_retries=_RETRIES,
        enable_task_events=False,
        **shared,
    )
    return actor.remote(index, member.size, jax.config.read("jax_enable_x64"))


def stop_run(member: Membership, run: str, first: Any) -> None:
    """Ends a run's servers. The `first` goes last, since the others are found through it."""
    ray, servers = load(), [first]
    with contextlib.suppress(ValueError):  # There is no next one.
        while member.size > 1:
            servers.append(ray.get_actor(**_named(member, run, len(servers))))
    for own in reversed(servers):
        ray.kill(own)


def _named(member: Membership, run: str, index: int) -> dict[str, Any]:
    """A server's name in Ray. The first has only the job's name, and knows the run's."""
    name = f"{member.name}/{run}/server-{index}" if index else f"{member.name}/server-0"
    return {"name": name, "namespace": "jaxkv"}


def _on_own_node(member: Membership, index: int) -> Any:
    """A strategy that gives servers the nodes in turn. Ray's "SPREAD" often puts two on one.

    A node with no CPUs, such as a head, is not meant for work. Each job starts at another node.
    """
    alive = [node for node in load().nodes() if node["Alive"]]
    ids = sorted(x["NodeID"] for x in [x for x in alive if x["Resources"].get("CPU")] or alive)
    first = zlib.crc32(str(member.name or os.getpid()).encode())
    strategies = importlib.import_module("ray.util.scheduling_strategies")
    return strategies.NodeAffinitySchedulingStrategy(ids[(first + index) % len(ids)], soft=False)


class _Reservation:
    """A placement group that tells Ray's scheduler how much of its node's memory a server holds.

    The tables' sizes are known only once they are made, so each server keeps its own up to date.
    """

    def __init__(self) -> None:
        self._group, self._bytes = None, 0

    def cover(self, table_bytes: int) -> None:
        if self._bytes == (needed := _LEAST_BYTES + table_bytes):
            return
        ray, self._bytes = load(), needed
        if self._group is not None:
            ray.util.remove_placement_group(self._group)
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._group = ray.util.placement_group([{"memory": needed}], bundle_label_selector=[here])


@functools.cache
def _actor_class() -> Any:
    class ParameterServer:
        def __init__(self, *arguments: Any) -> None:
            self._server, self._reservation = Server(*arguments), _Reservation()

        def serve(self, *calls: Any) -> Any:
            for ticket, method, arguments in map(unwrap, calls):
                answer = self._server.serve(ticket, method, *arguments)
            if method in ("release", "shard"):
                self._reservation.cover(self._server.num_bytes())
            return wrap(method, answer)

    return load().remote(ParameterServer)


_FREQUENT = "push", "pull"  # These hold only arrays and numbers, which plain pickle can take.
_SMALL_BYTES, _MOST_HELD_BYTES = 64 * 1024, 4 * 2**20


def wrap(method: str, message: Any, is_held: bool = False) -> Any:
    """Pickles a small message, since Ray sends bytes sooner. It shares large arrays uncopied."""
    if method in _FREQUENT:
        size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(message))
        if size <= (_MOST_HELD_BYTES if is_held else _SMALL_BYTES):
            return pickle.dumps(message, protocol=5)
    return message


def unwrap(sent: Any) -> Any:
    return pickle.loads(sent) if isinstance(sent, bytes) else sent
