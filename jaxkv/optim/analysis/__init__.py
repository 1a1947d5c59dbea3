"""What a traced optimizer does with rows and with updates, so that wrong uses are refused."""

from ._absent_rows import moves_absent_rows, omitting_rows
from ._chains import refuse_later_links
from ._final import AVERAGED, CATCHES_UP, ROUNDED, as_final, changed_finals, checked_update
from ._row_probe import RowProbe, Sizes, first_step, resized
from ._stock import (
    is_cheap,
    is_empty,
    is_from_rows_in_optax,
    optax_functions,
    with_arrays_if_needed,
)
