"""What a trainer does with raw ids: from a batch's columns to rows that start afresh."""

from ._admission import (
    admitted,
    committed,
    taken_back,
    with_found_rows,
    with_new_state,
    with_planned_rows,
)
from ._measuring import blanked
from ._on_host import (
    admit_on_host,
    found_on_host,
    lower_on_host,
    new_state_on_host,
    settle_on_host,
    take_back_on_host,
)
from ._recording import unfrozen, with_kinds, with_tables
from ._refusals import RefusalWatch
from ._starting import Blanks, Start, after_growth, left_alone
