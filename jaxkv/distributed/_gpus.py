"""Sharing a host's GPUs among its workers, before JAX has looked for any."""

import os
from pathlib import Path

import jax

VISIBLE, CHOSEN = "CUDA_VISIBLE_DEVICES", "JAX_LOCAL_DEVICE_IDS"


def visible() -> list[str]:
    """The names that CUDA knows this process's GPUs by, in the order of JAX's numbers."""
    if VISIBLE in os.environ:
        return [name for name in os.environ[VISIBLE].split(",") if name not in ("", "-1")]
    return [str(number) for number, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]


def chosen() -> list[int] | None:
    """The numbers of the GPUs that the user has picked, if any."""
    return [int(x) for x in os.environ[CHOSEN].split(",")] if os.environ.get(CHOSEN) else None


def share_of(numbers: list[int], local_rank: int, local_size: int) -> list[int]:
    """One worker's GPUs. All are in use, and workers share one only if there are too few."""
    start, stop = (len(numbers) * rank // local_size for rank in (local_rank, local_rank + 1))
    return numbers[start : max(stop, start + 1)]


def claim(local_rank: int, local_size: int) -> list[int] | None:
    """Keeps JAX to this worker's GPUs, if it has yet to start. Returns those, or None for all."""
    own = chosen()
    if own is None and local_size > 1 and jax.config.read("jax_cuda_visible_devices") == "all":
        own = share_of(list(range(len(visible()))), local_rank, local_size) or None
    if own:
        for option in "jax_cuda_visible_devices", "jax_rocm_visible_devices":
            jax.config.update(option, ",".join(map(str, own)))
    return own
