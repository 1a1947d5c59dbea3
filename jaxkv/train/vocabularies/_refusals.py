"""Warning of refused keys at the step that refuses them, without waiting for every step."""

import weakref
from typing import Any

from jaxkv.core import PyTree
from jaxkv.keys import Vocabularies, may_refuse, warn_of_refusals


class RefusalWatch:
    """Waits for a step only if its batch might have found no room, and warns once of each kind."""

    def __init__(self) -> None:
        self._last: Any = lambda: None
        self._sizes: dict[str, int] = {}  # The most rows that can be in use after that step.
        self._told: set[str] = set()

    def see(
        self, before: Any, after: Vocabularies, batch: PyTree, metrics: dict[str, PyTree]
    ) -> None:
        sizes, self._sizes = self._sizes if before is self._last() else {}, {}
        self._last = weakref.ref(after)
        for name, vocabulary, count in zip(
            after.names, after.members, after.count_in(batch), strict=True
        ):
            if name in self._told or not may_refuse(vocabulary, count, sizes.get(name)):
                self._sizes[name] = sizes.get(name, 0) + count
                continue
            self._sizes[name] = int(metrics[f"{name}/rows_in_use"])
            if int(metrics[f"{name}/refused"]):
                self._told.add(name)
                warn_of_refusals(
                    f"The vocabulary {name!r}", vocabulary.num_rows, vocabulary.evict, True
                )
