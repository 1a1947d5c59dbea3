"""The metrics of a `fit`, and its progress bar."""

import collections
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np


class History:
    """Metrics, which leave the device only once `lag` more steps have been started.

    `see` is given each step's on the host, and whether the `fit` is at its end.
    """

    def __init__(self, see: Callable[[dict[str, Any], bool], None], lag: int) -> None:
        self._see, self._lag = see, lag
        self._finished: list[dict[str, Any]] = []
        self._in_flight: collections.deque[dict[str, Any]] = collections.deque()
        self._evaluations: list[dict[str, Any]] = []
        self._num_skipped = 0
        self.names = ["loss", "skipped"]  # Of the metrics, for a call that takes no step.

    def add(self, metrics: dict[str, Any]) -> None:
        self._in_flight.append(metrics)
        self.names = list(metrics)

    def fetch(self, everything: bool = False, is_last: bool = False) -> None:
        """Brings the metrics that are due to the host."""
        while len(self._in_flight) > (0 if everything else self._lag):
            self._in_flight[0] = metrics = jax.tree.map(np.array, self._in_flight[0])
            self._finished.append(self._in_flight.popleft())
            self._num_skipped += int(metrics["skipped"])
            self._see(metrics, is_last)

    def add_evaluation(self, step: int, result: Any) -> dict[str, Any]:
        """Returns the results by name, on the host."""
        named = result if isinstance(result, Mapping) else {"value": result}
        results = jax.tree.map(np.array, dict(named))
        self._evaluations.append({"step": np.array(step), **results})
        return results  # type: ignore[no-any-return]

    def as_arrays(self) -> dict[str, Any]:
        self.fetch(everything=True, is_last=True)
        steps = self._finished
        empty = {x: np.zeros(0, bool if x == "skipped" else np.float32) for x in self.names}
        history = jax.tree.map(_stack, *steps) if steps else empty
        if self._evaluations:
            history["evaluation"] = jax.tree.map(_stack, *self._evaluations)
        return history

    def show_loss(self, bar: Any) -> None:
        """That of the last step that is done. This does not wait."""
        if bar.disable:
            return
        ready = (x["loss"] for x in reversed(self._in_flight) if _is_ready(x["loss"]))
        loss = next(ready, self._finished[-1]["loss"] if self._finished else None)
        if loss is not None:
            skipped = {"skipped": self._num_skipped} if self._num_skipped else {}
            bar.set_postfix(loss=f"{float(loss):.4g}", **skipped, refresh=False)


def progress_bar(done: int, total: int | None, shown: bool) -> Any:
    with warnings.catch_warnings():  # A notebook without widgets gets a text bar, which is fine.
        warnings.simplefilter("ignore")
        from tqdm.auto import tqdm
    return tqdm(initial=done, total=total, unit="step", disable=not shown)


def _is_ready(value: Any) -> bool:
    return isinstance(value, np.ndarray) or value.is_ready()


def _stack(*values: Any) -> Any:
    arrays = [np.asarray(value) for value in values]
    return np.stack(arrays) if len({array.shape for array in arrays}) == 1 else arrays
