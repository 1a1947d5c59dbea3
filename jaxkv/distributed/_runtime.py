"""Starting, reaching and leaving `jax.distributed`.

This module, and the program that it starts, use JAX's private API. The public one cannot reach
the coordinator's table of notes, choose the address that Gloo listens on, run the coordinator
outside a worker, or leave a job without waiting for a worker that is gone.
"""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
from typing import Any

import jax
from jax.extend import backend

from jaxkv.core import KVStoreError, job_runtime

from . import _addresses, _coordinator, _gpus
from ._membership import COORDINATOR, Membership

clusters, distributed, xla_bridge, _jax = job_runtime()

# JAX would abort every worker when one falls silent. A job's own heartbeats say which one it was.
_NEVER_SECONDS = 10**6


_coordinators: list[subprocess.Popen[bytes]] = []


def coordinator(address: str, num_workers: int) -> Any:
    """Starts a coordinator in this process, which serves for as long as it is kept."""
    return _jax.get_distributed_runtime_service(address, num_workers, **_service_options())


def _start_coordinator_apart(address: str, num_workers: int) -> None:
    settings = json.dumps([os.getpid(), [address, num_workers], _service_options()])
    command = [sys.executable, "-P", _coordinator.__file__, settings]
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **quiet)
    _coordinators.append(process)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(process))  # Or Python warns that it still runs.


def _service_options() -> dict[str, Any]:
    never = {"heartbeat_timeout": _NEVER_SECONDS, "cluster_register_timeout": _NEVER_SECONDS}
    return never | _credentials()


def given_client() -> Any:
    """The client of a runtime that the program has started itself, or None."""
    return distributed.global_state.client


def address_of_coordinator(member: Membership) -> str:
    """The address that was given, or the one that JAX derives from a scheduler's variables."""
    if member.coordinator:
        return member.coordinator
    for known in clusters.ClusterEnv._cluster_types:
        if known.name == member.scheduler and known.is_env_present():
            with contextlib.suppress(RuntimeError):  # Open MPI 5 names no host.
                found = known.auto_detect_unset_distributed_params(None, 1, 0, [], known.name, 60)
                return str(found[0])
    raise KVStoreError(
        f"This is one of {member.size} workers, but it cannot find the others. Set "
        f"{COORDINATOR} to rank 0's host:port, or call `jax.distributed.initialize` first."
    )


def new_client(member: Membership, address: str, timeout: float) -> Any:
    """A client that has yet to connect.

    `jax.distributed.initialize` would end the process with rank 0, and would take over SIGTERM.
    """
    if xla_bridge.backends_are_initialized():
        if jax.default_backend() != "cpu":
            raise KVStoreError(
                'JAX has already started on an accelerator. Call `jaxkv.create("dist_sync")` '
                "before making any array."
            )
        backend.clear_backends()  # Arrays made so far stay usable.
    _gpus.claim(*member.local)
    state = distributed.global_state
    if member.mailbox is not None:
        member.wait_for_all(timeout)
    else:
        if member.rank == 0:
            _start_coordinator_apart(_addresses.bind_address(member, address), member.size)
        address = _addresses.wait_for_coordinator(member.rank, address, timeout)
    state.client = _jax.get_distributed_runtime_client(
        address,
        member.rank,
        init_timeout=_NEVER_SECONDS,
        heartbeat_timeout=_NEVER_SECONDS,
        shutdown_on_destruction=False,
        use_compression=False,
        **_credentials(),
    )
    state.coordinator_address = address
    state.process_id, state.num_processes = member.rank, member.size
    return state.client


def start_devices(client: Any, own_address: str) -> None:
    """Makes all workers' devices known to JAX."""
    if jax.config.jax_cpu_collectives_implementation == "gloo":  # type: ignore[attr-defined]
        # Left alone, Gloo listens on whatever address the host's name has.
        gloo = _jax.make_gloo_tcp_collectives(client, own_address)
        backend.register_backend_factory(
            "cpu", lambda: xla_bridge.make_cpu_client(gloo), priority=0, fail_quietly=False
        )
    jax.devices()


def hosts_coordinator() -> bool:
    """Whether the other workers may lose their coordinator with this process."""
    return bool(_coordinators) or distributed.global_state.service is not None


def is_encrypted() -> bool:
    """Whether JAX's configuration asks for TLS to the coordinator."""
    return any(_credentials().values())


def abandon() -> None:
    """Lets the process exit without JAX's last barrier, even from inside a stuck collective."""
    state = distributed.global_state
    names = "client", "service", "preemption_sync_manager"
    for held in [*(getattr(state, name) for name in names), *xla_bridge._backends.values()]:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))  # Their destructors would wait too.
    for name in names:
        setattr(state, name, None)


def _credentials() -> dict[str, Any]:
    """The settings of mutual TLS in JAX's configuration, which has them from 0.12 on."""
    read = getattr(distributed, "_get_mtls_kwargs", None)
    return read(None, None, None, None, None) if read else {}
