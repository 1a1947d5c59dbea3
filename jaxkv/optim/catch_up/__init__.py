"""The dense result at sparse cost: absent rows take their missed steps when next read."""

from jaxkv.optim.catch_up._backlog import Backlog, CatchUpState, lags, new_backlogs, step_leaves
from jaxkv.optim.catch_up._current import current, settle
from jaxkv.optim.catch_up._exactness import (
    MOVES_ABSENT_ROWS,
    check_exact,
    check_gradient_source,
    exact_rate,
    refusal,
)
from jaxkv.optim.catch_up._lagging import Lag
from jaxkv.optim.catch_up._zero_gradient import leaves_rows_still
