"""The trainer and checkpoints."""

from jaxkv.train._checkpoint import restore, save
from jaxkv.train._state import TrainState
from jaxkv.train._trainer import Trainer

__all__ = ["TrainState", "Trainer", "restore", "save"]
