"""A loaded model.

A `Snapshot` is an export with its deltas. The export stays mapped, and the rows and keys that
deltas bring go to memory beside it. A delta gives a new snapshot, so no request sees half of one.
"""

from ._model import ExportedModel, load, snapshot_of
from ._snapshot import Snapshot, traced_back
from ._stored import StoredArray
