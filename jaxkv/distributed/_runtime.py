"""Starting, reaching and leaving `jax.distributed`.

This is the one module that uses JAX's private API. The public one cannot reach the coordinator's
table of notes, choose the address that Gloo listens on, run the coordinator outside a worker, or
leave a job without waiting for a worker that is gone.
"""

import ctypes
import math
import socket
from typing import Any

import jax
from jax._src import distributed, xla_bridge
from jax.extend import backend
from jaxlib import _jax

from jaxkv.common import KVStoreError

from ._membership import COORDINATOR, Membership

# JAX would abort every worker when one falls silent. A job's own heartbeats say which one it was.
_NEVER_SECONDS = 10**7


def coordinator(address: str, num_workers: int) -> Any:
    """Starts a coordinator, which serves for as long as it is kept."""
    return _jax.get_distributed_runtime_service(
        address, num_workers, heartbeat_timeout=_NEVER_SECONDS
    )


def reach(member: Membership, timeout: float) -> Any:
    """Returns a client of the coordinator, once all workers have connected."""
    if jax.distributed.is_initialized():
        return distributed.global_state.client
    if member.coordinator is None:
        raise KVStoreError(
            f"This is one of {member.size} workers, but it cannot find the others. Call "
            f"`jax.distributed.initialize()` first, or set {COORDINATOR} to rank 0's host:port."
        )
    if xla_bridge.backends_are_initialized():
        if jax.default_backend() != "cpu":
            raise KVStoreError(
                'JAX has already started on an accelerator. Call `jaxkv.create("dist_sync")` '
                "before making any array."
            )
        backend.clear_backends()  # Arrays made so far stay usable.
    if member.mailbox is not None:
        member.wait_for_all(timeout)  # A connection that times out aborts the process.
        state = distributed.global_state
        state.client = _jax.get_distributed_runtime_client(
            member.coordinator,
            member.rank,
            heartbeat_timeout=_NEVER_SECONDS,
            shutdown_on_destruction=False,
            use_compression=False,
        )
        state.client.connect()
        state.coordinator_address = member.coordinator
        state.process_id, state.num_processes = member.rank, member.size
        return state.client
    jax.distributed.initialize(
        member.coordinator,
        member.size,
        member.rank,
        cluster_detection_method="deactivate",
        initialization_timeout=math.ceil(timeout),
        heartbeat_timeout_seconds=_NEVER_SECONDS,
        coordinator_bind_address=member.coordinator,
    )
    return distributed.global_state.client


def start_devices(member: Membership, client: Any) -> None:
    """Makes all workers' devices known to JAX, given a `client` from `reach`."""
    if jax.config.jax_cpu_collectives_implementation == "gloo":  # type: ignore[attr-defined]
        # Left alone, Gloo listens on whatever address the host's name has.
        gloo = _jax.make_gloo_tcp_collectives(client, _address_towards(str(member.coordinator)))
        backend.register_backend_factory(
            "cpu", lambda: xla_bridge.make_cpu_client(gloo), priority=0, fail_quietly=False
        )
    jax.devices()


def hosts_coordinator() -> bool:
    """Whether the other workers would lose their coordinator with this process."""
    return distributed.global_state.service is not None


def abandon() -> None:
    """Lets the process exit without JAX's last barrier, even from inside a stuck collective."""
    state = distributed.global_state
    names = "client", "service", "preemption_sync_manager"
    for held in [*(getattr(state, name) for name in names), *xla_bridge._backends.values()]:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))  # Their destructors would wait too.
    for name in names:
        setattr(state, name, None)


def _address_towards(coordinator: str) -> str:
    """This host's address on the route to the coordinator. Nothing is sent."""
    host, _, port = coordinator.rpartition(":")
    family, kind, _, _, address = socket.getaddrinfo(
        host.strip("[]"), port, type=socket.SOCK_DGRAM
    )[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]
