"""The `TableView`s that the interpreter makes, and the work that it does on views.

- `_converted`: A table whose casts and copies are made only for the rows that are read.
- `_stored_order`: Row-wise work on a sharded table, which is done where the rows are stored.
- `_across_rows`: Reads, reductions and rankings of those rows, which need not gather them either.
- `_gathering`: Making a view whole after all, with a warning if that puts a sharded table together.

No gradient flows to a view through this work, and no lookup is moved here. `core/rowwise` has
moved them before the program is run.
"""

from ._across_rows import apply_to_views
from ._converted import ConvertedView, as_converted, is_view, view_or_array
from ._gathering import Consumer
from ._stored_order import StoredOrderView, in_stored_order
