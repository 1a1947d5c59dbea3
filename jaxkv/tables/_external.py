"""Tables whose rows no compiled program holds, such as those on servers."""

import abc
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxkv.common import by_name, map_with_name
from jaxkv.reducers import Message, as_message

from ._policy import Policy
from ._pulled_rows import WHOLE, PulledRows, Wanted, wanted_by
from ._source import Source
from ._table import Listen, Table


class _Prefetch(NamedTuple):
    """The pull for the next batch, and what must be pulled again before that is used."""

    batch: Any
    rows: PulledRows
    stale: Wanted


class ExternalTable(Table):
    """A handle: its methods take effect where the rows are, and return the same table.

    A program's rows are pulled before it runs, and its gradients are sent afterwards. A subclass
    says how rows are fetched and how messages are applied, and gets the rest from here.
    """

    _prefetch: _Prefetch | None = None
    _fed: Sequence[Any] = ()  # The batch that `feed` gave last, and the next.
    _is_lazy = False

    @abc.abstractmethod
    def start_pull(self, wanted: Wanted, step: int | None = None) -> Callable[[], dict[str, Any]]:
        """Returns a function that waits for the rows. They hold every push made here so far."""

    @abc.abstractmethod
    def send(self, messages: Mapping[str, Message], step: int | None = None) -> None:
        """Has one step taken on messages of NumPy arrays. It need not wait for that."""

    def may_run_ahead(self) -> bool:
        """Whether the rows for the next step may be read before this one's push."""
        return True

    def rest(self) -> None:
        """Called when `feed` has run out of batches."""

    def forget_prefetch(self) -> None:
        """To be called when rows change by any means but a push."""
        self._prefetch = None

    def pull(self, name: str, ids: Any = None) -> Any:
        return self.start_pull({name: WHOLE if ids is None else np.asarray(ids)})()[name]

    def weights(self) -> Any:
        pulled = self.start_pull(dict.fromkeys(by_name(self.types), WHOLE))()
        return map_with_name(lambda name, _: np.array(pulled[name]), self.types)

    def push(self, grads: Mapping[str, Any], finite: Any = True, step: int | None = None) -> Self:
        if not finite:
            return self
        messages = jax.tree.map(np.asarray, {name: as_message(g) for name, g in grads.items()})
        self.send(messages, step)
        sparse = frozenset(name for name, message in messages.items() if message.is_sparse)
        self._is_lazy = bool(self._fed) and self._steps_lazily(self.policy, sparse)
        if not self._is_lazy:
            self.forget_prefetch()
        elif (prefetch := self._prefetch) is not None:  # A worker always sees its own steps.
            pushed = {
                Source(name, True) if rows.is_stacked else name: rows.ids
                for name, rows in ((name, messages[name].rows) for name in sparse)
            }
            for name, ids in prefetch.rows.wanted.items():
                if ids is WHOLE or name not in pushed:
                    prefetch.stale[name] = ids
                elif len(both := np.intersect1d(ids, pushed[name])):
                    prefetch.stale[name] = np.union1d(prefetch.stale.get(name, both), both)
        return self

    def run(self, program: Any, batch: Any, step: Any, listen: Listen | None = None) -> Any:
        def rows_for(batch: Any, ahead: int) -> PulledRows:
            wanted = wanted_by(lambda x: listen(x, batch, ahead), self.types) if listen else {}
            return PulledRows(lambda x: self.start_pull(x, step + ahead), self.types, wanted)

        step = int(step) + 1
        if (prefetch := self._prefetch) is not None and prefetch.batch is batch:
            rows, self._prefetch = prefetch.rows, None
            rows.request(prefetch.stale)
        else:
            rows = rows_for(batch, 0)
            rows.request(rows.wanted)
        rows.wait()
        if len(self._fed) == 2 and self._fed[0] is batch and self._is_lazy and self.may_run_ahead():
            upcoming = rows_for(self._fed[1], 1)
            wholes = {name: ids for name, ids in upcoming.wanted.items() if ids is WHOLE}
            upcoming.request({k: ids for k, ids in upcoming.wanted.items() if k not in wholes})
            self._prefetch = _Prefetch(self._fed[1], upcoming, wholes)
        held, result = rows.run(program)
        if held.pushed is not None:
            self.push(held.pushed[0], held.pushed[1], step)
        return self, result

    def feed(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yields the batches, and lets each one's rows travel while the one before is computed."""
        try:
            upcoming = list(itertools.islice(batches, 1))
            while upcoming:
                batch, self._fed = upcoming[0], upcoming
                try:
                    upcoming = list(itertools.islice(batches, 1))
                except Exception:  # The batch before a failure still counts.
                    yield batch
                    raise
                self._fed = [batch, *upcoming]
                yield batch
            self.rest()
        finally:
            self._fed, self._prefetch = (), None

    @functools.cached_property
    def _steps_lazily(self) -> Callable[[Policy, frozenset[str]], bool]:
        types = self.types  # A cache that held the table would keep its rows for longer.
        return functools.cache(lambda policy, sparse: policy.spec(types).is_lazy(sparse))
