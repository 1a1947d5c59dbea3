"""Naming the leaves of a tree, and finding the workers who hold it."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax

from jaxkv.core import PyTree, by_name
from jaxkv.core.tracing import is_traced
from jaxkv.distributed import Alone, ProcessGroup, joined
from jaxkv.distributed.streams import ArrayStream, Portable, SavedLeaf
from jaxkv.optim.step import StackedState

from ._hidden import refuse_hidden_arrays, refuse_static_arrays
from ._leaves import as_saved_leaf
from ._stacks import StackLeaf

Rebuild = Callable[[Mapping[str, Any]], Any]


@dataclasses.dataclass
class Leaves:
    """A tree's leaves by name.

    Attributes:
        saved: Those that a checkpoint holds.
        others: Those that come from the template.
        shared: The names of those that all workers hold together, or hold alike.
        of_optimizers: The names of those in a state of one of jaxkv's or optax's optimizers.
        in_checkpoint: For a template, the names of the arrays that it is to be restored from.
        needs_values: Whether a restore may take rows from the template's arrays.
        structures: The structure of each part of the tree, with that part's name.
        nodes: The `Portable`s and the optimizers' states in the tree, with their names.
    """

    saved: dict[str, SavedLeaf] = dataclasses.field(default_factory=dict)
    others: dict[str, Any] = dataclasses.field(default_factory=dict)
    shared: set[str] = dataclasses.field(default_factory=set)
    of_optimizers: set[str] = dataclasses.field(default_factory=set)
    in_checkpoint: Collection[str] = ()
    needs_values: bool = True
    structures: list[tuple[Any, str]] = dataclasses.field(default_factory=list)
    nodes: list[tuple[str, Any]] = dataclasses.field(default_factory=list)

    def nodes_of(self, kind: type) -> list[tuple[str, Any]]:
        return [(name, node) for name, node in self.nodes if isinstance(node, kind)]

    def row_owners(self, names: Collection[str]) -> dict[str, str]:
        """For some of the leaves named, the one among them whose rows a `Portable` says it has."""
        owners: dict[str, str] = {}
        for root, node in self.nodes_of(Portable):
            own = [name.removeprefix(root) for name in names if name.startswith(root)]
            owners |= {root + x: root + table for x, table in node.row_owners(own).items()}
        return {name: table for name, table in owners.items() if name in names}


def named_leaves(
    tree: PyTree, in_checkpoint: Collection[str] = (), needs_values: bool = True
) -> tuple[Leaves, Rebuild]:
    """The leaves, and a function that makes the tree from a value for each saved one."""
    leaves = Leaves(in_checkpoint=in_checkpoint, needs_values=needs_values)
    return leaves, _visit(tree, "", leaves, False)


def leaves_to_save(tree: PyTree) -> Leaves:
    """The leaves of a tree. Refuses one with arrays in places that a checkpoint would miss."""
    leaves, _ = named_leaves(tree)
    for name, leaf in leaves.others.items():
        refuse_hidden_arrays(leaf, name)
    for structure, name in leaves.structures:
        refuse_static_arrays(structure, name)
    return leaves


def group_of(tree: PyTree, restores: bool) -> ProcessGroup:
    """The workers that save or restore the tree together, or else this process alone."""
    nodes = jax.tree.leaves(tree, lambda node: _own_group(node, restores) is not None)
    groups = filter(None, (_own_group(node, restores) for node in nodes))
    return max(groups, key=lambda group: group.size, default=Alone())


def _own_group(node: Any, restores: bool) -> ProcessGroup | None:
    is_array = isinstance(node, jax.Array | jax.ShapeDtypeStruct) and not is_traced(node)
    if is_array and node.sharding is not None and not node.sharding.is_fully_addressable:
        return joined()
    return node.saving_group(restores) if isinstance(node, Portable) else None


def _is_optimizer_state(node: object) -> bool:
    """Optax's states have no base class, so only the library that defines one can tell it apart.

    This serves trees of a user's own, which hold no optimizer that could be asked.
    """
    return type(node).__module__.startswith(("jaxkv.optim.", "optax."))


def _is_visited_alone(node: object) -> bool:
    return isinstance(node, Portable) or _is_optimizer_state(node)


def _visit(node: PyTree, name: str, leaves: Leaves, is_shared: bool) -> Rebuild:
    """Adds a node's leaves to `leaves`, and returns a function that makes the node from values.

    It is no closure, since one that calls itself is a cycle, which would keep every array alive.
    """
    if isinstance(node, StackedState):  # Its arrays keep the names that they have without it.
        inner = _visit(node.inner_state, name, leaves, is_shared)
        names = by_name(node.inner_state, lambda x: isinstance(x, ArrayStream))
        for own, rows in zip(names, node.row_axes(), strict=True):
            if rows:
                leaves.saved[name + own] = StackLeaf(leaves.saved[name + own], rows)
        return lambda values: node.holding(inner(values))
    if isinstance(node, Portable):
        node = node.expecting(lambda own: name + own in leaves.in_checkpoint, leaves.needs_values)
        leaves.nodes.append((name, node))
        is_shared = is_shared or group_of(node, restores=False).size > 1
        portable = _visit(node.to_portable(), name, leaves, is_shared)
        return lambda values: node.from_portable(portable(values))
    children, structure = jax.tree.flatten_with_path(
        node,
        lambda x: (
            isinstance(x, SavedLeaf | ArrayStream) or (x is not node and _is_visited_alone(x))
        ),
    )
    if len(children) != 1 or children[0][0]:
        leaves.structures.append((structure, name))
        before = len(leaves.saved)
        parts = [_visit(x, name + jax.tree_util.keystr(k), leaves, is_shared) for k, x in children]
        if _is_optimizer_state(node):
            leaves.nodes.append((name, node))
            added = len(leaves.saved) - before
            leaves.of_optimizers.update(itertools.islice(reversed(leaves.saved), added))
        return lambda values: jax.tree.unflatten(structure, [part(values) for part in parts])
    leaf = as_saved_leaf(node, name)
    if leaf is None:
        leaves.others[name] = node
        return lambda values: node
    if name in leaves.saved:
        raise ValueError(f"Two leaves have the path {name}. Give a node's children own keys.")
    leaves.saved[name] = leaf
    if is_shared or group_of(node, restores=False).size > 1:
        leaves.shared.add(name)
    return lambda values: values[name]
