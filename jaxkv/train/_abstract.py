"""Arrays that have a shape, a type and a place, but no values."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkv.core import PyTree


def abstract(tree: PyTree) -> PyTree:
    """A tree of arrays without their values."""

    def like(array: Any) -> jax.ShapeDtypeStruct:
        sharding = getattr(array, "sharding", None)  # An array in a file has none.
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    return jax.tree.map(like, tree)


def as_maker(params: PyTree) -> Any:
    """Parameters of which some are abstract become a function that makes zeros for those."""
    if not any(map(_is_abstract, jax.tree.leaves(params))):
        return params
    return lambda: jax.tree.map(
        lambda x: jnp.zeros(x.shape, x.dtype) if _is_abstract(x) else x, params
    )


def refuse_abstract(params: PyTree) -> None:
    """Refuses parameters that are all abstract, since their state would hold no weights."""
    leaves = jax.tree.leaves(params)
    if leaves and all(map(_is_abstract, leaves)):
        raise TypeError(
            "These parameters have shapes but no values. Give `init` arrays, or a function that "
            "makes them. For a state without values, call `trainer.template`."
        )


def _is_abstract(leaf: object) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)
