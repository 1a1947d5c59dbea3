"""What is particular to the CUDA kernels: tiles, lanes, and launches that serve many tables."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkv
from jaxkv import RowSparse, kernels, sparse
from jaxkv.kernels.cuda import _launches, _visits
from tests.kernels.helpers import both, launches_in, make_step, paths
from tests.kernels.test_agreement import assert_same, draw_ids, eighths

pytestmark = pytest.mark.usefixtures("cuda")


@jax.jit(static_argnums=0)
def dense_sums(sizes, ids, values):
    """Each table's sums by row, from one call of the merge."""
    grads = [RowSparse(*x, (n, *x[1].shape[1:])) for n, *x in zip(sizes, ids, values, strict=True)]
    merged = kernels.merge_and_sum([kernels.Entries(x.shape[0], *sparse.entries(x)) for x in grads])
    return [
        jnp.zeros(grad.shape).at[plan.ids].set(sums, mode="drop")
        for grad, (plan, sums) in zip(grads, merged, strict=True)
    ]


def sums_in_numpy(num_rows, ids, values):
    sums, is_listed = np.zeros((num_rows, *values.shape[1:])), (ids >= 0) & (ids < num_rows)
    np.add.at(sums, ids[is_listed], values[is_listed])
    return sums


@pytest.mark.parametrize("seed", range(4))
def test_runs_of_any_length_and_alignment_count_each_entry_once(seed):
    rng, lengths = np.random.default_rng(seed), [0, 1, 15, 16, 17, 63, 255, 256, 300, 4096, 9000]
    ids = [np.repeat(np.arange(-1, n), rng.choice(lengths, n + 1)) for n in (3, 12, 1)]
    ids = [np.int32(rng.permutation(np.append(own, 0))) for own in [*ids, np.arange(21)]]
    sizes, values = (3, 10**5, 1, 19), [eighths(rng, (len(own), 3)) for own in ids]

    found = dense_sums(sizes, ids, values)

    for own, expected in zip(found, map(sums_in_numpy, sizes, ids, values), strict=True):
        assert_array_equal(own, expected)


def test_groups_that_take_several_entries_miss_none(monkeypatch):
    monkeypatch.setattr(_visits, "_THREADS_PER_TURN", 4 * 1001 // 3)
    rng, sizes = np.random.default_rng(0), (5, 2000, 40)
    ids = [draw_ids(rng, count, rows) for count, rows in zip((500, 1, 500), sizes, strict=True)]
    values = [eighths(rng, (len(own), 3)) for own in ids]

    found = dense_sums(sizes, ids, values)

    for own, expected in zip(found, map(sums_in_numpy, sizes, ids, values), strict=True):
        assert_array_equal(own, expected)


def test_a_hot_id_is_summed_as_a_tree_and_not_by_one_group():
    ids, values = np.zeros(2**17 + 5, "int32"), np.full((2**17 + 5, 3), 0.1, "float32")
    exact = len(ids) * float(values[0, 0])

    [found] = dense_sums((9,), [ids], [values])

    assert abs(np.cumsum(values[:, 0])[-1] / exact - 1) > 1e-4  # What one after another gives.
    assert_allclose(found[0], exact, rtol=1e-6)


def test_a_sum_has_the_same_bits_on_every_run_and_beside_any_other_table():
    rng = np.random.default_rng(0)
    ids = [np.int32(rng.zipf(1.3, count) % 50) for count in (20_011, 3000)]
    values = [rng.normal(size=(len(own), 3)).astype("float32") for own in ids]

    [alone] = dense_sums((50,), ids[1:], values[1:])

    assert_allclose(alone, sums_in_numpy(50, ids[1], values[1]), atol=1e-4)
    for _ in range(10):
        assert_array_equal(dense_sums((50, 50), ids, values)[1], alone)


@pytest.mark.parametrize(
    ("width", "dtype"),
    [
        (132, "bfloat16"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(128, "float32"), (131, "float16"), (512, "float32"), (8192, "float32")]
        ),
    ],
)
def test_rows_that_fill_a_warp_or_many_are_pooled_and_stepped(width, dtype):
    rng = np.random.default_rng(width)
    table, ids = eighths(rng, (90, width), dtype), rng.integers(-1, 3, (22, 3), "int32")
    optimizer = jaxkv.rowwise_adam(0.125, weight_decay=0.5)
    step = make_step(
        lambda table, ids: jnp.sum(table[ids].astype("float32").sum(1) * table[ids[:, 0]]),
        optimizer,
    )
    arguments = table, optimizer.init(table), ids

    (_, native, _), (_, reference, _) = both(step, *arguments)

    assert jaxkv.explain_kernels(step, *arguments).native
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=1e-5, atol=1e-6), native, reference)


def test_every_lane_reads_a_rows_number_before_one_writes_it():
    def rule(ids, sums, weight, count):
        return sums * count[:, None], count + 1

    def step(values, counts):
        grad = RowSparse(jnp.arange(5), values, values.shape)
        [(update, counts)] = sparse.step_rows([sparse.RowStep(grad, None, counts, rule)])
        return update.values, counts

    update, counts = jax.jit(step)(np.ones((5, 16), "float32"), np.full(5, 3, "float32"))

    assert set(update.ravel().tolist()) == {3} and set(counts.tolist()) == {4}


def test_a_few_long_bags_are_not_left_to_a_few_warps():
    def pooled(table, ids):
        return jaxkv.value_and_grad(lambda table: jnp.sum(table[ids].sum(1) ** 2))(table)[0]

    found = {
        shape: paths(pooled, np.ones((9, 8), "float32"), np.zeros(shape, "int32"))["pooling bags"]
        for shape in [(2, 5000), (2, 200), (600, 300)]
    }

    assert list(found.values()) == ["the bags are few and long", None, None]


def mixed_model(widths):
    """A step whose tables are read in every way, and its arguments."""
    rng, optimizer = np.random.default_rng(0), jaxkv.sgd(0.5)
    tables = [eighths(rng, (5 + 40 * i, width)) for i, width in enumerate(widths)]
    ids = [rng.integers(-1, len(table), (4, 3), "int32") for table in tables]
    reads = [
        lambda table, ids: table[ids[:, 0]],
        lambda table, ids: table[ids].sum(1),
        lambda table, ids: jaxkv.embedding_bag(table, ids, ids % 4),
        lambda table, ids: jaxkv.embedding_bag(table, ids.ravel(), offsets=[0, 0, 5, 11]),
    ]

    def loss_fn(tables, ids):
        rows = (reads[i % 4](*own) for i, own in enumerate(zip(tables, ids, strict=True)))
        return sum(jnp.sum(own**2) for own in rows)

    return make_step(loss_fn, optimizer), tables, optimizer.init(tables), ids


def test_all_tables_share_one_sort_and_each_width_one_launch_however_they_are_read():
    step, *arguments = mixed_model([8, 8, 3, 8, 3, 3, 3, 8, 8])
    lowered = jax.jit(step).lower(*arguments)

    assert launches_in(lowered) == ["look_up"] * 2 + ["visit"] * 2
    assert lowered.as_text().count("stablehlo.sort") == 1
    native, reference = both(step, *arguments)
    assert_same(native[0], reference[0])


@pytest.mark.slow
def test_tables_that_a_launch_has_no_room_for_get_another(monkeypatch):
    monkeypatch.setattr(_launches, "_PARAMETER_BYTES", 250)
    step, *arguments = mixed_model([8] * 7)

    assert launches_in(jax.jit(step).lower(*arguments)) == ["look_up"] * 2 + ["visit"] * 3
    native, reference = both(step, *arguments)
    assert_same(native[0], reference[0])


def test_tables_with_more_rows_than_32_bits_hold_get_several_sorts():
    last = 2**31 - 2
    ids, values = np.int32([last, 0, -1, last, last + 1]), np.float32([[1, 2, 4, 8, 16]] * 3).T

    def merged(ids, values):
        return kernels.merge_and_sum([kernels.Entries(last + 1, ids, values * i) for i in range(3)])

    for i, (plan, sums) in enumerate(jax.jit(merged)(ids, values)):
        assert plan.ids.tolist() == [last, 0, *[last + 1] * 3]
        assert plan.segments.tolist() == [0, 1, 5, 0, 5]
        assert sums[:, 0].tolist() == [9 * i, 2 * i, 0, 0, 0]
