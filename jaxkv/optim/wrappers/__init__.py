"""Transformations that go before or around an optimizer."""

from ._accumulate import accumulate
from ._ema import EmaState, Gap, averaged, ema
from ._finite import all_finite, apply_if_finite
from ._lazy import lazy
from ._loss_scale import DynamicLossScale
from ._norms import MEASURING, clip_by_global_norm, global_norm
from ._partition import partition
from ._stacked import stacked, without_declaration
