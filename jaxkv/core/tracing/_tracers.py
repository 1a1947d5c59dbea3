"""Telling traced values from concrete ones."""

import jax

from jaxkv.core import PyTree

_constant = jax.jit(lambda: 0)


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf of `tree` has no concrete value."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_tracing(tree: PyTree = None) -> bool:
    """As `is_traced`, but also true inside `jit` with nothing but constants to work on."""
    return is_traced(tree) or is_traced(_constant())
