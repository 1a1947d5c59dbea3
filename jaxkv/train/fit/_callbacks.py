"""What watches a `fit`, and may end it."""

import collections
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxkv.core import PyTree
from jaxkv.train.state import TrainState


class Callback:
    """Watches a `fit`. Override what you need, and return True from a method to end the `fit`.

    A `step` counts on from the `state.step` that the call began with, by one for each batch. So it
    keeps rising through several calls, and through a resume.
    """

    def on_start(self, state: TrainState) -> bool | None:
        """Called with the state that `fit` was given, before `set_state`."""
        return None

    def on_step(self, step: int, metrics: dict[str, PyTree]) -> bool | None:
        """Called for each step, in order, with its metrics as NumPy values.

        That is a few steps later, so that the device need not wait. True ends the `fit` four steps
        after `step`, or at an evaluation or a checkpoint that is due before that.
        """
        return None

    def on_evaluation(
        self, step: int, results: dict[str, PyTree], state: TrainState
    ) -> bool | None:
        """Called with what `evaluate` returned, and the state that it was given."""
        return None

    def on_checkpoint(self, step: int) -> None:
        """Called before `fit` saves. The process may end after that, so flush any log here."""

    def get_state(self) -> Any:
        """What a checkpoint should keep for this callback, as JSON values."""
        return None

    def set_state(self, saved: Any) -> None:
        """Takes what `get_state` returned, when a run is resumed."""

    def stays_stopped(self) -> bool:
        """Whether a run that this callback has ended takes no more steps when it is resumed."""
        return True


class _OnStep(Callback):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def on_step(self, step: int, metrics: dict[str, PyTree]) -> Any:
        return self._function(step, metrics)


class Callbacks:
    """The callbacks of one `fit`. A checkpoint names each by its class or function, and a count."""

    def __init__(self, given: Any) -> None:
        if not isinstance(given, Iterable | None):
            raise TypeError(f"callbacks must be a list, but got {given!r}. Put it in one.")
        self._named: dict[str, Callback] = {}
        counts: collections.Counter[str] = collections.Counter()
        for callback in given or ():
            _check_type(callback)
            name = getattr(callback, "__name__", type(callback).__name__)
            counts[name] += 1
            own = callback if isinstance(callback, Callback) else _OnStep(callback)
            self._named[f"{name} {counts[name]}"] = own

    def __bool__(self) -> bool:
        return bool(self._named)

    def __iter__(self) -> Iterator[Callback]:
        return iter(self._named.values())

    def tell(self, event: str, *arguments: object) -> str | None:
        """Calls a method of each. Returns the name of the first that asks for the end."""
        stopper = None
        for name, callback in self._named.items():
            answer = getattr(callback, event)(*arguments)
            # Not any true value: a function that only logs may return what its last call did.
            is_flag = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
            stopper = stopper or (name if is_flag and answer else None)
        return stopper

    def states(self) -> dict[str, Any]:
        """A copy of each callback's state, as JSON values."""
        states = {name: callback.get_state() for name, callback in self._named.items()}
        return json.loads(json.dumps(states, default=_as_json))

    def set_states(self, states: Mapping[str, Any]) -> None:
        for name, callback in self._named.items():
            if states.get(name) is not None:
                callback.set_state(states[name])

    def stays_stopped(self, name: str) -> bool:
        return name in self._named and self._named[name].stays_stopped()


def _check_type(callback: object) -> None:
    if isinstance(callback, type) or not (isinstance(callback, Callback) or callable(callback)):
        raise TypeError(
            "A callback must be an instance of `jaxkv.Callback`, or a function of (step, metrics), "
            f"but got {callback!r}."
        )


def _as_json(value: object) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(
        f"A callback's get_state returned {value!r}, which a checkpoint cannot keep. Return "
        "numbers, strings, lists and dicts."
    )
