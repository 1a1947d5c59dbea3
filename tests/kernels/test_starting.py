"""Kernels start the rows of new keys as XLA does, touch no others, and can put them back."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkv
from jaxkv import keys
from jaxkv.kernels import NewRows, xla_only
from jaxkv.keys import Likeness, small_normal
from jaxkv.tables import LocalTable, Policy
from tests.kernels.helpers import calls_in, on_cpu, paths
from tests.kernels.test_agreement import assert_same, eighths, pick, seeds

initializers = jax.nn.initializers
STARTING = "starting new rows"
ROW_SHAPES = [(64,), (), (13,), (2,), (2, 3), (1,), (40,)]


def likeness(shape):
    columns = np.arange(np.prod(shape, dtype=int), dtype="float32").reshape(shape)
    return Likeness(jnp.asarray(columns / 4), jnp.asarray(columns % 3), None)


MAKERS = [
    likeness,
    lambda _: small_normal,
    lambda _: initializers.uniform(2),
    lambda _: initializers.truncated_normal(),
    lambda shape: initializers.glorot_normal() if shape else initializers.ones,
    lambda _: initializers.constant(3),
]
OPTIMIZERS = [
    jaxkv.adam(0.1),
    jaxkv.accumulate(jaxkv.rowwise_adagrad(0.1), 2),
    jaxkv.ema(jaxkv.sgd(0.1), 0.9),
    jaxkv.adam(0.1, sparse_mode="catch_up"),
    jaxkv.lazy(optax.adagrad(0.1)),
]


def split_and_bounded(key, shape, dtype):
    return jnp.tanh(jax.random.normal(jax.random.split(key)[1], shape, dtype))


def draw_table(rng, optimizer, num_rows, row_shape, dtype):
    """Two tables, in whose state no row is as new."""
    params = {name: eighths(rng, (num_rows, *row_shape), dtype) for name in "ab"}

    def used(x):
        is_by_row = x.shape[:1] == (num_rows,)
        return rng.integers(1, 9, x.shape).astype(x.dtype) if is_by_row else x

    return LocalTable(params, jax.tree.map(used, optimizer.init(params)), Policy(optimizer))


def check_starting(rng, maker, optimizer, row_shape, dtype="float32"):
    """Returns why no kernel started the rows, or None."""
    num_rows, count = pick(rng, [(401, 300), (37, 64), (1000, 2), (50, 1)])
    table = draw_table(rng, optimizer, num_rows, row_shape, dtype)
    given = rng.integers(2**32, size=(count, 2), dtype=np.uint32)
    ids, fresh = np.resize(rng.permutation(num_rows), count), rng.permutation(count)
    new = NewRows(ids.astype(np.int32), fresh.astype(np.int32), given, np.int32(0))

    def function(table, new):
        makers, new = (dict.fromkeys(["['a']", "['b']"], own) for own in (maker, new))
        started, backup = keys.with_new_rows(table, makers, new)
        return started, [keys.with_old_rows(started, backup, new, x) for x in (True, False)]

    for number in min(count, num_rows), 0, rng.integers(min(count, num_rows) + 1):
        new = new._replace(number=np.int32(number))

        started, (kept, undone) = jax.device_get(jax.jit(function)(table, new))

        with xla_only():
            expected, _ = on_cpu(function, table, new)
        assert_same(kept, started)
        assert_same(undone, jax.device_get(table))
        for found, own, old in zip(*map(jax.tree.leaves, (started, expected, table)), strict=True):
            assert_allclose(found.astype("float32"), own.astype("float32"), rtol=1e-5, atol=1e-6)
            if old.shape[:1] == (num_rows,):
                assert_array_equal(*(np.delete(x, ids[:number], 0) for x in (found, old)))
    return paths(function, table, new)[STARTING]


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("seed", seeds(2, 6))
def test_drawn_tables_start_in_a_kernel(seed):
    rng, row_shape = np.random.default_rng(seed), ROW_SHAPES[seed % len(ROW_SHAPES)]
    maker, optimizer = MAKERS[seed % len(MAKERS)](row_shape), OPTIMIZERS[seed % len(OPTIMIZERS)]

    assert check_starting(rng, maker, optimizer, row_shape) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("maker", "dtype"), [(split_and_bounded, "float32"), (small_normal, "bfloat16")]
)
def test_what_no_kernel_can_draw_is_drawn_by_xla(maker, dtype, backend):
    obstacle = check_starting(np.random.default_rng(3), maker, OPTIMIZERS[0], (5,), dtype)

    assert "the rule" in obstacle if backend == "CPU" else obstacle is None


def test_a_step_that_evicts_has_no_loop_and_one_call_for_all_new_rows():
    def loss(tables, batch):
        return sum(jnp.sum(table[batch["id"]] ** 2) for table in tables)

    def lowered(**options):
        trainer = jaxkv.Trainer(loss, jaxkv.adam(0.1), devices=jax.devices()[:1], **options)
        state = trainer.init([eighths(np.random.default_rng(0), (5000, 64))] * 2)
        batch = {"id": np.arange(40, dtype=np.int32)}
        return trainer.lower(state, batch)

    plain, raw = lowered(), lowered(vocabularies={"id": jaxkv.Vocabulary(5000)})

    assert "stablehlo.while" not in raw.as_text()
    assert calls_in(raw) == calls_in(plain) + 4  # Plan, start, put back and commit.
