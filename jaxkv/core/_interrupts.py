"""Keeping Ctrl-C from the moment at which one state is used up and the next is not yet known."""

import abc
import signal
import threading
from collections.abc import Callable
from typing import Any, Self

from ._private import plain_signals

_signals = plain_signals()  # Every `step` swaps a handler.


class Handler(abc.ABC):
    """Stands in for a signal's handler, which only the main thread can do.

    Attributes:
        usual: The handler that it has replaced, or None.
    """

    number: signal.Signals
    usual: Any = None

    def __enter__(self) -> Self:
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and self.replaces(usual := _signals.getsignal(self.number)):
            self.usual = usual
            _signals.signal(self.number, self.handle)
        return self

    def __exit__(self, *_: object) -> None:
        if self.usual is not None:
            _signals.signal(self.number, self.usual)

    def replaces(self, usual: Any) -> bool:
        return callable(usual)

    @abc.abstractmethod
    def handle(self, *arguments: Any) -> None:
        """Takes the signal."""


class HeldInterrupt(Handler):
    """Holds Ctrl-C back until the end. A further one gets through if the state `is_whole`."""

    number = signal.SIGINT
    _held: tuple[Any, ...] = ()

    def __init__(self, is_whole: Callable[[], bool]) -> None:
        self._is_whole = is_whole

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        if self._held:
            self.usual(*self._held)

    def handle(self, *arguments: Any) -> None:
        if self._held and self._is_whole():
            self._held = ()
            self.usual(*arguments)
        else:
            self._held = arguments
