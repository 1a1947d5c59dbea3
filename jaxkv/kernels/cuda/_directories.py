"""The launches of `native/directory.h`, which map a vocabulary's keys to rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkv.kernels.core import IDS, Declined, KeyWork, Signature, attempt

from ._launches import THREADS, CudaKernel, Loaded, Module, Share, plan_launches, starts_of
from ._targets import Target

# These about fill a large GPU, and each takes further items in turn. Many launches have nothing to
# do, and their cost follows the number of their threads.
_MOST_THREADS = 2**18
_SUMMARY_ROOM, _HISTOGRAMS_ROOM = 16, 4 * (2**8 + 2**16)
_EVICTIONS = None, "lru", "lfu"  # In the order of `Eviction`.
_DIRECTORY = ("uint32", 2), IDS, IDS  # Keys, words and totals.
_PLANNING = *_DIRECTORY, ("bool", 1)
_COMMITTING = *_DIRECTORY, IDS, IDS, IDS, ("bool", 0)
_EVICTING = "count_digit_1", "count_digit_2", "count_digit_3", "compare_scores", "list_victims"
_Arrays = list[list[jax.Array]]  # Some for each directory.


class _Batch(NamedTuple):
    """One directory's work, with the number of its keys and the most rows that it samples."""

    work: KeyWork
    keys: int
    samples: int

    @classmethod
    def of(cls, work: KeyWork) -> "_Batch":
        return cls(work, work.num_keys, work.samples if work.evict else 0)

    @property
    def table_bits(self) -> int:
        """A hash table of the keys is at most half full."""
        return (2 * self.keys - 1).bit_length()

    @property
    def parts(self) -> dict[str, int]:
        """The words of each part of a plan's scratch. From `kTable` on, they start as zeros."""
        parts = {"kScores": 2 * self.samples}  # These are 64-bit, so come first.
        parts |= dict.fromkeys(["kFirsts", "kRows", "kCounts", "kRanks", "kVictims"], self.keys)
        parts |= {"kTable": 2 << self.table_bits, "kSummary": _SUMMARY_ROOM}
        parts |= {"kHistograms": _HISTOGRAMS_ROOM if self.samples else 0}
        parts |= dict.fromkeys(["kDistinct", "kMissing"], _room_for_flags(self.keys))
        return parts | dict.fromkeys(["kAbsent", "kBelow", "kTied"], _room_for_flags(self.samples))

    def numbers(self, threads: int) -> list[int]:
        """In the order of `Setting`."""
        own = threads, self.keys, self.samples, self.table_bits, _EVICTIONS.index(self.work.evict)
        return [*self.work.numbers, *own, *starts_of(self.parts.values())]


class _Launcher(NamedTuple):
    """Launches kernels for some directories together. All results are vectors of int32."""

    loaded: Loaded
    batches: Sequence[_Batch]

    def __call__(
        self,
        kernel: str,
        operands: Sequence[Sequence[jax.Array]],
        sizes: Sequence[Sequence[int]],
        aliases: dict[int, int],
        items: Sequence[int] = (),
    ) -> _Arrays:
        """`operands` and the results' `sizes` have a list for each directory.

        `items` is how many threads each could use. By default one for each key or sampled row.
        """
        shares = self._shares(items or [max(x.keys, x.samples) for x in self.batches])
        taken, made = len(operands[0]), len(sizes[0])
        aliases = {
            table * taken + i: table * made + j
            for table in range(len(sizes))
            for i, j in aliases.items()
        }
        types = [jax.ShapeDtypeStruct((size,), jnp.int32) for own in sizes for size in own]
        flat = [array for own in operands for array in own]
        option = taken << 8 | made
        results = self.loaded.launch(kernel, shares, flat, types, aliases, option=option)
        return [results[start : start + made] for start in range(0, len(results), made)]

    def _shares(self, items: Sequence[int]) -> list[Share]:
        turns = -(-sum(items) // _MOST_THREADS)
        counts = [-(-count // (turns * THREADS)) * THREADS for count in items]
        return [Share(n, batch.numbers(n)) for batch, n in zip(self.batches, counts, strict=True)]


def find_keys(target: Target, work: Sequence[KeyWork]) -> list[list[jax.Array] | Declined]:
    def find(launch: _Launcher) -> _Arrays:
        operands = [batch.work.operands for batch in launch.batches]
        return launch("find", operands, [[batch.keys] for batch in launch.batches], {})

    return _together(target, work, find)


def plan_keys(target: Target, work: Sequence[KeyWork]) -> list[list[jax.Array] | Declined]:
    def plan(launch: _Launcher) -> _Arrays:
        def after(scratch: _Arrays) -> _Arrays:
            return [[*x.work.operands, *own] for x, own in zip(batches, scratch, strict=True)]

        batches, in_place = launch.batches, {len(_PLANNING): 0}
        sizes = [[sum(batch.parts.values())] for batch in batches]
        given = [batch.work.operands for batch in batches]
        scratch = launch("clear_scratch", given, sizes, {}, [size // 16 for [size] in sizes])
        evicting = _EVICTING if any(batch.samples for batch in batches) else ()
        for kernel in "group_keys", "find_distinct", "rank_missing", *evicting:
            scratch = launch(kernel, after(scratch), sizes, in_place)
        sizes = [[*own, *[x.keys] * 4, 3] for x, own in zip(batches, sizes, strict=True)]
        return [own[1:] for own in launch("write_plan", after(scratch), sizes, in_place)]

    return _together(target, work, plan)


def commit_keys(target: Target, work: Sequence[KeyWork]) -> list[list[jax.Array] | Declined]:
    def commit(launch: _Launcher) -> _Arrays:
        given = [batch.work.operands for batch in launch.batches]
        sizes = [[len(x.work.operands[1]), (1 << x.table_bits) + x.keys] for x in launch.batches]
        made = launch("mark_victims", given, sizes, {1: 0})
        for kernel in "unlink_victims", "link_keys":
            pairs = zip(given, made, strict=True)
            operands = [[keys, words, *rest, lists] for (keys, _, *rest), (words, lists) in pairs]
            made = launch(kernel, operands, sizes, {1: 0, len(_COMMITTING): 1})
        return [own[:1] for own in made]

    return _together(target, work, commit)


def _together(
    target: Target, work: Sequence[KeyWork], run: Callable[[_Launcher], _Arrays]
) -> list[list[jax.Array] | Declined]:
    results: list[Any] = [attempt(_Batch.of, own) for own in work]
    for loaded, members in list(
        plan_launches(target, results, type, _module, lambda x: (x.keys, 0))
    ):
        made = run(_Launcher(loaded, [results[index] for index in members]))
        for index, own in zip(members, made, strict=True):
            results[index] = own
    return results


def _room_for_flags(count: int) -> int:
    """The words of all levels of the C++ `Flags`, each of which is rounded up."""
    return count // 31 + 7


def _module(batches: Sequence[_Batch]) -> Module:
    """The one module of all directories, whatever their sizes."""

    def kernel(
        name: str, operands: tuple[tuple[str, int], ...], results: int = 1, function: str = ""
    ) -> CudaKernel:
        types = Signature(each=operands), Signature(each=(IDS,) * results)
        return CudaKernel(name, function or name, *types, len(batches[0].numbers(0)))

    planning, committing = (*_PLANNING, IDS), (*_COMMITTING, IDS)
    kernels = (
        kernel("find", _DIRECTORY),
        kernel("clear_scratch", _PLANNING),
        kernel("group_keys", planning),
        kernel("find_distinct", planning),
        kernel("rank_missing", planning),
        *(kernel(f"count_digit_{n}", planning, function=f"count_digit<{n}>") for n in (1, 2, 3)),
        kernel("compare_scores", planning),
        kernel("list_victims", planning),
        kernel("write_plan", planning, 6),
        kernel("mark_victims", _COMMITTING, 2),
        kernel("unlink_victims", committing, 2),
        kernel("link_keys", committing, 2),
    )
    constants = [
        f"enum Part {{ {', '.join(batches[0].parts)}, kParts }};",
        f"constexpr int kSummaryRoom = {_SUMMARY_ROOM}, kHistogramsRoom = {_HISTOGRAMS_ROOM};",
    ]
    return Module("directory.h", 1, kernels, "\n".join(constants))
