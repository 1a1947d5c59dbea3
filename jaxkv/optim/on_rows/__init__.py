"""Running an optimizer that was written for whole arrays of fixed shapes on the touched rows.

`jaxkv.lazy` calls a transformation with smaller arrays. Another library's optimizer may take only
its own shapes, so its step is traced once, whole, and the trace is run on the rows.

- `_plan` proves which arrays of the trace have a table's rows, and that none mixes them.
- `_table` runs that work in the kernels, and `_step` all else as it was traced.
- `_window` lists the rows of earlier batches, for an optimizer that holds gradients back.
"""

from ._plan import MixesRowsError, RowPlan
from ._step import TracedStep
from ._window import Rounds, Window
