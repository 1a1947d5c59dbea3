"""One store's use of the job's servers."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxkv.store.servers._blocks import Dealer
from jaxkv.store.servers._client import Answers
from jaxkv.store.servers._team import Team


@dataclasses.dataclass(frozen=True)
class Link:
    """The team, with a store's number of servers and its bounds on waiting and on running ahead."""

    team: Team
    dealer: Dealer
    timeout: float
    max_staleness: int | None

    def start(
        self, what: str, method: str, arguments: Sequence[Any], once: bool = False
    ) -> Answers:
        """As `Client.start`."""
        return self.team.client.start(what, self.timeout, method, arguments, once)

    def call_all(self, what: str, method: str, *arguments: Any, once: bool = False) -> list[Any]:
        """Makes the same call on every server, and waits."""
        return self.start(what, method, [arguments] * self.dealer.num_servers, once)()

    def once(self, call: str, facts: Mapping[str, str], task: Callable[[], None]) -> None:
        """As `Team.once`."""
        facts = {"num_servers": str(self.dealer.num_servers), **facts}
        self.team.once(call, self.timeout, facts, task)
