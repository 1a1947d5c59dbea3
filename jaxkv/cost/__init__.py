"""Seeing what a compiled step costs, and keeping its tables in place."""

from ._audit import audit
from ._jit import jit
from ._stock_optax import explaining_stock_optax
