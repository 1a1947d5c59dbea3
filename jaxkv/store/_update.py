"""What a push does to one key, as pure functions."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxkv.optim._apply import apply_updates
from jaxkv.optim._final import checked_update
from jaxkv.sparse._row_sparse import RowSparse, from_merged, listings, merge_entries
from jaxkv.store._base import Key, KVStoreError
from jaxkv.store._compression import Compression
from jaxkv.store._membership import setting_fact
from jaxkv.store._reduce import Value, gather, replicated_axes, sum_list, sum_over_axis

Updater = Callable[[Any, Any, jax.Array], Any]


class Record(NamedTuple):
    """All that a store holds for one key. The fields' names appear in checkpoints.

    Attributes:
        value: The stored array.
        optimizer_state: The optimizer's state for the parameters `{key: value}`, or None.
        residual: What compression left out, with one leading row for each position in the pushed
            list; None if the key is not compressed.
    """

    value: jax.Array
    optimizer_state: Any = None
    residual: jax.Array | None = None


class Push(NamedTuple):
    """The key that values go to, and whether they have been through compression already."""

    key: Key
    is_decoded: bool = False


@dataclasses.dataclass(frozen=True)
class Policy:
    """How a store treats what is pushed. At most one of `optimizer` and `updater` is set."""

    optimizer: optax.GradientTransformation | None = None
    updater: Updater | None = None
    compression: Compression | None = None

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:  # Leaves out `_hash`, which holds in one process.
        return Policy, (self.optimizer, self.updater, self.compression)

    @property
    def takes_gradients(self) -> bool:
        """Whether a pushed sum goes through an optimizer or an updater."""
        return self.optimizer is not None or self.updater is not None

    @functools.cached_property
    def facts(self) -> dict[str, str]:
        """What workers must agree on."""
        names = (field.name for field in dataclasses.fields(self))
        return {f"the {name}": setting_fact(getattr(self, name)) for name in names}

    def with_optimizer(self, optimizer: Any) -> "Policy":
        if not isinstance(optimizer, optax.GradientTransformation):
            raise KVStoreError(
                f"Expected an optimizer such as `jaxkv.sgd(0.1)`, but got {optimizer!r}. For a "
                "plain function, use `set_updater`."
            )
        return Policy(optimizer, None, self.compression)

    def with_updater(self, updater: Any) -> "Policy":
        if not callable(updater) or updater.__hash__ is None:
            raise KVStoreError(
                "An updater must be a hashable function `(key, merged, stored) -> new_stored`, "
                f"but got {updater!r}. For an optimizer, use `set_optimizer`."
            )
        return Policy(None, updater, self.compression)

    @functools.cached_property
    def _hash(self) -> int:  # Every eager push asks, and hashing an optimizer is slow.
        return hash((self.optimizer, self.updater, self.compression))


def apply_pushes(
    policy: Policy,
    pushes: tuple[Push, ...],
    records: Sequence[Record],
    values: Sequence[Sequence[Value]],
    axis_name: Hashable | None = None,
) -> list[Record]:
    """Sums each key's values, over their list and over the axis, and updates its record."""
    updated = []
    for (key, is_decoded), record, parts in zip(pushes, records, values, strict=True):
        compression = None if is_decoded or record.residual is None else policy.compression
        merged, residual = _merge(parts, compression, record.residual, axis_name)
        updated.append(Record(*_update(policy, key, merged, record), residual))
    return updated


def _merge(
    parts: Sequence[Value],
    compression: Compression | None,
    residual: Any,
    axis_name: Hashable | None,
) -> tuple[Value, Any]:
    dense = {i: part for i, part in enumerate(parts) if not isinstance(part, RowSparse)}
    sparse = [part for part in parts if isinstance(part, RowSparse)]
    sums: list[Value] = []
    if compression is not None and dense:
        total, residual = _compressed_sum(compression, dense, residual, axis_name)
        sums, dense = [total], {}
    # The kinds cross the axis apart, so that rows are not densified on the way.
    own = [sum_list(kind) for kind in (list(dense.values()), sparse) if kind]
    sums += own if axis_name is None else [sum_over_axis(value, axis_name) for value in own]
    return sum_list(sums), residual


def _compressed_sum(
    compression: Compression,
    by_position: dict[int, jax.Array],
    residual: jax.Array,
    axis_name: Hashable | None,
) -> tuple[jax.Array, jax.Array]:
    if axis_name is not None and replicated_axes(residual, axis_name):
        raise KVStoreError(
            "With compression each device keeps a residual of its own, but `shard_map` was told "
            f"that the whole store is replicated. Use `kv.partition_specs({axis_name!r})` for the "
            "store in `in_specs` and `out_specs`."
        )
    words, residual = encode_each(compression, by_position, residual)
    words = words if axis_name is None else gather(words, axis_name)
    return compression.decode_sum(words, residual.shape[1:]), residual


def encode_each(
    compression: Compression, by_position: dict[int, jax.Array], residual: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A row of words for each dense value of a pushed list, and the list's new residuals."""
    if (missing := max(by_position) + 1 - len(residual)) > 0:
        residual = jnp.pad(residual, [(0, missing)] + [(0, 0)] * (residual.ndim - 1))
    messages = []
    for position, value in by_position.items():
        words, left_over = compression.encode(value, residual[position])
        messages.append(words)
        residual = residual.at[position].set(left_over)
    return jnp.stack(messages), residual


def _update(policy: Policy, key: Key, merged: Value, record: Record) -> tuple[jax.Array, Any]:
    """The key's new value and optimizer state."""
    if policy.optimizer is None:
        return replaced(policy.updater, key, merged, record.value), None
    # Under its key, so that masks can go by name and each key draws noise of its own.
    params, state = {key: record.value}, record.optimizer_state
    updates, state = optimizer_step(policy.optimizer.update, {key: merged}, state, params)
    return apply_updates(params, updates)[key], state


def optimizer_step(update: Callable[..., Any], grads: Any, state: Any, params: Any) -> Any:
    """The updates and the new state, which keeps its dtypes."""
    updates, new_state = checked_update(update, grads, state, params)
    return updates, jax.tree.map(_with_dtype_of, new_state, state)


def replaced(updater: Updater | None, key: Key, merged: Value, stored: jax.Array) -> jax.Array:
    """A key's new value where there is no optimizer."""
    if updater is not None:
        merged = updater(key, _coalesced(merged), stored)
        if getattr(merged, "shape", None) != stored.shape:
            raise KVStoreError(
                f"The updater must return the new value of the key {key!r}, of shape "
                f"{stored.shape}, but returned {getattr(merged, 'shape', merged)!r}. Arrays do not "
                "change in place: write `return stored + merged`."
            )
    return as_dense(merged, stored.dtype)


def unaliased(state: Any, params: Any) -> Any:
    """State may start as a weight itself, or as one array twice; a buffer is donated only once."""
    seen = set(map(id, jax.tree.leaves(params)))

    def distinct(leaf: Any) -> Any:
        is_repeat = id(leaf) in seen
        seen.add(id(leaf))
        return jnp.copy(leaf) if is_repeat else leaf

    return jax.tree.map(distinct, state)


def as_dense(value: Any, dtype: Any) -> jax.Array:
    """A dense array that is not weakly typed, since that would compile the next push anew."""
    if isinstance(value, RowSparse):
        return jnp.zeros(value.shape, dtype) + value
    return jnp.asarray(value, dtype) if isinstance(value, jax.Array) else jnp.array(value, dtype)


def _with_dtype_of(new: Any, old: Any) -> Any:
    # Given a float32 sum, stock optax would widen the state of narrow weights.
    return new.astype(old.dtype) if hasattr(old, "dtype") and new.dtype != old.dtype else new


def _coalesced(merged: Value) -> Value:
    """As `RowSparse.coalesce`, but keeps the sums wide and the count of listings."""
    if not isinstance(merged, RowSparse):
        return merged
    plan, sums = merge_entries(merged)
    order = jnp.argsort(plan.ids)
    counts = plan.sum(listings(merged))
    return from_merged(plan.ids[order], sums[order], counts[order], merged.shape)
