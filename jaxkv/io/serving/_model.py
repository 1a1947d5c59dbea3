"""A loaded model: scoring with it, searching it, and giving it deltas."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxkv import retrieval
from jaxkv.batches import Keys, named_error
from jaxkv.core import PathLike, PyTree
from jaxkv.core.tracing import is_tracing
from jaxkv.io.model_file import MappedFile, filler, opened, place_of, places_of
from jaxkv.kernels.core import called_to_explain
from jaxkv.keys import Record, column_keys, key_numbers

from ._keys import StoredVocabulary
from ._scoring import Scorer
from ._snapshot import Snapshot


def load(
    path: PathLike | Sequence[PathLike], like: PyTree = None, *, model_state_like: PyTree = None
) -> "ExportedModel":
    """Maps a file that `export` wrote. It runs no code from the file, and reads no table.

    Args:
        path: What `export` was given, or a list of an export and its deltas. A URL is first
            fetched to a local cache.
        like: The parameters' tree, if that has other nodes than dicts, lists and tuples. Its arrays
            may be `jax.ShapeDtypeStruct`s.
        model_state_like: The same for the model state.

    Raises:
        FileNotFoundError: There is no export at `path`.
        ValueError: The file is cut short or damaged, or `like` does not match it. In a file of more
            than 8 MB, damage to a row is found when that row is first read, or by `verify`.

    Examples:
        >>> import tempfile, jaxkv
        >>> with tempfile.TemporaryDirectory() as path:
        ...     jaxkv.export(path, {"table": np.arange(4.0)})
        ...     load(path).apply(lambda params, ids: params["table"][ids], np.array([3, 1]))
        Array([3., 1.], dtype=float32)
    """
    first, *deltas = places_of(path, "The first argument") or [place_of("")]
    snapshot = Snapshot(opened(first)).updated(map(opened, deltas))
    return ExportedModel(snapshot, like, model_state_like)


class ExportedModel:
    """What `load` returns. It never changes, and threads may share it.

    Attributes:
        vocabularies: By any of its columns, each vocabulary, with `find(ids)` and `items()`.
        quantized: How each quantized table is stored, by its `jax.tree_util.keystr`.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        like: PyTree,
        model_state_like: PyTree,
        earlier: Scorer | None = None,
    ) -> None:
        self._snapshot, self._likes = snapshot, (like, model_state_like)
        self._fill = filler(snapshot.description["params"], "params", like, snapshot.file.name)
        self._scorer = Scorer(snapshot, self._fill, earlier)
        note, stored = (
            functools.partial(self._scorer.parts_read.note, snapshot),
            self._scorer.vocabularies,
        )
        pairs = zip(stored.members, stored.records, strict=True)
        members = [ExportedVocabulary(*pair, snapshot.file, note) for pair in pairs]
        self.vocabularies: Mapping[Any, Any] = stored.holding(members)
        self.quantized, self._note = snapshot.kinds(), note

    @property
    def model_state(self) -> PyTree:
        """What the trainer's state had under this name, as NumPy arrays."""
        self._note("model_state")
        return self._model_state

    @functools.cached_property
    def _model_state(self) -> PyTree:
        own, root = self._snapshot, "model_state"
        return filler(own.description[root], root, self._likes[1], own.file.name)(self._read(root))

    @called_to_explain
    def apply(self, fn: Callable[[PyTree, PyTree], PyTree], batch: PyTree) -> PyTree:
        """Returns `fn(params, batch)`, compiled, reading only the rows that it looks up.

        The batch is as for `Trainer.apply`, raw ids included.
        It is compiled for each `fn` and each shape of batch. A table that `fn` reads whole is put
        on the device once, with a warning.
        """
        if not callable(fn) or is_tracing():
            raise TypeError(
                "Call `apply(fn, batch)` with a function of (params, batch), and outside `jit`. It "
                "compiles that function itself."
            )
        return self._scorer.apply(fn, batch)

    def updated(self, deltas: PathLike | Sequence[PathLike]) -> "ExportedModel":
        """A new model that has taken a delta, or several in turn. This one goes on serving.

        The deltas are verified and read into memory, so their files are not needed afterwards.

        Args:
            deltas: What `export(since=)` wrote, or a list of those. The list may start with the
                export that this model was loaded from, and then has all its deltas.

        Raises:
            ValueError: A delta is damaged, repeated, out of order or for another model.
        """
        own, files = self._snapshot, map(opened, places_of(deltas, "A delta"))
        head = [*itertools.islice(files, 1)]
        if isinstance(deltas, list | tuple) and head and not head[0].is_delta:
            if (first := Snapshot(head[0])).id not in own.ids:
                raise ValueError(
                    f"{first.places[0]} is an export of another model than {own.places[0]}. Pass "
                    "that list to `jaxkv.load`."
                )
            return ExportedModel(first.updated(files), *self._likes)
        return ExportedModel(own.updated(itertools.chain(head, files)), *self._likes, self._scorer)

    def top_k(
        self, queries: Any, table: str, k: int = 10, candidates: Any = None, exclude: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each query, the ids whose rows have the greatest dot products with it, best first.

        The search is exact. It reads the table a block at a time, as it is stored. Of equal scores,
        the one that comes first in the table, or in `candidates`, wins.

        Args:
            queries: An array of the shape `(n, width)`.
            table: The table's name, as in `"items"` or `"tower.embed.weight"`.
            k: How many ids to give for each query.
            candidates: A vector of the ids to choose among; all by default. Unknown ones are left
                out. A vocabulary of text needs this, since a key does not give its text back.
            exclude: For each query, a list of ids not to give.

        Returns:
            The ids and their float32 scores, both NumPy arrays of the shape `(n, k)`. The ids are
            raw ones if the table has a vocabulary, and otherwise row numbers. Where fewer than `k`
            are left, the rest have the score `-inf` and the id -1, or None among texts.

        Examples:
            >>> import tempfile, jaxkv
            >>> with tempfile.TemporaryDirectory() as path:
            ...     jaxkv.export(path, {"items": np.array([[1.0, 0], [0, 1], [1, 1]])})
            ...     load(path).top_k([[2.0, 1.0]], "items", k=2, exclude=[[0]])
            (array([[2, 1]]), array([[3., 1.]], dtype=float32))
        """
        own, vocabularies = self._snapshot, self._scorer.vocabularies
        arrays = {array.label: (name, array) for name, array in own.trees["params"].items()}
        name, array = arrays[retrieval.checked_name(table, arrays)]
        guard = own.file.unchanged_during
        rows = retrieval.Rows(table, array.type, array.table_parts, array.decode, guard)
        is_keyed, ids = name in own.description["keyed"], None
        if (number := retrieval.owner_of(rows, vocabularies, is_keyed, own.is_traced)) is not None:
            owner, record = own.vocabularies[number], vocabularies.records[number]
            ids = retrieval.Ids(record, owner.size, owner.rows_of, owner.entries)
        own.file.look_for_changes()  # Looking ids up in a file that was cut would crash.
        return retrieval.top_k(rows, ids, queries, k, candidates, exclude)

    def params(self) -> PyTree:
        """All parameters, as NumPy arrays of the types that they were exported from."""
        self._note("params")
        return self._fill(self._read("params"))

    def verify(self) -> None:
        """Reads the whole file, and raises `ValueError` if any of it is damaged."""
        self._snapshot.file.look_for_changes()
        self._snapshot.file.verify()

    def _read(self, root: str) -> dict[str, Any]:
        self._snapshot.file.look_for_changes()
        return {name: array.whole() for name, array in self._snapshot.trees[root].items()}


class ExportedVocabulary:
    """A loaded model's vocabulary. It finds the rows of its keys, and admits no new ones.

    Attributes:
        num_rows: The rows of its tables.
        tables: As the `Vocabulary` was given them.
    """

    def __init__(
        self,
        stored: StoredVocabulary,
        record: Record,
        file: MappedFile,
        note: Callable[[str], None],
    ) -> None:
        self._stored, self._record, self._file, self._note = stored, record, file, note
        self.num_rows, self.tables = stored.num_rows, stored.tables

    def find(self, ids: Any) -> np.ndarray:
        """The int32 row of each raw id or key, or -1."""
        try:
            keys = column_keys(ids, self._record)
        except (TypeError, ValueError) as error:
            raise named_error(error, "In the ids to find") from None
        return self._read().rows_of(key_numbers(keys.array))

    def items(self) -> tuple[Keys, np.ndarray]:
        """As `Vocabulary.items`."""
        keys = self._read().keys_by_row().view(np.uint32).reshape(-1, 2)
        return Keys(keys, self._record.kinds), np.arange(len(keys), dtype=np.int32)

    def _read(self) -> StoredVocabulary:
        self._note("vocabularies")
        self._file.look_for_changes()
        return self._stored


def snapshot_of(model: ExportedModel) -> Snapshot:
    return model._snapshot
