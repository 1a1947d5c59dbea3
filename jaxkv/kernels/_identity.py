"""Telling whether two processes have the same kernels, and so get the same bits from them."""

import functools
from pathlib import Path

import jax
from jax.extend.backend import backends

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
    if not failed_builds:
        return made_by
    which = digest(" ".join(sorted(failed_builds)).encode())[:16]
    return f"{made_by}, less {len(failed_builds)} that failed to build ({which})"


def _maker(is_emulated: bool) -> str:
    """Names all that goes into a kernel but its program: sources, compiler and processor."""
    device = jax.local_devices()[0]
    if device.platform != "cpu" and device.client is not backends().get("cuda"):
        raise Declined("the devices are neither CPUs nor NVIDIA's GPUs")
    if (compiled := toolchain(_sources())) is None:
        raise Declined("there is no C++ compiler")
    if device.platform == "cpu" and not is_emulated:
        return f"CPU kernels {compiled}"
    target = Emulator() if device.platform == "cpu" else Gpus.of(device.client)
    if objection := objection_to(Cuda(target), device):
        raise Declined(objection)
    if isinstance(target, Gpus):  # The host's compiler only builds what launches them.
        compiled = f"{_sources_digest()} by {target.toolchain()}"
    return f"{target.name} kernels {compiled}"


@functools.cache
def _sources() -> str:
    """All the code that kernels are made from."""
    files = sorted(Path(__file__).parent.rglob("*"))
    return "".join(x.read_text("utf-8") for x in files if x.suffix in (".py", ".h", ".cc"))


@functools.cache
def _sources_digest() -> str:
    return digest(_sources().encode())[:16]
