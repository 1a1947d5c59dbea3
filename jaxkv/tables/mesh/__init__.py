"""The table of a trainer on one device, many devices or synchronous hosts.

- `_plan`, `_placement`: Decide which arrays are split or packed, and make or move them accordingly.
- `_shards`: `Shards`, one such array with its layout.
- `_views`, `_owners`: The lookups and the optimizer's step, each inside `shard_map`.
- `_dealing`, `_routes`, `_exchange`: Share out a lookup's ids among the devices, sort them into
  buckets, and swap the buckets.
- `_lists`: List `accumulate`'s pending rows anew when the layout changes.
- `_packing`: Rows in lines. An optimizer is traced on plain tables, and `tables/_stored` then runs
  its reads and writes of rows on the lines.

An owner's optimizer sees only that owner's rows. Totals that must cover all of them, such as a
global norm, go through `sparse.over_owners`. `StateSpec.suits_owners` tells whether that is enough
for an optimizer; if not, every device gets every gradient.

XLA needs the size of an exchange when it compiles. So each device has a *bucket* for each owner,
which holds the mean number of ids and five standard deviations more. A repeated id takes one place,
so hot ids do no harm.

No id is dropped if a bucket is too small, as when all ids are multiples of the number of devices.
The lookup then takes more rounds. For the gradients, `step` first counts the ids with a small
program, and if need be runs a step whose buckets are 2, 4 or more times as large. Each size is
compiled when it is first needed. It is still one step: the optimizer counts, clips and skips once.
Since `step` waits for the count, it runs at most one step ahead of the devices.
"""

from . import _placement as placement
from ._plan import Layouts, whole
from ._shards import table_types
from ._table import MeshTable
