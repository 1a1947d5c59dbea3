"""Writing parameters and vocabularies to a file, a few rows at a time."""

import collections
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkv.core import (
    PathLike,
    PyTree,
    Shaped,
    by_name,
    check_choice,
    holds,
    is_key,
    is_url,
    labels_of,
    plain_data,
)
from jaxkv.core.tracing import is_traced
from jaxkv.distributed import ProcessGroup
from jaxkv.distributed.streams import Portable, to_host
from jaxkv.io.checkpoint import group_of, refuse_hidden_arrays, refuse_static_arrays
from jaxkv.keys import Vocabularies, Vocabulary, check_labels, record_of
from jaxkv.optim.catch_up import current
from jaxkv.sparse import refuse_masked

from . import _quantize, _safetensors, _structure
from ._arrays import chunks_of, is_array, type_of
from ._keys import sorted_keys
from ._tables import tables_to_quantize

FILE_NAME = "model.safetensors"


class Model(NamedTuple):
    """What is exported. `params` may hold `ArrayStream`s.

    Attributes:
        sparse: The parameters that are known to be looked up.
        keyed: Those that are known to be looked up with a vocabulary's rows.
    """

    params: PyTree
    vocabularies: Vocabularies | None
    model_state: PyTree
    sparse: Collection[str] = ()
    keyed: Collection[str] = ()


def export(
    path: PathLike,
    params: PyTree,
    quantize: str | None = None,
    *,
    tables: PyTree = None,
    vocabularies: Mapping[Any, Vocabulary] | None = None,
    opt_state: PyTree = None,
    model_state: PyTree = None,
) -> None:
    """Writes a model to one safetensors file, for `load`. For a trainer, use `Trainer.export`.

    A file already at `path` is replaced atomically, and keeps its permissions. Workers that hold
    an array together all make this call, and rank 0 writes.

    Args:
        path: The file. If it is a directory, the file is `model.safetensors` in it.
        params: Any pytree of arrays.
        quantize: How tables are stored: None for their own bits, `"float16"`, or `"int8"` or
            `"int4"` with a scale and an offset for each row. All other arrays keep their bits, as
            do tables that would get no smaller.
        tables: A pytree prefix of booleans that picks the tables. By default they are the arrays
            that have a vocabulary's rows, and those with more than 8 times as many rows as columns
            and at least 1,000 rows, or 10,000 if other tables are known.
        vocabularies: A `Vocabulary` for each column of raw ids, as a `Trainer` takes them.
        opt_state: Needed with `sparse_mode="catch_up"`, to bring all rows up to date. It is not
            written.
        model_state: Further arrays, such as running statistics, which are never quantized.

    Raises:
        ValueError: A table holds a number that cannot be quantized. Nothing is written.
    """
    if holds(params, Portable):
        raise TypeError(
            "export takes parameters, but got a trainer's state, a store or a vocabulary. Call "
            "`trainer.export(path, state)`, pull the store's values, or pass `vocabularies=`."
        )
    group = group_of((params, vocabularies and [*vocabularies.values()]), restores=False)
    params = params if opt_state is None else current(params, opt_state)
    own = Vocabularies.checked(vocabularies) if vocabularies else None
    export_together(path, group, Model(params, own, model_state), quantize, tables)


def export_together(
    path: PathLike,
    group: ProcessGroup,
    model: Model,
    quantize: str | None,
    tables: PyTree,
) -> None:
    """Writes an export. All workers of `group` call this, and rank 0 writes."""
    params, vocabularies, model_state = model.params, model.vocabularies, model.model_state
    if quantize is not None:
        check_choice("quantize", quantize, _quantize.KINDS)
    file, contents = file_at(path), _Contents()
    members = zip(vocabularies.columns, vocabularies.members, strict=True) if vocabularies else ()
    labels = labels_of("params", params, is_array)
    every = [*labels.values(), *labels_of("model_state", model_state, is_array).values()]
    declared = [x for own in (vocabularies or {}).values() for x in own.tables or ()]
    check_labels("a vocabulary", declared, every)
    keyed = {*model.keyed, *(name for name, label in labels.items() if label in declared)}
    listed = [contents.add_vocabulary(*member) for member in members]
    sizes = [vocabulary["num_rows"] for vocabulary in listed]
    chosen = tables_to_quantize(params, quantize, tables, {*model.sparse, *keyed}, sizes)
    kinds = dict.fromkeys(chosen, quantize)
    description = {
        "params": contents.add_tree("params", params, kinds),
        "model_state": contents.add_tree("model_state", model_state, {}),
        "vocabularies": listed,
        "keyed": sorted(keyed),
    }
    chunks = ((encode, chunk) for read, encode in contents.streams for chunk in read())

    def write() -> None:
        try:
            if group.rank == 0:
                parts = (part for encode, chunk in chunks for part in encode(chunk))
                _safetensors.write(file, contents.tensors, description, parts)
        except OSError as error:
            reason = f"Could not export to {file}: {error.strerror}. No earlier export was lost."
            raise OSError(error.errno, reason) from error
        finally:
            if group.size > 1:  # Every worker's rows are needed, and are given, to the end.
                collections.deque(chunks, maxlen=0)

    signature = {name: f"{x.dtype}{list(x.shape)}" for name, x in contents.tensors.items()}
    group.rendezvous("export", signature)
    group.together("export", write)


def file_at(path: PathLike) -> Path:
    """The file that a user's path stands for."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The first argument is the export's path, not {type(path).__name__}.")
    if not os.fspath(path) or is_url(os.fspath(path)):
        raise ValueError(f"An export is a local file, but its path is {path!r}. Name a file.")
    local = Path(path).expanduser().resolve()
    return local / FILE_NAME if local.is_dir() or os.fspath(path).endswith("/") else local


class _Contents:
    """The tensors of a file, and for each array how to read it and to encode what is read."""

    def __init__(self) -> None:
        self.tensors: dict[str, Any] = {}
        self.streams: list[tuple[Callable[[], Iterator[Any]], Callable[[Any], Any]]] = []

    def add_tree(self, root: str, tree: PyTree, kinds: Mapping[str, str | None]) -> dict[str, Any]:
        """Adds the arrays of a tree, and returns the tree's description for the header."""
        refuse_static_arrays(jax.tree.structure(tree, is_array), root)
        arrays, numbers = {}, {}
        labels = labels_of(root, tree, is_array)
        for name, leaf in by_name(tree, is_array).items():
            if is_array(leaf):
                arrays[name] = self._add_array(root + name, labels[name], leaf, kinds.get(name))
            elif type(leaf) in (bool, int, float):
                numbers[name] = leaf
            else:
                refuse_hidden_arrays(leaf, root + name)
        structure = _structure.described(tree, is_array)
        return {"structure": structure, "arrays": arrays, "numbers": numbers}

    def add_vocabulary(self, columns: tuple[str, ...], vocabulary: Vocabulary) -> dict[str, Any]:
        size = int(to_host(vocabulary.size))
        types = {"keys": np.uint64, "rows": np.int32}
        names = [
            self._add(f"vocabulary.{columns[0]}:{part}", jax.ShapeDtypeStruct((size,), dtype))
            for part, dtype in types.items()
        ]
        self.streams.append(
            (lambda: sorted_keys(vocabulary, size), lambda x: zip(names, x, strict=True))
        )
        facts = {"record": record_of(vocabulary).described(), "tables": vocabulary.tables}
        return {"columns": list(columns), "num_rows": vocabulary.num_rows, "tensors": names} | facts

    def _add_array(self, name: str, label: str, leaf: Any, kind: str | None) -> dict[str, Any]:
        refuse_masked(leaf, name)
        if isinstance(leaf, jax.ShapeDtypeStruct) or is_traced(leaf):
            raise TypeError(f"{name} has no values to export. Pass arrays, outside `jit`.")
        impl = (
            str(jax.random.key_impl(leaf)) if isinstance(leaf, jax.Array) and is_key(leaf) else None
        )
        leaf = plain_data(leaf) if impl else leaf
        shape, dtype = type_of(leaf)
        if (stored := _safetensors.dtype_name(dtype)) is None:
            raise TypeError(f"{name} has dtype {dtype}, which safetensors lacks. Cast it.")
        types = _quantize.stored_types(kind, shape, dtype)
        names = list(map(self._add, (label, f"{label}:scale_offset"), types))
        encode = lambda x: zip(names, _quantize.encoded(kind, x, name), strict=True)  # noqa: E731
        self.streams.append((lambda: chunks_of(leaf), encode))
        return {"shape": shape, "dtype": stored, "quantize": kind, "key": impl, "tensors": names}

    def _add(self, name: str, like: Shaped) -> str:
        while name in (*self.tensors, "__metadata__", _safetensors.CHECKSUMS):
            name += "'"
        self.tensors[name] = like
        return name
