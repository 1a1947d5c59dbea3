"""MXNet 1.9's optimizers and schedules, with its names, defaults and arithmetic; and its files."""

from ._create import create_optimizer
from ._params import load_params
from ._schedules import create_schedule

__all__ = ["create_optimizer", "create_schedule", "load_params"]
