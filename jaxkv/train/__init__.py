"""The trainer: its state, its planning, its one step, and `fit`."""

from jaxkv.io.checkpoint import restore, save

from ._state import TrainState
from ._trainer import Trainer
from .fit import Callback, EarlyStopping

__all__ = ["Callback", "EarlyStopping", "TrainState", "Trainer", "restore", "save"]
