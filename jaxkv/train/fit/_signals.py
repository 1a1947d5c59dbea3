"""Ctrl-C and SIGTERM, which must not end a `fit` while it has no whole state."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

from ._requests import Requests

_SECONDS_FOR_A_BATCH = 5.0  # After SIGTERM. The program that makes the batches may have ended.


class _Handler:
    """Stands in for a signal's handler, which only the main thread can do."""

    number: signal.Signals

    def __init__(self, requests: Requests) -> None:
        self._requests, self._process = requests, os.getpid()
        self._usual: Any = None

    def __enter__(self) -> Self:
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and self._replaces(signal.getsignal(self.number)):
            self._usual = signal.signal(self.number, self._handle)
        return self

    def __exit__(self, *_: Any) -> None:
        if self._usual is not None:
            signal.signal(self.number, self._usual)

    def _replaces(self, usual: Any) -> bool:
        return callable(usual)

    def _handle(self, *arguments: Any) -> None:
        raise NotImplementedError


class Interrupts(_Handler):
    """Lets Ctrl-C through at any time but inside `held_back` and after `ignore`.

    Among several workers, the first one waits for a step at which all can stop.
    """

    number = signal.SIGINT
    _holding = False
    _held: tuple[Any, ...] = ()

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
        held, self._held = self._held, ()
        if held:
            self._usual(*held)

    def ignore(self) -> None:
        self._holding = True

    def _handle(self, *arguments: Any) -> None:
        if self._requests.group.size > 1 and "interrupt" not in self._requests.own:
            self._requests.own["interrupt"] = True
        elif self._holding:
            self._held = arguments
        else:
            self._usual(*arguments)


class _StalledError(BaseException):
    """Ends the wait for a batch, in a process that SIGTERM is about to end."""


class Termination(_Handler):
    """Turns SIGTERM into a request, which `pass_on` or the end of the `fit` fulfils.

    Attributes:
        awaits_batch: Set while the loop is in the user's iterator.
    """

    number = signal.SIGTERM
    awaits_batch = _is_overdue = _is_over = False
    _timer: threading.Timer | None = None

    def pass_on(self) -> None:
        """Does what SIGTERM would have done. If that returns, the `fit` goes on."""
        self._requests.forget("terminate")
        if callable(self._usual):
            self._usual(self.number, None)
            return
        if self._usual is not None:
            signal.signal(self.number, self._usual)
        signal.raise_signal(self.number)

    def __exit__(self, *_: Any) -> None:
        self._is_over = True
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()
        super().__exit__()
        if "terminate" in self._requests.own or self._requests.agreed("terminate"):
            self.pass_on()

    def _replaces(self, usual: Any) -> bool:
        return usual not in (None, signal.SIG_IGN)

    def _handle(self, *_: Any) -> None:
        if os.getpid() != self._process:  # A loader's forked process has nothing to save.
            self.pass_on()
            return
        self._requests.own["terminate"] = True
        if self._is_overdue and self.awaits_batch:
            raise _StalledError
        is_final = self._usual == signal.SIG_DFL and self._requests.group.size == 1
        if is_final and not self._is_over and (self._timer is None or self._is_overdue):
            self._is_overdue, self._timer = (
                False,
                threading.Timer(_SECONDS_FOR_A_BATCH, self._remind),
            )
            self._timer.start()

    def _remind(self) -> None:
        """A signal is all that wakes the main thread from a blocking call."""
        self._is_overdue = True
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, self.number)
