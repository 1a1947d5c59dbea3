"""Exact search for the rows of a table that score highest, for trainers and loaded models alike."""

from ._requests import top_k
from ._tables import Ids, Rows, checked_name, owner_of
