"""What a rule is, and one step of it on one leaf: whole, or on the touched rows.

A `Rule` is a function on dense float32 arrays. In `optim/step`, `_shared_step` puts the shared
options and mixed precision around it, and `_modes` feeds it a whole leaf or the touched rows.
`optim/core` maps that over a tree.

`accumulate` cannot know while tracing how many rows a step holds. So it hands on `PendingRows`, a
`RowSparse` whose rows stay in the state's table-sized arrays. Code that consumes a gradient goes
through `fold_rows` and `map_rows` in `optim/step/_rounds`, which loop over such a value and call
once on any other. `step_in_rounds` does so with one kernel for each round.
"""

from . import _pending as pending_rows
from . import _rounds as rounds
from ._apply import apply_updates
from ._conditional import update_if
from ._modes import step_leaf, step_leaves
from ._noise import normal
from ._pending import LISTED_WITHOUT_ENTRIES, AccumulateState, Pending
from ._precision import round_to_nearest
from ._required import required
from ._rounds import PendingRows
from ._rule import (
    RULE,
    Change,
    Context,
    Divisor,
    Rule,
    Slots,
    Step,
    ZeroGradient,
    average,
    filled,
    safe_divide,
    safe_sqrt,
    shrink,
    squares,
    whole_weight_squares,
)
from ._shared_step import Block, BlockGradient, rounds_weight, shared_step
from ._stacks import NO_STACKS, StackedState, Stacks, as_table, declared_stacks, stacks_in
from ._undeclared_stacks import ids_of_rows
