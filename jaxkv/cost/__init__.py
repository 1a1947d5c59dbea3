"""Seeing what a compiled step costs, and keeping its tables in place."""

from ._stock_optax import explaining_stock_optax
