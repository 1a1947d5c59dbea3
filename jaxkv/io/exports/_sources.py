"""What is to be exported, from live arrays or from a loaded model, in one form for the writers."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkv.core import PyTree, by_name, is_key, labels_of, plain_data
from jaxkv.core.tracing import is_traced
from jaxkv.io.checkpoint import refuse_hidden_arrays, refuse_static_arrays
from jaxkv.io.model_file import ROOTS, Layout, dtype_name, encoded, is_array, structure_of
from jaxkv.io.serving import Snapshot, StoredArray
from jaxkv.keys import (
    Vocabularies,
    Vocabulary,
    check_labels,
    key_numbers,
    keys_of,
    record_of,
    size_on_host,
)
from jaxkv.sparse import refuse_masked

from ._arrays import Chunk, pieces_of, stored_chunks, type_of
from ._keys import KeysByRow
from ._unused_rows import trimmed, zeroed


class Model(NamedTuple):
    """What is exported. `params` may hold `ArrayStream`s.

    Attributes:
        sparse: The parameters that are known to be looked up.
        keyed: Those that are known to be looked up with a vocabulary's rows.
        is_trainers: Whether it comes from a trainer, and not from a loop of the user's own.
    """

    params: PyTree
    vocabularies: Vocabularies | None
    model_state: PyTree
    sparse: Collection[str] = ()
    keyed: Collection[str] = ()
    is_trainers: bool = False

    def keyed_names(self) -> set[str]:
        """`keyed`, with the parameters that the vocabularies declare."""
        labels = labels_of("params", self.params, is_array)
        every = [*labels.values(), *labels_of("model_state", self.model_state, is_array).values()]
        declared = [x for own in (self.vocabularies or {}).values() for x in own.tables or ()]
        check_labels("a vocabulary", declared, every)
        return {*self.keyed, *(name for name, label in labels.items() if label in declared)}


@dataclasses.dataclass(frozen=True, eq=False)
class ArraySource:
    """One array to write.

    Attributes:
        read: Yields its stored rows. Workers that hold it together must all run this to its end.
        encode: Turns what is read into those rows of each tensor.
    """

    root: str
    name: str
    label: str
    layout: Layout
    read: Callable[[], Iterable[tuple[range, Any]]]
    encode: Callable[[Any], list[np.ndarray]]


class Sources(NamedTuple):
    """A whole model to write.

    Attributes:
        description: As in a file, without the names of tensors.
        keys: For each vocabulary.
    """

    description: dict[str, Any]
    arrays: list[ArraySource]
    keys: list[KeysByRow]


def live_layouts(model: Model, kinds: Mapping[str, str | None]) -> dict[str, dict[str, Layout]]:
    """By root and name, each array with all its rows. It refuses what cannot be exported."""
    layouts: dict[str, dict[str, Layout]] = {root: {} for root in ROOTS}
    for root in ROOTS:
        refuse_static_arrays(jax.tree.structure(tree := getattr(model, root), is_array), root)
        for name, leaf in by_name(tree, is_array).items():
            if is_array(leaf):
                kind = kinds.get(name) if root == "params" else None
                layouts[root][name] = _layout_of(leaf, root + name, kind)
            elif not _is_number(leaf):
                refuse_hidden_arrays(leaf, root + name)
    return layouts


def live_sources(
    model: Model, layouts: Mapping[str, Mapping[str, Layout]], keyed: Collection[str]
) -> Sources:
    """Reads the rows that no id owns, so all workers call this together."""
    own = model.vocabularies or Vocabularies([], [])
    listed = list(map(_described, own.columns, own.members))
    description: dict[str, Any] = {"vocabularies": listed, "keyed": sorted(keyed)}
    description["is_traced"] = model.is_trainers and bool(model.keyed)
    arrays: list[ArraySource] = []
    for root in ROOTS:
        tree = getattr(model, root)
        leaves, labels = by_name(tree, is_array), labels_of(root, tree, is_array)
        found = [
            _live_source(model, root, name, labels[name], layout, leaves[name])
            for name, layout in layouts[root].items()
        ]
        description[root] = {
            "structure": structure_of(tree),
            "arrays": {source.name: source.layout.described() for source in found},
            "numbers": {name: leaf for name, leaf in leaves.items() if _is_number(leaf)},
        }
        arrays += found
    return Sources(description, arrays, [functools.partial(_keys_by_row, x) for x in own.members])


def loaded_sources(snapshot: Snapshot) -> Sources:
    """A loaded model's rows, in the bits that it has. The result keeps the model's `id`."""

    def read(array: StoredArray) -> Iterator[tuple[range, Any]]:
        for rows, _ in pieces_of(array.layout):
            yield from ((run, array.parts(run)) for run in array.layout.stored_among(rows))

    description = {"id": snapshot.id, "origin": snapshot.origin, "is_traced": snapshot.is_traced}
    description["keyed"] = snapshot.description["keyed"]
    description["vocabularies"] = [vocabulary.described for vocabulary in snapshot.vocabularies]
    arrays = []
    for root, tree in snapshot.trees.items():
        layouts = {name: array.layout.described() for name, array in tree.items()}
        description[root] = snapshot.description[root] | {"arrays": layouts}
        for name, x in tree.items():
            arrays.append(
                ArraySource(root, name, x.label, x.layout, functools.partial(read, x), list)
            )
    keys: Any = [lambda x=x: [x.keys_by_row()] for x in snapshot.vocabularies]
    return Sources(description, arrays, keys)


def _is_number(leaf: object) -> bool:
    return type(leaf) in (bool, int, float)


def _layout_of(leaf: Any, name: str, kind: str | None) -> Layout:
    refuse_masked(leaf, name)
    if isinstance(leaf, jax.ShapeDtypeStruct) or is_traced(leaf):
        raise TypeError(f"{name} has no values to export. Pass arrays, outside `jit`.")
    impl = str(jax.random.key_impl(leaf)) if isinstance(leaf, jax.Array) and is_key(leaf) else None
    shape, dtype = type_of(plain_data(leaf) if impl else leaf)
    if dtype_name(dtype) is None:
        raise TypeError(f"{name} has dtype {dtype}, which safetensors lacks. Cast it.")
    return Layout(shape, dtype, kind, impl)


def _described(columns: tuple[str, ...], vocabulary: Vocabulary) -> dict[str, Any]:
    sizes = {"num_rows": vocabulary.num_rows, "size": size_on_host(vocabulary)}
    facts = {"record": record_of(vocabulary).described(), "tables": vocabulary.tables}
    return {"columns": list(columns), **sizes, **facts}


def _keys_by_row(vocabulary: Vocabulary) -> Iterator[np.ndarray]:
    return map(key_numbers, keys_of(vocabulary))


def _live_source(
    model: Model, root: str, name: str, label: str, layout: Layout, leaf: Any
) -> ArraySource:
    leaf, own = plain_data(leaf) if layout.key else leaf, model.vocabularies
    owners = [own.members[number] for number in own.owners_of(label)] if own else []
    layout, is_zeroed = trimmed(leaf, layout, owners, root == "params" and not model.is_trainers)

    def read() -> Iterator[Chunk]:
        chunks = stored_chunks(leaf, layout)
        return zeroed(chunks, layout) if is_zeroed else chunks

    encode = functools.partial(encoded, layout.kind, name=root + name)
    return ArraySource(root, name, label, layout, read, encode)
