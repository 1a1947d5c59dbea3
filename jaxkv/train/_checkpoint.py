"""Saving and restoring pytrees."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax

from jaxkv.optim._current import restore_with_new_rows
from jaxkv.store._update import Record
from jaxkv.train import _checkpoint_directory as directory
from jaxkv.train import _checkpoint_orbax as orbax
from jaxkv.train._checkpoint_index import Entry, as_bytes
from jaxkv.train._checkpoint_leaves import as_host_leaf, describe, difference, restored
from jaxkv.train._checkpoint_protocol import HostLeaf, Portable
from jaxkv.train._residuals import StoreResidual

Tree = TypeVar("Tree")

_MOST_PROBLEMS_LISTED = 30


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Saves the arrays and numbers of a pytree, such as a trainer's state or a store.

    A checkpoint already at `path` is replaced atomically: if the process dies or the disk fills
    up, `path` holds the old checkpoint or the new one, whole. Other leaves, such as functions and
    strings, are not saved. Needs the extra `checkpoint`.

    Args:
        path: A local directory that is missing, is empty or holds a checkpoint.
        tree: Any pytree. It stays valid, and may be donated as soon as this returns.

    Raises:
        FileExistsError: Something other than a checkpoint is at `path`.
        OSError: Writing failed, for example on a full disk.
        TypeError: A leaf holds data that cannot be saved.
        ValueError: The checkpoint at `path` has a newer format.
    """
    path = orbax.local_path(path)
    leaves = _named_leaves(tree)[0]
    entries, contents = {}, []
    for name, leaf in leaves.items():
        array = leaf.to_host()
        contents.append(as_bytes(array))
        entries[name] = describe(name, leaf, array, contents[-1])
    with directory.replacing(path, entries) as data:
        orbax.write(data, contents)


def restore(path: str | os.PathLike[str], like: Tree, *, grow: bool = False) -> Tree:
    """Returns the pytree saved at `path`, laid out like a template.

    Args:
        path: The directory given to `save`.
        like: A pytree with the saved names, shapes and dtypes; `jax.ShapeDtypeStruct`s may stand
            for arrays. It supplies the structure, each array's sharding and the leaves that are
            not saved. It stays valid, and no restored array shares memory with it or another.
        grow: Let an array of the template have more rows than the saved one. The new rows come
            from the template.

    Raises:
        FileNotFoundError: There is no checkpoint at `path`.
        ValueError: The template does not match, or the checkpoint is damaged or has a newer
            format.

    Examples:
        >>> import tempfile
        >>> import numpy as np
        >>> with tempfile.TemporaryDirectory() as path:
        ...     save(path, {"table": np.array([1, 2]), "step": 7})
        ...     restore(path, like={"table": np.array([0, 0, 9]), "step": 0}, grow=True)
        {'step': 7, 'table': array([1, 2, 9])}
    """
    read = functools.partial(_restore, orbax.local_path(path), grow=grow)
    return restore_with_new_rows(read, like) if grow else read(like)


def _restore(path: Path, like: Any, grow: bool) -> Any:
    leaves, rebuild = _named_leaves(like)
    with directory.reading(path) as index:
        _check_template(path, index.arrays, leaves, grow)
        saved = orbax.read(path, index)
    # Popping frees each array on the host once it is placed.
    return rebuild(
        {
            name: restored(leaf, index.arrays[name], saved.pop(name))
            if name in saved
            else leaf.missing()
            for name, leaf in leaves.items()
        }
    )


def check_can_save(path: str | os.PathLike[str]) -> None:
    """Raises now if `save` would refuse `path` or lack Orbax, and not after hours of training."""
    orbax.load()
    if (path := orbax.local_path(path)).exists():
        directory.check_replaceable(path)


def _named_leaves(tree: Any) -> tuple[dict[str, HostLeaf], Callable[[Mapping[str, Any]], Any]]:
    """Returns the leaves to save by name, and a function that puts values in their places."""
    leaves: dict[str, HostLeaf] = {}
    return leaves, _visit(tree, "", leaves)


def _visit(node: Any, name: str, leaves: dict[str, HostLeaf]) -> Callable[[Mapping[str, Any]], Any]:
    """Not nested: a closure that calls itself is a cycle, which would keep every array alive."""
    if isinstance(node, Record) and hasattr(node.residual, "shape"):
        residual: Any = StoreResidual(node.residual)
        node = node._replace(residual=residual)
    if isinstance(node, Portable):
        portable = _visit(node.to_portable(), name, leaves)
        return lambda values: node.from_portable(portable(values))
    children, structure = jax.tree_util.tree_flatten_with_path(
        node,
        is_leaf=lambda child: isinstance(child, Portable | HostLeaf | Record) and child is not node,
    )
    if len(children) != 1 or children[0][0]:
        parts = [
            _visit(child, name + jax.tree_util.keystr(keys), leaves) for keys, child in children
        ]
        return lambda values: jax.tree.unflatten(structure, [part(values) for part in parts])
    leaf = as_host_leaf(node, name)
    if leaf is None:
        return lambda values: node
    if name in leaves:
        raise ValueError(f"Two leaves have the path {name}. Give a node's children own keys.")
    leaves[name] = leaf
    return lambda values: values[name]


def _check_template(
    path: Path, entries: Mapping[str, Entry], leaves: Mapping[str, HostLeaf], grow: bool
) -> None:
    found = {
        name: "in the checkpoint, but not in the template"
        for name, entry in entries.items()
        if name not in leaves and not entry.optional
    }
    for name, leaf in leaves.items():
        if name not in entries:
            if not leaf.optional:
                found[name] = "in the template, but not in the checkpoint"
        elif problem := difference(entries[name], leaf, grow):
            found[name] = problem
    if not found:
        return
    lines = [f"  {name or 'the root'}: {problem}" for name, problem in sorted(found.items())]
    if len(lines) > _MOST_PROBLEMS_LISTED:
        lines[_MOST_PROBLEMS_LISTED:] = [f"  and {len(lines) - _MOST_PROBLEMS_LISTED} more"]
    raise ValueError(
        f"The template does not match the checkpoint at {path}. Build `like` the way the saved "
        "tree was built.\n" + "\n".join(lines)
    )
