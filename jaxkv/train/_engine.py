"""What a trainer needs of the place where its weights are."""

import abc
from collections.abc import Callable, Iterable
from typing import Any

from jaxkv.optim._unapplied import Unapplied, unapplied
from jaxkv.train._state import TrainState

Stepped = tuple[TrainState, dict[str, Any]]


class Engine(abc.ABC):
    """The methods are those of `Trainer`, which has checked their arguments."""

    @property
    @abc.abstractmethod
    def updates_on_store(self) -> bool:
        """Whether a store, if there is one, holds the weights and the optimizer."""

    @abc.abstractmethod
    def init(self, params: Any, small: dict[str, Any]) -> TrainState:
        """`small` has the first values of the fields that every device holds whole."""

    @abc.abstractmethod
    def step(self, state: TrainState, batch: Any) -> Stepped: ...

    @abc.abstractmethod
    def apply_gradients(self, state: TrainState, parts: list[Any], divisor: Any) -> TrainState: ...

    @abc.abstractmethod
    def apply(self, fn: Callable[[Any, Any], Any], state: TrainState, batch: Any) -> Any: ...

    @abc.abstractmethod
    def params(self, state: TrainState) -> Any:
        """Copies of the parameters' arrays."""

    @abc.abstractmethod
    def set_params(self, state: TrainState, arrays: Any) -> TrainState: ...

    @abc.abstractmethod
    def set_learning_rate(self, state: TrainState, learning_rate: float) -> TrainState: ...

    def unapplied(self, state: TrainState) -> Unapplied:
        """What the optimizer has dropped or only gathered. This waits for the last step."""
        return unapplied(state)

    def feed(self, state: TrainState, batches: Iterable[Any]) -> Iterable[Any]:
        """The batches that `fit` steps on, which an engine may look ahead in."""
        return batches

    def defers_interrupt(self) -> bool:
        """Takes a Ctrl-C in `fit`, if it must wait for a step at which all workers can stop."""
        return False

    def is_first_worker(self) -> bool:
        """Whether this worker shows the progress bar."""
        return True

    def saves_at_intervals(self) -> bool:
        """Whether this worker takes part in the checkpoints in the middle of a `fit`."""
        return True
