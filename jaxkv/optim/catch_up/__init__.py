"""The dense result at sparse cost: absent rows take their missed steps when next read.

Spans. With a zero gradient, a step of each of these rules multiplies every slot by a number, and
moves the weight `w` in proportion to itself and to the momentum `m`. So does any run of such steps,
which is called a span:

    w <- (1 + shrink) * w + drift * m
    m <- kept * m + pull * w            (pull is 0 but for SGD's coupled decay)
    any other slot <- its own kept * slot

Two spans join into one, as 2 x 2 matrices multiply. The numbers of one step are measured by giving
the rule itself a zero gradient, so schedules and changed settings are recorded as they were.

Adam. Its `drift` depends on the second moment `v`. For a row last stepped at step `s` and read
after step `t`:

    drift(v) = -sum over j = s+1..t of  rate[j] * decay(j+1..t) * c[j] / (a[j] * sqrt(v) + eps)

    c[j] = b1^(j-s) / (1 - b1^j)        a[j] = sqrt(b2^(j-s) / (1 - b2^j))
    decay(j+1..t) = product over i = j+1..t of (1 - rate[i] * weight_decay)

Without `eps`, this is one number over `sqrt(v)`. With it there is no closed form. But let the
*knee* be the `sqrt(v)` at which `eps` starts to matter. Then `drift(v) * (sqrt(v) + knee)` is
smooth and nearly constant from `v = 0` to infinity, and 16 Chebyshev terms in `1 / (1 +
sqrt(sqrt(v) / knee))` hold it. The terms of a sum are the sums of its parts' terms, so a step
extends a span by adding to them.

The addends shrink by `b1 / sqrt(b2)` a step, and are kept at least until they have fallen to 1e-8
of the first: 176 steps for the default betas, and 1,929 for `b1=0.99`. Work on these sums is shared
by all rows, and grows with that number.

A series fits one knee. When `eps` has changed by a quarter, or new betas make the knee jump, the
spans whose momentum still counts are cut there. A row that lags across a cut takes its own span,
and then the one that starts at the cut.

History. The state keeps the span from each of the last 32,512 steps to the present, in blocks of
256. A step extends the spans of the blocks whose momentum still counts, and one shared span for
each older block. Catching a row up is a lookup by its last step, and the formulas above.

Sweep. So that no row outlives the history, each step also brings one row in 16,256 up to date: 62
rows for a table of a million. This is the only work that grows with the table.

In `optim/catch_up`, `_exactness` refuses what has no exact form, and `_zero_gradient` measures what
the rule does to an absent row. `_history` and `_series` keep that for each recent step. `_missed`
applies it to some rows, and `_lagging` to those that are read or stepped.

Error. For all rules but the Adams, it is only rounding. For Adam, a float32 weight is within 5e-6
of the distance that it has moved, or 5e-5 where `b1` equals `b2`. That is against the sum term by
term in float64, for gradients from 1e-13 to 100 with `eps=1e-8`, and for every gap up to 1,200
steps (`tests/optim/catch_up/test_series.py`).
"""

from ._backlog import Backlog, CatchUpState, lags, new_backlogs, step_leaves
from ._current import current, settle
from ._exactness import MOVES_ABSENT_ROWS, check_exact, check_gradient_source, exact_rate, refusal
from ._history import History
from ._lagging import SWEEP_STEPS, Lag
from ._span import Span
from ._zero_gradient import leaves_rows_still
