"""Keeping a forked child from cleaning up what its parent still uses."""

import os
from collections.abc import Callable


def unless_forked(clean_up: Callable[..., object], *arguments: object) -> Callable[[], None]:
    """Wraps a call for `atexit` or `weakref.finalize`, so that a forked child skips it."""
    owner = os.getpid()

    def call() -> None:
        if os.getpid() == owner:
            clean_up(*arguments)

    return call
