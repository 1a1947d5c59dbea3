"""Keeping a worker within `max_staleness` pushes of the slowest one."""

import math

from jaxkv.distributed import wait_for

from ._group import AsyncGroup
from ._shard import Clock


class Staleness:
    """This worker's clock for one table, and what it knows of the others'."""

    def __init__(self, group: AsyncGroup, table: int) -> None:
        self._group, self._table, self.num_pushes, self._is_resting = group, table, 0, False
        self._clock: Clock = (0, 0)
        self._slowest: Clock = (0, 0)

    def next_clock(self, what: str) -> Clock:
        """The clock after one more push. After a rest, that is level with the slowest other."""
        arrivals, pushes = self._now()
        if self._is_resting:
            others = self._clocks_of_others(what).values()
            running = [count for at, count in others if at == arrivals and count != math.inf]
            pushes = max(pushes, min(running, default=0))
        return arrivals, pushes + 1

    def count_push(self, clock: Clock) -> None:
        self.num_pushes, self._clock, self._is_resting = self.num_pushes + 1, clock, False

    def rest(self) -> None:
        """Stops holding other workers back, until the next push."""
        if (group := self._group).max_staleness is not None:
            clock, self._is_resting = (self._now()[0], math.inf), True
            group.call_all("a pause", "shard", self._table, "set_clock", group.rank, clock)

    def is_within_bound(self, further_pushes: int = 0) -> bool:
        """Whether this worker is known to be near enough to the slowest, after further pushes."""
        group, (arrivals, pushes) = self._group, self._now()
        if group.max_staleness is None or group.size == 1:
            return True
        needed = pushes + further_pushes - group.max_staleness
        return needed <= 0 or (arrivals, needed) <= self._slowest

    def wait_for_slowest(self, what: str) -> None:
        if self.is_within_bound():
            return
        group, (arrivals, pushes) = self._group, self._now()
        needed = arrivals, pushes - (group.max_staleness or 0)

        def late() -> dict[int, Clock]:
            clocks = self._clocks_of_others(what)
            # One that rests now may push again, so it vouches for no more than is needed now.
            vouched = (needed if clock[1] == math.inf else clock for clock in clocks.values())
            self._slowest = min(vouched, default=needed)
            return {rank: clock for rank, clock in clocks.items() if clock < needed}

        fault = f"is more than max_staleness={group.max_staleness} behind"
        wait_for(late, what, group.timeout, fault)

    def _now(self) -> Clock:
        return max(self._clock, (self._group.heartbeat.arrivals, 0))

    def _clocks_of_others(self, what: str) -> dict[int, Clock]:
        """Each other worker's least clock on any server, unless it is gone or at a rendezvous."""
        heartbeat = self._group.heartbeat
        ranks = [r for r in self._group.others() if heartbeat.arrivals_of(r) <= heartbeat.arrivals]
        by_server = self._group.call_all(what, "shard", self._table, "clocks")
        return {rank: min(own.get(rank, (0, 0)) for own in by_server) for rank in ranks}
