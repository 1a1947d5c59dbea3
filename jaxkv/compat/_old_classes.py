"""Today's object for each of jaxkv's that 6a60baa or 81e6be5 could pickle in a state.

A conversion takes an old object's fields, by their old names and in their old order. They have
been converted already. The old layouts of arrays are spelled out here, since today's may change.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxkv import keys, sparse, store
from jaxkv.core import KVStoreError, PyTree, Shape, WorkerError
from jaxkv.distributed import meshes, replicated
from jaxkv.distributed.reducers import Compression
from jaxkv.optim import catch_up, rules, wrappers
from jaxkv.optim.core import OptimizerState
from jaxkv.optim.state import relisted
from jaxkv.optim.step import AccumulateState, Pending
from jaxkv.tables import Policy, Table
from jaxkv.tables.mesh import MeshTable
from jaxkv.tables.offload import Host, OffloadedTable, host_mesh
from jaxkv.train.state import Skeleton, TrainState

_LINE = 128  # The numbers in one line of a packed table.


def _with_fields(today: Callable[..., Any], names: str) -> Callable[..., Any]:
    """The conversion of a class that still has the fields that it had."""

    def convert(*arguments: Any, **fields: Any) -> Any:
        return today(**signature.bind(*arguments, **fields).arguments)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in names.split()])
    convert.__signature__ = signature  # type: ignore[attr-defined]
    return convert


def _row_sparse(_shape: Shape, _sealed_ids: jax.Array, _values: jax.Array) -> sparse.RowSparse:
    """A sealed id is two words: the id plus one, or 0 for padding; and its count less one."""
    ids, repeats = jax.random.key_data(_sealed_ids).astype(jnp.int32).T
    return sparse.from_merged(ids - 1, _values, repeats + 1, tuple(_shape))


def _rows_of_leaves(shape: Shape, leaves: list[jax.Array]) -> sparse.RowSparse:
    return _row_sparse(shape, *leaves)


def _stacked_rows_of_leaves(shape: Shape, leaves: list[jax.Array]) -> sparse.RowSparse:
    return sparse.as_stacked(_row_sparse(sparse.flat_shape(shape), *leaves), shape)


def _history(now: Any, live_blocks: Any, eps: Any, head: Any, middle: Any, tail: Any) -> Any:
    """Converts an old history. It had no `cuts`, and zeros say that no span is cut."""
    cuts = jnp.zeros_like(head.shrink, jnp.uint16) if head.knee else None
    spans = {"head": head, "middle": middle, "tail": tail}
    return catch_up.History(now=now, live_blocks=live_blocks, eps=eps, cuts=cuts, **spans)


def _pending(sums: Any, listings: Any, touched: Any, num_touched: Any) -> Pending:
    """Converts old pending gradients, and rebuilds their list of touched rows from the counts.

    The old list of a sharded table held places in its shards, and not ids.
    """
    pending = Pending(sums=sums, listings=listings, touched=touched, num_touched=num_touched)
    return relisted(pending, np.asarray, lambda listed, _: jnp.asarray(listed))


class _OldLayout(NamedTuple):
    """Row `r` was row `r // num_shards` of shard `r % num_shards`, and shards were padded alike."""

    num_rows: int
    num_shards: int


class _OldPacking(NamedTuple):
    """A shard's rows were padded to a width that divides a line, or to whole lines."""

    shard_shape: Shape
    is_stack: bool

    def unpacked(self, lines: jax.Array, num_shards: int) -> jax.Array:
        row_axes = 2 if self.is_stack else 1
        rows, width = math.prod(self.shard_shape[:row_axes]), math.prod(self.shard_shape[row_axes:])
        padded = 2 ** (width - 1).bit_length() if width < _LINE else -(-width // _LINE) * _LINE
        shards = lines.reshape(num_shards, -1, padded)[:, :rows, :width]
        return shards.reshape(-1, *self.shard_shape[1:])


def _whole_table(
    stored: jax.Array,
    layout: _OldLayout,
    table: str,
    packing: _OldPacking | None = None,
    lists_rows: bool = False,
) -> jax.Array:
    """The plain array of one that was sharded or packed."""
    rows = packing.unpacked(stored, layout.num_shards) if packing else stored
    shards = rows.reshape(layout.num_shards, -1, *rows.shape[1:])
    return shards.swapaxes(0, 1).reshape(rows.shape)[: layout.num_rows]


def _whole_length(stored: jax.Array, layout: Any, table: str, packing: None) -> jax.Array:
    """The number of rows that `accumulate` had listed, summed over the shards."""
    return stored.sum(dtype=stored.dtype)


class _OldDirectory(NamedTuple):
    """A vocabulary's hash table."""

    words: jax.Array
    totals: jax.Array
    slots: int  # How many keys it has room for.
    evict: str | None

    def as_saved(self) -> dict[str, jax.Array]:
        """In the form that a checkpoint's vocabulary is restored from, which uses up `entries`."""
        return {"entries": jnp.array(self.words), "totals": self.totals}


def _vocabulary(
    _settings: tuple[int, Any], _rows: _OldDirectory, _waiting: _OldDirectory | None
) -> keys.Vocabulary:
    min_count, initializer = _settings
    empty = keys.Vocabulary(_rows.slots + 1, min_count, _rows.evict, initializer)
    saved = {"rows": _rows.as_saved(), "waiting": _waiting and _waiting.as_saved(), "record": None}
    return empty.from_portable(saved)


def _vocabularies(_groups: Any, members: Any, columns: Any, names: Any) -> keys.Vocabularies:
    return keys.Vocabularies(_groups, members)


def _store_settings(
    type: str,
    donate: bool,
    policy: Policy,
    num_residuals: int,
    uncompressed: frozenset[int | str],
    timeout: float | None = None,
    servers: None = None,
) -> store.StoreSettings:
    return store.StoreSettings(type, donate, policy, num_residuals, uncompressed, timeout)


def _kvstore(_settings: store.StoreSettings, _records: dict[Any, Any]) -> store.KVStore:
    return store.assembled(_settings, _records)


def _host(folder: None, resident: tuple[int, ...]) -> Host:
    """Converts an old `Host`, which never has a folder, since that could not be pickled.

    `resident` is dropped, because the first step decides again which arrays leave the host.
    """
    return Host(None)


def _train_state(
    step: jax.Array,
    model_state: PyTree,
    loss_scale: wrappers.DynamicLossScale | None,
    kvstore: store.KVStoreBase | None,
    key: jax.Array | None,
    stored_params: PyTree,
    stored_opt_state: PyTree,
    residuals: dict[str, jax.Array] | None,
    skeleton: Skeleton,
    awaits_gradient: bool,
    vocabularies: keys.Vocabularies | None = None,
    host: Host | None = None,
    keyed: frozenset[str] = frozenset(),
) -> TrainState:
    """Its `kvstore` was a custom store, or a built-in one with one key for all the weights."""
    arrays, store_settings = (stored_params, stored_opt_state), None
    if isinstance(kvstore, store.KVStore):
        (record,) = jax.tree.leaves(kvstore, lambda node: isinstance(node, store.KeyRecord))
        arrays, store_settings = (record.value, record.optimizer_state), store.settings_of(kvstore)
        kvstore = None

    device = replicated(meshes.mesh_over(jax.local_devices()[:1]))
    small = {"step": step, "model_state": model_state, "loss_scale": loss_scale, "key": key}
    small["run"] = None  # The first step starts one.
    home = replicated(host_mesh()) if host else device
    (params, opt_state), vocabularies = jax.device_put((arrays, vocabularies), home)
    table: Table = MeshTable.unbound(params, opt_state)
    if host:
        table = OffloadedTable.unbound(params, opt_state, host)
    return TrainState(
        table=table,
        skeleton=skeleton,
        reducer_state=jax.device_put(residuals, device) if kvstore is None else kvstore,
        vocabularies=vocabularies,
        store_settings=store_settings,
        awaits_gradient=host is not None,
        keyed=keyed,
        **jax.device_put(small, device),
    )


def _rowwise_adagrad(*arguments: Any, **settings: Any) -> optax.GradientTransformation:
    """Its sum started at 0.1, and a pickle holds only the settings that were given."""
    if len(arguments) < 2:
        settings.setdefault("initial_accumulator_value", 0.1)
    return rules.rowwise_adagrad(*arguments, **settings)


def _with_default(function: Callable[..., Any], name: str, default: Any) -> inspect.Signature:
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature(
        [own.replace(default=default) if own.name == name else own for own in parameters]
    )


# `optax.inject_hyperparams` reads the defaults from here.
_rowwise_adagrad.__signature__ = _with_default(  # type: ignore[attr-defined]
    rules.rowwise_adagrad, "initial_accumulator_value", 0.1
)

# The public functions whose defaults have changed, by their old modules and names.
OLD_FUNCTIONS = {
    ("jaxkv.optim._adagrad", "rowwise_adagrad"): _rowwise_adagrad,
    ("jaxkv.optim.rules._adagrad", "rowwise_adagrad"): _rowwise_adagrad,
}

CONVERSIONS: dict[str, Callable[..., Any]] = {
    "RowSparse": _row_sparse,
    "RowSparse.tree_unflatten": _rows_of_leaves,
    "StackedRows.tree_unflatten": _stacked_rows_of_leaves,
    # Optimizers' states.
    "OptimizerState": _with_fields(OptimizerState, "count slots master scalars"),
    "CatchUpState": _with_fields(catch_up.CatchUpState, "count slots master scalars backlogs"),
    "Backlog": _with_fields(catch_up.Backlog, "history lags"),
    "History": _history,
    "Span": _with_fields(catch_up.Span, "shrink kept drift pull knee"),
    "Lag": _with_fields(catch_up.Lag, "last_step at_most"),
    "AccumulateState": _with_fields(AccumulateState, "mini_step pending inner_state"),
    "Pending": _pending,
    "EmaState": _with_fields(wrappers.EmaState, "count decay gaps inner_state"),
    "Gap": _with_fields(wrappers.Gap, "values steps"),
    # Vocabularies.
    "Vocabulary": _vocabulary,
    "Vocabularies": _vocabularies,
    "Directory": _OldDirectory,
    "Slots": lambda capacity: capacity,
    # Stores.
    "KVStore": _kvstore,
    "Settings": _store_settings,
    "_Settings": _store_settings,
    "Record": _with_fields(store.KeyRecord, "value optimizer_state residual"),
    "Policy": _with_fields(Policy, "optimizer updater compression"),
    "Compression": _with_fields(Compression, "kind threshold"),
    # Trainers' states.
    "TrainState": _train_state,
    "Skeleton": _with_fields(Skeleton, "structure others"),
    "Shards": _whole_table,
    "ListLengths": _whole_length,
    "RowLayout": _OldLayout,
    "Packing": _OldPacking,
    "Host": _host,
}

# These need no conversion, and nor do the other public functions.
UNCHANGED: dict[str, Any] = {
    "DynamicLossScale": wrappers.DynamicLossScale,
    "Transformation": optax.GradientTransformationExtraArgs,
    "KVStoreBase": store.KVStoreBase,
    "KVStoreError": KVStoreError,
    "WorkerError": WorkerError,
    "small_normal": keys.small_normal,
}
