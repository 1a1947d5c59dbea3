"""The cache as a compiled program sees it: whole tables, which are read and stepped by slots."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxkv import kernels, sparse
from jaxkv.core import PyTree, by_name, map_with_name
from jaxkv.distributed import constrained, replicated
from jaxkv.distributed.reducers import as_gradient
from jaxkv.optim.catch_up import lags
from jaxkv.sparse import Derivation, Request, RowSparse, TableView
from jaxkv.tables import LocalTable, RequestingView, Unforeseeable, request


@dataclasses.dataclass(frozen=True)
class CacheInProgram:
    """Each slot that it reads or writes is a `request`, which a plan answers.

    Attributes:
        slots: The table whose rows are the slots.
        ids: For each cached table, the id in each slot.
        types: The shapes and dtypes of the parameters themselves.
        check: Refuses an optimizer that cannot step the slots of the tables named.
    """

    slots: LocalTable
    ids: Mapping[str, jax.Array]
    types: PyTree
    mesh: Mesh
    check: Callable[[Collection[str]], None]
    in_program: ClassVar[bool] = True

    def views(self) -> PyTree:
        held = by_name(self.slots.views())

        def view(name: str, like: jax.ShapeDtypeStruct) -> Any:
            return _CachedView(name, like, held[name]) if name in self.ids else held[name]

        return map_with_name(view, self.types)

    def push_if_room(
        self, grads: Mapping[str, Any], finite: jax.Array | bool
    ) -> tuple[Self, jax.Array | bool]:
        grads = {name: as_gradient(grad) for name, grad in grads.items() if grad is not None}
        held = by_name(self.slots.params)
        for name in self.ids:
            if sparse.is_row_sparse(grads.get(name)):
                grads[name] = _at_slots(name, grads[name], len(held[name]))
            elif name in grads or lags(self.slots.opt_state):
                raise Unforeseeable(
                    f"params{name} has no sparse gradient, so all its rows are stepped. Give it a "
                    "RowSparse."
                )
        if pushed := [name for name in self.ids if name in grads]:
            self.check(pushed)
        if self.mesh.size > 1:
            grads = constrained(grads, replicated(self.mesh))
        row_ids = {name: functools.partial(_ids_at, ids) for name, ids in self.ids.items()}
        return dataclasses.replace(self, slots=self.slots.push(grads, finite, row_ids)), finite


class _CachedView(RequestingView):
    def __init__(self, name: str, like: jax.ShapeDtypeStruct, held: jax.Array | TableView) -> None:
        super().__init__(name, like)
        self._held, self.pools = held, not isinstance(held, TableView)

    def rows(self, ids: jax.Array) -> jax.Array:
        return sparse.rows_of(self._held, _slots_of(self.name, ids))

    def pooled(self, lookup: kernels.Lookup) -> jax.Array:
        ids, pooling, operands = self._taken_apart(lookup)
        return pooling(self._held, _slots_of(self.name, ids), *operands)

    @classmethod
    def rows_of_each(cls, requests: Sequence[Request]) -> list[jax.Array]:
        views: list[Any] = [view for view, _ in requests]
        if any(isinstance(view._held, TableView) for view in views):
            return super().rows_of_each(requests)
        slots = [_slots_of(view.name, own.ids) for view, own in zip(views, requests, strict=True)]
        pairs = zip(views, slots, strict=True)
        return kernels.look_up(
            [kernels.Lookup(x._held, own, is_vectorized=True) for x, own in pairs]
        )


def _slots_of(name: str, ids: jax.Array) -> jax.Array:
    if not ids.size:
        return ids
    like = jax.ShapeDtypeStruct((ids.size,), jnp.int32)
    return request(name, ids.reshape(-1), like).reshape(ids.shape)


def _at_slots(name: str, grad: RowSparse, capacity: int) -> RowSparse:
    slots, shape = _slots_of(name, sparse.listed(grad)[0]), (capacity, *grad.shape[1:])
    rows = sparse.from_merged(slots, grad.values, sparse.entry_counts(grad), shape)
    rows = sparse.with_provenance(rows, sparse.provenance_of(grad))
    return sparse.with_derivation(rows, Derivation(slots, sparse.derivation_of(grad).bags))


def _ids_at(ids: jax.Array, slots: jax.Array) -> jax.Array:
    return ids.at[slots].get(mode="clip")
