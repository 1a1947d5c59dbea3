"""Finding ids that reach a vocabulary's table without having passed through the vocabulary."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv.common import warn
from jaxkv.kernels import xla_only
from jaxkv.keys import Vocabularies
from jaxkv.tracing import Equation, Tags, all_tags, jaxprs, propagate

_ROWS = "rows", None


def warn_of_misread_ids(
    fn: Callable[[Any, Any], Any],
    types: Mapping[str, Any],
    keyed: list[str],
    vocabularies: Vocabularies,
    batch: Any,
) -> None:
    """A small raw id in a column of another name would pass for a row number."""
    mapped = vocabularies.columns_in(batch).values()
    ids = [
        {_ROWS}
        if any(leaf is column for column in mapped)
        else {("ids", jax.tree_util.keystr(path))}
        if jnp.issubdtype(leaf.dtype, jnp.integer)
        else set()
        for path, leaf in jax.tree.leaves_with_path(batch)
    ]
    if not keyed or all(own <= {_ROWS} for own in ids):
        return
    found: set[tuple[str, str]] = set()

    def transfer(equation: Equation, operands: list[Tags]) -> Tags:
        if equation.primitive.name in ("gather", "dynamic_slice"):
            index = all_tags(equation, operands[1:])
            tables = [name for kind, name in operands[0] if kind == "table"] * (_ROWS not in index)
            found.update((x, name) for x in tables for kind, name in index if kind == "ids")
        rows = jaxprs.shape_of(equation.outvars[0])[:1] if equation.outvars else ()
        tags = all_tags(equation, operands)
        return frozenset(x for x in tags if x[0] != "table" or types[x[1]].shape[:1] == rows)

    with xla_only():
        program = jax.make_jaxpr(lambda *given: [fn(*given), None][1])(dict(types), batch)
    inputs = [{("table", name)} if name in keyed else set() for name in sorted(types)] + ids
    propagate(program, list(map(frozenset, inputs)), transfer)
    for table, column in sorted(found)[:1]:
        warn(
            f"params{table} has a vocabulary's rows, but is looked up with batch{column}, which no "
            f"vocabulary maps. If that holds raw ids, pass them as one of {list(vocabularies)}."
        )
