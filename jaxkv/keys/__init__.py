"""Raw ids, such as strings and 64-bit numbers, and the rows that they are given."""

from ._columns import Vocabularies
from ._hashing import hash_ids, to_keys
from ._new_rows import Backup, NewRows, check_table, with_new_rows, with_old_rows
from ._vocabulary import (
    TALLY,
    Assignment,
    Vocabulary,
    are_keys,
    committed,
    keys_of,
    may_refuse,
    planned,
    warn_of_refusals,
)
