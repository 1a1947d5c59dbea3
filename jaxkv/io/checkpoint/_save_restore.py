"""Saving and restoring pytrees."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from jaxkv.core import PathLike, PyTree
from jaxkv.core.files import LeftoversDeletedError
from jaxkv.distributed import placed_like
from jaxkv.distributed.streams import SavedLeaf, to_host
from jaxkv.io import storage
from jaxkv.optim.state import relisted, with_new_rows_up_to_date

from . import _growth as growing
from ._growth import Grow
from ._leaves import is_number, restored
from ._migrations import added_since
from ._stacks import by_row, saved_by_field
from ._template import check_template, refuse_lagging_weights, refuse_tables_without_keys
from ._trees import group_of, leaves_to_save, named_leaves
from ._writing import write

Tree = TypeVar("Tree")
Notes = Mapping[str, Any]
"""JSON values that a checkpoint's index holds beside its arrays."""


def save(path: PathLike, tree: PyTree) -> None:
    """Saves the arrays and numbers of a pytree, such as a trainer's state or a store.

    A checkpoint already at `path` is replaced atomically: if the process dies or the disk fills
    up, `path` holds the old checkpoint or the new one, whole. If saves overlap, on any hosts, it
    holds one of them. On a disk it keeps its permissions. Other leaves, such as functions and
    strings, are not saved, and so must hold no arrays. Needs the extra `checkpoint`.

    What `"dist_sync"` workers hold, they save and restore together, at one path or URL.
    What servers hold, any worker can save, and all restore together.

    Args:
        path: A directory, or a URL `s3://bucket/path` or `gs://bucket/path`, that is missing, is
            empty or holds a checkpoint.
        tree: Any pytree. It stays valid, and may be donated as soon as this returns.

    Raises:
        FileExistsError: Something other than a checkpoint is at `path`.
        OSError: Writing failed, for example on a full disk or for want of credentials.
        TypeError: A leaf holds data that cannot be saved.
        ValueError: The checkpoint there has a newer format, or `path` cannot be used.
    """
    save_noted(path, tree, dict)


def save_noted(path: PathLike | storage.Location, tree: PyTree, notes: Callable[[], Notes]) -> None:
    """`save`, with notes in the index. `notes` is called once the arrays have been read."""
    path, group = storage.locate(path), group_of(tree, restores=False)
    try:
        write(path, leaves_to_save(tree), group, notes)
    except LeftoversDeletedError:
        if group.size > 1:  # The other workers have failed with this one.
            raise
        write(path, leaves_to_save(tree), group, notes)  # Servers take a new snapshot.


def restore(path: PathLike, like: Tree, *, grow: Grow = False, partial: bool = False) -> Tree:
    """Returns the pytree saved at `path`, laid out like a template.

    Args:
        path: The directory or URL given to `save`.
        like: A pytree with the saved names, shapes and dtypes; `jax.ShapeDtypeStruct`s may stand
            for arrays. It supplies the structure, each array's sharding and the leaves that are
            not saved. It stays valid, and no restored array shares memory with it or another.
            What servers hold is restored in place, so such a template has the saved values too.
        grow: Lets an array of the template have more rows than the saved one.
            `"append"` is for a table whose ids are its row numbers: the new rows come from the
            template.
            `"repeat"` is for a hashed table: the template has a whole multiple of the `n` saved
            rows, and row `r` gets saved row `r % n`, so every id keeps its weights and their
            optimizer state.
            `True` is for a vocabulary's tables, and is refused for any other.
            For a model with several kinds, name each table that grows by a key, field or index on
            its path, as in `{"words": "repeat", "items": "append"}`. That covers its optimizer
            state too.
        partial: Lets the template leave out some of what was saved, which is then not read. Of a
            trainer's state, `like={"params": params}` gives the weights alone. A table of a
            vocabulary is refused unless the template has `"vocabularies"` too.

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
        ...     restore(path, like={"table": np.array([0, 0, 9]), "step": 0}, grow="append")
        ...     restore(path, like={"table": np.zeros(4, int), "step": 0}, grow="repeat")
        {'step': 7, 'table': array([1, 2, 9])}
        {'step': 7, 'table': array([1, 2, 1, 2])}
    """
    grow = growing.checked(grow)
    read: Any = functools.partial(
        restore_noted, path, see=lambda _: None, grow=grow, partial=partial
    )
    given = like.get("vocabularies") if partial and isinstance(like, dict) else None
    if type(given) is not dict:
        return read(like)
    # A trainer takes a vocabulary under a tuple of columns, and saves it under the first.
    names = {key: key[0] if isinstance(key, tuple) else key for key in given}
    tree = read(like | {"vocabularies": {names[key]: x for key, x in given.items()}})  # type: ignore[operator]
    return tree | {"vocabularies": {key: tree["vocabularies"][x] for key, x in names.items()}}


def restore_noted(
    path: PathLike | storage.Location,
    like: PyTree,
    see: Callable[[Notes], None],
    grow: Grow = False,
    partial: bool = False,
) -> PyTree:
    """`restore`, which calls `see` with the notes after checking the template, before reading."""
    read = functools.partial(_restore, storage.locate(path), see, grow, partial)
    tree = with_new_rows_up_to_date(read, like) if _may_append(grow) else read(like)
    return relisted(tree, to_host, placed_like)


def _may_append(grow: Grow) -> bool:
    return grow not in (False, "repeat")


def _restore(
    path: storage.Location, see: Callable[[Notes], None], grow: Grow, partial: bool, like: PyTree
) -> PyTree:
    def read(reader: storage.CheckpointReader) -> Callable[[], PyTree]:
        tree, rebuild = named_leaves(like, reader.index.arrays, _may_append(grow))
        leaves = tree.saved
        by_field = saved_by_field(reader.index.arrays, leaves)
        entries = {**reader.index.arrays, **by_field}
        growths = growing.plan(entries, tree, grow)
        values = added_since(entries, tree)
        if partial:
            values |= _unsaved_settings(entries, leaves)
        needed = {name: leaf for name, leaf in leaves.items() if name not in values}
        check_template(path, entries, needed, growths, tree.others if partial else None)
        refuse_lagging_weights(path, reader, leaves)
        refuse_tables_without_keys(path, reader, leaves)
        see(reader.index.notes)
        for name in filter(leaves.__contains__, entries):
            saved = reader.stream(name)
            saved = by_row(saved, by_field[name]) if name in by_field else saved
            saved = growths[name].applied(saved) if name in growths else saved
            values[name] = restored(leaves[name], entries[name], saved)
        for name in leaves.keys() - values.keys():
            values[name] = leaves[name].missing(reader.index.data)
        return functools.partial(rebuild, values)

    # Rebuilding commits what servers have staged, so it waits until all have read without fault.
    return storage.read_together(path, group_of(like, restores=True), read)()


def _unsaved_settings(saved: Collection[str], leaves: Mapping[str, SavedLeaf]) -> dict[str, Any]:
    """The template's Python numbers among the parameters, such as Equinox's rate of dropout.

    A trainer does not save those, so they are restored from the template.
    """
    unsaved = (name for name in leaves if name not in saved and name.startswith("['params']"))
    return {name: leaves[name].value for name in unsaved if is_number(leaves[name])}  # type: ignore[attr-defined]


def checked_location(path: PathLike) -> storage.Location:
    """Raises now if `save` would refuse `path`, and not after hours of training."""
    location = storage.locate(path)
    location.check_replaceable()
    return location
