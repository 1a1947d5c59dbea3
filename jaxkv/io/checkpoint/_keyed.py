"""Which of the arrays that grow go by a vocabulary's rows."""

import ast
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxkv.distributed.streams import HostLeaf, SavedLeaf
from jaxkv.io.storage import ArrayEntry

_MARK = re.compile(r"(?P<state>.*)\['keyed(?P<is_state>_state)?'\]\[(?P<name>['\"].*)\]", re.DOTALL)

Sizes = tuple[int, int]
"""The rows in the checkpoint, and in the template."""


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
    """A saved `TableMark`, by its own name and those of its trainer's state and of its table."""

    name: str
    state: str
    table: str


def marks_in(entries: Mapping[str, ArrayEntry]) -> Iterator[Mark]:
    """Those that say yes."""
    for match in filter(None, map(_MARK.fullmatch, sorted(entries))):
        if entries[match[0]].optional and entries[match[0]].shape > (1,):
            root = "model_state" if match["is_state"] else "params"
            table = f"{match['state']}[{root!r}]{ast.literal_eval(match['name'])}"
            yield Mark(match[0], match["state"], table)


def keyed(
    grown: Mapping[str, Sizes],
    entries: Mapping[str, ArrayEntry],
    leaves: Mapping[str, SavedLeaf],
    followers: Collection[str],
    hashed: Collection[str],
) -> dict[str, bool | None]:
    """For each array, whether it goes by a vocabulary's rows, or None if that cannot be told.

    A trainer records its tables, and a vocabulary may declare them. Otherwise it has at least one,
    so if no more tables have its sizes than there are such vocabularies, they are theirs.

    Args:
        followers: The arrays that belong to some table, as its optimizer state does.
        hashed: Those that the user has said are hashed.
    """
    marks = list(marks_in(entries))
    recorded = tuple({f"{mark.state}[" for mark in marks})
    slots = tuple({f"{mark.state}['opt_state']" for mark in marks})
    tables = [name for name in grown if name not in followers and not name.startswith(slots)]
    followed = {grown[name] for name in tables}
    tables += [name for name, sizes in grown.items() if sizes not in followed]
    found: dict[str, bool | None] = {x: any(x == mark.table for mark in marks) for x in tables}
    undeclared = []
    for name, leaf in leaves.items():
        if leaf.ends_in_unknown_row and name in entries:
            declared = [x for label in leaf.tables for x in _labelled(label, tables)]
            found |= dict.fromkeys(declared, True)
            if not declared and not name.startswith(recorded):
                undeclared.append((entries[name].shape[0], leaf.shape[0]))
    for sizes in set(undeclared):
        own = [x for x in tables if grown[x] == sizes and not found[x] and x not in hashed]
        found |= dict.fromkeys(own, len(own) <= undeclared.count(sizes) or None)
    for name in grown.keys() - found.keys():
        alike = [table for table in tables if grown[table] == grown[name]]
        found[name] = found[max(alike, key=lambda x: _likeness(x, name))]
    return found


def _words(name: str) -> list[str]:
    return re.findall(r"\w+", name)


def _labelled(label: str, names: Collection[str]) -> list[str]:
    """A label is a path from the parameters' root, which is the outermost place that has it."""
    path = _words(label)
    depths = {x: len(_words(x)) for x in names if _words(x)[-len(path) :] == path}
    return [name for name, depth in depths.items() if depth == min(depths.values())]


def _likeness(table: str, follower: str) -> tuple[int, int]:
    """An optimizer's state repeats the end of its table's path. Of equals, the shorter is whole."""
    path, text = _words(table), f".{'.'.join(_words(follower))}."
    repeated = sum(f".{'.'.join(path[start:])}." in text for start in range(len(path)))
    return repeated, -len(path)
