"""Kernels in a program for several devices, outside `shard_map`.

XLA cannot split a kernel's call, and gathers its operands on every device. For a table that is
split, that would cost the whole table. One that every device has already costs nothing.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxkv.core import Deal, PyTree

from ._in_memory import entry_point, size_of
from ._lines import KernelTable, Lines, array_of
from ._switch import Declined
from ._work import Backend, Lookup, Visit

_MAY_BE_SPLIT = "the table, or an array of its size, may be split over several devices"
_Work = TypeVar("_Work")


class _Placed(NamedTuple):
    """The type of an array, and the mesh axes over which a program splits it."""

    type: Any
    axes: frozenset[str]


class Shardings:
    """What the StableHLO that has been emitted so far says about where arrays lie.

    JAX lowers a function before the call of it, so a table cannot be followed to its origin. It
    counts as replicated if an argument of the program has its size, and no split array has.
    """

    def __init__(self, module: ir.Module) -> None:
        self._module, self._block = module, ir.InsertionPoint.current.block

    def is_replicated(self, table: KernelTable) -> bool:
        size = array_of(table).size
        is_given = any(size_of(x) == size for x in entry_point(self._module).type.inputs)
        return is_given and all(size_of(x.type) != size for x in self._split)

    def batch_axes(self) -> frozenset[str]:
        """The axes that split integers, or else any arrays. Only speed depends on them."""
        integers = [x for x in self._split if isinstance(x.type.element_type, ir.IntegerType)]
        return frozenset[str]().union(*(x.axes for x in integers or self._split))

    @functools.cached_property
    def _split(self) -> list[_Placed]:
        found = list(_ends_of(entry_point(self._module)))

        def add_results(operation: ir.Operation) -> ir.WalkResult:
            if operation.name in ("sdy.reshard", "sdy.sharding_constraint"):
                found.append(_placed(operation.result.type, operation.attributes["sharding"]))
            elif operation.name == "sdy.manual_computation":
                own = sdy.TensorShardingPerValueAttr(operation.attributes["out_shardings"])
                found.extend(map(_placed, (x.type for x in operation.results), own.shardings))
            return ir.WalkResult.ADVANCE

        outermost = self._block.owner.operation
        with contextlib.suppress(ValueError):  # Raised for a function that is in no module yet.
            while outermost.parent is not None:
                outermost = outermost.parent
        for root in {self._module.operation, outermost}:  # A loop's body is not in the module yet.
            root.walk(add_results)
        return [placed for placed in found if placed.axes]


def _ends_of(function: Any) -> Iterator[_Placed]:
    """The arguments and results of a function that have a sharding."""
    for types, name in (function.type.inputs, "arg_attrs"), (function.type.results, "res_attrs"):
        if name not in function.attributes:
            continue
        for kind, attributes in zip(types, function.attributes[name], strict=True):
            if "sdy.sharding" in attributes:
                yield _placed(kind, attributes["sdy.sharding"])


def _placed(kind: ir.Type, sharding: ir.Attribute) -> _Placed:
    dimensions = map(
        sdy.DimensionShardingAttr, sdy.TensorShardingAttr(sharding).dimension_shardings
    )
    return _Placed(kind, frozenset(sdy.AxisRefAttr(x).name for own in dimensions for x in own.axes))


class OnReplicas(Backend):
    """Another backend's kernels, for the tables of which each device of a mesh has a copy.

    Every device does all of a visit, so the copies stay equal. The devices share out the lookups
    of a batch.
    """

    def __init__(self, inner: Backend, mesh: AbstractMesh, shardings: Shardings) -> None:
        self._inner, self._mesh, self._shardings = inner, mesh, shardings
        self.name, self.reads_late = inner.name, inner.reads_late
        self.waits_for_loops = inner.waits_for_loops

    def look_up(self, lookups: Sequence[Lookup]) -> list[jax.Array | Declined]:
        return self._if_replicated(self._shared_out, lookups, lambda lookup: [lookup.table])

    def merge(self, lists: Sequence[tuple[jax.Array, int]]) -> list[list[jax.Array] | Declined]:
        return self._inner.merge([(self._everywhere(ids), num_rows) for ids, num_rows in lists])

    def visit(self, visits: Sequence[Visit]) -> list[list[jax.Array] | Declined]:
        def gathered(own: Visit) -> Visit:
            ids, entries, listed = self._everywhere((own.ids, own.entries, own.listed))
            return own._replace(ids=ids, entries=entries, listed=listed)

        def visit(visits: Sequence[Visit]) -> list[Any]:
            results = self._inner.visit(list(map(gathered, visits)))
            return [x if isinstance(x, Declined) else self._everywhere(x) for x in results]

        return self._if_replicated(visit, visits, lambda own: own.tables)

    def _if_replicated(
        self,
        run: Callable[[Sequence[_Work]], Sequence[Any]],
        work: Sequence[_Work],
        tables_of: Callable[[_Work], Sequence[KernelTable]],
    ) -> list[Any]:
        flags = [all(map(self._shardings.is_replicated, tables_of(own))) for own in work]
        results = iter(run([own for own, flag in zip(work, flags, strict=True) if flag]))
        return [next(results) if flag else Declined(_MAY_BE_SPLIT) for flag in flags]

    def _everywhere(self, tree: PyTree) -> PyTree:
        return self._placed(tree, PartitionSpec())

    def _placed(self, tree: PyTree, spec: PartitionSpec) -> PyTree:
        place = jax.reshard if self._mesh.explicit_axes else lax.with_sharding_constraint
        with jax.sharding.use_abstract_mesh(self._mesh):
            return place(tree, NamedSharding(self._mesh, spec))

    def _shared_out(self, lookups: Sequence[Lookup]) -> list[jax.Array | Declined]:
        """Runs the lookups in one `shard_map`, where they can still share a kernel's call."""
        if not lookups:
            return []
        batch_axes = self._shardings.batch_axes()
        axes = tuple(axis for axis in self._mesh.axis_names if axis in batch_axes)
        shares = [_Share(own, axes if own.is_of_batch else (), self._mesh) for own in lookups]
        refusals: dict[int, Declined] = {}

        def on_each_device(operands: list[Any]) -> list[jax.Array | None]:
            own = list(map(_Share.lookup_of, shares, operands))
            results = self._inner.look_up(own)
            refusals.update((i, x) for i, x in enumerate(results) if isinstance(x, Declined))
            return [
                None if isinstance(rows, Declined) else rows.reshape(lookup.type.shape)
                for lookup, rows in zip(own, results, strict=True)
            ]

        specs = [share.specs for share in shares]
        operands = list(map(list, (map(self._placed, x.operands(), x.specs) for x in shares)))
        with jax.sharding.use_abstract_mesh(self._mesh):
            results: list[Any] = jax.shard_map(
                on_each_device,
                in_specs=(specs,),
                out_specs=[share.spec for share in shares],
                check_vma=False,
            )(operands)
        pairs = enumerate(zip(shares, results, strict=True))
        return [refusals.get(i) or share.joined(rows) for i, (share, rows) in pairs]


class _Share:
    """How the devices along some `axes` share out a lookup's bags.

    Bags between offsets are shared out by their offsets, and each device gets all the ids.
    """

    def __init__(self, lookup: Lookup, axes: tuple[str, ...], mesh: AbstractMesh) -> None:
        self._lookup, self._axes = lookup, axes
        self._deal = Deal.of(lookup.bags_shape, math.prod(mesh.shape[axis] for axis in axes))
        self.spec, whole = PartitionSpec(axes or None), PartitionSpec()
        self.specs = [whole, self.spec if lookup.offsets is None else whole, whole]

    def operands(self) -> list[PyTree]:
        """The table, the arrays that have a number for each id, and the offsets."""
        lookup, deal = self._lookup, self._deal
        by_id, offsets = (lookup.ids, lookup.factors, lookup.after), lookup.offsets
        if offsets is None:
            by_id = jax.tree.map(lambda x: deal.dealt(x, 0), by_id)
        else:
            offsets = jnp.pad(offsets, (0, -(len(offsets) - 1) % deal.devices), mode="edge")
        return [array_of(lookup.table), by_id, offsets]

    def lookup_of(self, operands: list[PyTree]) -> Lookup:
        """One device's lookup, from its parts of the `operands`."""
        (table, (ids, factors, after), offsets), lookup = operands, self._lookup
        if offsets is not None and self._axes:
            count = (len(offsets) - 1) // self._deal.devices
            offsets = lax.dynamic_slice_in_dim(
                offsets, count * lax.axis_index(self._axes), count + 1
            )
        if isinstance(lookup.table, Lines):
            table = dataclasses.replace(lookup.table, array=table)
        changes = {"ids": ids, "factors": factors, "after": after, "offsets": offsets}
        return dataclasses.replace(lookup, table=table, **changes)

    def joined(self, rows: jax.Array) -> jax.Array:
        return self._deal.undealt(rows)
