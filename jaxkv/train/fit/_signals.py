"""Ctrl-C and SIGTERM, which end a `fit` only when it has a whole state and has saved that."""

import os
import signal
import threading
import time
from typing import Any, Protocol

from jaxkv.core import Handler

from ._requests import Requests

_SECONDS_TO_INSIST = 1.0  # A Ctrl-C that follows sooner is an echo, as from a launcher.


class Phase(Protocol):
    """Where the loop is when a signal comes."""

    @property
    def awaits_batch(self) -> bool:
        """Whether it is in the user's iterator."""

    @property
    def is_evaluating(self) -> bool:
        """Whether it is in an evaluation, which a resumed call can make again."""

    @property
    def is_whole(self) -> bool:
        """Whether the loop holds a valid state, and not one that a running step has consumed."""


class _StalledError(BaseException):
    """Ends the wait for a batch, in a process that SIGTERM is about to end."""


class DeferredSignal(Handler):
    """Turns a signal into a request, which `pass_on` fulfils.

    Attributes:
        default: The handler that is known to end the `fit`.
        patience: The seconds to wait for a batch. What makes them may have had the signal too.
        ending: What ends that wait.
    """

    request: str
    default: Any
    patience: float
    ending: type[BaseException]

    def __init__(self, requests: Requests, phase: Phase) -> None:
        self._requests, self._phase, self._process = requests, phase, os.getpid()
        self._watch: threading.Thread | None = None
        self._over, self._is_overdue = threading.Event(), False

    @property
    def is_due(self) -> bool:
        """Whether all workers know of the signal."""
        return bool(self._requests.agreed(self.request))

    def pass_on(self) -> None:
        """Does what the signal would have done. If that returns, the `fit` goes on."""
        self._requests.forget(self.request)
        if callable(self.usual):
            self.usual(self.number, None)
        else:
            self._act_by_default()

    def handle(self, *_: object) -> None:
        if os.getpid() != self._process:  # A loader's forked process has nothing to save.
            self.pass_on()
        elif self._is_overdue:
            self._is_overdue = False
            if self._phase.awaits_batch:
                raise self.ending
        else:
            self._take()

    def __exit__(self, *_: object) -> None:
        self._over.set()
        if self._watch is not None:
            self._watch.join()
        super().__exit__()

    @property
    def is_pending(self) -> bool:
        """Whether this worker has had the signal, or has heard of it."""
        return self.request in self._requests.own or self.is_due

    @property
    def _is_final(self) -> bool:
        return self.usual == self.default and self._requests.group.size == 1

    def _take(self) -> None:
        self._requests.own[self.request] = True
        if self._is_final and self._watch is None and not self._over.is_set():
            self._watch = threading.Thread(target=self._remind, daemon=True)
            self._watch.start()

    def _remind(self) -> None:
        """Sends the signal again while the loop waits for a batch.

        Nothing but a signal can wake the main thread from a blocking call.
        """
        while hasattr(signal, "pthread_kill") and not self._over.wait(self.patience):
            if self._phase.awaits_batch:
                self._is_overdue = True
                signal.pthread_kill(threading.main_thread().ident or 0, self.number)

    def _act_by_default(self) -> None:
        raise self.ending


class Interrupt(DeferredSignal):
    """Ctrl-C. A second one does not wait, and saves nothing.

    Attributes:
        is_insisted: Whether there has been a second one.
    """

    number, request, patience, ending = signal.SIGINT, "interrupt", 1.0, KeyboardInterrupt
    default = signal.default_int_handler
    is_insisted, _since = False, 0.0

    def _take(self) -> None:
        if self.request not in self._requests.own:
            self._since = time.monotonic()
            super()._take()
            if self._phase.is_evaluating and self._is_final:
                raise KeyboardInterrupt
        elif time.monotonic() - self._since > _SECONDS_TO_INSIST and self._phase.is_whole:
            self.is_insisted = True
            self.pass_on()


class Termination(DeferredSignal):
    """SIGTERM."""

    number, request, patience, ending = signal.SIGTERM, "terminate", 5.0, _StalledError
    default = signal.SIG_DFL

    def replaces(self, usual: Any) -> bool:
        return usual not in (None, signal.SIG_IGN)

    def _act_by_default(self) -> None:
        if self.usual is not None:
            signal.signal(self.number, self.usual)
        signal.raise_signal(self.number)
        # Linux spares the first process of a container from a signal's default action.
        raise SystemExit(128 + self.number)
