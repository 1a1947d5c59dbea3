"""Gradients that the caller computed: one tree, or one for each device."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxkv.optim._trees import is_gradient_leaf
from jaxkv.sparse._row_sparse import RowSparse, concatenate, entries, is_row_sparse
from jaxkv.store._layout import split
from jaxkv.train._gradients import without_trivial
from jaxkv.train._state import Skeleton


def as_parts(grads: Any, skeleton: Skeleton) -> list[Any]:
    """Returns a list of gradient trees, each like the parameters and of the same kinds."""
    expected = skeleton.structure.unflatten([None] * skeleton.structure.num_leaves)
    structure: Any = jax.tree.structure(expected, is_gradient_leaf)

    def fits(tree: Any) -> bool:
        return jax.tree.structure(tree, is_gradient_leaf) == structure

    parts = [grads] if fits(grads) else grads
    if not (isinstance(parts, list | tuple) and parts and all(map(fits, parts))):
        raise ValueError(
            f"Expected gradients of the structure {structure}, or a list of them with one for "
            f"each device, but got {jax.tree.structure(grads, is_gradient_leaf)}."
        )
    parts = [without_trivial(part) for part in parts]
    kinds = [[_kind(leaf) for leaf in structure.flatten_up_to(part)] for part in parts]
    if any(kind != kinds[0] for kind in kinds):
        raise ValueError(f"Each device's gradients must have the same kinds and shapes: {kinds}.")
    # The caller may refill a host array before the step has read it.
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, parts)


def kinds_of(grads: Any) -> dict[str, str]:
    """What the workers' gradients must have in common."""
    named = jax.tree.leaves_with_path(grads, is_row_sparse)
    return {
        f"the gradient of params{jax.tree_util.keystr(path)}": f"{_dtype(grad)} {_kind(grad)}"
        for path, grad in named
    }


def entry_counts(parts: Sequence[Any]) -> list[int]:
    """For each gradient, the most entries that it has in any part."""
    by_leaf = zip(*(jax.tree.leaves(part, is_row_sparse) for part in parts), strict=True)
    return [max(len(entries(g)[0]) if is_row_sparse(g) else 0 for g in own) for own in by_leaf]


def stack_on_devices(parts: Sequence[Any], mesh: Mesh, counts: list[int] | None = None) -> Any:
    """Joins a tree for each local device into arrays whose first axis runs over all devices."""
    devices, sizes = mesh.local_devices, iter(counts or entry_counts(parts))
    if len(parts) != len(devices):
        raise ValueError(
            f"Got a list of {len(parts)} gradients for {len(devices)} devices. Pass one for each "
            "device, or their sum as one tree."
        )

    def stack(*grads: Any) -> Any:
        size = next(sizes)
        local = [
            _as_block(jax.device_put(grad, device), size)
            for grad, device in zip(grads, devices, strict=True)
        ]
        return jax.tree.map(join, *local)

    def join(*blocks: jax.Array) -> jax.Array:
        shape = (mesh.size, *blocks[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, split(mesh), list(blocks))

    return jax.tree.map(stack, *parts, is_leaf=is_row_sparse)


def total(parts: Sequence[Any]) -> Any:
    """The sum of trees that are on the same devices."""
    return jax.tree.map(lambda *g: functools.reduce(operator.add, g), *parts, is_leaf=is_row_sparse)


@functools.partial(jax.jit, static_argnames="size")
def _as_block(grad: Any, size: int) -> Any:
    if is_row_sparse(grad):
        missing = size - len(grad.values)
        zeros = jnp.zeros((missing, *grad.shape[1:]), grad.dtype)
        grad = concatenate([grad, RowSparse(jnp.full(missing, -1), zeros, grad.shape)])
    return jax.tree.map(lambda x: x[None], grad)


def _dtype(grad: Any) -> Any:
    return jnp.result_type(grad.values if is_row_sparse(grad) else grad)


def _kind(grad: Any) -> str:
    if grad is None:
        return "None"
    return f"RowSparse{grad.shape}" if is_row_sparse(grad) else f"dense{jnp.shape(grad)}"
