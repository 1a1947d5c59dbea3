"""Keeping the user's signal handlers from the engines that replace them."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def keeping_sigterm() -> Iterator[None]:
    """Installs the user's handler of SIGTERM again after the block.

    That also brings back one that native code replaced earlier, which Python does not notice.
    """
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and handler not in (None, signal.SIG_DFL):
            signal.signal(signal.SIGTERM, handler)
