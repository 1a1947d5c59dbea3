"""Whether kernels are wanted, and a record of why one was not used."""

import contextlib
import enum
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax

SWITCH = "JAXKV_KERNELS"
_Result = TypeVar("_Result")
_Method = TypeVar("_Method")
_called_to_explain: set[object] = set()


class Declined(Exception):
    """No kernel can do this work, for the reason given."""


def attempt(function: Callable[..., _Result], *arguments: object) -> _Result | Declined:
    """Calls a function, and returns any `Declined` that it raises, so other tables can go on."""
    try:
        return function(*arguments)
    except Declined as reason:
        return reason


class Mode(enum.Enum):
    """How work on rows is traced."""

    NATIVE = enum.auto()
    EMULATED = enum.auto()
    WITHOUT_KERNELS = enum.auto()
    XLA_ONLY = enum.auto()


class Log:
    """Gathers each operation's name, with None if a kernel does it or else the reason why not."""

    def __init__(self) -> None:
        self.entries: list[tuple[str, str | None]] = []
        self.platform: str | None = None


# JAX traces a jitted function anew under each value, so its caches cannot mix the paths up.
_mode, _reason, _log = (jax.make_user_context(None) for _ in range(3))


def xla_only() -> contextlib.AbstractContextManager[None]:
    """Traces plain JAX operations, for code that reads the program."""
    return _mode(Mode.XLA_ONLY)


@contextlib.contextmanager
def without_kernels(reason: str | None = None) -> Iterator[None]:
    """Traces a program that will run and call no kernel. `explain_kernels` shows any `reason`."""
    with _mode(Mode.WITHOUT_KERNELS), _reason(reason):
        yield


def reason_for_no_kernels() -> str | None:
    return _reason.value


def emulating_cuda() -> contextlib.AbstractContextManager[None]:
    """Makes a CPU run the source of the CUDA kernels in place of its own."""
    return _mode(Mode.EMULATED)


def mode() -> Mode:
    return _mode.value or (Mode.EMULATED if _setting() == "emulate" else Mode.NATIVE)


def is_switched_off() -> bool:
    return _setting() == "0"


def _setting() -> str:
    value = os.environ.get(SWITCH) or "1"
    if value not in ("0", "1", "emulate"):
        raise ValueError(
            f"{SWITCH} is {value!r}. Set it to 0 for plain XLA, to 1 or nothing for kernels, or to "
            "`emulate` to run the CUDA kernels on a CPU."
        )
    return value


def logging_to(log: Log) -> contextlib.AbstractContextManager[None]:
    return _log(log)


def note(operation: str, obstacle: str | None, platform: str | None = None) -> None:
    """Records why XLA does some work, or else the platform whose kernel does."""
    if _log.value is not None:
        _log.value.entries.append((operation, obstacle))
        _log.value.platform = platform or _log.value.platform


def called_to_explain(method: _Method) -> _Method:
    """Marks a method that compiles and runs its first argument, for `explain_kernels` to call."""
    _called_to_explain.add(method)
    return method


def is_called_to_explain(function: object) -> bool:
    return getattr(function, "__func__", None) in _called_to_explain
