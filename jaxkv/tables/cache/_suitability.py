"""Whether an optimizer gives the same result on a cache's slots as on the whole tables."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxkv.core import PyTree, Shape, by_name, flatten, is_trainable
from jaxkv.core.tracing import jaxprs
from jaxkv.optim.analysis import resized
from jaxkv.sparse import RowSparse
from jaxkv.tables import (
    LocalTable,
    Policy,
    Unforeseeable,
    WritableView,
    call_on_stored,
    request,
    requested,
)

_ENTRIES, _MANY_ROWS = 2, 2**24


def check_optimizer(
    policy: Policy,
    types: tuple[PyTree, PyTree],
    owners: Mapping[int, str],
    capacities: Mapping[str, int],
    sparse: Collection[str],
) -> None:
    """Raises `Unforeseeable` unless it does, when the tables in `sparse` have sparse gradients.

    `types` are those of the parameters and the state, and `owners` names their arrays' tables.
    """
    sizes = {name: capacities[name] for name in sparse}
    spec = policy.spec(types[0], sizes)
    how = spec.sparse_mixing(sparse, may_mix_entries=True)
    if not how and (not spec.goes_by_row(sizes) or spec.probe.goes_by_size(sizes)):
        how = "goes by the number of a table's rows"
    if how:
        raise Unforeseeable(
            f"the optimizer {how}. Treat all rows alike, and choose masks and labels by name."
        )
    whole = _touched_whole(policy, types, owners, sparse)
    # `accumulate` gives a short table an update with a place for each row, used or not.
    longer = {name: max(by_name(types[0])[name].shape[0], _MANY_ROWS) for name in whole}
    if whole and spec.goes_by_row(longer) and not spec.probe.goes_by_size(longer):
        params = resized(types[0], longer)
        whole = _touched_whole(
            policy, (params, jax.eval_shape(policy.init, params)), owners, sparse
        )
    if whole:
        raise Unforeseeable(
            f"the optimizer reads or moves all rows of params{whole[0]} at each step. Use a lazy "
            'one, or sparse_mode="catch_up" for the result of a dense one.'
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Watched(WritableView):
    """An array of which any use but by rows leaves a request in the program.

    Attributes:
        trace: A number that depends on all that has been written.
    """

    trace: jax.Array
    name: str = dataclasses.field(metadata={"static": True})
    shape: Shape = dataclasses.field(metadata={"static": True})
    dtype: Any = dataclasses.field(metadata={"static": True})

    def rows(self, ids: jax.Array) -> jax.Array:
        return jnp.full((len(ids), *self.shape[1:]), self.trace + _total(ids), self.dtype)

    def whole(self) -> jax.Array:
        return request(self.name, jnp.zeros(0, jnp.int32), self.type)

    def like(self, value: Any) -> Self:
        return value if isinstance(value, _Watched) else self.put(self.trace, self.whole())  # type: ignore[return-value]

    def put(self, ids: jax.Array, rows: jax.Array) -> Self:
        return dataclasses.replace(self, trace=self.trace + _total(ids) + _total(rows))

    def add(self, ids: jax.Array, rows: jax.Array) -> Self:
        return self.put(ids, rows)


def _total(array: jax.Array) -> jax.Array:
    return jnp.sum(jnp.real(array).astype(jnp.float32))


def _touched_whole(
    policy: Policy, types: tuple[PyTree, PyTree], owners: Mapping[int, str], sparse: Collection[str]
) -> list[str]:
    """The tables of which a step reads or writes more than rows, in their weights or state."""
    leaves, structure = flatten(types)

    def step(leaves: list[Any], grads: dict[str, Any]) -> list[Any]:
        watched = [
            _Watched(_total(x), owners[i], x.shape, x.dtype)
            if i in owners and is_trainable(x)
            else x
            for i, x in enumerate(leaves)
        ]

        def pushed(leaves: list[Any]) -> list[Any]:
            table = LocalTable(*structure.unflatten(leaves), policy)  # type: ignore[call-arg]
            return jax.tree.leaves(table.push(grads).arrays())

        pairs = zip(watched, call_on_stored(pushed, watched), strict=True)
        return [old.like(new) if isinstance(old, _Watched) else new for old, new in pairs]

    def gradient(name: str, like: jax.ShapeDtypeStruct) -> Any:
        if name not in sparse:
            return jnp.zeros_like(like)
        rows = jnp.zeros((_ENTRIES, *like.shape[1:]), like.dtype)
        return RowSparse(jnp.zeros(_ENTRIES, jnp.int32), rows, like.shape)

    named = by_name(types[0])
    trained = [
        x for x in named if x in sparse or (x not in owners.values() and is_trainable(named[x]))
    ]
    grads = jax.eval_shape(lambda: {name: gradient(name, named[name]) for name in trained})
    return list(requested(jaxprs.without_dead_code(jax.make_jaxpr(step)(leaves, grads))))
