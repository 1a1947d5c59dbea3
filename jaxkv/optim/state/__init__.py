"""The state spec, and the changes to any optimizer's state that are not steps."""

from ._new_rows import relisted, reset_rows, with_backlogs_of, with_new_rows_up_to_date
from ._shared import Unapplied, unapplied, with_learning_rate
from ._spec import Role, StateSpec
