"""How workers in lockstep come to end a `fit` at the same step."""

import json
from collections.abc import Iterable
from typing import Any

from jaxkv.distributed import Alone, ProcessGroup


class Wishes:
    """What each worker asks for. It travels with every step's rendezvous, and so costs no other.

    The names are `"interrupt"`, `"terminate"`, `"callbacks"`, and `"stop"` for a step and a
    callback's name. Of several wishes with one name, the least holds.

    Attributes:
        group: Those who must agree. A worker that waits for no other is alone in it.
        own: This worker's wishes.
    """

    def __init__(self, group: ProcessGroup | None = None) -> None:
        self.group = group or Alone()
        self.own: dict[str, Any] = {}
        self._heard: dict[str, Any] = {}

    def agreed(self, name: str) -> Any:
        """A wish that all workers know of, or None."""
        return (self._heard if self.group.size > 1 else self.own).get(name)

    def forget(self, *names: str) -> None:
        """Drops some wishes, or all."""
        for name in names or [*self.own, *self._heard]:
            self.own.pop(name, None)
            self._heard.pop(name, None)

    def note(self) -> bytes:
        return json.dumps(self.own.copy()).encode() if self.own else b""

    def hear(self, notes: Iterable[bytes]) -> None:
        """Takes every worker's `note`."""
        self._heard = {}
        for name, wish in (
            item for note in filter(None, notes) for item in json.loads(note).items()
        ):
            self._heard[name] = min(wish, self._heard.get(name, wish))

    def share(self, call: str) -> None:
        """Exchanges the notes between two steps."""
        self.hear(self.group.rendezvous(call, {}, self.note()).values())
