"""The table of a trainer on one device, many devices or synchronous hosts."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any, Self

import jax
from jax.sharding import Mesh

from jaxkv.common import warn
from jaxkv.distributed import constrained, meshes, replicated, split
from jaxkv.optim.catch_up import lags, settle
from jaxkv.reducers import as_gradient
from jaxkv.sparse import is_row_sparse, pad_out_of_range

from ._placement import place_params
from ._policy import Policy
from ._shards import ShardsView, is_shards, layouts_of, map_shards, shardings_of, table_types
from ._table import DeviceTable, LocalTable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MeshTable(DeviceTable):
    """Each array is replicated over a mesh, or is a `Shards` that is split over it.

    The optimizer runs on the stored arrays, with each id replaced by its place there.
    """

    params: Any
    opt_state: Any
    policy: Policy = dataclasses.field(metadata={"static": True})
    mesh: Mesh = dataclasses.field(metadata={"static": True})

    @property
    def types(self) -> Any:  # type: ignore[override]
        return table_types(self.params)

    def views(self) -> Any:
        def view(like: Any, stored: Any) -> Any:
            return ShardsView(stored, like.layout, self.mesh) if is_shards(like) else stored

        return jax.tree.map(view, self.params, self._opened().views(), is_leaf=is_shards)

    def push(self, grads: Mapping[str, Any], finite: Any = True) -> Self:
        grads = {name: as_gradient(grad) for name, grad in grads.items()}
        layouts, by_id = layouts_of(self.params), self._needing_id_order(grads)
        as_is = {name: layouts[name] for name in grads if name in layouts and name not in by_id}
        for name, grad in grads.items():
            # Left split, rows would be added to zeros on each device and the tables summed.
            is_split = name in layouts and not is_row_sparse(grad)
            grad = as_is[name].to_stored(grad) if name in as_is else grad
            grads[name] = constrained(grad, (split if is_split else replicated)(self.mesh))
        row_ids = {name: layout.ids for name, layout in as_is.items()}
        return self._closed(self._opened(by_id).push(grads, finite, row_ids), by_id)

    def reset(self, name: str, ids: Any, rows: Any) -> Self:
        if layout := layouts_of(self.params).get(name):
            ids = layout.places_or_padding(pad_out_of_range(ids, layout.num_rows))
        return self._closed(self._opened().reset(name, ids, rows))

    def arrays(self) -> tuple[Any, Any]:
        return self.params, self.opt_state

    def with_arrays(self, params: Any, opt_state: Any) -> Self:
        return type(self)(params, opt_state, self.policy, self.mesh)

    def weights(self) -> Any:
        """Sharded tables may fit on no device, and so come to the host."""

        def copy(array: Any) -> Any:
            return array.to_host() if is_shards(array) else meshes.copy_to_all(array, self.mesh)

        params = _settled(self, 0) if lags(self.opt_state) else self.params
        return jax.tree.map(copy, params, is_leaf=is_shards)

    def with_weights(self, weights: Any) -> Self:
        # Until the copies are done, they may still be reading the caller's host arrays.
        params = jax.block_until_ready(place_params(weights, self.params, self.mesh))
        opt_state = _settled(self, 1) if lags(self.opt_state) else self.opt_state
        return self.with_arrays(params, opt_state)

    def _opened(self, by_id: Collection[str] = ()) -> LocalTable:
        """The arrays that the optimizer works on: as stored, but for the tables named."""
        plain = map_shards(lambda x: x.by_id() if x.table in by_id else x.stored, self.arrays())
        return LocalTable(plain[0], plain[1], self.policy)

    def _closed(self, local: LocalTable, by_id: Collection[str] = ()) -> Self:
        """The inverse of `_opened`. Each array stays where it was, and so is updated in place."""
        leaves = jax.tree.leaves(local.arrays())
        arrays = jax.tree.unflatten(jax.tree.structure(self.arrays()), leaves)
        arrays = map_shards(lambda x: x.from_ids(x.stored) if x.table in by_id else x, arrays)
        if self.mesh.size > 1:
            arrays = jax.lax.with_sharding_constraint(arrays, shardings_of(arrays, self.mesh))
        return self.with_arrays(*arrays)

    def _needing_id_order(self, grads: Mapping[str, Any]) -> set[str]:
        """The tables that the optimizer must see by id, which costs as much as a dense step."""
        layouts = layouts_of(self.params)
        sparse = {name for name, grad in grads.items() if is_row_sparse(grad)}
        dense, listed = layouts.keys() & grads.keys() - sparse, layouts.keys() & sparse
        # A stock optimizer's means over the leaf would count the padding.
        needing = {name for name in dense if layouts[name].stored_rows != layouts[name].num_rows}
        with contextlib.suppress(TypeError, ValueError):  # The step will raise it, and say more.
            even = dense - needing
            if even and self.policy.spec(self.types, even).probe.dense_dependence():
                needing |= dense
        if listed and (how := self.policy.spec(self.types, listed).sparse_mixing(sparse, True)):
            warn(
                f"Each step will cost the whole of the sharded {sorted(listed)}, since the "
                f"optimizer {how}. Treat all rows alike, or use shard=False."
            )
            needing |= listed
        return needing


@functools.partial(jax.jit, static_argnums=1)
def _settled(table: MeshTable, which: int) -> Any:
    """The weights (0) or the optimizer's state (1), once every row has caught up."""
    local = table._opened()
    return table._closed(local.with_arrays(*settle(*local.arrays()))).arrays()[which]
