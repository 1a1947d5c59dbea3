"""The state spec, and the changes to any optimizer's state that are not steps."""

from ._new_rows import (
    Backup,
    Draw,
    first_state_of_rows,
    put_old_rows_back,
    relisted,
    reset_rows,
    start_new_rows,
    stored_rows,
    with_backlogs_of,
    with_new_rows_up_to_date,
)
from ._shared import Unapplied, injected, unapplied, with_injected, with_learning_rate
from ._spec import Role, StateSpec
from ._stacks import check_same_state, for_each_row, goes_by_field, stacked_state, stacked_types
