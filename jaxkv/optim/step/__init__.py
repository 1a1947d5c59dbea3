"""What a rule is, and one step of it on one leaf: whole, or on the touched rows."""

from jaxkv.optim.step._apply import apply_updates
from jaxkv.optim.step._conditional import update_if
from jaxkv.optim.step._modes import read_block, step_leaf, write_rows
from jaxkv.optim.step._noise import normal
from jaxkv.optim.step._pending import (
    AccumulateState,
    Pending,
    listed_rows,
    nothing_pending,
    with_dense,
    with_rows,
)
from jaxkv.optim.step._precision import round_to_nearest
from jaxkv.optim.step._rounds import (
    PendingRows,
    first_round,
    fold_rows,
    in_rounds,
    is_pending,
    map_rows,
    update_in_place,
    with_notes_of,
)
from jaxkv.optim.step._rule import (
    Change,
    Divisor,
    Rule,
    SlotMaker,
    Slots,
    Step,
    StepContext,
    ZeroGradient,
    average,
    filled,
    safe_divide,
    safe_sqrt,
    shrink,
    squares,
)
from jaxkv.optim.step._settings import (
    Mask,
    Number,
    NumberOrSchedule,
    Options,
    OptionsWithDecay,
    SharedOptions,
    check_setting,
    is_static_zero,
)
from jaxkv.optim.step._shared_step import Block, Rows, rounds_weight, shared_step
