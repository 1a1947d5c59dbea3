"""Tables whose rows no compiled program holds, such as those on servers."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxkv.core import AnyArray, PyTree, by_name, map_with_name
from jaxkv.distributed.reducers import Message, as_message

from ._lookup_target import LookupTarget
from ._pulled_rows import WHOLE, PulledRows, Wanted, wanted_by
from ._table import BatchStream, Listen, Table


class _Prefetch(NamedTuple):
    """The pull for the next batch, and what must be pulled again before that is used."""

    batch: PyTree
    rows: PulledRows
    stale: Wanted


@dataclasses.dataclass
class Feeding:
    """What an external table keeps from one step to the next.

    Attributes:
        stream: The loop that `fed_by` was given, or None outside one.
        is_lazy: Whether the last push changed no other rows than it listed.
        capacities: The sizes to which the last program's rows were padded.
    """

    prefetch: _Prefetch | None = None
    stream: BatchStream | None = None
    is_lazy: bool = False
    capacities: dict[Hashable, int] = dataclasses.field(default_factory=dict)
    lazy_by_kind: dict[Hashable, bool] = dataclasses.field(default_factory=dict)


class ExternalTable(Table):
    """A handle: its methods take effect where the rows are, and return the same table.

    A program's rows are pulled before it runs, and its gradients are sent afterwards. A subclass
    says how rows are fetched and how messages are applied, and gets the rest from here.
    """

    @functools.cached_property
    def feeding(self) -> Feeding:
        return Feeding()

    @abc.abstractmethod
    def start_pull(
        self, wanted: Wanted, step: int | None = None
    ) -> Callable[[], Mapping[str, AnyArray]]:
        """Returns a function that waits for the rows. They hold every push made here so far."""

    @abc.abstractmethod
    def send(self, messages: Mapping[str, Message], step: int | None = None) -> None:
        """Starts one step on messages from `outgoing`. It need not wait for the step to end."""

    def may_run_ahead(self) -> bool:
        """Whether the rows for the next step may be read before this one's push."""
        return True

    def meanwhile(self, wait: Callable[[], None]) -> None:
        """Called while a program runs. A table may call `wait` to finish the next batch's pull."""

    def outgoing(self, messages: Mapping[str, Message]) -> Mapping[str, Message]:
        """Converts a push to the form that `send` takes: by default, to NumPy arrays."""
        return jax.tree.map(np.asarray, messages)

    def forget_prefetch(self) -> None:
        """Drops the rows that were pulled ahead. Call it when anything but a push changes rows."""
        self.feeding.prefetch = None

    def pull(self, name: str, ids: AnyArray | None = None) -> AnyArray:
        return self.start_pull({name: WHOLE if ids is None else np.asarray(ids)})()[name]

    def weights(self) -> PyTree:
        pulled = self.start_pull(dict.fromkeys(by_name(self.types), WHOLE))()
        return map_with_name(lambda name, _: np.array(pulled[name]), self.types)

    def push(
        self, grads: Mapping[str, Any], finite: jax.Array | bool = True, step: int | None = None
    ) -> Self:
        if not finite:
            return self
        messages = self.outgoing({name: as_message(grad) for name, grad in grads.items()})
        self.send(messages, step)
        sparse = frozenset(name for name, message in messages.items() if message.is_sparse)
        self.feeding.is_lazy = self.feeding.stream is not None and self._steps_lazily(sparse)
        if not self.feeding.is_lazy:
            self.forget_prefetch()
        elif (prefetch := self.feeding.prefetch) is not None:  # A worker always sees its own steps.
            pushed = {
                LookupTarget(name, True) if rows.is_stacked else name: np.asarray(rows.ids)
                for name, rows in ((name, messages[name].rows) for name in sparse)
            }
            prefetch.stale.update(
                {k: x for k, x in prefetch.rows.wanted.items() if k not in pushed}
            )
            self.mark_stale(pushed)
        return self

    def mark_stale(self, changed: Wanted) -> None:
        """Notes that these rows must be pulled again, if they have been for the next batch."""
        prefetch = self.feeding.prefetch
        assert prefetch is not None
        for name, ids in changed.items():
            wanted = prefetch.rows.wanted.get(name, WHOLE)
            if wanted is not WHOLE and len(both := wanted[np.isin(wanted, ids)]):
                known = prefetch.stale.get(name)
                prefetch.stale[name] = both if known is None else np.union1d(known, both)

    def run(
        self, program: Any, batch: PyTree, step: Any, listen: Listen | None = None
    ) -> tuple[Self, PyTree]:
        def wanted_for(batch: PyTree, ahead: int) -> Wanted:
            return wanted_by(lambda x: listen(x, batch, ahead), self.types) if listen else {}

        feeding, step = self.feeding, int(step) + 1
        if (prefetch := feeding.prefetch) is not None and prefetch.batch is batch:
            rows, wanted, feeding.prefetch = prefetch.rows, prefetch.stale, None
        else:
            wanted = wanted_for(batch, 0)
            rows = PulledRows(self.types, wanted)
        start_pull = lambda wanted: self.start_pull(wanted, step)  # noqa: E731
        rows.request(wanted, start_pull)
        rows.wait()
        meanwhile: Any = lambda: None  # noqa: E731
        stream, upcoming = feeding.stream, None
        may_read = stream and stream.batch is batch and feeding.is_lazy and self.may_run_ahead()
        # Only now, since a batch that is read ahead of a refused one would be lost.
        following = stream.peek() if stream and may_read else None
        if following is not None:
            # A bad batch must fail in its own step, and not in the one before.
            with contextlib.suppress(TypeError, ValueError, LookupError):
                upcoming = PulledRows(self.types, wanted_for(following, 1))
        if upcoming is not None:
            wholes = {name: ids for name, ids in upcoming.wanted.items() if ids is WHOLE}
            by_rows = {name: ids for name, ids in upcoming.wanted.items() if name not in wholes}
            upcoming.request(by_rows, lambda wanted: self.start_pull(wanted, step + 1))
            feeding.prefetch = _Prefetch(following, upcoming, wholes)
            meanwhile = functools.partial(self.meanwhile, upcoming.wait)
        held, result = rows.run(program, start_pull, feeding.capacities, meanwhile)
        if held.pushed is not None:
            self.push(held.pushed[0], held.pushed[1], step)
        return self, result

    @contextlib.contextmanager
    def fed_by(self, stream: BatchStream) -> Iterator[None]:
        feeding = self.feeding
        outer, feeding.stream = feeding.stream, stream
        try:
            yield
        finally:
            feeding.stream, feeding.prefetch = outer, None

    def _steps_lazily(self, sparse: frozenset[str]) -> bool:
        known, kind = self.feeding.lazy_by_kind, (self.policy, sparse)
        if kind not in known:
            known[kind] = self.policy.spec(self.types).is_lazy(sparse)
        return known[kind]
