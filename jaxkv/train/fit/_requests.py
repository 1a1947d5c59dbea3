"""How workers in lockstep come to end a `fit` at the same step."""

import json
from collections.abc import Iterable
from typing import Any

from jaxkv.distributed import ProcessGroup


class Requests:
    """What each worker asks for. It travels with every step's rendezvous, and so costs no other.

    The names are `"interrupt"`, `"terminate"`, `"callbacks"`, and `"stop"` for a step and a
    callback's name. Of several requests with one name, the least holds.

    Attributes:
        group: Those who must agree. A worker that waits for no other is alone in it.
        own: This worker's requests.
    """

    def __init__(self, group: ProcessGroup) -> None:
        self.group = group
        self.own: dict[str, Any] = {}
        self._heard: dict[str, Any] = {}

    @property
    def are_any(self) -> bool:
        return bool(self.own or self._heard)

    def agreed(self, name: str) -> Any:
        """A request that all workers know of, or None."""
        return (self._heard if self.group.size > 1 else self.own).get(name)

    def forget(self, name: str) -> None:
        self.own.pop(name, None)
        self._heard.pop(name, None)

    def note(self) -> bytes:
        return json.dumps(self.own.copy()).encode() if self.own else b""

    def hear(self, notes: Iterable[bytes]) -> None:
        """Takes every worker's `note`."""
        self._heard = {}
        for name, request in (
            item for note in filter(None, notes) for item in json.loads(note).items()
        ):
            self._heard[name] = min(request, self._heard.get(name, request))

    def share(self, call: str) -> None:
        """Exchanges the notes between two steps."""
        self.hear(self.group.rendezvous(call, {}, self.note()).values())
