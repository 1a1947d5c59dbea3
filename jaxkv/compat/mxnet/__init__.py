"""MXNet 1.9's optimizers and schedules, by its names and with its defaults and arithmetic."""

from jaxkv.compat.mxnet._create import create_optimizer
from jaxkv.compat.mxnet._schedules import create_schedule

__all__ = ["create_optimizer", "create_schedule"]
