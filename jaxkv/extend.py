"""What it takes to write an optimizer of your own from an update rule."""

from jaxkv.optim.core import build, optimizer
from jaxkv.optim.settings import Options
from jaxkv.optim.step import Rule, Step, filled

__all__ = ["Options", "Rule", "Step", "build", "filled", "optimizer"]
