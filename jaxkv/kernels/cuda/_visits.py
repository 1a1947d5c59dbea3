"""The launches that visit each distinct row of many tables once. See `native/visit.h`."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.core import AnyArray
from jaxkv.kernels.core import (
    FLOATS,
    IDS,
    WORDS,
    Declined,
    Signature,
    Visit,
    as_flags,
    attempt,
    flat_ids,
    is_listed_by_id,
    row_graph,
)

from ._launches import CudaKernel, Loaded, Module, Share, joined, plan_launches, starts_of
from ._runs import NUMBERS, SORTED, Runs, TableIds, as_listed, sorted_together
from ._targets import Target
from ._visitor import CudaPrinter

_FAN_BITS = 4  # A tile has 16 entries, or 16 tiles.
_LEAST_TILES = 4  # A level with fewer is not worth its launch.
# Most entries of skewed ids start no run. So once there are enough threads to fill a GPU many
# times, each group takes several entries.
_THREADS_PER_TURN, _MOST_TURNS = 2**21, 8
_TILES = "float32", 2
_SHARED = *SORTED, IDS, FLOATS, _TILES, WORDS  # Then: sources, factors, tiles and scalars.


class _Job(NamedTuple):
    visit: Visit
    visitor: CudaPrinter
    width: int
    types: list[jax.ShapeDtypeStruct]

    @classmethod
    def of(cls, visit: Visit) -> "_Job":
        graph = row_graph(visit)
        types = [store.type for store in graph.stores]
        visitor = CudaPrinter(graph, visit.entries.values, visit.number)
        return cls(visit, visitor, graph.width, types)

    @property
    def kind(self) -> tuple[Any, ...]:
        """Equal for the jobs that one kernel can do."""
        operands, results = (
            tuple((x.dtype.name, x.ndim) for x in own)
            for own in (self.visitor.operands, self.types)
        )
        return operands, results, self.width, self.visitor.source, self.visit.is_distinct


class _Form(NamedTuple):
    """How the entries of a launch's tables are read: the options of the C++ `Reader`."""

    merges: bool
    by_position: bool
    has_sources: bool
    weighs: bool

    @classmethod
    def of(cls, jobs: Sequence[_Job]) -> "_Form":
        merges, entries = not jobs[0].visit.is_distinct, [job.visit.entries for job in jobs]
        weighs = any(own.factors is not None for own in entries)
        by_position = weighs or jobs[0].visitor.has_places or not merges
        has_sources = by_position and any(own.sources is not None for own in entries)
        return cls(merges, by_position, has_sources, weighs)


def visit(target: Target, visits: Sequence[Visit]) -> list[list[jax.Array] | Declined]:
    results: list[Any] = [attempt(_Job.of, own) for own in visits]
    launches = list(plan_launches(target, results, lambda job: job.kind, _module, _size))
    jobs = [[results[index] for index in members] for _, members in launches]
    forms = list(map(_Form.of, jobs))
    pairs = list(zip(forms, map(_id_lists, jobs, forms), strict=True))
    merged = iter(sorted_together([own for form, own in pairs if form.merges]))
    for (loaded, members), own, (form, id_lists) in zip(launches, jobs, pairs, strict=True):
        made = iter(
            _launch(loaded, own, form, next(merged) if form.merges else as_listed(id_lists))
        )
        for index, job in zip(members, own, strict=True):
            results[index] = list(itertools.islice(made, len(job.types)))
    return results


def _size(job: _Job) -> tuple[int, int]:
    return job.visit.ids.size, job.visit.num_rows + 1


def _id_lists(jobs: Sequence[_Job], form: _Form) -> list[TableIds]:
    return [
        TableIds(
            flat_ids(ids, num_rows), num_rows, len(values), None if form.by_position else items
        )
        for num_rows, ids, (values, items, _), *_ in (job.visit for job in jobs)
    ]


def _module(jobs: Sequence[_Job]) -> Module:
    (operands, results, *_), visitor, form = jobs[0].kind, jobs[0].visitor, _Form.of(jobs)
    reader = f"Reader<{operands[0][0]}, {as_flags(*form)}>"
    numbers = NUMBERS + len(visitor.numbers)
    types = Signature(_SHARED, operands), Signature((), results)
    kernels = [CudaKernel("visit", f"visit<{reader}, Visitor>", *types, numbers)]
    if form.merges:
        values, tiles = Signature(_SHARED, operands[:1]), Signature((_TILES,))
        kernels.append(CudaKernel("sum_entries", f"sum_entries<{reader}>", values, tiles, NUMBERS))
        kernels.append(
            CudaKernel("sum_tiles", "sum_tiles", Signature((*SORTED, _TILES)), tiles, NUMBERS)
        )
    constants = f"constexpr int kFanBits = {_FAN_BITS}, kLeastTiles = {_LEAST_TILES};"
    return Module("visit.h", jobs[0].width, tuple(kernels), constants, visitor.source)


def _launch(loaded: Loaded, jobs: Sequence[_Job], form: _Form, runs: Runs) -> list[jax.Array]:
    sources, factors = [], []
    for job in jobs:
        count, (_, own_sources, own_factors) = job.visit.ids.size, job.visit.entries
        if form.has_sources:
            sources.append(lax.iota(jnp.int32, count) if own_sources is None else own_sources)
        if form.weighs:
            factors.append(jnp.ones(count, jnp.float32) if own_factors is None else own_factors)
    operands = [runs.keys, runs.items, joined(sources, "int32"), joined(factors, "float32")]
    levels = [_levels(len(x.ids)) if form.merges else [] for x in runs.id_lists]
    numbers = runs.numbers(starts_of(map(sum, levels)))
    tiles = _sum_tiles(loaded, jobs, levels, numbers, operands)
    scalars = [x for job in jobs for x in job.visitor.scalars]
    operands += [tiles, jnp.stack(scalars) if scalars else joined([], "uint32")]
    turns = min(max(runs.num_entries * loaded.module.lanes // _THREADS_PER_TURN, 1), _MOST_TURNS)
    numbers = [own + job.visitor.numbers for own, job in zip(numbers, jobs, strict=True)]
    shares = runs.shares(lambda count: -(-count // turns), numbers)
    types: list[jax.ShapeDtypeStruct] = []
    aliases: dict[int, int] = {}
    tables = []
    for job in jobs:
        visitor, first = job.visitor, len(operands)
        aliases |= {first + i: len(types) + j for i, j in visitor.aliases.items()}
        if not is_listed_by_id(job.visit.ids, job.visit.num_rows):
            tables += [first + i for i in visitor.tables]
        operands += visitor.operands
        types += job.types
    return loaded.launch("visit", shares, operands, types, aliases, tables, option=turns)


def _levels(count: int) -> list[int]:
    """How many tiles each level has, for so many entries."""
    return [count >> n for n in range(_FAN_BITS, 32, _FAN_BITS) if count >> n >= _LEAST_TILES]


def _sum_tiles(
    loaded: Loaded,
    jobs: Sequence[_Job],
    levels: Sequence[list[int]],
    numbers: Sequence[list[int]],
    first: Sequence[AnyArray],
) -> jax.Array:
    """Sums each table's tiles, with one launch for each level.

    `first` holds the shared operands that come before the tiles.
    """
    tiles = _no_tiles()
    types = [jax.ShapeDtypeStruct((sum(map(sum, levels)), jobs[0].width), jnp.float32)]
    for level, counts in enumerate(itertools.zip_longest(*levels, fillvalue=0), 1):
        shares = list(map(Share, counts, numbers))
        if level == 1:
            values = [job.visit.entries.values for job in jobs]
            operands = [*first, tiles, joined([], "uint32"), *values]
            [tiles] = loaded.launch("sum_entries", shares, operands, types)
        else:
            operands = [*first[: len(SORTED)], tiles]
            [tiles] = loaded.launch("sum_tiles", shares, operands, types, {2: 0}, option=level)
    return tiles


def _no_tiles() -> Any:
    return joined([], "float32").reshape(1, 1)
