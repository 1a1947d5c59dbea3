"""The form in which calls and their answers are handed to Ray."""

import pickle
from typing import Any

import jax

_FREQUENT = "push", "pull"  # These hold only arrays and numbers, which plain pickle can take.
_SMALL_BYTES = 64 * 1024


def wrap(method: str, message: Any) -> Any:
    """Ray passes bytes on much sooner than objects, but can share large arrays without a copy."""
    if method in _FREQUENT:
        size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(message))
        if size <= _SMALL_BYTES:
            return pickle.dumps(message, protocol=5)
    return message


def unwrap(sent: Any) -> Any:
    return pickle.loads(sent) if isinstance(sent, bytes) else sent
