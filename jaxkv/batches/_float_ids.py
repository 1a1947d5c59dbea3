"""Ids that a batch holds as floats, which can silently become the ids of other rows."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.common import warn
from jaxkv.kernels import PRIMITIVE_NAME
from jaxkv.tracing import NO_TAGS, Equation, Tags, all_tags, propagate

_EXACT_IN_FLOAT32 = 2.0**24
_WIDEST_ID = 2.0**64
_POSITIONS: Tags = frozenset([("positions", None)])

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


class FloatIds(NamedTuple):
    """A float leaf of a batch, by its number, and the bounds of the columns read of it."""

    leaf: int
    columns: tuple[tuple[int, int], ...] = ()


def floats_used_as_ids(jitted: Any, arguments: Sequence[Any]) -> set[FloatIds]:
    """The floats of the last argument whose NaN could be cast to an integer and pick a row."""
    leaves = jax.tree.leaves(arguments[-1])
    inputs = [_tags("leaf", [FloatIds(i)] * _is_float(leaf)) for i, leaf in enumerate(leaves)]
    used: set[FloatIds] = set()

    def transfer(equation: Equation, operands: list[Tags]) -> Tags:
        name = equation.primitive.name
        is_one_hot = name == "eq" and _POSITIONS in operands
        if name.startswith(("gather", "scatter", "dynamic_slice")):
            used.update(_sources(all_tags(equation, operands[1:]), "id"))
            operands = operands[:1]
        elif is_one_hot or name == PRIMITIVE_NAME or name.endswith("callback"):
            used.update(_sources(all_tags(equation, operands), "id"))
        return _result_tags(equation, operands)

    if any(inputs):
        propagate(jitted.trace(*arguments).jaxpr, inputs, transfer)  # The call reuses this trace.
    return used


def warn_of_missing_ids(batch: Any, float_ids: Iterable[FloatIds]) -> None:
    """Warns if what `floats_used_as_ids` found holds a NaN."""
    named = jax.tree.leaves_with_path(batch)
    for index, columns in float_ids:
        (path, leaf), picked = named[index], (slice(None), *(slice(*c) for c in columns))
        parts = [x.data for x in leaf.addressable_shards] if isinstance(leaf, jax.Array) else [leaf]
        if any(np.isnan(np.atleast_1d(part)[picked]).any() for part in parts):
            warn(
                f"batch{jax.tree_util.keystr(path)} holds NaN, and is cast to integer ids, which "
                f"turns a NaN into the id of a real row. {MISSING_ID_ADVICE}"
            )


def _result_tags(equation: Equation, operands: list[Tags]) -> Tags:
    """Each tag is a kind and a `FloatIds`.

    The kinds are the "leaf" itself, a "float" or an "id" made from it, a test that "finds" its NaN,
    and a comparison that "fails" on it.
    """
    name, params, tags = equation.primitive.name, equation.params, all_tags(equation, operands)
    if name == "iota" or tags == _POSITIONS:
        return _POSITIONS
    if not tags or name == "sharding_constraint":
        return tags
    if name == "slice" and (leaves := _sources(tags, "leaf")):
        columns = tuple(zip(params["start_indices"][1:], params["limit_indices"][1:], strict=True))
        return _tags("float", [source._replace(columns=columns) for source in leaves])
    if name == "select_n":  # The last case is that for True.
        found, failed = _sources(operands[0], "finds"), _sources(operands[0], "fails")
        last = frozenset(tag for tag in operands[-1] if tag[1] not in failed)
        tags = frozenset(tag for tag in last.union(*operands[1:-1]) if tag[1] not in found)
    floats = _sources(tags, "leaf", "float")
    if any(_is_float(var.aval) for var in equation.outvars):
        return _tags("float", floats)
    if name == "is_finite" or (name in ("eq", "ne") and equation.invars[0] is equation.invars[1]):
        return _tags("finds", floats)
    if name == "convert_element_type" and params["new_dtype"] != jnp.bool_:
        tags |= _tags("id", floats)
    kept = ("id", "finds", "fails") if name in ("and", "broadcast_in_dim") else ("id", "finds")
    compared = _tags("fails", floats) if name in ("ge", "gt", "le", "lt") else NO_TAGS
    return frozenset(tag for tag in tags if tag[0] in kept) | compared


def _tags(kind: str, sources: Iterable[FloatIds]) -> Tags:
    return frozenset((kind, source) for source in sources)


def _sources(tags: Tags, *kinds: str) -> set[FloatIds]:
    return {source for kind, source in tags if kind in kinds}


def _is_float(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)
