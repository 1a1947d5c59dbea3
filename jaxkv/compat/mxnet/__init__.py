"""MXNet 1.9's optimizers and schedules, with its names, defaults and arithmetic; and its files."""

from jaxkv.compat.mxnet._create import create_optimizer
from jaxkv.compat.mxnet._params import load_params
from jaxkv.compat.mxnet._schedules import create_schedule

__all__ = ["create_optimizer", "create_schedule", "load_params"]
