"""Kernels give what XLA gives, on drawn shapes, types and ids."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkv
from jaxkv import RowSparse, sparse
from tests.kernels.helpers import bits, both, make_step, on_cpu, paths

pytestmark = pytest.mark.usefixtures("backend")

ROW_SHAPES = [(), (1,), (2,), (3,), (5,), (8,), (13,), (16,), (37,), (2, 3), (70,)]
FLOATS = ["float32", "float16", "bfloat16"]
INTEGERS = ["int32", "uint32", "int16", "uint8", "int64"]
FUSED = ["sgd", "adam", "adamw", "adamax", "nadam", "adabelief", "rowwise_adam", "adagrad", "lion"]
FUSED += ["rowwise_adagrad", "proximal_adagrad", "adadelta", "rmsprop", "ftrl", "ftml", "signum"]
FUSED += ["dcasgd"]
UNFUSED = {"lamb": "across rows", "lars": "across rows", "sgld": "the rule"}
OPTIONS = [
    {},
    {"weight_decay": 0.125, "clip_gradient": 1.0},
    {"clip_weights": 0.75},
    {"multi_precision": "stochastic"},
    {"multi_precision": False, "rescale_grad": 0.5},
    {"update_scale": lambda count: 0.5 + count},
]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def eighths(rng, shape, dtype="float32"):
    """Numbers whose sums are exact, so that no order of adding them is more right than another."""
    return (rng.integers(-8, 9, shape) / 8).astype(jnp.dtype(dtype))


def draw_ids(rng, shape, num_rows, dtype="int32"):
    """Repeats, padding, and ids as far out of range as their type allows."""
    limits = np.iinfo(dtype)
    wild = [-1, -num_rows, num_rows, num_rows + 1, limits.min, limits.max, 2**32, 2**32 + 1]
    wild = np.array([x for x in wild if limits.min <= x <= limits.max], dtype)
    ids = rng.integers(min(num_rows, limits.max), size=shape).astype(dtype)
    ids = np.where(rng.random(shape) < pick(rng, [0, 0.5]), ids % 3, ids)
    return np.where(rng.random(shape) < pick(rng, [0, 0.2, 0.2]), rng.choice(wild, shape), ids)


def assert_same(native, reference):
    jax.tree.map(lambda x, y: assert_array_equal(x, y, strict=True), native, reference)


def seeds(kinds, times):
    """The first seed of each kind is a quick test."""
    later = range(kinds, times * kinds)
    return [*range(kinds), *(pytest.param(seed, marks=pytest.mark.slow) for seed in later)]


@pytest.mark.parametrize("seed", seeds(len(FUSED) + len(UNFUSED), times=2))
def test_a_rule_steps_rows_as_in_xla(seed):
    rng, names = np.random.default_rng(seed), [*FUSED, *UNFUSED]
    name, dtype = names[seed % len(names)], FLOATS[seed % 3]
    optimizer = getattr(jaxkv, name)(0.125, **OPTIONS[seed // 3 % len(OPTIONS)])
    shape = (pick(rng, [1, 7, 300, 5000]), *ROW_SHAPES[seed % len(ROW_SHAPES)])
    size = pick(rng, [1, 40, 300])
    weights, ids = eighths(rng, shape, dtype), draw_ids(rng, size, shape[0])
    values = eighths(rng, (size, *shape[1:]), dtype)
    values[(ids < 0) | (ids >= shape[0])] = np.nan  # Padding means nothing.

    def step(weights, state, ids, values):
        updates, state = optimizer.update(RowSparse(ids, values, shape), state, weights)
        return optax.apply_updates(weights, updates), state, updates.todense()

    def warm_state(weights, values):
        everywhere = jnp.resize(jnp.nan_to_num(values), shape)
        return optimizer.update(everywhere, optimizer.init(weights), weights)[1]

    arguments = weights, jax.jit(warm_state)(weights, values), ids, values
    (new, state, update), (expected, expected_state, expected_update) = both(step, *arguments)

    reason = paths(step, *arguments)["stepping rows"]
    assert reason is None if name in FUSED else UNFUSED[name] in reason
    close = lambda x, y: assert_allclose(x, y, rtol=1e-5, atol=1e-6)  # noqa: E731
    jax.tree.map(close, state, expected_state)
    # The last bit of a float32 decides which way a tie is rounded.
    unit = max(float(jnp.finfo(dtype).eps), 1e-5)
    assert_allclose(new.astype(np.float32), expected.astype(np.float32), rtol=unit, atol=1e-6)
    assert np.mean(np.abs(update - expected_update) > 1e-5) < 0.01
    assert_array_equal(new, (weights.astype(np.float32) + update).astype(new.dtype))
    untouched = np.setdiff1d(np.arange(shape[0]), ids)
    assert_array_equal(bits(new[untouched]), bits(weights[untouched]))


LOOKUPS = {
    "index": lambda table, ids, factors: table[ids],
    "clip": lambda table, ids, factors: table.at[ids].get(mode="clip"),
    "fill": lambda table, ids, factors: table.at[ids].get(mode="fill", fill_value=3),
    "sum": lambda table, ids, factors: table[ids].sum(1),
    "take": lambda table, ids, factors: jnp.take(table, ids, axis=0, fill_value=2).sum(1),
    "weighted": lambda table, ids, factors: jnp.sum(
        sparse.per_row(factors, table[ids]) * table.at[ids].get(mode="clip").astype("float32"), 1
    ),
    "bag": lambda table, ids, factors: jaxkv.embedding_bag(table, ids % len(table) - 1, factors),
}


@pytest.mark.parametrize("seed", seeds(len(LOOKUPS), times=3))
def test_a_lookup_and_its_gradient_are_those_of_jax(seed):
    rng = np.random.default_rng(seed)
    kind, dtype = list(LOOKUPS)[seed % len(LOOKUPS)], FLOATS[seed % 3]
    id_type = "int32" if kind == "bag" else INTEGERS[seed % len(INTEGERS)]
    table = eighths(rng, (pick(rng, [1, 9, 200]), *pick(rng, ROW_SHAPES)), dtype)
    shape = pick(rng, [1, 6]), pick(rng, [1, 2, 5])
    ids, factors = draw_ids(rng, shape, len(table), id_type), eighths(rng, shape)
    signs = np.sign(eighths(rng, jax.eval_shape(LOOKUPS[kind], table, ids % 1, factors).shape))

    def loss_fn(table, ids):
        rows = LOOKUPS[kind](table, ids, factors)
        return jnp.sum(rows * signs), rows

    def by_rows(table, ids):
        grad, rows = jaxkv.grad(loss_fn, has_aux=True, sparse=True)(table, ids)
        return grad.todense(), rows

    with jax.enable_x64(id_type == "int64"):
        native, reference = both(by_rows, table, ids)
        work = "looking up rows" if kind in ("index", "clip", "fill") else "pooling bags"

        assert paths(by_rows, table, ids)[work] is None
        assert_same(native, reference)
        assert_same(native, on_cpu(jax.grad(loss_fn, has_aux=True), table, ids))


def ragged_bags(table, ids, weights, offsets, combiner):
    """What `embedding_bag` gives, by a matrix of which ids are in which bag."""
    places = jnp.arange(len(ids))[None]
    counts = (places >= offsets[:-1, None]) & (places < offsets[1:, None]) & (ids >= 0)[None]
    factors = counts * (1.0 if weights is None else weights[None])
    totals = {"sum": jnp.ones(len(counts)), "mean": factors.sum(1), "sqrtn": (factors**2).sum(1)}
    safe = jnp.where(totals[combiner] == 0, 1, totals[combiner])[:, None]
    factors = factors / (jnp.sqrt(safe) if combiner == "sqrtn" else safe)
    return jnp.tensordot(factors, table[ids].astype("float32"), 1)


@pytest.mark.parametrize("seed", seeds(3, times=6))
def test_bags_between_offsets_and_their_gradient_are_those_of_a_matrix(seed):
    rng = np.random.default_rng(seed)
    combiner, turns = ["sum", "mean", "sqrtn"][seed % 3], 1 + seed // 3 % 2
    table = eighths(rng, (pick(rng, [1, 9, 200]), *pick(rng, ROW_SHAPES)))
    ids = rng.integers(-1, len(table), (turns, pick(rng, [1, 7, 90])), "int32")
    offsets = np.sort(rng.integers(ids.shape[1] + 1, size=(turns, pick(rng, [2, 12])), dtype="i"))
    weights = np.abs(eighths(rng, ids.shape)) + 0.5 if seed % 2 else None
    signs = np.sign(eighths(rng, (turns, offsets.shape[1] - 1, *table.shape[1:])))

    def loss_of(pool):
        def loss_fn(table, *batch):
            pooled = jax.lax.map(lambda own: pool(table, *own, combiner), batch)
            return jnp.sum(pooled * signs), pooled

        return loss_fn

    def by_rows(*given):
        def pool(table, ids, weights, offsets, combiner):
            return jaxkv.embedding_bag(table, ids, weights, combiner, offsets=offsets)

        grad, pooled = jaxkv.grad(loss_of(pool), has_aux=True, sparse=True)(*given)
        return grad.todense(), pooled

    given = table, ids, weights, offsets
    expected = on_cpu(jax.grad(loss_of(ragged_bags), has_aux=True), *given)

    assert paths(by_rows, *given) == {"pooling bags": None, "adding rows": None}
    for found in both(by_rows, *given):
        jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=1e-5, atol=1e-5), found, expected)


@pytest.mark.parametrize("offsets", [[0, 3, 1, 4], [-9, 2, 2**31 - 1, 4], [4, 3, 2, -(2**31)]])
def test_offsets_out_of_order_give_nan_and_train_nothing(offsets):
    def loss_fn(table, offsets):
        return jaxkv.embedding_bag(table, jnp.arange(4), offsets=offsets).sum()

    def by_rows(table, offsets):
        loss, grad = jaxkv.value_and_grad(loss_fn)(table, offsets)
        return loss, grad.todense()

    loss, grad = jax.jit(by_rows)(np.ones((5, 8), "float32"), np.int32(offsets))

    assert np.isnan(loss) and not grad.any()


@pytest.mark.parametrize("seed", range(12))
def test_merging_reading_and_writing_rows_equal_xla(seed):
    rng = np.random.default_rng(seed)
    table = eighths(rng, (pick(rng, [1, 50, 10**5]), *pick(rng, ROW_SHAPES[:7])), FLOATS[seed % 3])
    size = [1, 50, 51, 40_000][seed % 4]  # The last is enough for several threads.
    ids, values = draw_ids(rng, size, len(table)), eighths(rng, (size, *table.shape[1:]))

    def work(table, ids, values):
        rows = RowSparse(ids, values, table.shape)
        plan, sums = sparse.merge_entries(rows)
        written = sparse.put_rows(table, plan.ids, sums)
        return plan, sums, written, table + rows, sparse.take_rows(table, ids)

    assert jaxkv.explain_kernels(work, table, ids, values).native
    assert_same(*both(work, table, ids, values))


def test_writing_a_row_twice_keeps_one_of_them_and_not_the_sum(backend):
    ids, rows = np.int32([1, 3, 1]), np.float32([5, 6, 7])

    written = jax.jit(sparse.put_rows)(np.zeros(4, "float32"), ids, rows).tolist()

    assert written == [0, 7, 0, 6] or (backend != "CPU" and written == [0, 5, 0, 6])


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0)])
def test_an_empty_batch_changes_nothing_and_leaves_other_tables_their_kernel(shape):
    def loss_fn(tables, none, some):
        rows = tables[0][none]
        return jnp.sum((rows.sum(1) if none.ndim == 2 else rows) ** 2) + tables[1][some].sum()

    optimizer, tables = jaxkv.sgd(0.5), [np.ones((9, 4), "float32")] * 2
    arguments = tables, optimizer.init(tables), np.zeros(shape, "int32"), np.int32([2])
    native, reference = both(make_step(loss_fn, optimizer), *arguments)

    assert_same(native, reference)
    assert [table[2, 0] for table in native[0]] == [1, 0.5]
    report = jaxkv.explain_kernels(make_step(loss_fn, optimizer), *arguments)
    assert ("stepping rows", None) in report.paths


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_tables_stepped_together_keep_their_own_rows_and_settings(seed):
    rng = np.random.default_rng(seed)
    tables = [eighths(rng, (rng.integers(1, 3000), pick(rng, [8, 13]))) for _ in range(5)]
    ids = [draw_ids(rng, (rng.integers(1, 900), 4), len(table)) for table in tables]
    mask = [bool(i % 2) for i in range(len(tables))]
    # Where entries cancel, Adam divides the rounding error of their sum by `eps`.
    optimizer = optax.chain(
        jaxkv.clip_by_global_norm(9.0), jaxkv.adamw(0.1, eps=1e-3, weight_decay=0.5, mask=mask)
    )

    def loss_fn(tables, ids):
        bags = sum(jnp.sum(table[own].sum(1) ** 2) for table, own in zip(tables, ids, strict=True))
        weighted = jaxkv.embedding_bag(tables[0], ids[1] % 3, ids[1] % 5)
        return bags + tables[0][ids[2]].sum() + weighted.sum()

    native, reference = both(make_step(loss_fn, optimizer), tables, optimizer.init(tables), ids)

    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=1e-5, atol=1e-6), native, reference)


@pytest.mark.slow
def test_offsets_past_2_to_the_31_elements():
    num_rows, width = 2**24 + 9, 128
    ids = np.int32([[num_rows - 1, 2**24], [2**24, 5]])
    optimizer = jaxkv.rowwise_adagrad(1.0, 0.0, eps=0.0, multi_precision=False)
    step = make_step(
        lambda table: table[ids].sum(1).astype("float32").sum() + table[ids[0]].sum(), optimizer
    )
    table = jax.jit(lambda: jnp.zeros((num_rows, width), "float16"))()
    state = jax.jit(optimizer.init)(table)
    assert jaxkv.explain_kernels(step, table, state).native

    step = jax.jit(step, donate_argnums=(0, 1))
    table, state, _ = step(table, state)
    assert_array_equal(np.flatnonzero(np.asarray(table)[:, -1]), [5, 2**24, num_rows - 1])
    assert_array_equal(np.asarray(table)[ids], -1)
    assert step(table, state)[2] == -6 * width


def test_a_gradient_of_bags_is_finite_just_when_its_entries_are():
    def loss_fn(table, ids, factors, scale):
        rows = table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return jnp.sum((rows * factors[..., None]).sum(1) * scale)

    finite = jax.jit(lambda *given: jaxkv.all_finite(jaxkv.grad(loss_fn)(*given)))
    table, ids = np.ones((4, 2), "float32"), np.int32([[1, -1, 9]])

    def is_finite(factors, scale):
        return bool(finite(table, ids, np.float32([factors]), np.float32([scale])))

    assert is_finite([1, 1, 1], [1, -1e30])
    assert is_finite([1, np.nan, np.inf], [1, 1])  # Padding does not count.
    assert not is_finite([1e30, 1, 1], [1, -1e30])
    assert not is_finite([np.nan, 1, 1], [1, 1])
    assert not is_finite([0, 1, 1], [1, np.inf])
