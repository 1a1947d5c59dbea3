"""What a traced optimizer does with rows and with updates, so that wrong uses are refused.

Each check reads a traced program, so it costs nothing in a step.

- `_row_probe`, `_row_mixing`: A transformation that mixes rows or goes by their place. The state
  spec asks these.
- `_final`: A change to an update that must be applied as it is.
- `_absent_rows`: An earlier link that would have moved rows that catch up.
- `_stock`: A stock transformation that cannot take a RowSparse.
"""

from ._absent_rows import moves_absent_rows, omitting_rows
from ._final import (
    AVERAGED,
    CATCHES_UP,
    ROUNDED,
    as_final,
    checked_update,
    counting_finals,
    named_final,
    refuse_changed_finals,
    update_as_arrays,
)
from ._row_probe import RowCounts, RowProbe, first_step, resized
from ._stock import is_cheap, is_empty, takes_rows, with_arrays_if_needed
