"""Saving and restoring pytrees."""

import collections
import contextlib
import functools
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from jaxkv.distributed import Alone, ProcessGroup, joined, placed_like, to_host
from jaxkv.optim.state import relisted, with_new_rows_up_to_date
from jaxkv.tracing import is_traced

from . import _directory as directory
from . import _growth as growing
from . import _orbax as orbax
from . import _stream as pieces
from ._growth import Grow, Growth
from ._hidden import warn_of_hidden_arrays
from ._index import Entry, Index
from ._leaves import as_host_leaf, contents, difference, restored
from ._protocol import ChunkedLeaf, HostLeaf, Portable
from ._workers import read_one_checkpoint, unless_revoked

Tree = TypeVar("Tree")

Rebuild = Callable[[Mapping[str, Any]], Any]

_MOST_PROBLEMS_LISTED = 30


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Saves the arrays and numbers of a pytree, such as a trainer's state or a store.

    A checkpoint already at `path` is replaced atomically: if the process dies or the disk fills
    up, `path` holds the old checkpoint or the new one, whole. If saves overlap, on any hosts, it
    holds one of them. Other leaves, such as functions and strings, are not saved; a callable object
    that holds arrays gets a warning. Needs the extra `checkpoint`.

    What `"dist_sync"` workers hold, they save and restore together, through a shared directory.
    What servers hold, any worker can save, and all restore together.

    Args:
        path: A local directory that is missing, is empty or holds a checkpoint.
        tree: Any pytree. It stays valid, and may be donated as soon as this returns.

    Raises:
        FileExistsError: Something other than a checkpoint is at `path`.
        OSError: Writing failed, for example on a full disk.
        TypeError: A leaf holds data that cannot be saved.
        ValueError: The checkpoint at `path` has a newer format, or Orbax would misread `path`.
    """
    path = orbax.local_path(path)
    group = _group_of(tree)
    leaves, others, _ = _named_leaves(tree)
    warn_of_hidden_arrays(others)
    try:
        _save(path, leaves, group)
    except directory.LeftoversDeletedError:
        if group.size > 1:  # The other workers have failed with this one.
            raise
        _save(path, _named_leaves(tree)[0], group)  # Servers take a new snapshot.


def _save(path: Path, leaves: dict[str, HostLeaf], group: ProcessGroup) -> None:
    entries: dict[str, Entry] = {}
    stream = (part for name, leaf in leaves.items() for part in contents(name, leaf, entries))
    needed = (leaf for leaf in leaves.values() if not leaf.optional)
    size = sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in needed)
    with contextlib.ExitStack() as commit:

        def begin() -> str:
            replacing = directory.replacing(path, entries, size, group.timeout)
            return os.path.relpath(commit.enter_context(replacing), path.parent)

        signature = {name: f"{leaf.dtype}{list(leaf.shape)}" for name, leaf in leaves.items()}
        data = path.parent / group.together("save", str if group.rank else begin, signature)[0]
        is_shared = functools.partial(directory.check_shared, path, data)
        if group.size == 1 or unless_revoked(group, data, is_shared):
            unless_revoked(group, data, lambda: pieces.write(data, stream, group.rank, group.size))
        group.together("save", commit.close)


def restore(path: str | os.PathLike[str], like: Tree, *, grow: Grow = False) -> Tree:
    """Returns the pytree saved at `path`, laid out like a template.

    Args:
        path: The directory given to `save`.
        like: A pytree with the saved names, shapes and dtypes; `jax.ShapeDtypeStruct`s may stand
            for arrays. It supplies the structure, each array's sharding and the leaves that are
            not saved. It stays valid, and no restored array shares memory with it or another.
            What servers hold is restored in place, so such a template has the saved values too.
        grow: Lets an array of the template have more rows than the saved one.
            `True` is for a table whose ids are its row numbers: the new rows come from the
            template. **It is wrong for a hashed table**, where an id's row is its hash modulo the
            number of rows, so that most ids would move to rows that are not theirs.
            `"repeat"` is for a hashed table: the template has a whole multiple of the `n` saved
            rows, and row `r` gets saved row `r % n`, so every id keeps its weights and their
            optimizer state.
            For a model with both kinds, name each table that grows by a key, field or index on its
            path, as in `{"words": "repeat", "items": True}`. That covers its optimizer state too.

    Raises:
        FileNotFoundError: There is no checkpoint at `path`.
        OSError: Reading failed, or saves on other hosts kept replacing the checkpoint.
        ValueError: The template or `grow` does not match, or the checkpoint is damaged or has a
            newer format.

    Examples:
        >>> import tempfile
        >>> import numpy as np
        >>> with tempfile.TemporaryDirectory() as path:
        ...     save(path, {"table": np.array([1, 2]), "step": 7})
        ...     restore(path, like={"table": np.array([0, 0, 9]), "step": 0}, grow=True)
        ...     restore(path, like={"table": np.zeros(4, int), "step": 0}, grow="repeat")
        {'step': 7, 'table': array([1, 2, 9])}
        {'step': 7, 'table': array([1, 2, 1, 2])}
    """
    grow = growing.checked(grow)
    read = functools.partial(_restore, orbax.local_path(path), grow=grow)
    tree = read(like) if grow in (False, "repeat") else with_new_rows_up_to_date(read, like)
    return relisted(tree, to_host, placed_like)


def _restore(path: Path, like: Any, grow: Grow) -> Any:
    leaves, _, rebuild = _named_leaves(like)
    values: dict[str, Any] = {}

    def read(index: Index) -> None:
        values.clear()
        growths = growing.plan(index.arrays, leaves, grow)
        _check_template(path, index.arrays, leaves, growths)
        reader = pieces.Reader(path, index)
        for name, entry in index.arrays.items():
            leaf, growth = leaves.get(name), growths.get(name)
            if isinstance(leaf, ChunkedLeaf):
                chunks = reader.chunks(name)
                again = functools.partial(reader.chunks, name)
                values[name] = leaf.from_chunks(growth.chunks(chunks, again) if growth else chunks)
                collections.deque(chunks, maxlen=0)  # Verifies whatever it had no use for.
            else:
                saved = reader.whole(name)
                saved = growth.whole(saved) if growth else saved
                values[name] = leaf and restored(leaf, entry, saved)

    read_one_checkpoint(path, _group_of(like), read)
    missing = {name: leaf.missing() for name, leaf in leaves.items() if name not in values}
    return rebuild(values | missing)


def check_can_save(path: str | os.PathLike[str]) -> None:
    """Raises now if `save` would refuse `path` or lack Orbax, and not after hours of training."""
    orbax.load()
    if (path := orbax.local_path(path)).exists():
        directory.check_replaceable(path)


def _group_of(tree: Any) -> ProcessGroup:
    """The workers that hold the tree together, or else this process alone."""

    def own_group(node: Any) -> ProcessGroup | None:
        is_array = isinstance(node, jax.Array | jax.ShapeDtypeStruct) and not is_traced(node)
        if is_array and node.sharding is not None and not node.sharding.is_fully_addressable:
            return joined()
        return node.saving_group() if isinstance(node, Portable) else None

    groups = map(own_group, jax.tree.leaves(tree, lambda node: own_group(node) is not None))
    return max(filter(None, groups), key=lambda group: group.size, default=Alone())


def _named_leaves(tree: Any) -> tuple[dict[str, HostLeaf], dict[str, Any], Rebuild]:
    """The leaves to save and the others, by name, and a function that puts values in place."""
    leaves: dict[str, HostLeaf] = {}
    others: dict[str, Any] = {}
    return leaves, others, _visit(tree, "", leaves, others)


def _visit(node: Any, name: str, leaves: dict[str, HostLeaf], others: dict[str, Any]) -> Rebuild:
    """Not nested: a closure that calls itself is a cycle, which would keep every array alive."""
    if isinstance(node, Portable):
        portable = _visit(node.to_portable(), name, leaves, others)
        return lambda values: node.from_portable(portable(values))
    children, structure = jax.tree.flatten_with_path(
        node, lambda x: isinstance(x, HostLeaf) or (isinstance(x, Portable) and x is not node)
    )
    if len(children) != 1 or children[0][0]:
        parts = [_visit(x, name + jax.tree_util.keystr(k), leaves, others) for k, x in children]
        return lambda values: jax.tree.unflatten(structure, [part(values) for part in parts])
    leaf = as_host_leaf(node, name)
    if leaf is None:
        others[name] = node
        return lambda values: node
    if name in leaves:
        raise ValueError(f"Two leaves have the path {name}. Give a node's children own keys.")
    leaves[name] = leaf
    return lambda values: values[name]


def _check_template(
    path: Path,
    entries: Mapping[str, Entry],
    leaves: Mapping[str, HostLeaf],
    growths: Mapping[str, Growth],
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
        elif problem := difference(entries[name], leaf, growths.get(name)):
            found[name] = problem
    if not found:
        return
    lines = [f"  {name or 'the root'}: {problem}" for name, problem in sorted(found.items())]
    if len(lines) > _MOST_PROBLEMS_LISTED:
        lines[_MOST_PROBLEMS_LISTED:] = [f"  and {len(lines) - _MOST_PROBLEMS_LISTED} more"]
    is_undecided = any(not growths[name].how for name in found.keys() & growths.keys())
    advice = f" {growing.WHICH_TO_USE}" if is_undecided else ""
    raise ValueError(
        f"The template does not match the checkpoint at {path}. Build `like` the way the saved "
        f"tree was built.{advice}\n" + "\n".join(lines)
    )
