"""Which sharded tables an optimizer must see in the order of their ids, and not as stored."""

from typing import Any

import jax
import optax

from jaxkv.optim._row_order import RowProbe, first_step
from jaxkv.optim._trees import is_gradient_leaf
from jaxkv.sparse._row_sparse import is_row_sparse
from jaxkv.sparse._warnings import warn
from jaxkv.train._shards import is_shards, map_shards


def needing_id_order(optimizer: optax.GradientTransformation, params: Any, grads: Any) -> set[str]:
    """The names of those tables. Putting one in order costs as much as a dense step."""
    tables = {x.table: x for x in jax.tree.leaves(params, is_shards) if is_shards(x)}
    named = jax.tree.leaves_with_path(grads, is_gradient_leaf)
    kinds = {jax.tree_util.keystr(path): is_row_sparse(g) for path, g in named if g is not None}
    sparse = {name for name, is_sparse in kinds.items() if is_sparse}
    dense, listed = tables.keys() & kinds.keys() - sparse, tables.keys() & sparse
    types = map_shards(lambda x: jax.ShapeDtypeStruct(x.shape, x.stored.dtype), params)

    def probe(dealt: set[str]) -> RowProbe | None:
        try:
            return RowProbe(first_step(optimizer), types, dealt, sparse) if dealt else None
        except (TypeError, ValueError):  # The step itself will raise this, with more to say.
            return None

    # A stock optimizer's means over the leaf would count the padding.
    needing = {name for name in dense if tables[name].layout.has_padding}
    if (found := probe(dense - needing)) and found.dense_dependence():
        needing |= dense
    if (found := probe(listed)) and (dependence := found.sparse_dependence(may_mix_entries=True)):
        warn(
            f"Each step will cost the whole of the sharded {sorted(listed)}, since the optimizer "
            f"{dependence}. Treat all rows alike, or use shard=False."
        )
        needing |= listed
    return needing
