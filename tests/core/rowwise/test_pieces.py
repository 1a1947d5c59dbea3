"""Rows that are made alone have the bits that they have in the whole array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.extend.random import threefry2x32_p
from jax.nn import initializers
from jax.sharding import PartitionSpec as P

from jaxkv.core.rowwise import fill_in_chunks, in_pieces

ROWS, WIDTH = SHAPE = 1003, 8
IDS = np.array([0, 1, 2, 3, 500, 1002, 1001, 0, 499, 777], np.int32)


def key(seed=0):
    return random.key(seed)


def normal(shape=SHAPE, seed=0):
    return random.normal(key(seed), shape)


def unit_rows(table):
    return table / jnp.linalg.norm(table, axis=1, keepdims=True)


def flax_embeddings():
    linen, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")
    return linen.Embed(*SHAPE).init(key(), IDS), nnx.Embed(*SHAPE, rngs=nnx.Rngs(1)).embedding[...]


def rows_of(make, ids=IDS):
    return jax.jit(lambda ids: [piece.rows(ids) for piece in in_pieces(make)])(ids)


def obstacle_of(make):
    found = []
    jax.eval_shape(lambda: found.extend(piece.obstacle for piece in in_pieces(make)))
    return found[0]


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert np.asarray(found).tobytes() == np.asarray(expected).tobytes()


MAKERS = {
    "constants": lambda: (
        jnp.zeros(SHAPE),
        jnp.full(ROWS, 0.3),
        jnp.tile(jnp.arange(3), (ROWS, 1)),
    ),
    "ranges": lambda: (jnp.sin(jnp.arange(ROWS * 8.0).reshape(-1, 8)), jnp.eye(*SHAPE)),
    "bits": lambda: [random.bits(key(), (ROWS, 2, 3), f"uint{width}") for width in (8, 16, 32)],
    "scaled": lambda: (0.1 * normal(), (normal() / 3).astype(jnp.bfloat16)),
    "uniform": lambda: random.uniform(random.PRNGKey(3), SHAPE, jnp.bfloat16, -0.3, 0.7),
    "initializers": lambda: initializers.lecun_normal()(random.split(key())[1], SHAPE),
    "flax": flax_embeddings,
    "equinox": lambda: pytest.importorskip("equinox").nn.Embedding(*SHAPE, key=key()),
    "unit rows": lambda: unit_rows(jax.nn.relu(normal()) + 1),
    "transposed": lambda: random.uniform(key(), (WIDTH, ROWS)).T,
    "reversed and added to": lambda: random.uniform(key(), SHAPE)[::-1].at[0].add(1),
    "a row set": lambda: random.uniform(key(), SHAPE).at[0].set(0).at[-1].set(jnp.arange(8.0)),
    "rows set": lambda: [
        jnp.ones(SHAPE).at[1:501].set(random.uniform(key(), (500, 8))).at[:, 2].set(5),
        jnp.ones(SHAPE).at[jnp.array([3, 2000, 1])].set(jnp.arange(24.0).reshape(3, 8)),
        jnp.ones(ROWS).at[2000].set(3, mode="clip"),
    ],
    "joined": lambda: [
        jnp.concatenate([np.ones((2, 8), "f"), jnp.zeros((498, 8)), normal((503, 8))]),
        jnp.concatenate([jnp.ones((ROWS, 1)), random.uniform(key(), SHAPE)], axis=1),
        jnp.pad(random.uniform(key(), (1000, 8)), ((2, 1), (0, 0)), constant_values=7),
    ],
    "sliced": lambda: random.uniform(key(), (2100, 9))[5:2011:2, 1:],
    "a factor for each row": lambda: (
        jnp.ones((ROWS, 32)) * np.linspace(0, 1, ROWS, dtype="f")[:, None]
    ),
}


@pytest.mark.usefixtures("full_optimisation")
@pytest.mark.parametrize("name", MAKERS)
def test_rows_have_the_bits_of_the_whole(name):
    wholes = jax.tree.leaves(jax.jit(MAKERS[name])())

    for rows, whole in zip(rows_of(MAKERS[name]), wholes, strict=True):
        assert_same_bits(rows, np.asarray(whole)[IDS])


def test_draws_of_64_bits():
    with jax.enable_x64():
        make = lambda: random.uniform(key(), SHAPE, jnp.float64)  # noqa: E731
        assert_same_bits(rows_of(make)[0], np.asarray(make())[IDS])


@pytest.mark.parametrize("width", [6, 70_001])
def test_positions_past_32_bits(width):
    ids = np.array([0, 2**32 // width, 2**31 - 2, 1_234_567_891], np.int32)
    positions = ids.astype(np.uint64)[:, None] * width + np.arange(width, dtype=np.uint64)
    words = (positions >> 32).astype(np.uint32), positions.astype(np.uint32)
    first, second = threefry2x32_p.bind(*random.key_data(key(5)), *words)

    (rows,) = rows_of(lambda: random.bits(key(5), (2**31 - 1, width), np.uint32), ids)

    assert_same_bits(rows, first ^ second)


def without_partitionable_bits():
    with jax.threefry_partitionable(False):
        return normal()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: random.normal(random.key(0, impl="rbg"), SHAPE), "other than threefry"),
        (without_partitionable_bits, "jax_threefry_partitionable"),
        (lambda: initializers.orthogonal()(key(), SHAPE), "test_pieces.py"),
        (lambda: 2 * jnp.asarray(np.ones(SHAPE, "f")), "constants"),
        (lambda: jax.pure_callback(np.ones, jax.ShapeDtypeStruct(SHAPE, "f"), 1), "callback"),
        (lambda: normal() / (1 + normal().max()), "reduce_max"),
        (lambda: jnp.cumsum(normal(), axis=0), "cumsum"),
        (lambda: jnp.sort(normal(), axis=0), "sort"),
        (lambda: normal((8, ROWS)).reshape(SHAPE), "reshape"),
        (lambda: normal().at[0, 1].set(0), "scatter"),
        (lambda: normal().at[0].max(1), "scatter"),
        (lambda: 1.0, "no rows"),
    ],
)
def test_anything_else_is_an_obstacle(make, words):
    assert words in obstacle_of(make)


def test_only_a_large_table_with_an_obstacle_warns():
    def check(shape, change):
        jax.eval_shape(lambda: in_pieces(lambda: change(normal(shape)))[0].warn_if_whole("items"))

    check((20_000, 8), jnp.tanh)
    check((2_000, 8), lambda x: jnp.cumsum(x, axis=0))
    check((1_000, 1_000), lambda x: jnp.cumsum(x, axis=0))
    with pytest.warns(UserWarning, match=r"items, of shape \(20000, 8\).*test_pieces.py"):
        check((20_000, 8), lambda x: jnp.cumsum(x, axis=0))


@pytest.mark.usefixtures("full_optimisation")
def test_each_device_makes_its_own_rows_in_a_loop():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ["x"])

    def make(seed):
        table = 0.02 * random.truncated_normal(key(seed), -2, 2, (4 * ROWS, WIDTH)) + 0.1
        return unit_rows(table).at[0].set(0)

    @jax.jit
    def in_shards(seed):
        (piece,) = in_pieces(lambda: make(seed))

        def own():
            return fill_in_chunks(lambda x: piece.rows(x + ROWS * lax.axis_index("x")), ROWS)

        return jax.shard_map(own, mesh=mesh, in_specs=(), out_specs=P("x"), check_vma=False)()

    expected = jax.jit(make)(3)
    assert_same_bits(in_shards(3), expected)
    with jax.set_mesh(mesh):
        assert_same_bits(in_shards(3), expected)


@pytest.mark.usefixtures("full_optimisation")
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", ["ranges", "rows set", "joined", "a factor for each row"])
def test_devices_may_ask_for_rows_past_the_last(name, check_vma):
    mesh, count = jax.sharding.Mesh(np.array(jax.devices()), ["x"]), 600

    def own(piece):
        return fill_in_chunks(lambda x: piece.rows(x + count * lax.axis_index("x")), count)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(), out_specs=P("x"), check_vma=check_vma)
    def in_shards():
        return [own(piece) for piece in in_pieces(MAKERS[name])]

    for rows, whole in zip(in_shards(), jax.tree.leaves(jax.jit(MAKERS[name])()), strict=True):
        assert_same_bits(np.asarray(rows)[:ROWS], whole)


@pytest.mark.parametrize("count", [0, 5, 4097, 5000])
def test_chunks_cover_every_place(count):
    assert fill_in_chunks(lambda places: 2 * places, count).tolist() == [*range(0, 2 * count, 2)]
