"""The launches of `native/directory.h`, which map a vocabulary's keys to rows."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkv.kernels.core import IDS, Signature

from ._launches import THREADS, CudaKernel, Loaded, Module, Share, load, starts_of
from ._targets import Target

# These about fill a large GPU, and each takes further items in turn. Many launches have nothing to
# do, and their cost follows the number of their threads.
_MOST_THREADS = 2**18
_SUMMARY_ROOM, _HISTOGRAMS_ROOM = 16, 4 * (2**8 + 2**16)
_EVICTIONS = None, "lru", "lfu"  # In the order of `Eviction`.
_DIRECTORY = ("uint32", 2), IDS, IDS  # Keys, words and totals.
_PLANNING = *_DIRECTORY, ("bool", 1), IDS
_COMMITTING = *_DIRECTORY, IDS, IDS, IDS, ("bool", 0)
_EVICTING = "count_digit_1", "count_digit_2", "count_digit_3", "compare_scores", "list_victims"


class _Batch(NamedTuple):
    """The sizes of the work on some keys. `slots` is `Slots.numbers`."""

    slots: Sequence[int]
    keys: int
    samples: int = 0
    evict: str | None = None

    @property
    def table_bits(self) -> int:
        """A hash table of the keys is at most half full."""
        return (2 * self.keys - 1).bit_length()

    @property
    def parts(self) -> list[dict[str, int]]:
        """The words of each part of a plan's two scratch arrays, of which the first is zeroed."""
        zeroed = {"kTable": 2 << self.table_bits, "kSummary": _SUMMARY_ROOM}
        zeroed |= {"kHistograms": _HISTOGRAMS_ROOM if self.samples else 0}
        zeroed |= dict.fromkeys(["kDistinct", "kMissing"], _room_for_flags(self.keys))
        zeroed |= dict.fromkeys(["kAbsent", "kBelow", "kTied"], _room_for_flags(self.samples))
        by_key = dict.fromkeys(["kFirsts", "kRows", "kCounts", "kRanks", "kVictims"], self.keys)
        return [zeroed, {"kScores": 2 * self.samples} | by_key]

    @property
    def numbers(self) -> list[int]:
        """In the order of `Setting`."""
        starts = [start for own in self.parts for start in starts_of(own.values())[:-1]]
        eviction = _EVICTIONS.index(self.evict)
        return [*self.slots, self.keys, self.samples, self.table_bits, eviction, *starts]

    def launch(
        self,
        loaded: Loaded,
        kernel: str,
        operands: Sequence[jax.Array],
        sizes: Sequence[int],
        aliases: dict[int, int],
    ) -> list[jax.Array]:
        """Runs a kernel whose results are vectors of int32, of these sizes."""
        threads = min(-(-max(self.keys, self.samples) // THREADS) * THREADS, _MOST_THREADS)
        types = [jax.ShapeDtypeStruct((size,), jnp.int32) for size in sizes]
        shares = [Share(threads, self.numbers)]
        return loaded.launch(kernel, shares, operands, types, aliases, option=threads)


def find_keys(target: Target, numbers: Sequence[int], *operands: jax.Array) -> jax.Array:
    batch = _Batch(numbers, len(operands[0]))
    return batch.launch(_loaded(target, batch), "find", operands, [batch.keys], {})[0]


def plan_keys(
    target: Target, numbers: Sequence[int], evict: str | None, samples: int, *operands: jax.Array
) -> list[jax.Array]:
    batch = _Batch(numbers, len(operands[0]), samples if evict else 0, evict)
    loaded, sizes = _loaded(target, batch), [sum(own.values()) for own in batch.parts]
    zeros, first = jnp.zeros(sizes[0], jnp.int32), len(operands)
    scratch = batch.launch(loaded, "group_keys", [*operands, zeros], sizes, {first: 0})
    in_place = {first: 0, first + 1: 1}
    for kernel in "find_distinct", "rank_missing", *(_EVICTING if evict else ()):
        scratch = batch.launch(loaded, kernel, [*operands, *scratch], sizes, in_place)
    sizes += [batch.keys] * 4 + [3]
    return batch.launch(loaded, "write_plan", [*operands, *scratch], sizes, in_place)[2:]


def commit_keys(
    target: Target, numbers: Sequence[int], keys: jax.Array, words: jax.Array, *others: jax.Array
) -> jax.Array:
    batch = _Batch(numbers, len(keys))
    loaded, sizes = _loaded(target, batch), [len(words), (1 << batch.table_bits) + batch.keys]
    words, lists = batch.launch(loaded, "mark_victims", [keys, words, *others], sizes, {1: 0})
    for kernel in "unlink_victims", "link_keys":
        operands = [keys, words, *others, lists]
        words, lists = batch.launch(loaded, kernel, operands, sizes, {1: 0, len(operands) - 1: 1})
    return words


def _room_for_flags(count: int) -> int:
    """The words of all levels of the C++ `Flags`, each of which is rounded up."""
    return count // 31 + 7


def _loaded(target: Target, batch: _Batch) -> Loaded:
    """The one module of all directories, whatever their sizes."""

    def kernel(
        name: str, operands: tuple[tuple[str, int], ...], results: int = 2, function: str = ""
    ) -> CudaKernel:
        types = Signature(operands), Signature((IDS,) * results)
        return CudaKernel(name, function or name, *types, len(batch.numbers))

    planning, committing = (*_PLANNING, IDS), (*_COMMITTING, IDS)
    kernels = (
        kernel("find", _DIRECTORY, 1),
        kernel("group_keys", _PLANNING),
        kernel("find_distinct", planning),
        kernel("rank_missing", planning),
        *(kernel(f"count_digit_{n}", planning, function=f"count_digit<{n}>") for n in (1, 2, 3)),
        kernel("compare_scores", planning),
        kernel("list_victims", planning),
        kernel("write_plan", planning, 7),
        kernel("mark_victims", _COMMITTING),
        kernel("unlink_victims", committing),
        kernel("link_keys", committing),
    )
    constants = [
        f"enum Part {{ {', '.join(name for own in batch.parts for name in own)} }};",
        f"constexpr int kSummaryRoom = {_SUMMARY_ROOM}, kHistogramsRoom = {_HISTOGRAMS_ROOM};",
    ]
    return load(target, Module("directory.h", 1, kernels, "\n".join(constants)))
