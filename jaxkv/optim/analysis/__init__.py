"""What a traced optimizer does with rows and with updates, so that wrong uses are refused.

Each check reads a traced program, so it costs nothing in a step.

- `_row_probe`, `_row_mixing`: A transformation that mixes rows or goes by their place. The state
  spec asks these.
- `_final`, `_chains`: A change to an update that must be applied as it is. `_chains` is the only
  module that depends on optax's private names.
- `_absent_rows`: An earlier link that would have moved rows that catch up.
"""

from ._absent_rows import moves_absent_rows, omitting_rows
from ._chains import refuse_later_links
from ._final import (
    AVERAGED,
    CATCHES_UP,
    ROUNDED,
    as_final,
    changed_finals,
    checked_update,
    named_final,
    update_as_arrays,
)
from ._row_probe import RowProbe, Sizes, first_step, resized
from ._stock import (
    is_cheap,
    is_empty,
    is_from_rows_in_optax,
    optax_functions,
    with_arrays_if_needed,
)
