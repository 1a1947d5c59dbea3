"""Raw ids, such as strings and 64-bit numbers, and the rows that they are given."""

from ._hashing import hash_ids
