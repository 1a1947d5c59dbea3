"""The trainer: its state, its planning, its one step, and `fit`."""

from jaxkv.checkpoint import restore, save
from jaxkv.train._state import TrainState
from jaxkv.train._trainer import Trainer

__all__ = ["TrainState", "Trainer", "restore", "save"]
