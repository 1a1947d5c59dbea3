"""Which of the arrays that grow go by a vocabulary's rows, and so keep their last row last.

A table is a vocabulary's if a trainer has marked it in the checkpoint, or if the vocabulary names
it. Every vocabulary has a table, so if no more tables have some sizes than there are vocabularies
of those sizes that name none, these tables are theirs.

Optimizer state goes with its table. A trainer says which table that is. For other state, all the
tables that it could belong to must agree. Where none of this decides, the restore is refused.
"""

import re
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from jaxkv.io.storage import ArrayEntry

from ._marks import marks_in
from ._trees import Leaves

How = bool | Literal["append", "repeat"]


class Grown(NamedTuple):
    """An array that has more rows in the template than in the checkpoint.

    Attributes:
        axis: The axis of its rows.
        sizes: The number of rows in the checkpoint, and in the template.
        how: What `grow` says of it.
    """

    axis: int
    sizes: tuple[int, int]
    how: How


def keyed(
    grown: Mapping[str, Grown], entries: Mapping[str, ArrayEntry], tree: Leaves
) -> dict[str, bool | None]:
    """For each array, whether it goes by a vocabulary's rows, or None if that cannot be told."""
    marks = list(marks_in(entries))
    if not grown or not (marks or any(leaf.ends_in_unknown_row for leaf in tree.saved.values())):
        return dict.fromkeys(grown, False)
    owners = tree.row_owners(grown)
    slots = tuple({f"{mark.state}['opt_state']" for mark in marks})
    others = {name: own for name, own in grown.items() if name not in owners}
    tables = {
        name: own
        for name, own in others.items()
        if not (own.axis or name in tree.of_optimizers or name.startswith(slots))
    }
    sizes = {own.sizes for own in tables.values()}
    # A partial template may hold state without its table.
    tables |= {name: own for name, own in others.items() if own.sizes not in sizes}
    found = _keyed_tables(tables, entries, tree)
    found |= {name: _agreed(others[name], tables, found) for name in others.keys() - tables.keys()}
    return found | {name: found[owner] for name, owner in owners.items()}


def _keyed_tables(
    tables: Mapping[str, Grown], entries: Mapping[str, ArrayEntry], tree: Leaves
) -> dict[str, bool | None]:
    marks = list(marks_in(entries))
    recorded = tuple({f"{mark.state}[" for mark in marks})
    found: dict[str, bool | None] = {x: any(x == mark.table for mark in marks) for x in tables}
    undeclared = []
    for name, leaf in tree.saved.items():
        if leaf.ends_in_unknown_row and name in entries:
            declared = [x for label in leaf.tables for x in _labelled(label, tables)]
            found |= dict.fromkeys(declared, True)
            if not declared and not name.startswith(recorded):
                undeclared.append((entries[name].shape[0], leaf.shape[0]))
    for sizes in set(undeclared):
        unhashed = (name for name, own in tables.items() if own.how != "repeat")
        candidates = [x for x in unhashed if tables[x].sizes == sizes and not found[x]]
        found |= dict.fromkeys(candidates, len(candidates) <= undeclared.count(sizes) or None)
    return found


def _agreed(
    state: Grown, tables: Mapping[str, Grown], found: Mapping[str, bool | None]
) -> bool | None:
    """Whether an array of optimizer state goes by a vocabulary's rows, judged by its tables.

    Those are the tables with the same sizes, preferring any that grow in the same way. The result
    is None if they disagree.
    """
    alike = [name for name, own in tables.items() if own.sizes == state.sizes]
    answers = {found[x] for x in [x for x in alike if tables[x].how == state.how] or alike}
    return answers.pop() if len(answers) == 1 else None


def _labelled(label: str, names: Collection[str]) -> list[str]:
    """The names that a label stands for: the least nested of those whose paths end with it."""
    path = _words(label)
    depths = {x: len(_words(x)) for x in names if _words(x)[-len(path) :] == path}
    return [name for name, depth in depths.items() if depth == min(depths.values())]


def _words(name: str) -> list[str]:
    return re.findall(r"\w+", name)
