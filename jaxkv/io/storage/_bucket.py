"""Requests to a bucket through TensorStore, which end with an answer or a clear error."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

from jaxkv.core import TENSORSTORE

from ._services import Fault, service_of
from ._urls import Url

_TIMEOUT = "JAXKV_BUCKET_TIMEOUT"
_TICKS = 10  # In one timeout.
_PROOFS = 5
_NO_BYTES = slice(0, 0)


class UnexpectedContentError(ValueError):
    """An object is missing, is shorter than the range that was asked for, or does not decode."""


class Bucket:
    """The bucket of a URL, for one call of the user's. A server that was given up stays so.

    Attributes:
        spec: TensorStore's description of it.
    """

    def __init__(self, url: Url) -> None:
        self.url, self.service, self._timeout = url, service_of(url), _timeout()
        # The pauses add up to a little more than the timeout.
        delays = {"initial_delay": self._timeout / 240, "max_delay": self._timeout / 6}
        retries = {name: f"{seconds:f}s" for name, seconds in delays.items()}
        self.spec = self._with_requests(retries={"max_retries": 12, **retries})
        self._given_up: Callable[[], OSError] | None = None

    @functools.cached_property
    def store(self) -> Any:
        """The whole bucket, as a `tensorstore.KvStore`."""
        return self._open(self.spec)

    def generation(self, key: str) -> bytes | None:
        """A value that changes with an object's content, or None if there is no such object."""
        found = self.wait(self.store.read(key, byte_range=_NO_BYTES))
        return found.stamp.generation if found.state == "value" else None

    def read(self, key: str) -> tuple[bytes | None, bytes]:
        """An object's content or None, and the generation that a write would be `replacing`."""
        found = self.wait(self.store.read(key))
        return found.value if found.state == "value" else None, found.stamp.generation

    def create(self, key: str) -> bool:
        """Writes an empty object, unless there is one."""
        content, absence = self.read(key)
        return content is None and self.write(key, b"", absence) is not None

    def write(self, key: str, value: bytes, replacing: bytes | None = None) -> bytes | None:
        """Returns the new generation, or None if the object's was not `replacing`.

        A write that is sent again after its answer was lost is refused, though it took effect.
        """
        return self.wait(self.store.write(key, value, if_equal=replacing)).generation or None

    def keys(self, prefix: str) -> list[str]:
        """The keys that start with `prefix`."""
        start = prefix.encode()
        end = start and start[:-1] + bytes([start[-1] + 1])
        found = self.wait(self.store.list(TENSORSTORE.load().KvStore.KeyRange(start, end)))
        return [key.decode(errors="replace") for key in found]

    def delete(self, keys: list[str]) -> None:
        for future in [self.store.write(key, None) for key in keys]:
            self.wait(future)

    def doubt_of_existence(self, key: str) -> str:
        """Raises if the bucket is missing, which reading `key` does not tell.

        Returns:
            A clause for the message that `key` is missing, if the bucket may yet be.
        """
        with contextlib.suppress(PermissionError):  # One may be allowed to read but not to list.
            if self.service.reports_failed_listings:
                self.keys(f"{key}/-")
                return ""
        return ", or there is no such bucket"

    def check_writable(self, key: str) -> None:
        """Proves on a spare key that objects can be written on a condition, listed and deleted."""
        _, absence = self.read(key)
        for _ in range(_PROOFS):  # A save elsewhere may delete the object, as a leftover.
            stale = self.write(key, b"old")
            self.write(key, b"new")
            is_listed = key in self.keys(key)
            is_heeded = not (self.write(key, b"", stale) or self.write(key, b"", absence))
            self.delete([key])
            if is_listed and is_heeded:
                return
        if not is_heeded:
            raise self.without_conditions("ignores")
        raise PermissionError(
            f"Could not save to {self.url}: {self.service.server} does not list what is written "
            f"there. {self.service.credentials}"
        )

    def without_conditions(self, verb: str) -> OSError:
        return OSError(
            f"Could not save to {self.url}: {self.service.server} {verb} conditional writes, "
            "without which saves that overlap could destroy a checkpoint. Upgrade the server, or "
            "save to a directory and copy that."
        )

    @contextlib.contextmanager
    def if_possible(self) -> Iterator[None]:
        """Goes around tidying, whose failure must not keep later requests from being tried."""
        given_up = self._given_up
        with contextlib.suppress(OSError):
            yield
        self._given_up = given_up

    def wait(self, future: Any) -> Any:
        """The result of a request. Errors are raised anew, so that none of its own is chained."""
        if not self._ends(future):
            future.cancel()
            assert self._given_up
            raise self._given_up()
        if (error := future.exception()) is None:
            return future.result()
        fault = Fault.of(error)
        if fault.is_about_content:
            raise UnexpectedContentError(f"An object at {self.url} is not as expected ({fault}).")
        if fault.is_exhausted:
            self._given_up = functools.partial(self.service.explained, fault, self.url)
        raise self.service.explained(fault, self.url)

    def _ends(self, future: Any) -> bool:
        """Waits for as long as the server answers, since a large transfer shows no progress."""
        probes: list[Any] = []
        silent, reason = 0, "it does not answer"
        while not self._given_up:
            with contextlib.suppress(TimeoutError):
                future.exception(timeout=self._timeout / _TICKS)
                return True
            # Counting ticks, unlike reading a clock, is fair to a process that was suspended.
            silent += 1
            for probe in [probe for probe in probes if probe.done()]:
                probes.remove(probe)
                fault = probe.exception() and Fault.of(probe.exception())
                if fault and (fault.curl or fault.is_exhausted):
                    reason = str(fault)
                else:
                    silent = 0
            if silent < _TICKS - 2:  # The last answer may have been noticed a tick late.
                probes.append(self._prober.read(self.url.prefix + "probe", byte_range=_NO_BYTES))
            else:
                self._given_up = functools.partial(self._timed_out, reason)
        return future.done()

    def _timed_out(self, reason: str) -> OSError:
        return TimeoutError(
            f"Could not reach {self.url} at {self.service.server}: {reason}. Check the network and "
            f"{self.service.setting}, or raise {_TIMEOUT}, which is {self._timeout:g} s."
        )

    @functools.cached_property
    def _prober(self) -> Any:
        """The bucket again, for requests that queue behind no transfer and soon fail."""
        retries = {"max_retries": 1, "initial_delay": "1ms"}
        return self._open(self._with_requests(retries=retries, concurrency={"limit": _TICKS}))

    def _with_requests(self, **resources: dict[str, Any]) -> dict[str, Any]:
        spec = self.service.spec
        return spec | {f"{spec['driver']}_request_{name}": x for name, x in resources.items()}

    def _open(self, spec: dict[str, Any]) -> Any:
        with contextlib.suppress(ValueError):  # Opening sends no request.
            return TENSORSTORE.load().KvStore.open(spec).result()
        raise ValueError(
            f"TensorStore cannot open {self.url} at {self.service.server}. Check the bucket's name."
        )


def _timeout() -> float:
    text = os.getenv(_TIMEOUT) or "60"
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ValueError(f"{_TIMEOUT} must be a number of seconds above 0, but is {text!r}.")
