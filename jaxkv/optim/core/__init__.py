"""Turning a rule into an optax transformation."""

from ._build import OptimizerState, build
from ._factory import factory, optimizer
