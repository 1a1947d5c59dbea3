"""Which work keeps an array's rows apart, and doing such work for only some of the rows.

`rowwise/_axes` says, for each equation, whether it keeps rows apart and along which axes. That one
answer serves rewriting, making a table in pieces, work on a view, and the state spec.

- `_graph`, `_windows`: A program as a graph of arrays; gathers and slices as one kind of read.
- `_rows`, `_by_place`: Make some rows of an array from those of its operands. Joining, padding and
  overwriting rows are followed by their place.
- `_custom`: Checks that a `custom_jvp`'s derivative keeps rows apart too.
- `_claims`, `_rewrite`: Find the lookups that could be made in an input, and trace the program with
  those moved.
- `_pieces`, `_draws`: Make some rows of an initializer's result, with the same random bits.

`autodiff/_rewriting` keeps a rewrite only for the leaves whose gradient it makes sparse. A gradient
of stacked tables is a `StackedRows`, which code that works on rows takes as that of one long table.
"""

from ._axes import (
    ARITHMETIC,
    ELEMENTWISE,
    REDUCTIONS,
    Axes,
    bind_anywhere,
    bind_rows,
    is_explicitly_split,
    operand_axes,
    result_axis,
    with_size,
)
from ._claims import Claim
from ._draws import BY_POSITION
from ._pieces import Piecewise, fill_in_chunks, in_pieces
from ._rewrite import Rewriter
from ._windows import are_few
