"""Timing in alternating rounds, so that a change in the machine's speed reaches everyone."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

Name = TypeVar("Name", bound=Hashable)

Timer = Callable[[int], float]
"""Runs the given number of steps to completion and returns the seconds that took."""

# Thread pools spin for a moment after their last task, which would slow the next contender.
_PAUSE_SECONDS = 0.01


@dataclass(frozen=True)
class Samples:
    """One measurement for each round."""

    values: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def quartiles(self) -> tuple[float, float]:
        """The bounds of the middle half of the values."""
        lower, _, upper = statistics.quantiles(self.values, n=4, method="inclusive")
        return lower, upper

    def __truediv__(self, other: "Samples") -> "Samples":
        """Divides round by round, which cancels what slowed both sides alike."""
        return Samples(tuple(a / b for a, b in zip(self.values, other.values, strict=True)))


@dataclass(frozen=True)
class Rounds:
    """How many rounds to run, and about how long each contender's turn lasts."""

    count: int
    turn_seconds: float

    def __post_init__(self) -> None:
        if self.count < 2:
            raise ValueError(f"A spread needs at least 2 rounds, but got {self.count}.")

    def run(self, timers: Mapping[Name, Timer]) -> dict[Name, Samples]:
        """Warms every timer up, gives each a turn in every round, and returns seconds per step."""
        steps = {name: self._steps_per_turn(timer) for name, timer in timers.items()}
        seconds: dict[Name, list[float]] = {name: [] for name in timers}
        order = list(timers)
        for _ in range(self.count):
            for name in order:
                time.sleep(_PAUSE_SECONDS)
                seconds[name].append(timers[name](steps[name]) / steps[name])
            order.append(order.pop(0))  # Nobody always goes first.
        return {name: Samples(tuple(values)) for name, values in seconds.items()}

    def _steps_per_turn(self, timer: Timer) -> int:
        timer(1)  # The first step may compile or allocate.
        steps = 1
        while (seconds := timer(steps)) < self.turn_seconds / 2:
            steps *= 2
        return max(1, round(steps * self.turn_seconds / seconds))
