"""Small values, meshes, and readings of compiled programs."""

import math
import re

import jax
import numpy as np

from jaxkv import RowSparse

SHAPE = (5, 2)
TYPES = ["local", "device"]


def draw(seed, *leading):
    """Multiples of 1/8, whose sums are exact."""
    eighths = np.random.default_rng(seed).integers(-12, 13, (*leading, *SHAPE))
    return (eighths / 8).astype(np.float32)


# One compilation in place of one for each operation and device.
make_rows = jax.jit(RowSparse, static_argnums=2)


def rows_of(ids, value=1.0, shape=SHAPE):
    return make_rows(np.int32(ids), np.full((len(ids), *shape[1:]), value, np.float32), shape)


def densified(rows):
    """NumPy's reading of a RowSparse."""
    dense = np.zeros((rows.shape[0] + 1, *rows.shape[1:]), np.float32)
    np.add.at(dense, np.asarray(rows.indices), np.asarray(rows.values, np.float32))
    return dense[:-1]


def spread(values):
    """One value on each device."""
    return [jax.device_put(v, d) for v, d in zip(values, jax.devices(), strict=False)]


def mesh_of(count):
    return jax.sharding.Mesh(jax.devices()[:count], ("i",), (jax.sharding.AxisType.Auto,))


def on_mesh(function, count, in_specs, out_specs, **options):
    mapped = jax.shard_map(
        function, mesh=mesh_of(count), in_specs=in_specs, out_specs=out_specs, **options
    )
    return jax.jit(mapped)


def bytes_sent(function, *args):
    """The size of one device's operands to the collectives of a compiled program."""
    text = function.lower(*args).compile().as_text()
    collective = r"= (.*?) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\("
    devices = int(re.search(r"num_partitions=(\d+)", text)[1])
    total = 0
    for result, operation in re.findall(collective, text):
        for bits, sizes in re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", result):
            size = int(bits) // 8 * math.prod(int(n) for n in sizes.split(",") if n)
            total += size // devices if operation == "all-gather" else size
    return total
