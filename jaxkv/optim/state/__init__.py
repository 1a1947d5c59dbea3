"""The state spec, and the changes to any optimizer's state that are not steps."""

from ._moved_rows import relisted, with_backlogs_of, with_new_rows_up_to_date
from ._rates import with_learning_rate
from ._reset import reset_rows
from ._spec import Role, StateSpec
from ._unapplied import Unapplied, unapplied
