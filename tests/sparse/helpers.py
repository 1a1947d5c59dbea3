"""Shared data, and oracles that do not rely on the code under test."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from jaxkv import RowSparse

ROWS, WIDTH = 11, 3


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


TABLE = normal(ROWS, WIDTH)
IDS = np.array([3, 7, 3, 0], np.int32)


def score(x):
    """A scalar whose gradient differs at each position, so that misplaced rows show."""
    x = x.ravel().astype(jnp.promote_types(x.dtype, jnp.float32))
    return jnp.dot(x, np.cos(np.arange(x.size, dtype=np.float32)))


def is_sparse(x):
    return isinstance(x, RowSparse)


def listed(sparse):
    """The sorted ids that are not padding, with their repeats."""
    return sorted(i for i in np.asarray(sparse.indices).tolist() if 0 <= i < sparse.shape[0])


def densify(tree):
    def densify_leaf(leaf):
        if not is_sparse(leaf):
            return np.asarray(leaf)
        dense = np.zeros(leaf.shape, np.float64)
        if leaf.values.ndim < dense.ndim:  # The single rows of stacked tables.
            dense = dense.reshape(-1, *leaf.values.shape[1:])
        for row, value in zip(np.asarray(leaf.indices), np.asarray(leaf.values), strict=True):
            if 0 <= row < len(dense):
                dense[row] += value.astype(np.float64)
        return dense.astype(leaf.dtype).reshape(leaf.shape)

    return jax.tree.map(densify_leaf, tree, is_leaf=is_sparse)


def run(fn, *args):
    """One compilation, where an eager call would compile each operation."""
    return jax.jit(fn)(*args)


def checked_grad(fn, *args, tolerance=1e-5, **options):
    """Returns jaxkv's gradient, having compared it and the value with JAX's."""
    jax_options = {name: value for name, value in options.items() if name != "sparse"}
    ours, theirs = jaxkv.value_and_grad(fn, **options), jax.value_and_grad(fn, **jax_options)
    actual, expected = run(lambda *args: (ours(*args), theirs(*args)), *args)
    chex.assert_trees_all_equal_shapes_and_dtypes(densify(actual), expected)
    chex.assert_trees_all_close(densify(actual), expected, rtol=tolerance, atol=tolerance)
    return actual[1]
