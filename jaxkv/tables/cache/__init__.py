"""The rows of offloaded tables that are kept where a step runs, with their optimizer state.

A table's cached rows lie in the *slots* of small arrays, on which the optimizer runs as on any
table. A directory on the host says which id has which slot, so the device is handed slots, and
holds nothing that grows with the table.

- `_plans`: Gives a batch's ids their slots, on a vocabulary's kind of directory.
- `_rows`: One table's slots, and the moves of rows between them and their home.
- `_cache`: Those of all tables.
- `_in_program`: The cache as a loss and an optimizer see it.
- `_suitability`: Whether an optimizer gives the same result on slots as on whole tables.
- `_lagging`: Catching up the rows that stay at home for long.
"""

from ._cache import Cache, capacities_for
from ._in_program import CacheInProgram
from ._lagging import SWEEP_INTERVAL, CatchUp, overdue_rows
from ._plans import Directory, planned
from ._rows import RowsInPlace
from ._suitability import check_optimizer
