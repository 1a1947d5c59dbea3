"""Turning a rule into an optax transformation."""

from jaxkv.optim.core._build import OptimizerState, build
from jaxkv.optim.core._factory import factory, optimizer
