"""Optimizers for any mix of dense and row-sparse gradients."""

# ruff: noqa: F403, F405  # The two faces list their names, and `__all__` picks the public ones.
from jaxkv.optim.catch_up import current, lags, settle
from jaxkv.optim.rules import *
from jaxkv.optim.step import apply_updates
from jaxkv.optim.wrappers import *

__all__ = [
    "DynamicLossScale",
    "accumulate",
    "adabelief",
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "all_finite",
    "apply_if_finite",
    "apply_updates",
    "clip_by_global_norm",
    "current",
    "dcasgd",
    "ema",
    "ftml",
    "ftrl",
    "global_norm",
    "lags",
    "lamb",
    "lars",
    "lazy",
    "lazy_adam",
    "lion",
    "nadam",
    "partition",
    "proximal_adagrad",
    "rmsprop",
    "rowwise_adagrad",
    "rowwise_adam",
    "settle",
    "sgd",
    "sgld",
    "signum",
]
