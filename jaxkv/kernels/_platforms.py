"""Choosing the backend whose kernels a program uses, when the program is lowered."""

from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jaxkv.kernels.core import Backend, Declined, Mode, OnReplicas, Shardings, mode
from jaxkv.kernels.cpu import Cpu
from jaxkv.kernels.cuda import Cuda, Emulator, Gpus

from ._trial import backend_on_trial, objection_to


def backend_for(context: Any, trial: str) -> Backend:
    """The kernels for an equation that is being lowered. Raises `Declined` if there are none."""
    module = context.module_context
    if tuple(module.platforms) not in [("cpu",), ("cuda",)]:
        raise Declined(f"the program is for {' and '.join(module.platforms)}")
    if module.lowering_parameters.for_export:
        raise Declined("the program is exported")
    if any(x.memory_space == jax.memory.Space.Host for x in context.avals_in):
        raise Declined("an array is in the host's memory")
    mesh, backend = _mesh_of_replicas(context), _backend_of_device(module, trial)
    return backend if mesh is None else OnReplicas(backend, mesh, Shardings(module.module))


def _mesh_of_replicas(context: Any) -> AbstractMesh | None:
    """The mesh over which XLA may split an equation's work, or None if one device does it."""
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        if any(size > 1 and x not in axes.manual_axes for x, size in axes.mesh.shape.items()):
            raise Declined("it is in a `shard_map` that leaves several devices to XLA")
        return None
    if axes.num_devices == 1:
        return None
    meshes = {x.sharding.mesh for x in context.avals_in if not x.sharding.mesh.empty}
    if len(meshes) != 1 or not jax.config.jax_use_shardy_partitioner:  # type: ignore[attr-defined]
        raise Declined("the program spans several devices, and does not show where its tables are")
    return meshes.pop()


def _backend_of_device(module: Any, trial: str) -> Backend:
    if backend := backend_on_trial():
        return backend
    if module.platforms[0] == "cuda":
        gpus = Gpus.of(module.backend)
        return _trusted(Cuda(gpus), module.backend, trial) if gpus.ordinals else Cuda(gpus)
    return _trusted(Cuda(Emulator()), "cpu", trial) if mode() is Mode.EMULATED else Cpu()


def _trusted(backend: Cuda, client: Any, trial: str) -> Cuda:
    if objection := objection_to(backend, jax.local_devices(backend=client)[0], trial):
        raise Declined(objection)
    return backend
