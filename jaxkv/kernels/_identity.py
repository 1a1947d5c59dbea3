"""Telling whether two processes have the same kernels, and so get the same bits from them."""

import functools
from pathlib import Path

import jax

from jaxkv.kernels.core import (
    Declined,
    Mode,
    digest,
    failed_builds,
    is_switched_off,
    mode,
    toolchain,
)
from jaxkv.kernels.cuda import Cuda, Emulator, Gpus

from ._trial import objection_to


def kernels_identity() -> str:
    """Words that are equal in processes whose default devices do work on rows alike.

    They change when a kernel fails to build, since XLA then does that kernel's work.
    """
    if is_switched_off():
        return "none (they are switched off)"
    try:
        made_by = _maker(mode() is Mode.EMULATED)
    except Declined as reason:
        return f"none ({reason})"
    failures = sorted(failed_builds)
    lacking = f", less {len(failures)} that failed to build ({_short(failures)})" * bool(failures)
    return f"{made_by}{lacking}"


def _maker(is_emulated: bool) -> str:
    """Names all that goes into a kernel but its program: sources, compiler and processor."""
    device = jax.local_devices()[0]
    if device.platform not in ("cpu", "gpu"):
        raise Declined(f"the devices are {device.platform}")
    if (compiler := toolchain()) is None:
        raise Declined("there is no C++ compiler")
    if device.platform == "cpu" and not is_emulated:
        return f"CPU kernels {_sources()} of the compiler and processor {compiler}"
    target = Emulator() if device.platform == "cpu" else Gpus.of(device.client)
    if objection := objection_to(Cuda(target), device):
        raise Declined(objection)
    return f"{target.name} kernels {_sources()} of {target.toolchain()}"


@functools.cache
def _sources() -> str:
    files = sorted(x for x in Path(__file__).parent.rglob("*") if x.suffix in (".py", ".h", ".cc"))
    return _short([path.read_bytes() for path in files])


def _short(parts: object) -> str:
    return digest(repr(parts).encode())[:16]
