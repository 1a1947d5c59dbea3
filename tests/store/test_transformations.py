"""The store and `allreduce` inside jit, scan, pmap and shard_map."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from numpy.testing import assert_allclose, assert_array_equal

import jaxkv
from jaxkv import KVStoreError, RowSparse
from jaxkv.sparse._row_sparse import from_merged
from tests.store.helpers import (
    SHAPE,
    bytes_sent,
    densified,
    draw,
    make_rows,
    on_mesh,
    rows_of,
    spread,
)

STEPS = 3
W = draw(0)


def first(tree):
    return jax.tree.map(lambda x: x[0], tree)


def push_both(kv, dense, ids, **options):
    """Pushes a list of dense values to one key, and some of their rows to another."""
    rows = [make_rows(i, x[: len(i)], SHAPE) for i, x in zip(ids, dense, strict=True)]
    return kv.push(["dense", "rows"], [list(dense), rows], **options)


def eagerly(kv, dense, ids):
    for step in range(STEPS):
        kv = push_both(kv, spread(dense[step]), spread(ids[step]))
    return kv


def jitted(kv, dense, ids):
    step = jax.jit(push_both)
    for batch in zip(dense, ids, strict=True):
        kv = step(kv, *batch)
    return kv


def scanned(kv, dense, ids, **options):
    return jax.lax.scan(lambda kv, x: (push_both(kv, *x, **options), None), kv, (dense, ids))[0]


def pmapped(kv, dense, ids):
    count = dense.shape[1]
    step = jax.pmap(lambda kv, x, i: push_both(kv, x[None], i[None], axis_name="i"), "i")
    copies = jax.tree.map(lambda x: np.stack([x] * count), kv)
    for batch in zip(dense, ids, strict=True):
        copies = step(copies, *batch)
    return jax.tree.map(lambda x: np.asarray(x)[-1], copies)


def shard_mapped(kv, dense, ids):
    specs, split = kv.partition_specs("i"), P(None, "i")
    train = on_mesh(
        lambda *args: scanned(*args, axis_name="i"), dense.shape[1], (specs, split, split), specs
    )
    return train(kv, dense, ids)


def momentum_twin(dense, ids, compress):
    weights, traces = np.stack([W, W]), np.zeros((2, *SHAPE), np.float32)
    residuals = np.zeros_like(dense[0])
    for parts, listed in zip(dense, ids, strict=True):
        rows = np.zeros(SHAPE, np.float32)
        np.add.at(rows, listed, parts[:, : listed.shape[1]])
        if compress:
            residuals += parts
            parts = 0.5 * np.sign(residuals) * (np.abs(residuals) >= 0.5)
            residuals -= parts
        for k, grad, touched in [(0, parts.sum(0), slice(None)), (1, rows, np.unique(listed))]:
            traces[k, touched] = 0.5 * traces[k, touched] + grad[touched]
            weights[k, touched] -= 0.25 * traces[k, touched]
    return weights


@pytest.mark.parametrize("train", [eagerly, jitted, scanned, pmapped, shard_mapped])
@pytest.mark.parametrize(("count", "compress"), [(4, False), (3, True)])
def test_every_way_to_push_gives_the_same_weights(train, count, compress):
    dense = draw(1, STEPS, count)
    ids = np.random.default_rng(2).integers(SHAPE[0], size=(STEPS, count, 2), dtype=np.int32)
    kv = jaxkv.create("device", optimizer=jaxkv.sgd(0.25, momentum=0.5))
    if compress:
        kv = kv.set_gradient_compression("2bit", num_devices=count)
    kv = kv.init(["rows", "dense"], [W, W])

    trained = train(kv, dense, ids)

    assert jax.tree.structure(trained) == jax.tree.structure(kv)
    assert_array_equal(trained.pull(["dense", "rows"]), momentum_twin(dense, ids, compress))


def test_a_store_can_live_inside_jit_with_a_traced_rate():
    @jax.jit
    def run(rate, ids):
        kv, start = jaxkv.create(optimizer=jaxkv.sgd(rate), donate=True).broadcast("w", W)
        kv, after = kv.barrier().pushpull("w", start, out=jnp.zeros(SHAPE, jnp.float16))
        return after, kv.row_sparse_pull("w", ids)

    after, rows = run(0.5, jnp.array([[3, 0], [3, -1]]))
    assert_array_equal(after, (W / 2).astype(np.float16), strict=True)
    assert rows.indices.tolist() == [0, 3, 5, 5]
    assert_array_equal(rows.values, [W[0] / 2, W[3] / 2, [0, 0], [0, 0]])


def test_a_store_that_jit_closes_over_is_not_donated():
    kv = jaxkv.create("device", optimizer=jaxkv.sgd(1.0), donate=True).init("w", W)
    constants, rows = spread([W, W]), spread([rows_of([0], 0.0)] * 2)
    assert_array_equal(jax.jit(lambda g: kv.push("w", g).pull("w"))(W), 0 * W)
    assert_array_equal(jax.jit(lambda: kv.push("w", constants).pull("w"))(), -W)
    assert_array_equal(jax.jit(lambda: kv.push("w", rows).pull("w"))(), W)
    assert_array_equal(kv.pull("w"), W)


def test_equal_stores_are_traced_once():
    traces = []

    @jax.jit
    def step(kv):
        traces.append(kv)
        return kv.push("w", 1.0)

    for _ in range(2):
        kv = jaxkv.create("device", optimizer=jaxkv.adam(0.1)).set_gradient_compression("1bit")
        step(step(kv.init("w", 0.0)))
    assert len(traces) == 1


def test_misuse_is_refused_while_tracing():
    with pytest.raises(KVStoreError, match="shape"):
        jax.jit(lambda kv: kv.push("w", jnp.ones(3)))(jaxkv.create().init("w", W))


MAPS = {
    "vmap": lambda f, n: lambda x: first(jax.jit(jax.vmap(f, axis_name="i"))(x)),
    "pmap": lambda f, n: jax.pmap(f, "i", out_axes=None),
    "shard_map": lambda f, n: on_mesh(lambda x: f(x[0]), n, P("i"), P()),
    "unchecked": lambda f, n: on_mesh(lambda x: f(x[0]), n, P("i"), P(), check_vma=False),
}


@pytest.mark.parametrize("transformation", MAPS)
@pytest.mark.parametrize(("count", "mean"), [(3, True), (4, False)])
def test_allreduce(transformation, count, mean):
    def reduce(x):
        index = jax.lax.axis_index("i")
        tree = {
            "dense": x,
            "narrow": jnp.where(index == 0, 256, 1).astype(jnp.bfloat16),
            "rows": RowSparse(jnp.stack([index, 0, -1]), x[:3], SHAPE),
            "constant": rows_of([1]),
            "empty": rows_of([]),
            "none": None,
        }
        return jaxkv.allreduce(tree, "i", mean=mean)

    parts, divisor = draw(3, count), count if mean else 1
    got = MAPS[transformation](reduce, count)(parts)

    rows = np.zeros(SHAPE, np.float32)
    rows[:count] = parts[:, 0]
    rows[0] += parts[:, 1].sum(0)
    assert_allclose(got["dense"], parts.sum(0) / divisor, rtol=1e-6)
    assert_array_equal(got["narrow"], np.array((255 + count) / divisor, jnp.bfloat16), strict=True)
    assert_allclose(densified(got["rows"]), rows / divisor, rtol=1e-6, atol=1e-7)
    assert_allclose(densified(got["constant"])[1], count / divisor, rtol=1e-6)
    assert (got["empty"].values.shape, got["none"]) == ((0, 2), None)


@pytest.mark.parametrize(
    ("axes", "out_specs", "sums"), [("a", P("b"), [2, 4]), (("a", "b"), P(), [6])]
)
def test_allreduce_over_some_or_all_axes_of_a_mesh(axes, out_specs, sums):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))

    def reduce(x):
        return jaxkv.allreduce(RowSparse([0], x[0], (1,)), axes).todense()

    mapped = jax.shard_map(reduce, mesh=mesh, in_specs=P("a", "b"), out_specs=out_specs)
    assert jax.jit(mapped)(np.float32([[0, 1], [2, 3]])).tolist() == sums


def test_a_gradient_that_jax_has_already_summed_is_not_summed_again():
    kv = jaxkv.create("device", optimizer=jaxkv.sgd(1.0)).init("w", np.zeros(2, np.float32))

    def trained(grad, count=4, **options):
        def step(kv, x):
            return kv.push("w", grad(lambda w: jnp.sum(w * x))(kv.pull("w")), **options).pull("w")

        return on_mesh(step, count, (P(), P("i")), P())(kv, np.ones(count, np.float32)).tolist()

    with pytest.raises(KVStoreError, match=r"would apply it 4 times.*jaxkv.grad"):
        trained(jax.grad, axis_name="i")
    assert trained(jaxkv.grad, axis_name="i") == trained(jax.grad) == [-4, -4]
    assert trained(jax.grad, count=1, axis_name="i") == [-1, -1]


def test_reductions_keep_the_count_of_listings():
    optimizer = jaxkv.sgd(1.0, weight_decay=0.125, decay_per="entry")
    kv = jaxkv.create("device", optimizer=optimizer).init("w", np.ones(2, np.float32))

    def step(kv):
        twice = from_merged(jnp.array([1]), jnp.zeros(1), jnp.array([2]), (2,))
        averaged = jaxkv.allreduce(twice, "i", mean=True)
        return kv.push("w", twice, axis_name="i").pull("w"), kv.push("w", averaged).pull("w")

    assert_array_equal(on_mesh(step, 3, P(), P())(kv), [[1, 1 - 6 * 0.125]] * 2)


def test_the_bytes_of_a_sparse_push_follow_the_batch_and_not_the_table():
    width = 8

    def sent(num_rows, batch):
        def step(kv, ids):
            grad = jaxkv.grad(lambda table: jnp.sum(table[ids] ** 2))(kv.pull("w"))
            return kv.push("w", grad, axis_name="i")

        kv = jaxkv.create("device", optimizer=jaxkv.sgd(0.1)).init("w", jnp.ones((num_rows, width)))
        return bytes_sent(on_mesh(step, 4, (P(), P("i")), P()), kv, np.arange(4 * batch))

    bytes_per_entry = 4 * width + 8
    assert sent(1_000, 16) == sent(10_000, 16) == 16 * bytes_per_entry
    assert sent(1_000, 32) == 32 * bytes_per_entry
