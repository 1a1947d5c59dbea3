"""What a traced optimizer does with rows and with updates, so that wrong uses are refused."""

from ._absent_rows import moves_absent_rows, omitting_rows
from ._chains import refuse_later_links
from ._final import CATCHES_UP, ROUNDED, as_final, changed_finals, checked_update
from ._row_probe import RowProbe, Sizes, first_step, resized
