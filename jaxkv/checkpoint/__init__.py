"""Saving pytrees atomically, and restoring them under any layout."""

from jaxkv.checkpoint._protocol import ChunkedLeaf, HostLeaf, Portable
from jaxkv.checkpoint._save_restore import check_can_save, restore, save
