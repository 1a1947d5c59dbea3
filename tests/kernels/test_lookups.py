"""Lookups outside `jaxkv.grad`: in a plain `jit`, `Trainer.apply`, a store and a loaded model."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxkv
from tests.kernels.helpers import both, calls_in, launches_in, lowered_for_gpu, make_step, paths

assert_close = functools.partial(chex.assert_trees_all_close, rtol=1e-5, atol=1e-5)
LARGE = jax.ShapeDtypeStruct((500_000, 8), jnp.float32)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 12))]


def drawn(seed):
    """A table, bags of ids with padding, their weights, and offsets that leave some ids out."""
    rng = np.random.default_rng(seed)
    row = [(8,), (), (2, 5), (33,)][seed % 4]
    table = rng.normal(size=(rng.integers(5, 300), *row)).astype("float32")
    ids = rng.integers(-2, len(table), (4 * rng.integers(1, 9), rng.integers(1, 6)), np.int32)
    offsets = np.sort(rng.integers(ids.size + 1, size=rng.integers(2, 9), dtype=np.int32))
    return table, ids, rng.random(ids.shape, np.float32), offsets


def read(table, ids, weights, offsets):
    return [
        jaxkv.lookup(table, ids, padding_id=1),
        jaxkv.lookup(table, ids[0, 0]),
        jaxkv.embedding_bag(table, ids),
        jaxkv.embedding_bag(table, ids[0], weights[0], "sqrtn"),
        jaxkv.embedding_bag(table, ids.ravel(), weights.ravel(), "mean", offsets=offsets),
        jaxkv.embedding_bag(table, ids, combiner="max"),
    ]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.usefixtures("backend")
def test_lookups_and_bags_in_a_plain_jit_agree_with_xla(seed):
    table, ids, *rest = drawn(seed)
    ids[-1, -1] = len(table)  # Reads NaN.
    table = table.astype([jnp.float32, jnp.bfloat16, jnp.float16][seed % 3])
    tolerance = max(1e-5, float(jnp.finfo(table.dtype).eps))

    found, expected = both(read, table, ids, *rest)

    assert paths(read, table, ids, *rest) == {"looking up rows": None, "pooling bags": None}
    chex.assert_trees_all_equal_shapes_and_dtypes(found, expected)
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*map(np.float32, pair), rtol=tolerance, atol=tolerance)


def score(table, ids, weights, offsets):
    return sum(jnp.sum(jnp.sin(rows)) for rows in read(table, ids, weights, offsets)[:-1])


TRANSFORMS = {
    "grad": lambda *x: jax.grad(jax.jit(score), (0, 2))(*x),
    "sparse grad": lambda *x: jaxkv.grad(jax.jit(score), sparse=True)(*x).todense(),
    "vmap over ids": lambda x, ids, *y: jax.vmap(lambda i: score(x, i, *y))(jnp.stack([ids, -ids])),
    "vmap over tables": lambda x, *y: jax.vmap(lambda own: score(own, *y))(jnp.stack([x, -x])),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_they_can_be_transformed(name):
    assert_close(*both(TRANSFORMS[name], *drawn(0)))


@pytest.mark.parametrize("batch", ["_", "b"])
def test_they_are_exported_as_plain_xla_for_fixed_and_symbolic_shapes(batch):
    given = drawn(0)
    shapes = jax.export.symbolic_args_specs(given, ["...", f"{batch}, _", f"{batch}, _", "..."])
    exported = jax.export.export(jax.jit(score))(*shapes)

    assert "@jaxkv_" not in exported.mlir_module()
    assert_close(exported.call(*given), score(*given))


def test_they_are_launches_when_lowered_for_a_gpu():
    assert set(launches_in(lowered_for_gpu(read, *drawn(0)))) == {"look_up"}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_several_devices_share_out_the_ids_of_a_replicated_table(kind):
    (table, ids, weights, _), mesh = drawn(0), jax.make_mesh((4,), ("x",), (kind,))
    split = jax.device_put((ids, weights), NamedSharding(mesh, jax.P("x")))

    def function(table, ids, weights):
        return jaxkv.lookup(table, ids), jaxkv.embedding_bag(table, ids, weights)

    given = jax.device_put(table, NamedSharding(mesh, jax.P())), *split
    assert jaxkv.explain_kernels(function, *given).native
    assert not jaxkv.audit(jax.jit(function).lower(*given)).collectives
    assert_close(jax.device_get(jax.jit(function)(*given)), function(table, ids, weights))


def bag_loss(table, ids):
    return jnp.sum(jaxkv.embedding_bag(table, ids) ** 2) + jnp.sum(jaxkv.lookup(table, ids) ** 2)


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.usefixtures("backend")
def test_a_loss_that_is_computed_again_beside_a_step_copies_no_table(is_first):
    optimizer, ids = jaxkv.adagrad(0.1), drawn(0)[1]

    def step(table, state, ids):
        before = bag_loss(table, ids) if is_first else None
        stepped = make_step(bag_loss, optimizer)(table, state, ids)[:2]
        return *stepped, before if is_first else bag_loss(table, ids)

    given = LARGE, jax.eval_shape(optimizer.init, LARGE), ids
    assert jaxkv.audit(jax.jit(step, donate_argnums=(0, 1)).lower(*given)).ok
    assert "outside `jaxkv.grad`" in paths(step, *given)["pooling bags"]


@pytest.mark.parametrize(("change", "calls"), [(lambda x: x, 2), (lambda x: 2 * x, 0)])
def test_a_large_table_is_neither_copied_nor_computed_whole(change, calls):
    function = jax.jit(lambda table, ids: bag_loss(change(table), ids))
    lowered = function.lower(LARGE, drawn(0)[1])

    assert lowered.compile().memory_analysis().temp_size_in_bytes < 1e5
    assert calls_in(lowered) == calls


def predict(params, batch):
    table, (ids, weights, offsets) = params["table"], batch
    plain = table[ids], table[ids].sum(1), table.astype("float16")[ids].astype("float32").sum(1)
    return *plain, *read(table, ids, weights, offsets)


@pytest.mark.parametrize(("devices", "pack"), [(1, False), slow(4, False), slow(4, True)])
def test_a_trainer_applies_a_function_with_kernels(devices, pack):
    table, *batch = drawn(0)
    trainer = jaxkv.Trainer(None, jaxkv.sgd(0.1), devices=jax.devices()[:devices], pack=pack)
    state = trainer.init({"table": table})

    found = trainer.apply(predict, state, batch)

    assert_close(jax.device_get(found), predict({"table": jnp.asarray(table)}, batch))
    report = jaxkv.explain_kernels(trainer.apply, predict, state, batch)
    assert report.native, report
    assert {"looking up rows", "pooling bags"} == dict(report.paths).keys()


@pytest.mark.parametrize(
    ("rows", "dtype", "quantize"),
    [slow(50, "float32", None), (20_001, "float32", "float16"), slow(20_001, "bfloat16", None)],
)
def test_a_loaded_model_reads_its_rows_with_kernels(tmp_path, rows, dtype, quantize):
    _, ids, *rest = drawn(0)
    table = np.random.default_rng(0).normal(size=(rows, 8)).astype(jnp.dtype(dtype))
    batch = [np.where(ids < 0, ids, ids * 7919 % rows), *rest]
    jaxkv.export(tmp_path, {"bias": np.ones(3, "f"), "table": table}, quantize)
    model = jaxkv.load(tmp_path)

    found = model.apply(predict, batch)

    tolerance = max(1e-5, float(jnp.finfo(table.dtype).eps))
    expected = predict(jax.device_put(model.params()), batch)
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*map(np.float32, pair), rtol=tolerance, atol=tolerance)
    assert paths(model.apply, predict, batch) == {"looking up rows": None, "pooling bags": None}


@pytest.mark.parametrize(("kernels", "dtype"), [("1", "float32"), slow("0", "bfloat16")])
def test_a_loaded_table_is_the_files_own_pages_and_no_program_copies_it(
    tmp_path, monkeypatch, kernels, dtype
):
    monkeypatch.setenv("JAXKV_KERNELS", kernels)
    jaxkv.export(tmp_path, {"table": np.ones((50_000, 8), jnp.dtype(dtype))})
    model, batch = jaxkv.load(tmp_path), list(drawn(0)[1:])
    fn, scorer = jax.tree_util.Partial(predict), model._scorer

    jitted, *_ = scorer._program(scorer._mapped, fn, batch)

    [(mapped, _)] = scorer._mapped.values()
    assert mapped.unsafe_buffer_pointer() == scorer.snapshot.file.unverified("table").ctypes.data
    memory = jitted.lower(scorer._number, {}, scorer._mapped, fn, batch).compile().memory_analysis()
    assert memory.temp_size_in_bytes < mapped.nbytes / 10


def test_bags_of_a_table_that_is_cast_before_a_loop_are_sums_of_the_cast_rows():
    table, ids, *_ = drawn(0)
    trainer = jaxkv.Trainer(None, jaxkv.sgd(0.1), devices=jax.devices()[:1], pack=True)

    def in_a_loop(table, ids):
        rounded = table.astype(jnp.bfloat16).astype(jnp.float32)
        add = lambda x: (x[0] + 1, x[1] + rounded[ids].sum(1))  # noqa: E731
        return jax.lax.while_loop(lambda x: x[0] < 1, add, (0, jnp.zeros((len(ids), 8))))[1]

    found = trainer.apply(in_a_loop, trainer.init(table), ids)

    assert_close(found, table.astype(jnp.bfloat16).astype("float32")[ids].sum(1))


def test_a_loop_that_keeps_its_table_to_itself_does_not_copy_it_at_each_turn():
    def losses(table, batches):
        def turn(table, ids):
            def loss_fn(table):
                return jnp.sum(jaxkv.lookup(table, ids) ** 2)

            return table + jaxkv.grad(loss_fn)(table) * -0.1, loss_fn(table)

        return jax.lax.scan(turn, table, batches)[1]

    given = jax.ShapeDtypeStruct((100_000, 16), "float32"), np.zeros((5, 64), "int32")
    lines = jax.jit(losses).lower(*given).compile().as_text().splitlines()

    assert sum("f32[100000,16]" in x and " copy(" in x for x in lines) == 1  # Of the argument.
