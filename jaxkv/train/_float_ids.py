"""Ids that a batch holds as floats, which can silently become the ids of other rows."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.sparse._dataflow import NO_TAGS, Tags, all_tags, propagate
from jaxkv.sparse._jaxpr import Equation
from jaxkv.sparse._warnings import warn

_EXACT_IN_FLOAT32 = 2.0**24
_WIDEST_ID = 2.0**64

MISSING_ID_ADVICE = (
    "Give missing ids a row of their own, or fill in -1 and read with `jaxkv.lookup`, for which "
    "that is padding; `table[-1]` is the last row."
)


def warn_of_rounded_ids(values: np.ndarray, name: str) -> None:
    """Warns if JAX's conversion of host floats to float32 changes a whole number."""
    if values.itemsize <= 4:
        return
    large = values[np.abs(values) > _EXACT_IN_FLOAT32]
    if not len(large) or jax.dtypes.canonicalize_dtype(values.dtype) == values.dtype:
        return
    whole = large[(np.abs(large) <= _WIDEST_ID) & (large == np.floor(large))]
    if np.any(whole.astype(np.float32) != whole):
        warn(
            f"{name} holds whole numbers above 2**24 as {values.dtype}, and JAX rounds them to "
            "float32. If they are ids, other rows would be trained: pass them as integers. If "
            "not, cast them to float32 yourself."
        )


def floats_used_as_ids(jitted: Any, arguments: Sequence[Any]) -> list[int]:
    """The float leaves of the last argument whose NaN could be cast to an integer and pick a row.

    A `where` is taken to replace missing values, unless it tests the integers, which is too late.
    """
    leaves = jax.tree.leaves(arguments[-1])
    inputs = [frozenset([("float", i)]) if _is_float(x) else NO_TAGS for i, x in enumerate(leaves)]
    if not any(inputs):
        return []
    used: set[int] = set()

    def transfer(equation: Equation, operands: list[Tags]) -> Tags:
        name, tags = equation.primitive.name, all_tags(equation, operands)
        if not tags:
            return tags
        if name.startswith(("gather", "scatter", "dynamic_slice")) or name.endswith("callback"):
            indices = operands if name.endswith("callback") else operands[1:]
            used.update(i for kind, i in all_tags(equation, indices) if kind == "id")
            tags = operands[0]
        if name == "select_n" and not operands[0]:
            return NO_TAGS
        if any(_is_float(var.aval) for var in equation.outvars):
            return frozenset(tag for tag in tags if tag[0] == "float")
        is_cast = name == "convert_element_type" and equation.params["new_dtype"] != jnp.bool_
        return frozenset(("id", i) for kind, i in tags if is_cast or kind == "id")

    propagate(jitted.trace(*arguments).jaxpr, inputs, transfer)  # The call reuses this trace.
    return sorted(used)


def warn_of_missing_ids(batch: Any, float_ids: Sequence[int]) -> None:
    """Warns if one of the leaves that `floats_used_as_ids` found holds a NaN or an infinity."""
    named = jax.tree.leaves_with_path(batch)
    for path, leaf in (named[i] for i in float_ids):
        parts = [x.data for x in leaf.addressable_shards] if isinstance(leaf, jax.Array) else [leaf]
        if not all(np.isfinite(part).all() for part in parts):
            warn(
                f"batch{jax.tree_util.keystr(path)} holds NaN or an infinity, and is cast to "
                f"integer ids, so a real row is read in its place. {MISSING_ID_ADVICE}"
            )


def _is_float(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)
