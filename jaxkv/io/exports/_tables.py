"""Which arrays of a model are tables, and so are quantized."""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from jaxkv.core import PyTree, by_name, picked, warn
from jaxkv.io.model_file import is_array, is_smaller

from ._arrays import type_of

_LEAST_ROWS = 1000


def tables_to_quantize(
    params: PyTree, kind: str | None, tables: PyTree, known: Collection[str], sizes: Collection[int]
) -> list[str]:
    """The names of the arrays to quantize as `kind`.

    Args:
        tables: The user's choice, or None for the default that `export` documents.
        known: The names of the arrays that are known to be looked up.
        sizes: The vocabularies' numbers of rows.
    """
    types = {name: type_of(x) for name, x in by_name(params, is_array).items() if is_array(x)}
    least = _LEAST_ROWS * (10 if known or sizes else 1)  # Beside known tables, more are layers.

    def is_table(name: str, shape: tuple[int, ...]) -> bool:
        if len(shape) == 2 and _is_long(shape[::-1], _LEAST_ROWS):
            return False  # Stacked tables of single numbers have no rows to share a scale.
        return name in known or _is_long(shape, least) or (bool(shape) and shape[0] in sizes)

    if tables is None:
        flags = {name: is_table(name, shape) for name, (shape, _) in types.items()}
    else:
        leaves = jax.tree.map(lambda _: 0, params, is_leaf=is_array)
        flags = by_name(picked("tables", tables, leaves))
    names = [
        name
        for name, (shape, dtype) in types.items()
        if flags[name] and jnp.issubdtype(dtype, jnp.floating) and is_smaller(kind, shape, dtype)
    ]
    if kind and not names:
        warn(
            f"quantize={kind!r} changes nothing, since no array is a table that it would make "
            "smaller. If one is, pick it with `tables=`."
        )
    return names


def _is_long(shape: tuple[int, ...], least: int) -> bool:
    """Whether an array has many more rows than columns. A stack's are along its second axis."""
    rows = max(shape[: max(len(shape) - 1, 1)], default=0)
    return rows >= least and (len(shape) == 1 or rows > 8 * shape[-1])
