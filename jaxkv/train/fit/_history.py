"""The metrics of a `fit`, and its progress bar."""

import collections
import itertools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxkv.core import PyTree

_ROWS_IN_A_BLOCK = 128


class _Columns:
    """Trees of one structure, kept in blocks: an array takes a hundred times a number's memory."""

    def __init__(self) -> None:
        self._rows: list[Any] = []
        self._blocks: list[Any] = []

    def __bool__(self) -> bool:
        return bool(self._rows or self._blocks)

    def append(self, row: PyTree) -> None:
        self._rows.append(row)
        if len(self._rows) == _ROWS_IN_A_BLOCK:
            self._close_block()

    def stacked(self) -> PyTree:
        """A tree with an array for each leaf, or a list where the shapes differ."""
        self._close_block()
        return jax.tree.map(_joined, *self._blocks)

    def _close_block(self) -> None:
        if self._rows:
            self._blocks.append(jax.tree.map(_block, *self._rows))
            self._rows = []


class MetricHistory:
    """Metrics, which leave the device only once `lag` more steps have been started.

    `see` is given each step's on the host, and whether the `fit` is at its end.
    """

    def __init__(self, see: Callable[[dict[str, PyTree], bool], None], lag: int) -> None:
        self._see, self._lag = see, lag
        self._steps, self._evaluations = _Columns(), _Columns()
        self._in_flight: collections.deque[dict[str, Any]] = collections.deque()
        self._num_skipped, self._last_loss = 0, None
        self.names = ["loss", "skipped"]  # Of the metrics, for a call that takes no step.

    def add(self, metrics: dict[str, PyTree]) -> None:
        self._in_flight.append(metrics)
        self.names = list(metrics)

    def fetch(self, everything: bool = False, is_last: bool = False) -> None:
        """Brings the metrics that are due to the host."""
        while len(self._in_flight) > (0 if everything else self._lag):
            metrics = jax.tree.map(np.array, self._in_flight[0])
            self._in_flight.popleft()
            self._steps.append(metrics)
            self._num_skipped += int(metrics["skipped"])
            self._last_loss = metrics["loss"]
            self._see(metrics, is_last)

    def add_evaluation(self, step: int, result: PyTree) -> dict[str, PyTree]:
        """Returns the results by name, on the host."""
        named = result if isinstance(result, Mapping) else {"value": result}
        results = jax.tree.map(np.array, dict(named))
        self._evaluations.append({"step": np.array(step), **results})
        return results

    def as_arrays(self) -> dict[str, PyTree]:
        """The metrics that have been fetched, with an array for each."""
        empty = {x: np.zeros(0, bool if x == "skipped" else np.float32) for x in self.names}
        history = self._steps.stacked() if self._steps else empty
        if self._evaluations:
            history["evaluation"] = self._evaluations.stacked()
        return history

    def show_loss(self, bar: Any) -> None:
        """Shows the loss of the last step that is done. This does not wait."""
        if bar.disable:
            return
        ready = (x["loss"] for x in reversed(self._in_flight) if _is_ready(x["loss"]))
        if (loss := next(ready, self._last_loss)) is not None:
            skipped = {"skipped": self._num_skipped} if self._num_skipped else {}
            bar.set_postfix(loss=f"{float(loss):.4g}", **skipped, refresh=False)


def progress_bar(done: int, total: int | None, shown: bool) -> Any:
    with warnings.catch_warnings():  # A notebook without widgets gets a text bar, which is fine.
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm
    return tqdm(initial=done, total=total, unit="step", disable=not shown)


def _is_ready(value: Any) -> bool:
    return isinstance(value, np.ndarray) or value.is_ready()


def _block(*values: np.ndarray) -> Any:
    """Stacks values of one shape. Others go in a deque, which JAX treats as one leaf."""
    return np.stack(values) if len({x.shape for x in values}) == 1 else collections.deque(values)


def _joined(*blocks: Any) -> Any:
    is_even = all(isinstance(x, np.ndarray) and x.shape[1:] == blocks[0].shape[1:] for x in blocks)
    return np.concatenate(blocks) if is_even else [*map(np.asarray, itertools.chain(*blocks))]
