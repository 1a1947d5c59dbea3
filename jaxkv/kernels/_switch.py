"""Whether kernels are wanted, and a record of why one was not used."""

import contextlib
import os
from typing import Any

import jax

SWITCH = "JAXKV_KERNELS"


class Declined(Exception):
    """No kernel can do this work, for the reason given."""


class Log:
    """Gathers each operation's name, with None if a kernel does it or else the reason why not."""

    def __init__(self) -> None:
        self.entries: list[tuple[str, str | None]] = []


# JAX traces a jitted function anew under each value, so its caches cannot mix the paths up.
_context = jax.make_user_context(None)
_XLA_ONLY = "xla"


def xla_only() -> contextlib.AbstractContextManager[Any]:
    """Traces plain JAX operations, for code that reads or transforms the program."""
    return _context(_XLA_ONLY)


def logging_to(log: Log) -> contextlib.AbstractContextManager[Any]:
    return _context(log)


def note(operation: str, obstacle: str | None) -> None:
    if isinstance(_context.value, Log):
        _context.value.entries.append((operation, obstacle))


def is_xla_only() -> bool:
    return _context.value == _XLA_ONLY


def is_switched_off() -> bool:
    value = os.environ.get(SWITCH) or "1"
    if value not in ("0", "1"):
        raise ValueError(f"{SWITCH} is {value!r}. Set it to 0 for plain XLA, or to 1 or nothing.")
    return value == "0"
