"""Saving and restoring pytrees."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax

from jaxkv.optim._moved_rows import restore_with_new_rows
from jaxkv.sparse._ids import is_traced
from jaxkv.store._kvstore import KVStore
from jaxkv.store._update import Record
from jaxkv.store.servers._store import ServerStore
from jaxkv.store.sync._job import Job, joined
from jaxkv.train import _checkpoint_directory as directory
from jaxkv.train import _checkpoint_orbax as orbax
from jaxkv.train import _checkpoint_stream as pieces
from jaxkv.train._checkpoint_index import Entry
from jaxkv.train._checkpoint_leaves import as_host_leaf, contents, difference, restored
from jaxkv.train._checkpoint_protocol import ChunkedLeaf, HostLeaf, Portable
from jaxkv.train._checkpoint_servers import PortableStore
from jaxkv.train._residuals import StoreResidual

Tree = TypeVar("Tree")

Rebuild = Callable[[Mapping[str, Any]], Any]

_OWN_KINDS = Portable, HostLeaf, Record, ServerStore
_MOST_PROBLEMS_LISTED = 30


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Saves the arrays and numbers of a pytree, such as a trainer's state or a store.

    A checkpoint already at `path` is replaced atomically: if the process dies or the disk fills
    up, `path` holds the old checkpoint or the new one, whole. Other leaves, such as functions and
    strings, are not saved. Needs the extra `checkpoint`.

    What `"dist_sync"` workers hold, they save and restore together, through a shared directory.
    What servers hold, any worker can save, and all restore together.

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
    job = _job_of(tree)
    leaves = _named_leaves(tree, job)[0]
    entries: dict[str, Entry] = {}
    stream = (part for name, leaf in leaves.items() for part in contents(name, leaf, entries))
    if job is None:
        with directory.replacing(path, entries, _timeout_of(tree)) as data:
            pieces.write(data, stream, 0, 1)
        return
    with contextlib.ExitStack() as commit:

        def begin() -> str:
            data = commit.enter_context(directory.replacing(path, entries, job.timeout))
            return os.path.relpath(data, path.parent)

        facts = {name: f"{leaf.dtype}{list(leaf.shape)}" for name, leaf in leaves.items()}
        data = path.parent / job.together("save", begin if job.rank == 0 else str, facts)[0]
        job.together("save", lambda: directory.check_shared(path, data))
        job.together("save", lambda: pieces.write(data, stream, job.rank, job.size))
        job.together("save", commit.close)


def restore(path: str | os.PathLike[str], like: Tree, *, grow: bool = False) -> Tree:
    """Returns the pytree saved at `path`, laid out like a template.

    Args:
        path: The directory given to `save`.
        like: A pytree with the saved names, shapes and dtypes; `jax.ShapeDtypeStruct`s may stand
            for arrays. It supplies the structure, each array's sharding and the leaves that are
            not saved. It stays valid, and no restored array shares memory with it or another.
            What servers hold is restored in place, so such a template has the saved values too.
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
    job = _job_of(like)
    leaves, rebuild = _named_leaves(like, job)
    values = {}

    def read() -> str:
        with directory.reading(path, job.timeout if job else _timeout_of(like)) as index:
            _check_template(path, index.arrays, leaves, grow)
            reader = pieces.Reader(path, index)
            for name, entry in index.arrays.items():
                leaf = leaves.get(name)
                if isinstance(leaf, ChunkedLeaf):
                    chunks = reader.chunks(name, entry)
                    values[name] = leaf.from_chunks(chunks)
                    collections.deque(chunks, maxlen=0)  # Passes whatever it had no use for.
                else:
                    saved = reader.whole(name, entry)
                    values[name] = leaf and restored(leaf, entry, saved)
        return index.data

    if job is None:
        read()
    elif len(set(job.together("restore", read).values())) > 1:
        raise ValueError(f"The workers found different checkpoints at {path}. Give them one.")
    missing = {name: leaf.missing() for name, leaf in leaves.items() if name not in values}
    return rebuild(values | missing)


def check_can_save(path: str | os.PathLike[str]) -> None:
    """Raises now if `save` would refuse `path` or lack Orbax, and not after hours of training."""
    orbax.load()
    if (path := orbax.local_path(path)).exists():
        directory.check_replaceable(path)


def _job_of(tree: Any) -> Job | None:
    """The job whose workers hold the tree together, if they do."""
    for node in jax.tree.leaves(tree, lambda node: isinstance(node, KVStore)):
        if isinstance(node, KVStore) and node._job:
            return node._job
        is_array = isinstance(node, jax.Array | jax.ShapeDtypeStruct) and not is_traced(node)
        if is_array and node.sharding is not None and not node.sharding.is_fully_addressable:
            return joined()
    return None


def _timeout_of(tree: Any) -> float | None:
    """The timeout of the servers that hold part of the tree, if any do."""
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, ServerStore))
    return next((node._link.timeout for node in nodes if isinstance(node, ServerStore)), None)


def _named_leaves(tree: Any, job: Job | None) -> tuple[dict[str, HostLeaf], Rebuild]:
    """Returns the leaves to save by name, and a function that puts values in their places."""
    leaves: dict[str, HostLeaf] = {}
    return leaves, _visit(tree, "", leaves, job)


def _visit(node: Any, name: str, leaves: dict[str, HostLeaf], job: Job | None) -> Rebuild:
    """Not nested: a closure that calls itself is a cycle, which would keep every array alive."""
    if isinstance(node, ServerStore):
        node = PortableStore(node)
    if isinstance(node, Record) and hasattr(node.residual, "shape"):
        residual: Any = StoreResidual(node.residual, job)
        node = node._replace(residual=residual)
    if isinstance(node, Portable):
        portable = _visit(node.to_portable(), name, leaves, job)
        return lambda values: node.from_portable(portable(values))
    children, structure = jax.tree_util.tree_flatten_with_path(
        node,
        is_leaf=lambda child: isinstance(child, _OWN_KINDS) and child is not node,
    )
    if len(children) != 1 or children[0][0]:
        parts = [
            _visit(child, name + jax.tree_util.keystr(keys), leaves, job)
            for keys, child in children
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
