"""Each server makes only its own rows of a table. None of this needs Ray."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkv.store.servers._partitioner import Partitioner
from jaxkv.store.servers._shard import Shard
from jaxkv.store.servers._shipping import exported, run_exported


def blocks_of(make, num_servers):
    types, partitioner = jax.eval_shape(make), Partitioner(num_servers)
    program = exported(make, types, partitioner)
    return [Shard(types, partitioner, s, program).snapshot() for s in range(num_servers)]


@pytest.mark.usefixtures("full_optimisation")
def test_servers_hold_the_bits_of_the_whole():
    def make():
        table = 0.1 * jax.random.normal(jax.random.key(0), (20_002, 8))
        return table.at[0].set(0), jnp.arange(10.0), jnp.arange(2.0), 0.5

    table, vector, short, number = map(np.asarray, jax.jit(make)())

    for server, blocks in enumerate(blocks_of(make, 3)):
        expected = table[server::3], vector[server::3], short, number
        for block, own in zip(blocks, expected, strict=True):
            np.testing.assert_array_equal(block, own, strict=True)


def test_a_table_that_cannot_be_made_in_pieces_is_made_whole_with_a_warning():
    make = lambda: {"items": jnp.arange(160_008.0).reshape(-1, 8).sort(axis=0)}  # noqa: E731

    with pytest.warns(UserWarning, match=r"params\['items'\].*`sort`"):
        blocks = blocks_of(make, 2)

    np.testing.assert_array_equal(blocks[1][0], make()["items"][1::2])


@pytest.mark.parametrize(
    ("rows", "dtype", "servers"), [(10_000_001, "float32", 8), (20_000, "bfloat16", 1)]
)
def test_a_server_needs_little_scratch(rows, dtype, servers):
    make = lambda: (0.1 * jax.random.normal(jax.random.key(0), (rows, 64))).astype(dtype)  # noqa: E731
    like, partitioner, last = jax.eval_shape(make), Partitioner(servers), servers - 1
    program, shape = exported(make, like, partitioner), partitioner.block_shape(like, last)

    memory = (
        jax.jit(lambda: run_exported(program, last, [shape])).lower().compile().memory_analysis()
    )

    assert memory.temp_size_in_bytes <= 3 * np.prod(shape) * like.dtype.itemsize
