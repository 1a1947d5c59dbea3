"""A worker's handle of a table that lives on the servers."""

import contextlib
import functools
import secrets
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxkv.core import AnyArray, PyTree, by_name, flatten
from jaxkv.distributed.reducers import Message
from jaxkv.distributed.streams import ArrayStream, Reshaped
from jaxkv.optim.state import Role, StateSpec, Unapplied, stacked_types
from jaxkv.optim.step import StackedState, Stacks
from jaxkv.tables import BatchStream, ExternalTable, Policy, Transfer, Wanted

from ._exchange import pull_from_servers, push_to_servers
from ._group import AsyncGroup
from ._partitioner import checked_spec, undeclared
from ._remote_array import RemoteArray
from ._shipping import exported, shippable_types
from ._staleness import Staleness


@jax.tree_util.register_static
class RemoteTable(ExternalTable):
    """All workers make it, and call the methods that set its contents, together.

    Attributes:
        number: What the servers know the table by.
        kinds: The kinds of push that the servers have taken under the present policy.
    """

    flattens_stacks = False  # Workers could not agree on a moment to deal the rows anew.

    def __init__(self, group: AsyncGroup, types: PyTree, policy: Policy, position: int = 0) -> None:
        """`position` tells apart the tables that are made at one rendezvous."""
        self.group, self.types, self.leaf_types = group, types, by_name(types)
        self.number = (group.heartbeat.arrivals + 1) << 32 | position
        self.staleness = Staleness(group, self.number)
        self._bookmarks: Mapping[int, Any] = {}
        self._restore_token: int | None = None
        self.adopt(policy, self.check(policy))
        weakref.finalize(self, group.heartbeat.released.append, self.number)

    def check(self, policy: Policy) -> StateSpec:
        """Refuses a policy that these servers cannot run."""
        return checked_spec(undeclared(policy)[0], self.types, self.group.partitioner)

    def adopt(self, policy: Policy, spec: StateSpec) -> None:
        """Notes that the servers now have `policy`, for which `check` gave `spec`."""
        self.policy, self.spec = policy, spec
        self.kinds: set[Any] = set()

    def with_stacks(self, stacks: Stacks, transfer: Transfer) -> Self:
        """Each server keeps its fields, and steps them as one table. Any worker may call this."""
        self.call("a step with stacked tables", "with_stacks", list(stacks.by_name))
        return self

    def create(self, params: Any, is_function: bool) -> None:
        """On one worker: fills the servers from arrays, or by a function that each of them runs."""
        make = exported(params, self.types, self.group.partitioner) if is_function else None
        arguments = self.number, shippable_types(self.types), self.group.partitioner, make
        self.group.call_all("init", "create", *arguments, once=True)
        if not is_function:
            self._stage_weights(params)
        self.call("init", "set_policy", self.policy)

    def call(self, what: str, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of the table's `Shard` on every server."""
        return self.group.call_all(what, "shard", self.number, method, *arguments, once=True)

    def start_pull(
        self, wanted: Wanted, step: int | None = None
    ) -> Callable[[], Mapping[str, np.ndarray]]:
        arrive = pull_from_servers({self: wanted}, step)
        return lambda: arrive()[0]

    def send(self, messages: Mapping[str, Message], step: int | None = None) -> None:
        push_to_servers({self: messages}, step)

    def may_run_ahead(self) -> bool:
        return self.staleness.is_within_bound(further_pushes=1)

    @contextlib.contextmanager
    def fed_by(self, stream: BatchStream) -> Iterator[None]:
        with super().fed_by(stream):
            yield
            if (bookmark := self.bookmark()) is not None:
                self.call("the end of `fit`", "set_bookmark", self.group.rank, bookmark)
            self.staleness.rest()

    def bookmark(self) -> Any:
        """What the servers note with this worker's next push, or None."""
        stream = self.feeding.stream
        return stream.bookmark() if stream and self.group.size > 1 else None

    def saved_bookmarks(self) -> Mapping[int, Any]:
        return self._bookmarks

    def restore_token(self) -> int | None:
        return self._restore_token

    def reset(self, name: str, ids: AnyArray, rows: AnyArray) -> Self:
        """Gives rows new weights and a fresh state. One worker may call this by itself."""
        ids, rows, index = np.asarray(ids), np.asarray(rows), list(self.leaf_types).index(name)
        partitioner = self.group.partitioner
        layout = partitioner.layout(self.leaf_types[name])
        owners, places = layout.locate(ids)
        picks = (owners == server % layout.num_shards for server in range(partitioner.num_servers))
        calls = [(self.number, "reset", index, places[own], rows[own]) for own in picks]
        self.forget_prefetch()
        self.group.start("a reset", "shard", calls, once=True)()
        return self

    def arrays(self) -> tuple[PyTree, PyTree]:
        """Streams of the weights and the optimizer's state, valid for one save or one restore."""
        take_once = functools.cache(self._take_snapshot)
        stacked = self._stacked_types()
        state_types = stacked.by_fields() if stacked else self.spec.state_types
        leaves, structure = jax.tree.flatten((self.types, state_types))
        roles = [Role.ROWS] * len(self.leaf_types) + self.spec.roles
        arrays = (RemoteArray(self, i, like, roles[i], take_once) for i, like in enumerate(leaves))
        params, state = jax.tree.unflatten(structure, arrays)
        if stacked is None:
            return params, state

        def flat(array: RemoteArray, like: jax.ShapeDtypeStruct) -> ArrayStream:
            return array if array.shape == like.shape else Reshaped(array, like.shape)

        return params, stacked.holding(jax.tree.map(flat, state, stacked.inner_state))

    def with_arrays(self, params: PyTree, opt_state: PyTree) -> Self:
        """Puts in what the arrays have staged."""
        self._commit("restore", len(self.leaf_types) + len(self.spec.roles))
        if self.group.size > 1:
            drawn = self.group.together("restore", lambda: secrets.randbits(31) + 2**31)
            self._restore_token = min(drawn.values())
        return self

    def with_weights(self, weights: PyTree) -> Self:
        return self._commit("set_params", len(self.leaf_types), weights)

    def with_opt_state(self, change: Callable[[PyTree], PyTree]) -> Self:
        """Changes the optimizer's state on the servers. One worker may call this by itself."""
        if self.policy.optimizer is not None:
            self.call("a change of the optimizer's settings", "change_opt_state", change)
        return self

    def unapplied(self) -> Unapplied:
        """The counts over all workers' pushes, each of which reaches every server."""
        return self.group.start("a count of steps", "shard", [(self.number, "unapplied")])()[0]

    def _stacked_types(self) -> StackedState | None:
        """The types of the state if any worker has told the servers of stacks, or else None."""
        names = set().union(*self.call("a save or a restore", "with_stacks", []))
        if not (stacks := Stacks.among(self.types, names)):
            return None
        self.with_stacks(stacks, Transfer.MOVE)
        return stacked_types(self.spec.optimizer, stacks.as_tables(self.types), stacks)

    def _take_snapshot(self) -> None:
        group = self.group
        self._bookmarks = group.call_all("a snapshot", "take_snapshot", group.rank, self.number)[0]

    def _stage_weights(self, weights: PyTree) -> None:
        leaves, structure = flatten(self.types)
        for index, array in enumerate(structure.flatten_up_to(weights)):
            RemoteArray(self, index, leaves[index], Role.ROWS, None).stage_whole(array)

    def _commit(self, call: str, num_arrays: int, weights: PyTree = None) -> Self:
        def task() -> None:
            if weights is not None:
                self._stage_weights(weights)
            self.call(call, "commit", range(num_arrays))

        self.forget_prefetch()
        self.group.once(call, {}, task)
        return self
