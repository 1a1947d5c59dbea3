"""Saying whether native kernels are in use, and why."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv.kernels.core import Log, is_called_to_explain, logging_to

from ._merging import Merge, merge


@dataclasses.dataclass(frozen=True)
class KernelReport:
    """Which path each kind of work on rows takes. Print it to read it.

    Attributes:
        paths: Each kind of work, with None if a kernel does it, or else the reason why XLA does.
        platform: Whose kernels those are: `"CPU"`, `"CUDA"` or `"emulated CUDA"`. None if there
            are none.
    """

    paths: tuple[tuple[str, str | None], ...]
    platform: str | None = None

    @property
    def native(self) -> bool:
        """Whether there is work on rows, and kernels do all of it."""
        return bool(self.paths) and all(reason is None for _, reason in self.paths)

    def __repr__(self) -> str:
        kernel = f"native kernel ({self.platform})"
        lines = [
            f"{work}: {kernel if reason is None else f'XLA, because {reason}'}"
            for work, reason in self.paths
        ]
        return "\n".join(lines) or "The program does no work on sparse rows."


def explain_kernels(
    fun: Callable[..., Any] | None = None, *args: Any, **kwargs: Any
) -> KernelReport:
    """Says whether native kernels or XLA do the work on rows, and why.

    Args:
        fun: A function to trace as `jax.jit` would, without running it. By default a small trial
            on JAX's default device, which shows whether kernels can be used at all. The
            `apply` of a trainer or of a loaded model is called.
        *args: The function's arguments.
        **kwargs: Its keyword arguments.

    Examples:
        >>> [work for work, reason in explain_kernels().paths]
        ['finding repeated ids']
    """
    log = Log()
    with logging_to(log):
        if fun is not None and is_called_to_explain(fun):
            # A new function is lowered anew, even by workers that keep compiled programs.
            fun(*map(functools.partial, args[:1]), *args[1:], **kwargs)
        else:
            traceable: Any = fun if hasattr(fun, "lower") else jax.jit(fun or _trial)
            # A trainer's step may be several programs.
            getattr(traceable, "_lower_each", traceable.lower)(*args, **kwargs)
    return KernelReport(tuple(dict.fromkeys(log.entries)), log.platform)


def _trial() -> Merge:
    return merge(jnp.zeros(1, jnp.int32), 2)
