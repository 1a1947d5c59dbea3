"""Optimizers for any mix of dense and row-sparse gradients."""

from jaxkv.optim._accumulate import accumulate
from jaxkv.optim._adagrad import adagrad, proximal_adagrad, rowwise_adagrad
from jaxkv.optim._adam import adam, adamw, lazy_adam, nadam, rowwise_adam
from jaxkv.optim._adam_relatives import adabelief, adamax, lamb
from jaxkv.optim._apply import apply_updates
from jaxkv.optim._catch_up import lags
from jaxkv.optim._current import current, settle
from jaxkv.optim._finite import all_finite, apply_if_finite
from jaxkv.optim._lazy import lazy
from jaxkv.optim._leader import ftml, ftrl
from jaxkv.optim._loss_scale import DynamicLossScale
from jaxkv.optim._norms import clip_by_global_norm, global_norm
from jaxkv.optim._partition import partition
from jaxkv.optim._rmsprop import adadelta, rmsprop
from jaxkv.optim._sgd import dcasgd, lars, sgd, sgld
from jaxkv.optim._sign import lion, signum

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
