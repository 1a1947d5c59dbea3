"""The errors of stores and jobs, and warnings that point at the user's own line."""

import inspect
import math
import warnings


class KVStoreError(ValueError):
    """A store was misused. The call that raised this changed nothing."""


class WorkerError(RuntimeError):
    """Another worker or a server has ended, has stalled, or is at a different call."""


LARGE_TABLE = 100_000  # Elements. Below this a dense step costs about as much as a sparse one.
_LIBRARIES = ("jaxkv", "jax", "optax", "flax", "equinox", "keras", "contextlib")


def warn(message: str) -> None:
    """Warns at the innermost line that is in none of the libraries that a step passes through."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def is_table_like(shape: tuple[int, ...], axis: int = 0) -> bool:
    """Whether an array is large, and far longer along `axis` than what follows is wide.

    Most layers are not. This is a guess, so it may decide only whether to warn of a cost.
    """
    is_long = len(shape) > axis and shape[axis] > 8 * math.prod(shape[axis + 1 :])
    return is_long and math.prod(shape) >= LARGE_TABLE
