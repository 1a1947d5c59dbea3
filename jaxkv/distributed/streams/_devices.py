"""Reading and filling an array that lies on devices, one piece at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import make_single_device_sharding
from numpy.typing import ArrayLike

from jaxkv.core import PyTree, Shape
from jaxkv.core.tracing import ProgramCache
from jaxkv.distributed import all_to_all, chunk_bytes, copy_to, joined, meshes, placing_like

from . import _boxes as boxes
from ._boxes import Box
from ._stream import ArrayStream, HostStream

_programs: ProgramCache[Callable[[], jax.Array]] = ProgramCache()


def stream_of(array: jax.Array | np.ndarray | np.generic | ArrayStream) -> ArrayStream:
    """Returns an array of any kind as a stream."""
    if isinstance(array, ArrayStream):
        return array
    if isinstance(array, jax.Array) and array.ndim:
        return DeviceStream(array)
    return HostStream(to_host(array))


def to_host(array: ArrayLike) -> np.ndarray:
    """Returns an array's values on the host. If it is split over workers, all must call this."""
    if not isinstance(array, jax.Array):
        return np.asarray(array)
    if array.is_fully_replicated:
        return np.asarray(array.addressable_data(0))
    # np.asarray would keep its copy alive for as long as the array lives.
    return DeviceStream(array).to_host()


class Buffer:
    """What one device stores, indexed by boxes. A large one never comes to the host whole."""

    def __init__(self, array: Any) -> None:
        self.array = array

    @meshes.outside_explicit_mesh()
    def __getitem__(self, box: Box) -> np.ndarray:
        """Returns a copy: a view of a CPU device's memory would keep a step from reusing that."""
        array = self.array
        if isinstance(array, np.ndarray) or not _is_sliced(array.nbytes, array.sharding):
            return np.array(np.asarray(array)[boxes.index_of(box)])
        return np.asarray(_slice(array, self._beside(_corner(box)), boxes.shape_of(box)))

    @meshes.outside_explicit_mesh()
    def __setitem__(self, box: Box, values: np.ndarray) -> None:
        if isinstance(self.array, np.ndarray):
            self.array[boxes.index_of(box)] = values
        else:
            given = self._beside((values, _corner(box)))
            self.array = _update(self.array, *given).block_until_ready()

    def _beside(self, tree: PyTree) -> Any:
        return jax.device_put(tree, self.array.sharding if self.array.committed else None)


class Holding(NamedTuple):
    """The elements that a device has, and the row of its buffer at which they start."""

    device: Any
    box: Box
    start: int = 0


class DeviceStream(ArrayStream):
    """An array on the devices of one or more workers, who must all make the same calls.

    To describe an array that is stored in another form than it is read in, a subclass overrides
    `holdings`, `get` and `put`.

    Attributes:
        stored: The array as JAX has it. To be filled, it may be a `ShapeDtypeStruct`.
        shape: The shape that it is read in.
        keeps_other_rows: Whether `filled` copies the rows that its source lacks, or leaves zeros.
    """

    keeps_other_rows: ClassVar[bool] = True

    def __init__(self, stored: Any, shape: Shape | None = None) -> None:
        self.stored, self.dtype = stored, np.dtype(stored.dtype)
        self.shape = stored.shape if shape is None else shape
        self._sharding = sharding = getattr(stored, "sharding", None)
        is_local = sharding is None or sharding.is_fully_addressable or sharding.is_fully_replicated
        self._group = None if is_local else joined()

    def holdings(self, device: jax.Device | None, stored: Box) -> list[Holding]:
        """Says which elements of the array are in a device's part of the stored array."""
        return [Holding(device, stored)]

    def get(self, buffer: Buffer, holding: Holding, box: Box) -> np.ndarray:
        """Reads some consecutive elements of a holding. `box` counts from its first element."""
        return buffer[_shifted(box, holding.start)]

    def put(self, buffer: Buffer, holding: Holding, box: Box, values: np.ndarray) -> None:
        """Writes the elements that `get` would read."""
        buffer[_shifted(box, holding.start)] = values

    def read(self, pieces: Sequence[Box]) -> Iterator[np.ndarray]:
        """Every worker asks for the same pieces, and gets them all."""
        workers = self._group.size if self._group else 1
        return (self._gathered([box] * workers) for box in pieces)

    def shares(self, pieces: Sequence[Box], workers: int) -> list[Sequence[Box]]:
        if self._group is None or not pieces or self._is_on_all(pieces[0]):
            return super().shares(pieces, workers)
        holders = [self._rank(self._overlaps(box, self._distinct)[0][0]) for box in pieces]
        pairs = list(zip(pieces, holders, strict=True))
        return [[box for box, holder in pairs if holder == rank] for rank in range(workers)]

    def read_share(self, shares: Sequence[Sequence[Box]], rank: int) -> Iterator[np.ndarray]:
        if self._group is None:
            yield from self.read(shares[rank])
            return
        for wanted in itertools.zip_longest(*shares):
            values = self._gathered(wanted)
            if wanted[rank] is not None:
                yield values

    def filled(self, source: ArrayStream) -> jax.Array:
        """Returns a new stored array. A worker reads only the pieces that it needs, or fewer."""
        buffers, group, pieces = self._new_buffers(), self._group, source.pieces()
        if group and source.is_slow and pieces and self._is_dealt_out(pieces[0]):
            shares = source.shares(pieces, group.size)
            own = source.read(shares[group.rank])
            for offered in itertools.zip_longest(*shares):
                self._deal(buffers, offered, next(own, None))
        else:
            needed = [box for box in pieces if self._overlaps(box, self._own)]
            for box, values in zip(needed, source.read(needed), strict=True):
                self._put_own(buffers, box, values)
        return self._finished(buffers, (source if self.keeps_other_rows else self).shape[0])

    @functools.cached_property
    def _parts(self) -> dict[jax.Device | None, Box]:
        """Each device's part of the stored array. None stands for the host, or for no sharding."""
        shape = self.stored.shape
        if self._sharding is None:
            return {None: boxes.whole(shape)}
        return {
            device: tuple(range(size)[axis] for size, axis in zip(shape, index, strict=True))
            for device, index in self._sharding.devices_indices_map(shape).items()
        }

    @functools.cached_property
    def _all(self) -> list[Holding]:
        return [holding for part in self._parts.items() for holding in self.holdings(*part)]

    @functools.cached_property
    def _own(self) -> list[Holding]:
        return [holding for holding in self._all if _is_here(holding.device)]

    @functools.cached_property
    def _distinct(self) -> list[Holding]:
        """The holdings, with only one of each set of replicas."""
        return list({x.box: x for x in (self._all if self._group else self._own)}.values())

    @functools.cached_property
    def _buffers(self) -> dict[jax.Device | None, Buffer]:
        if isinstance(self.stored, jax.Array):
            return {shard.device: Buffer(shard.data) for shard in self.stored.addressable_shards}
        if isinstance(self.stored, jax.ShapeDtypeStruct):
            raise ValueError("A table is a ShapeDtypeStruct, and has no rows to give.")
        return {None: Buffer(np.asarray(self.stored))}

    def _rank(self, holding: Holding) -> int:
        group = self._group
        return group.connection.processes.index(holding.device.process_index) if group else 0

    def _is_on_all(self, box: Box) -> bool:
        assert self._group is not None
        return len({self._rank(x) for x, *_ in self._overlaps(box, self._all)}) == self._group.size

    def _is_dealt_out(self, box: Box) -> bool:
        """Whether every worker has some of a piece, and no two devices have the same elements."""
        return self._is_on_all(box) and self._distinct == self._all

    def _overlaps(
        self, box: Box | None, among: Iterable[Holding]
    ) -> list[tuple[Holding, Box, Box]]:
        """The holdings that have some of a box, with the place of that in the box and in each."""
        found = ((holding, box and boxes.overlap(box, holding.box)) for holding in among)
        return [(holding, *both) for holding, both in found if both]

    def _gathered(self, wanted: Sequence[Box | None]) -> Any:
        """Returns the piece that this worker wants. `wanted` has each worker's, by rank."""
        group, here = self._group, [x for x in self._distinct if _is_here(x.device)]
        sent = [
            [self.get(self._buffers[x.device], x, own) for x, _, own in self._overlaps(box, here)]
            for box in wanted
        ]
        box = wanted[group.rank if group else 0]
        parts = self._overlaps(box, self._distinct)
        blocks: Any = sent[0]
        if group:
            parts.sort(key=lambda part: self._rank(part[0]))
            blocks = self._unpacked(all_to_all(group, "reading a table", sent), parts)
        if box is None or len(parts) == 1:
            return box and blocks[0]
        values = np.empty(boxes.shape_of(box), self.dtype)
        for (_, place, _), block in zip(parts, blocks, strict=True):
            values[boxes.index_of(place)] = block
        return values

    def _deal(
        self, buffers: dict[jax.Device | None, Buffer], offered: Sequence[Box | None], values: Any
    ) -> None:
        """Sends the piece that this worker has read to its holders, and takes in the others'."""
        group = self._group
        assert group is not None
        sent: list[list[np.ndarray]] = [[] for _ in offered]
        for holding, place, _ in self._overlaps(offered[group.rank], self._all):
            sent[self._rank(holding)].append(values[boxes.index_of(place)])
        parts = [part for box in offered for part in self._overlaps(box, self._own)]
        blocks = self._unpacked(all_to_all(group, "filling a table", sent), parts)
        for (holding, _, own), block in zip(parts, blocks, strict=True):
            self.put(buffers[holding.device], holding, own, block)

    def _unpacked(self, content: np.ndarray, parts: Sequence[Any]) -> list[np.ndarray]:
        shapes = [boxes.shape_of(own) for *_, own in parts]
        blocks = np.split(content.view(self.dtype), np.cumsum([*map(math.prod, shapes)], dtype=int))
        return list(map(np.reshape, blocks, shapes))

    def _put_own(
        self, buffers: dict[jax.Device | None, Buffer], box: Box, values: np.ndarray
    ) -> None:
        for holding, place, own in self._overlaps(box, self._own):
            self.put(buffers[holding.device], holding, own, values[boxes.index_of(place)])

    def _new_buffers(self) -> dict[jax.Device | None, Buffer]:
        def zeros(device: jax.Device | None) -> Any:
            shape = boxes.shape_of(self._parts[device])
            if not _is_sliced(math.prod(shape) * self.dtype.itemsize, self._sharding):
                return np.zeros(shape, self.dtype)
            with placing_like(self.stored) as sharding, meshes.outside_explicit_mesh():
                return _zeros(shape, self.dtype, sharding and _on(device, sharding))

        return {device: Buffer(zeros(device)) for device in filter(_is_here, self._parts)}

    def _finished(self, buffers: dict[jax.Device | None, Buffer], done: int) -> jax.Array:
        """Makes an array of the buffers, after copying the stored rows from `done` on into them."""
        rest = self.shape[0] - done, *self.shape[1:]
        for box in boxes.pieces(rest, boxes.piece_shape(rest, self.dtype.itemsize)):
            for holding, _, own in self._overlaps(_shifted(box, done), self._own):
                values = self.get(self._buffers[holding.device], holding, own)
                self.put(buffers[holding.device], holding, own, values)
        with placing_like(self.stored) as sharding:
            arrays = [
                x.array
                if isinstance(x.array, jax.Array)
                else copy_to(x.array, sharding and _on(device, sharding))
                for device, x in buffers.items()
            ]
        if sharding is None:
            return arrays[0]
        return jax.make_array_from_single_device_arrays(self.stored.shape, sharding, arrays)


def _is_here(device: jax.Device | None) -> bool:
    return device is None or device.process_index == jax.process_index()


def _on(device: jax.Device | None, like: Any) -> Any:
    return make_single_device_sharding(device, memory_kind=like.memory_kind)


def _is_sliced(size: int, sharding: Any) -> bool:
    """Whether a buffer is worth compiled programs, and is in memory that they can work on."""
    if size <= chunk_bytes() or sharding is None:
        return size > chunk_bytes()
    device = next(iter(sharding.addressable_devices))
    return sharding.memory_kind in (None, device.default_memory().kind)


def _shifted(box: Box, rows: int) -> Box:
    return range(box[0].start + rows, box[0].stop + rows), *box[1:]


def _corner(box: Box) -> np.ndarray:
    return np.array([axis.start for axis in box], np.uint32)


def _zeros(shape: Shape, dtype: np.dtype, sharding: Any) -> jax.Array:
    def make() -> Callable[[], jax.Array]:
        return jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=sharding)

    return _programs.get(sharding, (shape, dtype), make, None)()


@functools.partial(jax.jit, static_argnums=2)
def _slice(array: jax.Array, corner: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return lax.dynamic_slice(array, jnp.unstack(corner), shape)


@functools.partial(jax.jit, donate_argnums=0)
def _update(array: jax.Array, values: jax.Array, corner: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice(array, values, jnp.unstack(corner))
