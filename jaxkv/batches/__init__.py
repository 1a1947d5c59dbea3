"""Reading a user's batch, in whatever containers it comes.

- `_batch`: Walks a batch, and makes arrays of its columns.
- `_containers`: The one adapter, from any container to a `Column`. `_arrow` reads Arrow's buffers.
- `_column`, `_keys`: What is read, and the type of ids that have been turned into keys.
"""

from ._batch import (
    MISSING_ID_ADVICE,
    column_name,
    explaining_gaps,
    named_error,
    read_batch,
    stand_in_batch,
)
from ._column import Column
from ._containers import is_integer_type, read_column
from ._keys import INTEGERS, TEXT, Keys, is_keys, looks_like_keys
