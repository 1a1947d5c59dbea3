"""The dense result at sparse cost: absent rows take their missed steps when next read."""

from ._backlog import Backlog, CatchUpState, lags, new_backlogs, step_leaves
from ._current import current, settle
from ._exactness import MOVES_ABSENT_ROWS, check_exact, check_gradient_source, exact_rate, refusal
from ._lagging import Lag
from ._zero_gradient import leaves_rows_still
