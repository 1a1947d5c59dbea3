"""Saving and restoring pytrees."""

from __future__ import annotations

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

from jaxkv.optim._moved_rows import relisted, with_new_rows_up_to_date
from jaxkv.sparse._ids import is_traced
from jaxkv.store._kvstore import KVStore
from jaxkv.store._update import Record
from jaxkv.store.servers._store import ServerStore
from jaxkv.store.sync._job import Job, joined
from jaxkv.train import _checkpoint_directory as directory
from jaxkv.train import _checkpoint_growth as growing
from jaxkv.train import _checkpoint_orbax as orbax
from jaxkv.train import _checkpoint_stream as pieces
from jaxkv.train._checkpoint_growth import Grow, Growth
from jaxkv.train._checkpoint_hidden import warn_of_hidden_arrays
from jaxkv.train._checkpoint_index import Entry, Index
from jaxkv.train._checkpoint_leaves import as_host_leaf, contents, difference, restored
from jaxkv.train._checkpoint_placement import gather, place
from jaxkv.train._checkpoint_protocol import ChunkedLeaf, HostLeaf, Portable
from jaxkv.train._checkpoint_servers import PortableStore
from jaxkv.train._checkpoint_workers import read_one_checkpoint, together, unless_revoked
from jaxkv.train._residuals import StoreResidual

Tree = TypeVar("Tree")

Rebuild = Callable[[Mapping[str, Any]], Any]

_OWN_KINDS = Portable, HostLeaf, Record, ServerStore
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
    job = _job_of(tree)
    leaves, others, _ = _named_leaves(tree, job)
    warn_of_hidden_arrays(others)
    timeout = _timeout_of(tree, job)
    try:
        _save(path, leaves, job, timeout)
    except directory.LeftoversDeletedError:
        if job is not None:  # The other workers have failed with this one.
            raise
        _save(path, _named_leaves(tree, job)[0], job, timeout)  # Servers take a new snapshot.


def _save(path: Path, leaves: dict[str, HostLeaf], job: Job | None, timeout: float | None) -> None:
    rank, num_workers = (job.rank, job.size) if job else (0, 1)
    entries: dict[str, Entry] = {}
    stream = (part for name, leaf in leaves.items() for part in contents(name, leaf, entries))
    needed = (leaf for leaf in leaves.values() if not leaf.optional)
    size = sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in needed)
    with contextlib.ExitStack() as commit:

        def begin() -> str:
            replacing = directory.replacing(path, entries, size, timeout)
            return os.path.relpath(commit.enter_context(replacing), path.parent)

        facts = {name: f"{leaf.dtype}{list(leaf.shape)}" for name, leaf in leaves.items()}
        data = path.parent / together(job, "save", begin if rank == 0 else str, facts)[0]
        if job is None or unless_revoked(job, data, lambda: directory.check_shared(path, data)):
            unless_revoked(job, data, lambda: pieces.write(data, stream, rank, num_workers))
        together(job, "save", commit.close)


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
    return relisted(tree, gather, place)


def _restore(path: Path, like: Any, grow: Grow) -> Any:
    job = _job_of(like)
    leaves, _, rebuild = _named_leaves(like, job)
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

    read_one_checkpoint(path, job, _timeout_of(like, job), read)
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


def _timeout_of(tree: Any, job: Job | None) -> float | None:
    """The timeout of the workers or servers that hold part of the tree, if any do."""
    if job:
        return job.timeout
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, ServerStore))
    return next((node._link.timeout for node in nodes if isinstance(node, ServerStore)), None)


def _named_leaves(
    tree: Any, job: Job | None
) -> tuple[dict[str, HostLeaf], dict[str, Any], Rebuild]:
    """The leaves to save and the others, by name, and a function that puts values in place."""
    leaves: dict[str, HostLeaf] = {}
    others: dict[str, Any] = {}
    return leaves, others, _visit(tree, "", leaves, others, job)


def _visit(
    node: Any, name: str, leaves: dict[str, HostLeaf], others: dict[str, Any], job: Job | None
) -> Rebuild:
    """Not nested: a closure that calls itself is a cycle, which would keep every array alive."""
    if isinstance(node, ServerStore):
        node = PortableStore(node)
    if isinstance(node, Record) and hasattr(node.residual, "shape"):
        residual: Any = StoreResidual(node.residual, job)
        node = node._replace(residual=residual)
    if isinstance(node, Portable):
        portable = _visit(node.to_portable(), name, leaves, others, job)
        return lambda values: node.from_portable(portable(values))
    children, structure = jax.tree_util.tree_flatten_with_path(
        node,
        is_leaf=lambda child: isinstance(child, _OWN_KINDS) and child is not node,
    )
    if len(children) != 1 or children[0][0]:
        parts = [
            _visit(child, name + jax.tree_util.keystr(keys), leaves, others, job)
            for keys, child in children
        ]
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
