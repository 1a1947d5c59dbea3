"""Row-sparse arrays, ids, lookups, and trees of gradients."""

import importlib
from typing import Any

from jaxkv.kernels import add_rows, merge, put_rows, replace_rows, take_rows
from jaxkv.kernels.reference import after, per_row, zero_after

from ._bags import embedding_bag
from ._final_array import FinalArray, unchanged
from ._gradients import (
    aligned_leaves,
    as_current,
    as_dense,
    check_gradient,
    gradient_leaves,
    has_gradient,
    idle_update,
    is_gradient_leaf,
    like_params,
    map_gradients,
    refuse_views,
)
from ._ids import (
    MAX_ROWS,
    as_ids,
    pad_out_of_range,
    refuse_masked,
    refuse_wide_host_arrays,
    refuse_wide_integers,
)
from ._lookup import lookup
from ._owners import OWNERS, TOTALS, is_owners_own, over_owners
from ._row_sparse import (
    Notes,
    RowSparse,
    entries,
    entry_counts,
    final_error,
    from_merged,
    is_row_sparse,
    listed,
    merge_each,
    merge_entries,
    no_entries,
    noted,
    notes_of,
    parts_of,
    refuse_final,
    shortcuts_of,
    with_readers,
    with_shortcuts,
)
from ._sharding import mesh_of, moved_to, unsplit, varying_like
from ._shortcuts import Part, Readers, Shortcuts
from ._stacks import (
    as_flat,
    as_stacked,
    by_field,
    coalesced,
    concatenate,
    flat_shape,
    flat_table,
    in_shape,
    is_stacked,
)
from ._stepping import RowStep, step_rows, step_unfused
from ._view import Request, TableView, Unordered, as_array, as_own, flattened, rows_of, type_of

__all__ = ["RowSparse", "embedding_bag", "explain", "grad", "hash_ids", "lookup", "value_and_grad"]


def __getattr__(name: str) -> Any:
    """`grad`, its kin and `hash_ids` are also known by this path, though they are layers above."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("jaxkv"), name)
