"""Choosing the backend whose kernels a program uses, when the program is lowered."""

from typing import Any

import jax
from jax.interpreters import mlir

from jaxkv.kernels.core import Backend, Declined, Mode, backend_on_trial, mode
from jaxkv.kernels.cpu import Cpu
from jaxkv.kernels.cuda import Cuda, Emulator, Gpus

from ._eligibility import SEVERAL_DEVICES, is_split
from ._trial import objection_to


def backend_for(context: Any) -> Backend:
    """The kernels for an equation that is being lowered. Raises `Declined` if there are none."""
    module = context.module_context
    if tuple(module.platforms) not in [("cpu",), ("cuda",)]:
        raise Declined(f"the program is for {' and '.join(module.platforms)}")
    if module.lowering_parameters.for_export:
        raise Declined("the program is exported")
    axes = module.axis_context
    is_mapped = isinstance(axes, mlir.SPMDAxisContext)
    if is_split(axes.mesh, axes.manual_axes) if is_mapped else axes.num_devices > 1:
        raise Declined(SEVERAL_DEVICES)
    if any(x.memory_space == jax.memory.Space.Host for x in context.avals_in):
        raise Declined("an array is in the host's memory")
    if backend := backend_on_trial():
        return backend
    if module.platforms[0] == "cuda":
        gpus = Gpus.of(module.backend)
        return _trusted(Cuda(gpus), module.backend) if gpus.ordinals else Cuda(gpus)
    return _trusted(Cuda(Emulator()), "cpu") if mode() is Mode.EMULATED else Cpu()


def _trusted(backend: Cuda, client: Any) -> Cuda:
    if objection := objection_to(backend, jax.local_devices(backend=client)[0]):
        raise Declined(objection)
    return backend
