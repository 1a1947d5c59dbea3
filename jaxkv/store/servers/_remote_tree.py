"""A worker's handle of a tree of parameters that lives on the servers."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxkv.optim._trees import is_trainable
from jaxkv.optim._unapplied import Unapplied, may_leave_unapplied
from jaxkv.store._base import KVStoreError
from jaxkv.store._layout import chunk_bounds
from jaxkv.store._update import Policy
from jaxkv.store.servers._link import Link
from jaxkv.store.servers._separable import check_separable, check_sparse_push
from jaxkv.store.servers._shipping import exported, shippable_types
from jaxkv.store.servers._team import wait_for


class RemoteTree:
    """Arrays are numbered as the leaves of `(types, state_types)`.

    Attributes:
        number: What the servers know the tree by.
        types: The parameters' shapes and dtypes.
        state_types: Those of the optimizer's state.
        num_pushes: How many pushes this worker has made.
        is_lazy: Whether a push is known to change no other rows than it lists.
        signatures: The kinds of push that the servers have taken under the present policy.
    """

    def __init__(self, link: Link, number: int, types: Any, policy: Policy) -> None:
        self.link, self.number, self.types = link, number, types
        self.leaf_types = jax.tree.leaves(types)
        self.num_pushes, self._clock, self._slowest = 0, (0, 0), (0, 0.0)
        self._is_resting = False
        self.adopt(policy, self.plan_state(policy))
        weakref.finalize(self, link.team.released.append, number)

    def plan_state(self, policy: Policy) -> tuple[Any, list[bool]]:
        """Checks a policy. Returns its state's types, and which of those go by split rows."""
        dealer, optimizer = self.link.dealer, policy.optimizer
        if optimizer is not None and not any(map(is_trainable, self.leaf_types)):
            return None, []
        if policy.takes_gradients:
            check_separable(policy, self.types, dealer)
        if optimizer is None:
            return None, []
        state = jax.eval_shape(optimizer.init, self.types)
        first_blocks = jax.tree.map(lambda like: dealer.block_type(like, 0), self.types)
        on_first = jax.tree.leaves(jax.eval_shape(optimizer.init, first_blocks))
        pairs = list(zip(jax.tree.leaves(state), on_first, strict=True))
        if any(own.shape not in (x.shape, dealer.block_type(x, 0).shape) for x, own in pairs):
            raise KVStoreError(
                "The optimizer's state does not go row by row, so it cannot be split over "
                "servers. Use num_servers=1."
            )
        return state, [like.shape != own.shape for like, own in pairs]

    def check_kinds(self, is_sparse: list[bool]) -> None:
        """Checks the policy for a push in which the arrays marked have only rows."""
        named = zip(jax.tree.leaves_with_path(self.types), is_sparse, strict=True)
        sparse = {jax.tree_util.keystr(path) for (path, _), flag in named if flag}
        check_sparse_push(self.policy, self.types, self.link.dealer, sparse)

    def adopt(self, policy: Policy, plan: tuple[Any, list[bool]]) -> None:
        """Notes that the servers now have `policy`, whose `plan_state` is given."""
        self.policy, self.state_types, self.is_lazy = policy, plan[0], False
        self.signatures: set[Any] = set()
        self._is_split = [*map(self.link.dealer.splits, self.leaf_types), *plan[1]]
        self.all_types = jax.tree.leaves((self.types, self.state_types))

    def send(self, params: Any | Callable[[], Any], is_function: bool) -> None:
        """Creates the tree on the servers, from arrays or by a function that each of them runs."""
        make = exported(params) if is_function else None
        arguments = self.number, shippable_types(self.types), self.link.dealer, make
        self.link.call_all("init", "create", *arguments, once=True)
        if not is_function:
            self.stage_params(params)
        self.call("init", "set_policy", self.policy)

    def call(self, what: str, method: str, *arguments: Any) -> None:
        """Calls a method of the tree's `Holding` on every server."""
        self.link.call_all(what, "holding", self.number, method, *arguments, once=True)

    def set_learning_rate(self, learning_rate: float) -> None:
        if self.state_types is not None:
            self.call("set_learning_rate", "set_learning_rate", float(learning_rate))

    def unapplied(self) -> Unapplied:
        """The counts over all workers' pushes. Only a single server can have such an optimizer."""
        if not may_leave_unapplied(self.state_types):
            return Unapplied()
        return self.link.call_all("a count of steps", "holding", self.number, "unapplied")[0]

    def stage_params(self, params: Any) -> None:
        for index, leaf in enumerate(jax.tree.leaves(params)):
            array = np.asarray(leaf).astype(self.leaf_types[index].dtype, copy=False)
            self.stage(index, (array[rows] for rows in self._ranges(index)))

    def stage(self, index: int, chunks: Iterable[np.ndarray]) -> None:
        """Sends an array's first rows, which take effect when its `Holding` commits them."""
        count, start = self.link.dealer.num_servers, 0
        for number, chunk in enumerate(chunks):
            blocks = [chunk] * count
            if self._is_split[index]:
                blocks = [chunk[(server - start) % count :: count] for server in range(count)]
                start += len(chunk)
            calls = [(self.number, "stage", index, block, number == 0) for block in blocks]
            self.link.start("sending an array", "holding", calls, once=True)()

    def take_snapshot(self) -> None:
        self.link.call_all("a snapshot", "take_snapshot", self.link.team.rank, self.number)

    def snapshot_chunks(self, index: int) -> Iterator[np.ndarray]:
        """Reads an array of the last snapshot, and then frees it."""
        link, which = self.link, (self.link.team.rank, self.number, index)
        count = link.dealer.num_servers if self._is_split[index] else 1
        for rows in self._ranges(index):
            own = rows if rows is ... else slice(rows.start // count, -(-rows.stop // count))
            blocks = link.start("a snapshot", "read_snapshot", [(*which, own)] * count)()
            yield link.dealer.joined(blocks)
        link.call_all("a snapshot", "drop_snapshot", *which)

    @property
    def clock(self) -> tuple[int, int]:
        """The last meeting, and this worker's pushes since. All start level after a meeting."""
        return max(self._clock, (self.link.team.meetings, 0))

    def next_clock(self, what: str) -> tuple[int, int]:
        """The clock after one more push. After a rest, that is level with the slowest other."""
        meeting, pushes = self.clock
        if self._is_resting:
            others = self._clocks_of_others(what).values()
            running = [count for at, count in others if at == meeting and count != math.inf]
            pushes = max(pushes, min(running, default=0))
        return meeting, pushes + 1

    def count_push(self, clock: tuple[int, int]) -> None:
        self.num_pushes, self._clock, self._is_resting = self.num_pushes + 1, clock, False

    def rest(self) -> None:
        """Stops holding other workers back, until the next push."""
        if self.link.max_staleness is not None:
            clock, self._is_resting = (self.clock[0], math.inf), True
            self.link.call_all("a pause", "set_clock", self.link.team.rank, self.number, clock)

    def is_within_bound(self, further_pushes: int = 0) -> bool:
        """Whether this worker is known to be near enough to the slowest, after further pushes."""
        link, (meeting, pushes) = self.link, self.clock
        if link.max_staleness is None or link.team.size == 1:
            return True
        needed = pushes + further_pushes - link.max_staleness
        return needed <= 0 or (meeting, needed) <= self._slowest

    def wait_for_slowest(self, what: str) -> None:
        if self.is_within_bound():
            return
        link, (meeting, pushes) = self.link, self.clock
        needed = meeting, pushes - (link.max_staleness or 0)

        def late() -> dict[int, Any]:
            clocks = self._clocks_of_others(what)
            # One that rests now may push again, so it vouches for no more than is needed now.
            vouched = (needed if clock[1] == math.inf else clock for clock in clocks.values())
            self._slowest = min(vouched, default=needed)
            return {rank: clock for rank, clock in clocks.items() if clock < needed}

        fault = f"is more than max_staleness={link.max_staleness} behind"
        wait_for(late, what, link.timeout, fault)

    def _clocks_of_others(self, what: str) -> dict[int, Any]:
        """How far each is on every server, but for those that are gone or at the next meeting."""
        link, team = self.link, self.link.team
        ranks = [r for r in team.others(link.timeout) if team.meetings_of(r) <= team.meetings]
        by_server = link.call_all(what, "clocks", self.number)
        return {rank: min(own.get(rank, (0, 0)) for own in by_server) for rank in ranks}

    def _ranges(self, index: int) -> list[Any]:
        like = self.all_types[index]
        if not like.shape:
            return [...]
        return [slice(*bounds) for bounds in chunk_bounds(like, self.link.dealer.num_servers)]
