"""Saving pytrees atomically, and restoring them under any layout."""

from ._growth import TableMark
from ._protocol import ChunkedLeaf, HostLeaf, Portable
from ._save_restore import check_can_save, restore, save
