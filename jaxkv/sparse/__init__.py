"""Row-sparse arrays, ids, lookups, and trees of gradients.

A `RowSparse` is a pytree of two arrays, its ids and its values, with two more fields:

- `_provenance`: Static data that says what made it, by which a wrong use is refused.
- `_derivation`: Cheaper forms of it inside one trace, on which only speed depends.

`_final_array` is the dense update that must not be changed, and `_view` the stand-in for a table.
"""

from jaxkv.kernels import add_rows, merge, put_rows, replace_rows, take_rows
from jaxkv.kernels.reference import per_row

from ._bags import embedding_bag
from ._derivation import Derivation, LookupEntries, Readers
from ._final_array import ChangedUpdateError, FinalArray, unchanged
from ._gradients import (
    Gradient,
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
from ._provenance import Provenance, RowSparseType
from ._row_sparse import (
    RowSparse,
    add_each,
    derivation_of,
    entries,
    entry_counts,
    final_error,
    from_merged,
    is_row_sparse,
    listed,
    merge_entries,
    no_entries,
    parts_of,
    provenance_of,
    refuse_final,
    with_derivation,
    with_provenance,
    with_readers,
)
from ._sharding import mesh_of, moved_to, unsplit, varying_like
from ._stacks import (
    UndeclaredStackError,
    as_flat,
    as_stacked,
    coalesced,
    concatenate,
    flat_shape,
    flat_table,
    in_shape,
    is_stacked,
    refuse_undeclared,
    single_rows,
)
from ._stepping import (
    RowStep,
    merged_counts,
    step_jointly,
    step_rows,
    step_unfused,
    visit_ids,
    visit_rows,
    with_zero_rows,
)
from ._view import (
    Request,
    StackView,
    TableView,
    Unordered,
    as_array,
    as_own,
    flattened,
    rows_of,
    serve,
    type_of,
)
