"""Raw ids, such as strings and 64-bit numbers, and the rows that they are given.

A `Directory` is a chained hash table in one vector, with a kernel and an XLA twin that give the
same rows. A plan only reads it, and a commit only writes. A step plans, resets the new rows
while it keeps their old contents, and trains. If it is taken, it commits; if it is skipped, it puts
the old rows back. So neither case needs a copy of a table or of the vocabulary. A checkpoint has
each row's key and scores, and the chains are made anew on restoring.

What a vocabulary has learnt on the host, such as its kind of id and its tables, is its `Record`.
`uses` proves what a function does with its rows, for training and serving alike.
"""

from ._arguments import check_initializers, check_labels, initializer_of
from ._assignment import TALLY, Assignment, committed, may_refuse, planned, warn_of_refusals
from ._columns import Vocabularies, column_keys
from ._first_rows import Likeness, small_normal
from ._functions import Checked, check_limits, checked_function, labelled, rows_of
from ._hashing import hash_ids, key_numbers, to_keys
from ._new_rows import Backup, NewRows, with_new_rows, with_new_state, with_old_rows
from ._record import Record
from ._vocabulary import (
    Vocabulary,
    is_used,
    keys_of,
    likenesses_of,
    record_of,
    recorded,
    size_on_host,
)
from .uses import VocabularyFacts
