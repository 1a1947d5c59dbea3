"""The table of a trainer on one device, many devices or synchronous hosts."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
from jax.sharding import Mesh

from jaxkv.core import LARGE_TABLE, AnyArray, PyTree, Shape, flatten, warn
from jaxkv.core.tracing import ProgramCache, fresh_jit
from jaxkv.distributed import constrained, meshes, replicated, split
from jaxkv.distributed.reducers import as_gradient
from jaxkv.kernels import NewRows
from jaxkv.optim.catch_up import lags, settle
from jaxkv.optim.state import Backup, Draw
from jaxkv.optim.step import Stacks
from jaxkv.sparse import Gradient, is_row_sparse, pad_out_of_range
from jaxkv.tables import (
    Change,
    DeviceTable,
    LocalTable,
    Policy,
    Replan,
    Run,
    Runtime,
    Transfer,
    call_on_stored,
    flat_arrays,
)

from . import _owners
from ._dealing import replicated_rows
from ._lists import has_lists, relisted_since
from ._placement import moved, place_params
from ._plan import kept_alike
from ._shards import (
    Shards,
    closed,
    is_shards,
    is_split,
    layouts_of,
    map_shards,
    opened,
    shardings_of,
    table_types,
)
from ._views import views_of

_programs: ProgramCache[Any] = ProgramCache()  # Those of `computed` and `changed`.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MeshTable(DeviceTable):
    """Each array is replicated over a mesh, or is a `Shards`.

    The optimizer runs on the stored arrays, with each id replaced by its place there.

    Attributes:
        room: How often the usual buckets of the next push are doubled. None has room for any ids.
    """

    params: PyTree
    opt_state: PyTree
    policy: Policy = dataclasses.field(metadata={"static": True})
    mesh: Mesh = dataclasses.field(metadata={"static": True})
    room: int | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def unbound(cls, params: PyTree, opt_state: PyTree) -> Self:
        """A table with no optimizer, on the first device, for a trainer to bind and to step."""
        return cls(params, opt_state, Policy(), meshes.mesh_over(jax.local_devices()[:1]))

    def __reduce__(self) -> tuple[Any, ...]:  # Devices and most optimizers cannot be pickled.
        return self.unbound, self.arrays()

    @property
    def types(self) -> PyTree:
        return table_types(self.params)

    @property
    def is_sharded(self) -> bool:  # type: ignore[override]
        return self.mesh.size > 1 and bool(layouts_of(self.params))

    def shapes(self) -> list[Shape]:
        return [array.shape for array in jax.tree.leaves(self.params, is_shards)]

    def bound(self, runtime: Runtime) -> Self:
        return dataclasses.replace(self, policy=runtime.policy, mesh=runtime.mesh)

    def planned(self, grads: Mapping[str, Any], replan: Replan, run: Run) -> Self:
        """Lays the arrays out to suit these gradients. Those with no gradient stay as they are."""
        arrays = self.arrays()
        plan = replan(arrays, [name for name, grad in grads.items() if not is_row_sparse(grad)])
        is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(arrays))
        return self.with_arrays(*(plan if is_abstract else moved(arrays, plan, self.mesh, run)))

    def with_stacks(self, stacks: Stacks, transfer: Transfer) -> Self:
        blank, optimizer = functools.partial(kept_alike, self.mesh), self.policy.optimizer
        return self.with_arrays(*flat_arrays(self.arrays(), optimizer, stacks, blank, transfer))

    def computed(self, function: Change, argument: PyTree, run: Run) -> PyTree:
        def compute(table: MeshTable, argument: PyTree) -> PyTree:
            return constrained(function(table, argument)[1], replicated(table.mesh))

        return self._run_compiled(function, compute, argument, run)

    def changed(self, function: Change, argument: PyTree, run: Run) -> Self:
        def change(table: MeshTable, argument: PyTree) -> PyTree:
            return function(table, argument)[0].arrays()

        arrays = self._run_compiled(function, change, argument, run, donate_argnums=0)
        return self.with_arrays(*arrays)

    def stored_weights(self) -> PyTree | None:
        return None if lags(self.opt_state) else self.params

    def views(self) -> PyTree:
        return views_of(self.params, self.opt_state, self.mesh)

    def room_needed(self, grads: Mapping[str, Any]) -> jax.Array | None:
        """The least `room` for a push. None if the gradients' shapes show that any will do."""
        grads = {name: as_gradient(grad) for name, grad in grads.items()}
        return _owners.room_needed(self.params, grads, self.mesh)

    def push(self, grads: Mapping[str, Any], finite: jax.Array | bool = True) -> Self:
        return self.with_room(None).push_if_room(grads, finite)[0]

    def push_if_room(
        self, grads: Mapping[str, Any], finite: jax.Array | bool = True
    ) -> tuple[Self, jax.Array | bool]:
        """Also tells whether the step was taken, which needs `finite` and enough `room`."""
        layouts, grads = layouts_of(self.params), {k: as_gradient(x) for k, x in grads.items()}
        grads |= {k: self._everywhere(x) for k, x in grads.items() if k not in layouts}
        given = self._stepped, self.arrays(), grads, finite, self.mesh, self.room
        if _owners.suit(self.policy, self.params, grads) and (pushed := _owners.push(*given)):
            return self.with_room(None).with_arrays(*pushed[0]), pushed[1]
        return self.with_room(None)._pushed_everywhere(grads, finite), finite

    def reset(self, name: str, ids: AnyArray, rows: AnyArray) -> Self:
        places = self._places(name, ids)
        return self._changed(lambda *x: self._local(x).reset(name, places, rows).arrays())

    def stored_rows(self, name: str, ids: AnyArray) -> list[jax.Array]:
        places, arrays = self._places(name, ids), opened(self.arrays())
        rows = call_on_stored(lambda x: self._local(x).stored_rows(name, places), arrays)
        return constrained(rows, replicated(self.mesh))

    def with_new_rows(
        self, new: Mapping[str, NewRows], draws: Mapping[str, Draw]
    ) -> tuple[Self, Backup]:
        def started(arrays: PyTree) -> PyTree:
            table, backup = self._local(arrays).with_new_rows(placed, draws)
            return table.arrays(), backup

        placed = self._at_places(new)
        arrays, backup = call_on_stored(started, opened(self.arrays()))
        backup = constrained(backup, replicated(self.mesh))
        return self._in_place(closed(self.arrays(), arrays)), backup

    def with_old_rows(self, new: Mapping[str, NewRows], backup: Backup) -> Self:
        placed = self._at_places(new)
        return self._changed(lambda *x: self._local(x).with_old_rows(placed, backup).arrays())

    def arrays(self) -> tuple[PyTree, PyTree]:
        return self.params, self.opt_state

    def with_arrays(self, params: PyTree, opt_state: PyTree) -> Self:
        return dataclasses.replace(self, params=params, opt_state=opt_state)

    def with_room(self, room: int | None) -> Self:
        return dataclasses.replace(self, room=room)

    def weights(self) -> PyTree:
        """Copies the weights. Split tables come to the host, since they may fit on no device."""

        def copy(array: Any) -> AnyArray:
            if is_shards(array):
                return array.to_host() if array.is_split else _unpacked(array)
            return meshes.copy_to_all(array, self.mesh)

        params = _settled(self, 0) if lags(self.opt_state) else self.params
        return jax.tree.map(copy, params, is_leaf=is_shards)

    def with_weights(self, weights: PyTree) -> Self:
        # Until the copies are done, they may still be reading the caller's host arrays.
        params = jax.block_until_ready(place_params(weights, self.params, self.mesh))
        opt_state = _settled(self, 1) if lags(self.opt_state) else self.opt_state
        return self.with_arrays(params, opt_state)

    def _run_compiled(
        self,
        function: Change,
        wrapper: Callable[..., Any],
        argument: PyTree,
        run: Run,
        **options: Any,
    ) -> Any:
        leaves, structure = flatten((self, argument))
        kind, types = (function, wrapper.__name__, structure), tuple(map(jax.typeof, leaves))
        jitted = _programs.get(kind, types, lambda: fresh_jit(wrapper, **options), None)
        return run(jitted, self, argument)

    def _places(self, name: str, ids: AnyArray) -> Any:
        layout = layouts_of(self.params).get(name)
        return layout.places_or_padding(pad_out_of_range(ids, layout.num_rows)) if layout else ids

    def _at_places(self, new: Mapping[str, NewRows]) -> dict[str, NewRows]:
        return {name: own._replace(ids=self._places(name, own.ids)) for name, own in new.items()}

    def _stepped(
        self,
        arrays: PyTree,
        grads: Mapping[str, Any],
        finite: jax.Array | bool,
        row_ids: Mapping[str, Callable[[jax.Array], jax.Array]] | None,
    ) -> PyTree:
        return call_on_stored(
            lambda x: self._local(x).push(grads, finite, row_ids).arrays(), arrays
        )

    def _local(self, arrays: PyTree) -> LocalTable:
        return LocalTable(arrays[0], arrays[1], self.policy)

    def _pushed_everywhere(self, grads: dict[str, Any], finite: jax.Array | bool) -> Self:
        """Every device gets every row's gradient, and XLA splits the optimizer's work."""
        layouts, before = layouts_of(self.params), self.arrays()
        by_id = self._needing_id_order(grads) if layouts else set()
        as_is = {name: layouts[name] for name in grads if name in layouts and name not in by_id}
        for name in filter(layouts.__contains__, grads):
            grad = self._everywhere(grads[name]) if is_row_sparse(grads[name]) else grads[name]
            grad = as_is[name].to_stored(grad) if name in as_is else grad
            grads[name] = grad if is_row_sparse(grad) else constrained(grad, split(self.mesh))
        arrays = map_shards(lambda x: x.by_id() if x.table in by_id else x.opened(), before)
        row_ids = {name: layout.ids for name, layout in as_is.items()}
        arrays = self._stepped(relisted_since(before, arrays), grads, finite, row_ids)

        def close(old: Any, new: Any) -> Any:
            return old.from_ids(new) if is_split(old) and old.table in by_id else closed(old, new)

        arrays = jax.tree.map(close, before, arrays, is_leaf=is_shards)
        return self._in_place(relisted_since(before, arrays))

    def _everywhere(self, grad: Any) -> Gradient:
        """Replicates a gradient.

        If rows were left split, XLA would add them to zeros on each device and sum whole tables.
        """
        if self.mesh.size == 1 or not is_row_sparse(grad):
            return constrained(grad, replicated(self.mesh))
        return replicated_rows(grad, self.mesh)

    def _changed(self, change: Callable[[PyTree, PyTree], PyTree]) -> Self:
        """Applies a function of the weights and their state, with rows at their places."""
        arrays = call_on_stored(lambda arrays: change(*arrays), opened(self.arrays()))
        return self._in_place(closed(self.arrays(), arrays))

    def _in_place(self, arrays: PyTree) -> Self:
        """The table with these arrays, held to their shardings so they are updated in place."""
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
        names = " and ".join(f"params{name}" for name in sorted(listed))
        if listed and (how := self.policy.spec(self.types, listed).sparse_mixing(sparse, True)):
            warn(
                f"Each step will cost the whole of the sharded {names}, since the "
                f"optimizer {how}. Treat all rows alike, or use shard=False."
            )
            needing |= listed
        elif has_lists(self.opt_state) and any(layouts[k].num_rows >= LARGE_TABLE for k in listed):
            warn(
                f"Each step will read a count for every row of the sharded {names}, since "
                "`accumulate` is used with an optimizer that needs all rows on every device. Wrap "
                "your own transformations in `jaxkv.lazy`, or use shard=False."
            )
        return needing


_unpacked = jax.jit(Shards.by_id)


@functools.partial(jax.jit, static_argnums=1)
def _settled(table: MeshTable, which: int) -> PyTree:
    """The weights (0) or the optimizer's state (1), once every row has caught up."""
    return table._changed(settle).arrays()[which]
