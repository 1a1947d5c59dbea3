"""Which work keeps an array's rows apart, and doing such work for only some of the rows."""

from ._axes import (
    ACCUMULATING,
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
from ._pieces import Piecewise, fill_in_chunks, in_pieces
from ._rewrite import Rewriter
from ._windows import are_few
