"""The arguments of `fit`."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxkv.core import check_count


@dataclasses.dataclass(frozen=True)
class FitOptions:
    """The checked arguments of `Trainer.fit`."""

    steps: int | None
    progress: bool
    evaluate: Callable[[Any], Any] | None
    evaluate_every: int | None
    checkpoint: str | os.PathLike[str] | None
    checkpoint_every: int | None
    resume: bool
    overwrite: bool
    callbacks: Any

    def __post_init__(self) -> None:
        evaluate, path = self.evaluate, self.checkpoint
        _check_task(
            "evaluate", evaluate, self.evaluate_every, callable(evaluate), "a function of the state"
        )
        _check_task(
            "checkpoint", path, self.checkpoint_every, isinstance(path, str | os.PathLike), "a path"
        )
        if self.steps is not None:
            check_count("steps", self.steps, least=0)
        if not isinstance(self.resume, bool | np.bool_) or (self.resume and path is None):
            raise ValueError("To resume, pass resume=True and the path as `checkpoint`.")
        if not isinstance(self.overwrite, bool | np.bool_):
            raise TypeError(f"overwrite must be True or False, but got {self.overwrite!r}.")

    def tasks_at(self, done: int) -> tuple[bool, bool]:
        """Whether a checkpoint is due after so many batches, and whether an evaluation is."""
        saves, evaluates = self.checkpoint_every, self.evaluate_every
        return (
            bool(done and saves and done % saves == 0),
            bool(done and evaluates and done % evaluates == 0),
        )


def _check_task(name: str, task: object, every: int | None, is_valid: bool, expected: str) -> None:
    if task is not None and not is_valid:
        raise TypeError(f"{name} must be {expected}, but got {task!r}.")
    if every is not None:
        check_count(f"{name}_every", every, least=1)
        if task is None:
            raise ValueError(f"{name}_every was given without {name}. Pass both.")
