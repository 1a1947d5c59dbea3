"""Saving pytrees atomically, and restoring them under any layout."""

from ._hidden import refuse_hidden_arrays, refuse_static_arrays
from ._marks import TableMark
from ._save_restore import checked_location, restore, restore_noted, save, save_noted
from ._stacks import StackMark
from ._trees import group_of, leaves_to_save
