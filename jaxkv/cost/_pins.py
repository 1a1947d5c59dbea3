"""Pinning a function's tables to the layout in which their rows are looked up.

A TPU's compiler stores a narrow table by columns, but looks it up and updates it by rows, and so
copies it there and back in each step. `jax.jit` takes a placed argument in the layout that it has.
So it is enough to lay a table out by rows once, and to have each step return it that way.
"""

import collections
import math
from typing import Any, NamedTuple

import jax
from jax.experimental.layout import Format, Layout
from jax.sharding import Sharding

from jaxkv.core import LARGE_TABLE, PyTree, flatten

_PLATFORMS_THAT_REORDER = ("tpu",)


class Pins(NamedTuple):
    """Where to put some of a function's flat arguments, and the `out_shardings` to match."""

    inputs: dict[int, Any]
    outputs: PyTree


def reorders(platform: str) -> bool:
    """Whether a platform's compiler may choose to store a table by columns."""
    return platform in _PLATFORMS_THAT_REORDER


def may_need_pins(leaves: list[Any]) -> bool:
    """Whether some table is, or will be, stored in another order than by rows."""
    return any(
        reorders(_devices(x)[0].platform) or not _is_in(x, _by_rows(x))
        for x in leaves
        if _may_go_by_column(x)
    )


def is_large(leaf: Any) -> bool:
    return math.prod(getattr(leaf, "shape", ())) >= LARGE_TABLE


def awaits_placement(traced: jax.stages.Traced, leaves: list[Any], in_shardings: PyTree) -> bool:
    """Whether JAX has yet to choose the devices of a table. A pin would have to name them."""
    unplaced = [x for x in leaves if _may_go_by_column(x) and not is_placed(x)]
    if not unplaced:
        return False
    devices = {device for x in leaves if is_placed(x) for device in _devices(x)}
    if jax.tree.leaves(in_shardings) or len(devices.union(*map(_devices, unplaced))) > 1:
        return True
    return "mhlo.num_partitions = 1 " not in traced.lower().as_text()


def pins_for(traced: jax.stages.Traced, leaves: list[Any], out_shardings: PyTree) -> Pins | None:
    """Pins each table that is donated and returned. Any other would be copied at every call."""
    infos = jax.tree.leaves(traced.args_info)
    donated = [i for i, info in enumerate(infos) if info.donated]
    waiting = collections.defaultdict(list)
    for i in (i for i in donated if _may_go_by_column(leaves[i])):
        waiting[infos[i].shape, infos[i].dtype].append(i)
    results, structure = flatten(traced.out_info)
    outputs = _by_leaf(out_shardings, traced.out_info)
    inputs: dict[int, Any] = {}
    for number, result in enumerate(results):  # JAX pairs them for donation in the same order.
        if not (queue := waiting[result.shape, result.dtype]):
            continue
        i = queue.pop(0)
        if not isinstance(given := outputs[number], Format):  # Or else the caller chose a layout.
            inputs[i] = Format(_by_rows(result), _sharding(leaves[i]))
            if isinstance(given, jax.P):
                given = jax.NamedSharding(jax.sharding.get_mesh(), given)
            outputs[number] = Format(_by_rows(result), given or inputs[i].sharding)
    if not inputs:
        return None
    if not all(is_placed(leaves[i]) for i in inputs):
        # All results will be placed. Were the rest of the state not, the next call would compile.
        device = next(iter(inputs.values())).sharding
        inputs = {i: device for i in donated if not is_placed(leaves[i])} | inputs
    return Pins(inputs, structure.unflatten(outputs))


def misplaced(leaves: list[Any], places: dict[int, Any]) -> dict[int, Any]:
    """The pins of the arguments that have another layout. A loop has none after one call."""
    return {
        i: place
        for i, place in places.items()
        if not (is_placed(leaves[i]) and _is_in(leaves[i], place.layout))
    }


def moved(leaf: Any, place: Format | Sharding) -> jax.Array:
    """Copies a donated argument into its pinned layout, and frees a table's old buffer."""
    return jax.device_put(leaf, place, donate=isinstance(place, Format))


def as_if_moved(leaf: Any, place: Format | Sharding) -> jax.ShapeDtypeStruct:
    type = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(type.shape, type.dtype, sharding=place, weak_type=type.weak_type)


def is_placed(leaf: Any) -> bool:
    """Whether an argument is committed to particular devices."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return isinstance(getattr(leaf.sharding, "mesh", None), jax.sharding.Mesh) or isinstance(
            leaf.sharding, jax.sharding.SingleDeviceSharding
        )
    return getattr(leaf, "committed", False)


def _may_go_by_column(leaf: Any) -> bool:
    return is_large(leaf) and max(leaf.shape[:-1], default=0) > leaf.shape[-1]


def _by_rows(leaf: Any) -> Layout:
    return Layout(tuple(range(len(leaf.shape))))


def _is_in(leaf: Any, layout: Any) -> bool:
    own = getattr(getattr(leaf, "format", None), "layout", None)
    return not isinstance(own, Layout) or own.major_to_minor == layout.major_to_minor


def _sharding(leaf: Any) -> Sharding:
    if isinstance(leaf, jax.Array) or is_placed(leaf):
        return leaf.sharding
    return jax.device_put(0).sharding  # The default device, which a context may have changed.


def _devices(leaf: Any) -> list[jax.Device]:
    return list(_sharding(leaf).device_set)


def _by_leaf(prefix: PyTree, tree: PyTree) -> list[Any]:
    """What a prefix of a tree, in which None is a value, gives each of the tree's leaves."""
    values, structure = flatten(prefix, lambda x: x is None)
    subtrees = structure.flatten_up_to(tree)
    return [x for x, part in zip(values, subtrees, strict=True) for _ in jax.tree.leaves(part)]
