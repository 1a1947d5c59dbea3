"""The trainer: its state, its planning, its one step, and `fit`."""

from jaxkv.checkpoint import restore, save

from ._state import TrainState
from ._trainer import Trainer

__all__ = ["TrainState", "Trainer", "restore", "save"]
