"""Writing a model to a file: whole, or as the rows and keys that differ from an earlier one's."""

import itertools
import json
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash

from jaxkv.core import Shaped, as_bytes
from jaxkv.core.files import make_folders
from jaxkv.io.model_file import is_reserved, write_file
from jaxkv.io.serving import Snapshot

from ._arrays import differing
from ._keys import KeysByRow, changed_keys, sorted_keys
from ._sources import ArraySource, Sources

Reads = Iterable[tuple[ArraySource, range, Any]]
"""What each of the sources' `read` yields, one array after another."""

Parts = Iterator[tuple[str, np.ndarray]]

_ARRAY_TENSORS = "", ":scale_offset"


def write_whole(path: Path, sources: Sources, reads: Reads) -> None:
    contents = _Contents(sources)
    names = {
        x: contents.add_array(x, zip(_ARRAY_TENSORS, x.layout.tensor_types(), strict=False))
        for x in sources.arrays
    }
    vocabularies = []
    for number, listed in enumerate(sources.description["vocabularies"]):
        like = jax.ShapeDtypeStruct((listed["size"],), np.uint64)
        own = contents.add_vocabulary(number, keys=like, rows=like.update(dtype=np.int32))
        vocabularies.append((own, listed["size"]))

    def parts() -> Parts:
        for source, _, values in contents.encoded(reads):
            yield from zip(names[source], values, strict=True)
        for (own, size), by_row in zip(vocabularies, sources.keys, strict=True):
            for _ in contents.hashed(by_row):
                pass
            for chunk in sorted_keys(by_row, size):
                yield from zip(own, chunk, strict=True)

    write_file(path, contents.tensors, contents.description, parts())


def write_delta(
    path: Path, sources: Sources, reads: Reads, base: Snapshot, base_name: str | None
) -> None:
    """Compares the stored bits of every row, so it is exact whatever has moved one.

    The changed rows wait in a temporary file, since a header with their number comes first.
    """
    contents = _Contents(sources)
    changed: dict[ArraySource, list[np.ndarray]] = {x: [np.zeros(0, int)] for x in sources.arrays}
    waiting: list[tuple[ArraySource, int, int]] = []
    base.file.verify()
    make_folders(path.parent)
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        for source, rows, parts in contents.encoded(reads):
            old = base.trees[source.root][source.name].parts(rows)
            own = _union(map(differing, parts, old))
            changed[source].append(own + rows.start)
            for number, part in enumerate(parts):
                waiting.append((source, number, spool.write(as_bytes(part[own]).data)))
        small, names = {}, {}
        for source, chunks in changed.items():
            gaps = np.diff(np.concatenate(chunks), prepend=0)
            gaps = gaps.astype(np.min_scalar_type(gaps.max(initial=0)))
            types = zip(_ARRAY_TENSORS, source.layout.row_types(len(gaps)), strict=False)
            of_gaps, *names[source] = contents.add_array(source, [(":gaps", gaps), *types])
            small[of_gaps] = gaps
        for number, pair in enumerate(zip(base.vocabularies, sources.keys, strict=True)):
            found = changed_keys(pair[0].keys_by_row(), contents.hashed(pair[1]))
            small |= zip(contents.add_vocabulary(number, **found), found.values(), strict=True)
        spool.seek(0)
        spooled = (
            (
                name := names[x][number],
                np.frombuffer(spool.read(size), contents.tensors[name].dtype),
            )
            for x, number, size in waiting
        )
        delta = {"follows": base.id, "base": base_name, "token": secrets.token_hex(8)}
        description = contents.description() | {"origin": base.origin, "delta": delta}
        parts = itertools.chain(small.items(), spooled)  # type: ignore[assignment]
        write_file(path, contents.tensors, lambda: description, parts)  # type: ignore[arg-type]


def _union(numbers: Iterable[np.ndarray]) -> np.ndarray:
    first, *others = numbers
    return np.union1d(first, *others) if others else first


class _Contents:
    """A file's tensors and its description, and the digest of the model that it stands for."""

    def __init__(self, sources: Sources) -> None:
        self.tensors: dict[str, Shaped] = {}
        self._description = json.loads(text := json.dumps(sources.description))
        self._digests: dict[Any, Any] = {None: xxhash.xxh3_128(text.encode())}

    def description(self) -> dict[str, Any]:
        """Its `id` is right once all rows and keys have passed, and has the same length before."""
        digest = xxhash.xxh3_128(b"".join(x.digest() for x in self._digests.values()))
        return {"id": digest.hexdigest()} | self._description

    def add_array(self, source: ArraySource, types: Iterable[tuple[str, Shaped]]) -> list[str]:
        described = self._description[source.root]["arrays"][source.name]
        described["label"] = source.label
        described["tensors"] = [self._add(source.label + end, like) for end, like in types]
        return described["tensors"]

    def add_vocabulary(self, number: int, **types: Shaped) -> list[str]:
        described = self._description["vocabularies"][number]
        start = f"vocabulary.{described['columns'][0]}"
        described["tensors"] = [self._add(f"{start}:{end}", like) for end, like in types.items()]
        return described["tensors"]

    def encoded(self, reads: Reads) -> Iterator[tuple[ArraySource, range, list[np.ndarray]]]:
        for source, rows, values in reads:
            parts = source.encode(values)
            for number, part in enumerate(parts):
                self._digests.setdefault((source, number), xxhash.xxh3_128()).update(as_bytes(part))
            yield source, rows, parts

    def hashed(self, by_row: KeysByRow) -> Iterator[np.ndarray]:
        self._digests[by_row] = digest = xxhash.xxh3_128()
        for keys in by_row():
            digest.update(as_bytes(keys).data)
            yield keys

    def _add(self, name: str, like: Shaped) -> str:
        while name in self.tensors or is_reserved(name):
            name = name + "'" if name in self.tensors else "'" + name
        self.tensors[name] = like
        return name
