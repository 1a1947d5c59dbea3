"""Raw ids, such as strings and 64-bit numbers, and the rows that they are given.

A `Directory` is a chained hash table in one vector, with a kernel and an XLA twin that give the
same rows. Its `plan` only reads, and `committed` only writes. A step plans, resets the new rows
while it keeps their old contents, and trains. If it is taken, it commits; if it is skipped, it puts
the old rows back. So neither case needs a copy of a table or of the vocabulary. A checkpoint has
each row's key and scores, and the chains are made anew on restoring.
"""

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
