"""Turning a rule into an optax transformation, and applying one in a single call."""

from ._build import OptimizerState, build
from ._factory import factory, optimizer
from ._fused import fused_apply
