"""Which programs get kernels, that the others are right too, and that no table is copied."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType
from numpy.testing import assert_allclose

import jaxkv
from jaxkv import RowSparse
from tests.kernels.helpers import both, calls_in, make_step, paths
from tests.train.plain_loop import step_program

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(40, 8)).astype("float32")
IDS = RNG.integers(12, size=(4, 6, 3)).astype("int32")
OPTIMIZER = jaxkv.adagrad(0.1)  # Lazy and dense agree, so optax is an oracle.
LARGE = jax.ShapeDtypeStruct((500_000, 8), jnp.float32)
LARGE_BYTES = 4 * LARGE.size


def loss_fn(table, ids):
    return jnp.sum(jnp.tanh(table[ids].sum(1))) + jnp.sum(table[ids[0]] ** 2)


step = make_step(loss_fn, OPTIMIZER)


def trained(table, ids):
    return step(table, OPTIMIZER.init(table), ids)[0]


def trained_densely(table, ids):
    dense = optax.adagrad(0.1)
    return table + dense.update(jax.grad(loss_fn)(table, ids), dense.init(table))[0]


def scratch_bytes(function, *arguments):
    compiled = jax.jit(function, donate_argnums=(0, 1)).lower(*arguments).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def scratch_of_trainer(loss_fn, optimizer, table, ids):
    trainer = jaxkv.Trainer(loss_fn, optimizer, devices=jax.devices()[:1])
    program, *arguments = step_program(trainer, trainer.init(table), ids)
    return program.lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def test_kernels_load_here(backend):
    report = jaxkv.explain_kernels()

    assert report.native, report
    assert str(report) == f"finding repeated ids: native kernel ({backend})"


@pytest.mark.usefixtures("backend")
def test_like_tables_share_one_call_for_their_lookups_and_one_for_their_step():
    def many(tables, ids):
        total = 0
        for table in tables:  # Each lookup comes after the use of the one before.
            total = jnp.tanh(total + jnp.sum(jnp.take(table, ids, axis=0) ** 2))
        return total

    tables = [TABLE[: 20 + i] for i in range(6)]
    lowered = jax.jit(make_step(many, OPTIMIZER)).lower(tables, OPTIMIZER.init(tables), IDS[0])

    assert calls_in(lowered) == 2


def test_on_a_cpu_large_lookups_keep_their_own_calls():
    def rows(tables, ids):
        return jaxkv.grad(lambda tables: sum(jnp.sum(x[ids] ** 2) for x in tables))(tables)

    assert calls_in(jax.jit(rows).lower([TABLE] * 6, np.zeros(10_000, "int32"))) == 6


@pytest.mark.usefixtures("backend")
def test_a_table_that_is_left_to_xla_leaves_the_others_of_its_call_their_kernel():
    def gradient(plain, scaled, weighed, weights, ids):
        def loss_fn(tables, weights):
            bags = [x[ids].sum(1) for x in tables[:2]] + [(tables[2][ids] * weights).sum(1)]
            return jnp.sum(jnp.stack(bags) ** 2)

        rows, dense = jaxkv.grad(loss_fn, (0, 1))([plain, 2 * scaled, weighed], weights)
        return [x.todense() for x in rows], dense

    given = TABLE, TABLE + 1, TABLE - 1, np.float32(IDS[1, ..., None]), IDS[0]
    found = [x for work, x in jaxkv.explain_kernels(gradient, *given).paths if "pooling" in work]

    assert len(found) == 3 and {None, "it is differentiated"} < set(found)
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-5, atol=1e-4), *both(gradient, *given))


def test_an_id_may_come_from_another_lookup():
    def loss_fn(tables, ids):
        nearest = jnp.argmax(tables[0][ids], axis=-1)
        return jnp.sum(tables[1][nearest] ** 2 * tables[0][ids + 1])

    found = jax.jit(jaxkv.grad(loss_fn))([TABLE, -TABLE], IDS[0])

    expected = jax.grad(loss_fn)([jnp.array(TABLE), -jnp.array(TABLE)], IDS[0])
    assert_allclose([x.todense() for x in found], expected, rtol=1e-5, atol=1e-6)


def test_a_program_without_rows_is_reported_as_such():
    report = jaxkv.explain_kernels(jnp.sin, 1.0)

    assert not report.native
    assert "no work on sparse rows" in str(report)


def test_the_switch_turns_kernels_off_and_refuses_a_value_that_it_does_not_know(monkeypatch):
    monkeypatch.setenv("JAXKV_KERNELS", "0")
    assert set(paths(trained, TABLE, IDS[0]).values()) == {"JAXKV_KERNELS is 0"}
    assert not calls_in(jax.jit(functools.partial(trained)).lower(TABLE, IDS[0]))

    monkeypatch.setenv("JAXKV_KERNELS", "off")
    with pytest.raises(ValueError, match="JAXKV_KERNELS is 'off'"):
        jaxkv.explain_kernels()


TRANSFORMS = {
    "scan": lambda f: lambda x: lax.scan(lambda x, ids: (f(x, ids), None), x, IDS)[0],
    "while": lambda f: (
        lambda x: lax.while_loop(
            lambda c: c[0] < 3, lambda c: (c[0] + 1, f(c[1], jnp.asarray(IDS)[c[0]])), (0, x)
        )[1]
    ),
    "vmap over ids": lambda f: lambda x: jax.vmap(jax.jit(f), (None, 0))(x, IDS),
    "vmap over tables": lambda f: lambda x: jax.vmap(f, (2, None))(jnp.dstack([x, -x]), IDS[0]),
    "jvp": lambda f: lambda x: jax.jvp(lambda x: jax.jit(f)(x, IDS[0]), (x,), (x,))[1],
    "grad": lambda f: jax.grad(lambda x: jnp.sum(jax.jit(f)(x, IDS[0]) ** 2)),
    "remat": lambda f: jax.grad(lambda x: jnp.sum(jax.checkpoint(f)(x, IDS[0]) ** 2)),
    "third": lambda f: jax.grad(
        lambda x: jnp.sum(jax.grad(lambda x: jnp.sum(f(x, IDS[0]) ** 2))(x) ** 2)
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.usefixtures("backend")
def test_a_transformed_step_equals_dense_optax(name):
    own, dense = (jax.jit(TRANSFORMS[name](f)) for f in (trained, trained_densely))

    assert_allclose(own(TABLE), dense(TABLE), rtol=1e-4, atol=1e-5)
    assert jaxkv.explain_kernels(own, TABLE).native == (name in ("scan", "while"))


def test_adding_rows_can_be_transposed():
    add = jax.jit(lambda table, values: table + RowSparse(IDS[0, 0], values, TABLE.shape))
    to_table, to_values = jax.linear_transpose(add, TABLE, TABLE[:3])(TABLE)

    assert_allclose(to_table, TABLE)
    assert_allclose(to_values, TABLE[IDS[0, 0]])


def test_a_gradient_of_a_gradient_is_still_sparse():
    def penalty(table):
        return jnp.sum(jax.jit(jaxkv.grad(loss_fn))(table, IDS[0]).todense() ** 2)

    dense = jax.grad(lambda table: jnp.sum(jax.grad(loss_fn)(table, IDS[0]) ** 2))
    rows = jax.jit(jaxkv.grad(penalty, sparse=True))(TABLE)

    assert_allclose(rows.todense(), jax.jit(dense)(TABLE), rtol=1e-5, atol=1e-5)


def test_an_export_and_a_tpu_get_plain_xla():
    jitted = jax.jit(trained)
    exported = jax.export.export(jitted)(TABLE, IDS[0])

    assert calls_in(jitted.lower(TABLE, IDS[0]))
    assert "jaxkv_" not in "".join(x for x in exported.mlir_module().split() if x[0] == "@")
    assert_allclose(exported.call(TABLE, IDS[0]), trained_densely(TABLE, IDS[0]), atol=1e-6)
    assert not calls_in(jitted.trace(TABLE, IDS[0]).lower(lowering_platforms=("tpu",)))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.usefixtures("backend")
def test_each_device_of_a_shard_map_has_kernels(check_vma):
    count = min(jax.device_count(), len(IDS))
    mesh, each = jax.make_mesh((count,), ("x",), (AxisType.Auto,)), jax.P("x")
    tables, ids = np.concatenate([TABLE * (i + 1) for i in range(count)]), np.vstack(IDS[:count])
    mapped = jax.shard_map(trained, mesh=mesh, in_specs=each, out_specs=each, check_vma=check_vma)

    assert jaxkv.explain_kernels(mapped, tables, ids).native
    expected = jax.vmap(trained_densely)(tables.reshape(count, *TABLE.shape), IDS[:count])
    assert_allclose(jax.jit(mapped)(tables, ids), expected.reshape(tables.shape), atol=1e-6)


def test_float64_is_left_to_xla_and_float32_beside_it_is_not():
    with jax.enable_x64():
        wide = TABLE.astype("float64")
        assert "float64" in paths(trained, wide, IDS[0])["stepping rows"]
        assert_allclose(jax.jit(trained)(wide, IDS[0]), trained_densely(wide, IDS[0]), atol=1e-14)
        assert jaxkv.explain_kernels(trained, TABLE, IDS[0]).native


def updated(table, state, ids):
    return OPTIMIZER.update(jaxkv.grad(loss_fn)(table, ids), state, table)


def scaled(table, state, ids):
    updates, state = updated(table, state, ids)
    return table + updates * 0.5, state


def scaled_in_a_loop(table, state, ids):
    """JAX prunes nothing inside a `while`."""
    return lax.fori_loop(0, ids[0, 0] + 1, lambda _, x: scaled(*x, ids), (table, state))


def applied_in_a_branch(table, state, ids):
    updates, state = updated(table, state, ids)
    return lax.cond(updates.values.sum() < 99, lambda x: x + updates, lambda x: x, table), state


def applied_to_another_table(table, state, ids):
    updates, state = updated(table, state, ids)
    return table, state, (jnp.zeros(table.shape) + updates)[:12]


def state_dropped(table, state, ids):
    return table + updated(table, state, ids)[0], state


def loss_before(table, state, ids):
    return loss_fn(table, ids), *step(table, state, ids)[:2]


def loss_after(table, state, ids):
    return *step(table, state, ids)[:2], jax.jit(loss_fn)(table, ids)


def update_beside_its_rows(table, state, ids):
    updates, state = updated(table, state, ids)
    return table + updates, state, jaxkv.global_norm(updates) / jnp.sum(table[ids[0]] ** 2)


def decayed_by_another(table, state, ids):
    decaying = jaxkv.adagrad(0.1, weight_decay=0.1)
    updates, state = decaying.update(jaxkv.grad(loss_fn)(table, ids), state, table * 0.5)
    return table + updates, state


USES = [step, scaled, scaled_in_a_loop, applied_in_a_branch, applied_to_another_table]
USES += [state_dropped, loss_before, loss_after, update_beside_its_rows, decayed_by_another]


@pytest.mark.parametrize("function", USES)
@pytest.mark.usefixtures("backend")
def test_however_an_update_is_used_it_is_right_and_copies_no_table(function):
    native, reference = both(function, TABLE, OPTIMIZER.init(TABLE), IDS[0])
    allowed = 1.1 if function is applied_to_another_table else 0.1

    jax.tree.map(functools.partial(assert_allclose, rtol=1e-6, atol=1e-6), native, reference)
    state = jax.eval_shape(OPTIMIZER.init, LARGE)
    assert scratch_bytes(function, LARGE, state, IDS[0]) < allowed * LARGE_BYTES


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("change", [lambda x: x.astype("float16"), jax.jit(lambda x: 2 * x)])
def test_a_table_that_is_cast_or_scaled_outside_the_loss_is_not_made_whole(change, wrap):
    def gradient(table, _, ids):
        return table, wrap(jaxkv.grad(loss_fn))(change(table), ids)

    assert "is computed" in paths(gradient, LARGE, None, IDS[0])["pooling bags"]
    assert scratch_bytes(gradient, LARGE, None, IDS[0]) < 0.1 * LARGE_BYTES


def mapped(function):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,))
    return jax.shard_map(function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)


def in_branch(function):
    return lambda x, ids: lax.cond(ids[0, 0] > 0, function, function, x, ids)


def in_loop(function):
    return lambda x, ids: lax.map(lambda own: function(x, own), jnp.stack([ids, ids]))


@pytest.mark.parametrize(
    ("change", "wrap", "is_in_memory"),
    [
        (jax.jit(lambda x: x.at[IDS[0, 0]].add(1)), jax.jit, True),
        (lambda x: 2 * x, in_branch, True),
        (lambda x: 0.1 * jnp.ones_like(x), lambda f: in_loop(jax.jit(f)), True),
        (lambda x: x[:-1], jax.jit, False),
        (lambda x: 2 * x, lambda f: jax.jit(jax.jit(f)), False),
        (lambda x: 2 * x, mapped, False),
        (lambda x: x, lambda f: mapped(jax.jit(f)), True),
    ],
)
def test_a_kernel_gets_a_table_only_if_xla_has_it_whole_in_any_case(change, wrap, is_in_memory):
    def gradient(table, ids):
        return wrap(lambda *given: jaxkv.grad(loss_fn)(*given).values)(change(table), ids)

    assert (paths(gradient, LARGE, IDS[0])["pooling bags"] is None) == is_in_memory


INSIDE = {
    "jit": lambda table, ids: jax.jit(jaxkv.grad(loss_fn))(table, ids[0]),
    "remat": lambda table, ids: jaxkv.grad(jax.checkpoint(loss_fn))(table, ids[0]),
    "map": lambda table, ids: lax.map(lambda own: jaxkv.grad(loss_fn)(table, own), ids),
    "cond": lambda table, ids: jaxkv.grad(
        lambda x: lax.cond(ids.sum() > 0, loss_fn, lambda *_: 0.0, x, ids[0])
    )(table),
    "vmap of an index": lambda table, ids: jaxkv.grad(
        lambda x: jnp.sum(jax.vmap(lambda i: x[i])(ids.ravel()) ** 2)
    )(table),
}


@pytest.mark.parametrize("name", INSIDE)
@pytest.mark.usefixtures("backend")
def test_a_table_is_followed_into_calls_loops_and_branches(name):
    native, reference = both(lambda *given: INSIDE[name](*given).values, TABLE, IDS)

    assert_allclose(native, reference, rtol=1e-6, atol=1e-6)
    assert jaxkv.explain_kernels(INSIDE[name], TABLE, IDS).native
    assert calls_in(jax.jit(INSIDE[name]).lower(TABLE, IDS))


IN_TRAINER = [jaxkv.adamw(0.1), jaxkv.lamb(0.1), jaxkv.adam(0.1, sparse_mode="catch_up")]
IN_TRAINER += [jaxkv.accumulate(jaxkv.sgd(0.1), 2), jaxkv.apply_if_finite(jaxkv.adamw(0.1), 2)]
IN_TRAINER += [jaxkv.lazy(optax.adamw(0.1))]


@pytest.mark.parametrize("optimizer", IN_TRAINER)
@pytest.mark.usefixtures("backend")
def test_a_trainer_copies_no_table(optimizer):
    assert (
        scratch_of_trainer(loss_fn, optimizer, jnp.zeros(LARGE.shape), IDS[0]) < 0.5 * LARGE_BYTES
    )


BAGS = {
    "sum": lambda table, ids: table[ids].sum(1),
    "mean of take": lambda table, ids: jnp.take(table, ids, axis=0).mean(1),
    "mask": lambda table, ids: (table[ids] * (ids > 0)[..., None]).sum(1),
    "embedding_bag": lambda table, ids: jaxkv.embedding_bag(table, ids, ids * 0.5, "sqrtn"),
    "offsets": lambda table, ids: jaxkv.embedding_bag(
        table, ids.ravel(), ids.ravel() * 0.5, "mean", offsets=jnp.sort(ids[:, 0])
    ),
    "beside a lookup": lambda table, ids: table[ids].sum(1) * table[ids[:, 0]],
}


@pytest.mark.parametrize("name", BAGS)
@pytest.mark.parametrize("in_trainer", [False, True])
@pytest.mark.usefixtures("backend")
def test_the_rows_of_a_bag_are_never_written_out(name, in_trainer):
    table, ids = jnp.zeros((5000, 128)), jnp.zeros((16, 100), jnp.int32)
    optimizer = optax.chain(jaxkv.rowwise_adagrad(0.1))

    def bag_loss(table, ids):
        return jnp.sum(BAGS[name](table, ids) ** 2)

    if in_trainer:
        used = scratch_of_trainer(bag_loss, optimizer, table, ids)
    else:
        used = scratch_bytes(make_step(bag_loss, optimizer), table, optimizer.init(table), ids)
    assert used < ids.size * table[0].nbytes / 4


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "optimizer", [jaxkv.adam(0.1), jaxkv.lamb(0.1), jaxkv.accumulate(jaxkv.sgd(0.1), 2)]
)
@pytest.mark.usefixtures("backend")
def test_a_narrow_table_is_stepped_in_place(dtype, optimizer):
    table = jax.ShapeDtypeStruct(LARGE.shape, dtype)
    state = jax.eval_shape(optimizer.init, table)

    assert scratch_bytes(make_step(loss_fn, optimizer), table, state, IDS[0]) < 0.1 * LARGE_BYTES


@pytest.mark.usefixtures("backend")
def test_a_table_may_be_its_own_gradient_or_that_of_another():
    backwards, optimizer = np.arange(40)[::-1], jaxkv.sgd(1.0)

    def crossed(tables):
        grads = [RowSparse(backwards, table, table.shape) for table in (tables[0], tables[0])]
        return optax.apply_updates(
            tables, optimizer.update(grads, optimizer.init(tables), tables)[0]
        )

    results = jax.jit(crossed, donate_argnums=0)([jnp.array(TABLE), jnp.array(2 * TABLE)])

    assert_allclose(results, [TABLE - TABLE[::-1], 2 * TABLE - TABLE[::-1]])
