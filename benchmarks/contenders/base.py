"""What the benchmark asks of a contender, and the settings that make their rules agree."""

import abc
import gc
import time
from typing import Any

import numpy as np

from benchmarks.workloads import Problem

LEARNING_RATE = 1e-3
ADAGRAD_EPSILON = 1e-7  # Negligible beside these gradients, under the square root or outside it.


def learning_rate(problem: Problem, rule: str) -> float:
    """Plain SGD would diverge on a row that a batch lists very often, so it gets less there."""
    listings = max(np.bincount(ids).max() for ids in problem.ids[0]) * problem.bag_size
    return min(LEARNING_RATE, 1 / float(listings)) if rule == "sgd" else LEARNING_RATE


class Step(abc.ABC):
    """Tables, their optimizer, and one library's way to take a training step on them."""

    @abc.abstractmethod
    def __call__(self, batch: int) -> None:
        """Looks up the batch of this number, differentiates the loss and updates the tables."""

    @abc.abstractmethod
    def tables(self) -> list[np.ndarray]:
        """Returns the weights, without copying them where the library allows."""

    def wait(self) -> None:
        """Blocks until every step has finished. Only asynchronous libraries need to."""

    def facts(self) -> dict[str, float]:
        """Returns what else the library can say about its step."""
        return {}


class Contender(abc.ABC):
    """The object that a worker serves. It holds one problem at a time."""

    _step: Step

    @abc.abstractmethod
    def versions(self) -> str:
        """Names the libraries in use, with their versions."""

    @abc.abstractmethod
    def build(self, problem: Problem, rule: str, *args: Any, **options: Any) -> Step:
        """Returns a step from the problem's initial weights. Each library has its own options."""

    def load(
        self, path: str, rule: str, concatenate: bool = False, **options: Any
    ) -> dict[str, float]:
        """Sets up the problem saved at `path`, and returns the step's facts."""
        problem = Problem.load(path)
        self._step = self.build(problem.concatenated() if concatenate else problem, rule, **options)
        self._num_batches, self._steps_taken = len(problem.ids), 0
        self._step.wait()
        return self._step.facts()

    def unload(self) -> None:
        """Frees the tables."""
        del self._step
        gc.collect()

    def run(self, steps: int) -> float:
        """Trains on the next batches, and returns the seconds that took."""
        start = time.perf_counter()
        for count in range(self._steps_taken, self._steps_taken + steps):
            self._step(count % self._num_batches)
        self._step.wait()
        self._steps_taken += steps
        return time.perf_counter() - start

    def read(self, rows: list[int]) -> list[list[float]]:
        """Returns the weights of `rows`, which count through the tables laid end to end."""
        tables = self._step.tables()
        starts = np.cumsum([0, *map(len, tables)])
        owners = np.searchsorted(starts, rows, side="right") - 1
        return [
            tables[owner][row - starts[owner]].tolist()
            for owner, row in zip(owners, rows, strict=True)
        ]
