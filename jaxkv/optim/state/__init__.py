"""The state spec, and the changes to any optimizer's state that are not steps."""

from jaxkv.optim.state._moved_rows import relisted, with_backlogs_of, with_new_rows_up_to_date
from jaxkv.optim.state._rates import with_learning_rate
from jaxkv.optim.state._reset import reset_rows
from jaxkv.optim.state._spec import Role, StateSpec
from jaxkv.optim.state._unapplied import Unapplied, unapplied
