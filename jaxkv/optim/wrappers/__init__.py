"""Transformations that go before or around an optimizer."""

from jaxkv.optim.wrappers._accumulate import accumulate
from jaxkv.optim.wrappers._finite import all_finite, apply_if_finite
from jaxkv.optim.wrappers._lazy import lazy
from jaxkv.optim.wrappers._loss_scale import DynamicLossScale
from jaxkv.optim.wrappers._norms import clip_by_global_norm, global_norm
from jaxkv.optim.wrappers._partition import partition
