"""How a trainer's checkpoint records which arrays are the tables of its vocabularies.

A template cannot know that, and a partial one need not hold the marks, so they are read by their
names, which are part of the format: `['keyed'][NAME]` marks `['params']NAME`, and
`['keyed_state'][NAME]` marks `['model_state']NAME`.
"""

import ast
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxkv.distributed.streams import HostLeaf
from jaxkv.io.storage import ArrayEntry

_MARK = re.compile(r"(?P<state>.*)\['keyed(?P<is_state>_state)?'\]\[(?P<name>['\"].*)\]", re.DOTALL)


class TableMark(HostLeaf):
    """Says whether a leaf is a table of a vocabulary, by being longer than one byte.

    Its bytes are the start of that vocabulary's names. Those that 81e6be5 wrote are zeros.
    """

    any_shape, optional, dtype = True, True, np.dtype(np.uint8)

    def __init__(self, vocabulary: str | None) -> None:
        self._text = (vocabulary or "\0").encode()
        self.shape = (len(self._text),)

    def to_host(self) -> np.ndarray:
        return np.frombuffer(self._text, self.dtype)

    def from_host(self, saved: np.ndarray) -> bool:
        return len(saved) > 1

    def missing(self, checkpoint_id: str) -> bool:
        return False


class Mark(NamedTuple):
    """The names of a saved `TableMark`, of the trainer's state around it, and of its table."""

    name: str
    state: str
    table: str


def marks_in(entries: Mapping[str, ArrayEntry]) -> Iterator[Mark]:
    """The saved marks of those arrays that are a vocabulary's tables."""
    for match in filter(None, map(_MARK.fullmatch, sorted(entries))):
        if entries[match[0]].optional and entries[match[0]].shape > (1,):
            root = "model_state" if match["is_state"] else "params"
            table = f"{match['state']}[{root!r}]{ast.literal_eval(match['name'])}"
            yield Mark(match[0], match["state"], table)
