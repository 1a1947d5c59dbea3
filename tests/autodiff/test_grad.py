"""The options, reports and errors of `grad`, and how it composes with JAX."""

import functools
import inspect
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jaxkv
from tests.sparse.helpers import (
    IDS,
    TABLE,
    WIDTH,
    checked_grad,
    densify,
    is_sparse,
    listed,
    normal,
    run,
    score,
)

PARAMS = {"table": TABLE, "head": normal(WIDTH, 2), "bias": np.float32(0.5)}
LARGE = jax.ShapeDtypeStruct((10**6, 64), np.float32)
BATCHES = np.int32([[1, 2, 2], [4, 5, -1], [2, 9, 0], [7, 7, 7]])


def loss(params, ids):
    return score(jnp.sin(params["table"][ids] @ params["head"] + params["bias"]))


def tied_loss(params):
    rows = params["words"][IDS]
    return jnp.sum(rows) + jnp.vdot(params["words"], params["words"])


TIED_LINE = f"test_grad.py:{inspect.getsourcelines(tied_loss)[1] + 2}"


def kinds(tree):
    return jax.tree.map(is_sparse, tree, is_leaf=is_sparse)


def assert_close(actual, expected):
    chex.assert_trees_all_close(densify(actual), expected, rtol=1e-5, atol=1e-5)


class TestWithAndWithoutJit(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_tables_are_sparse_and_the_rest_is_dense(self):
        value, gradients = self.variant(jaxkv.value_and_grad(loss))(PARAMS, IDS)
        assert kinds(gradients) == {"table": True, "head": False, "bias": False}
        assert_close((value, gradients), run(jax.value_and_grad(loss), PARAMS, IDS))


@pytest.mark.parametrize("argnums", [2, -1, (2,), (2, 0), [0, 2]])
def test_argnums(argnums):
    gradients = checked_grad(
        lambda a, i, b: score(a[i] * b[i + 1]), TABLE, IDS, -TABLE, argnums=argnums
    )
    assert all(jax.tree.leaves(kinds(gradients)))


def test_aux_may_read_the_whole_table():
    def loss_with_aux(table, ids):
        return score(table[ids]), {"norm": jnp.linalg.norm(table), "other": table[ids + 1]}

    assert listed(checked_grad(loss_with_aux, TABLE, IDS, has_aux=True)) == sorted(IDS)


def test_aux_may_hold_things_that_are_not_arrays():
    grad = jaxkv.grad(
        lambda t: (t[1].sum(), {"name": "run", "count": 3, "none": None}), has_aux=True
    )
    aux = grad(jnp.asarray(TABLE))[1]
    assert aux == {"name": "run", "count": 3, "none": None}


def test_other_arguments_stay_as_they_are():
    def configurable(table, count, mode, *, scale):
        return jnp.take(table, IDS[:count], axis=0, mode=mode).sum() * scale

    gradient = run(lambda t: jaxkv.grad(configurable)(t, 2, "clip", scale=3.0), TABLE)
    assert listed(gradient) == [3, 7]
    assert_array_equal(gradient.values, np.full((2, WIDTH), 3))


def test_one_array_given_as_two_leaves_gets_two_gradients():
    grad = jaxkv.grad(lambda p: p[0][1].sum() + p[1][2].sum())
    assert [listed(g) for g in run(lambda t: grad([t, t]), TABLE)] == [[1], [2]]


def test_a_closed_over_table_is_a_constant():
    gradient = run(lambda t: jaxkv.grad(lambda u: (u[IDS] * t[IDS + 1]).sum())(t), TABLE)
    assert listed(gradient) == sorted(IDS)


def test_leaves_that_are_not_arrays_pass_through_and_get_none():
    def model_loss(model):
        assert model["name"] == "tiny"
        return model["activation"](model["table"][IDS]).sum()

    grad = jaxkv.grad(model_loss)
    gradients = run(lambda t: grad({"table": t, "activation": jnp.tanh, "name": "tiny"}), TABLE)
    assert gradients["activation"] is None and gradients["name"] is None
    assert_close(gradients["table"], run(jax.grad(lambda t: jnp.tanh(t[IDS]).sum()), TABLE))


def test_python_floats_are_differentiated_and_unread_scalars_are_dense():
    gradients = jaxkv.grad(lambda x, y: 3 * x, argnums=(0, 1))(2.0, 1.0)
    assert [float(gradient) for gradient in gradients] == [3, 0]


def test_allow_int_gives_float0_as_in_jax():
    grad = jaxkv.grad(lambda p: p["table"][p["ids"]].sum(), allow_int=True)
    gradients = grad({"table": TABLE, "ids": IDS})
    assert (gradients["ids"].dtype, gradients["ids"].shape) == (jax.dtypes.float0, IDS.shape)
    assert listed(gradients["table"]) == sorted(IDS)


def test_random_keys_and_effects_in_the_function():
    seen = []

    def noisy(table, key):
        jax.debug.callback(lambda: seen.append("called"))
        return score(table[jax.random.bits(key, (2,)) % 5])

    assert len(listed(checked_grad(noisy, TABLE, jax.random.key(0)))) == 2
    jax.effects_barrier()
    assert len(seen) == 2, "once for JAX's gradient and once for ours"


MISUSES = {
    "integer ids": (lambda t, i: t[i].sum(), {"argnums": 1}),
    "float ids": (lambda t, i: t[i * 1.0].sum(), {}),
    "mismatched shapes": (lambda t, i: (t[i] + jnp.ones((2, 2))).sum(), {}),
    "mismatched shapes in dead code": (lambda t, i: (t[i] @ t[i], t[i].sum())[1], {}),
    "vector output": (lambda t, i: t[i].sum(0), {}),
    "tuple output": (lambda t, i: (t[i].sum(), 1), {}),
    "integer output": (lambda t, i: t[i].argmax(), {}),
    "no aux": (lambda t, i: t[i].sum(), {"has_aux": True}),
    "argnums too large": (lambda t, i: t[i].sum(), {"argnums": 2}),
    "while_loop": (
        lambda t, i: jax.lax.while_loop(lambda x: x < 9, lambda x: x + t[1][0], 0.0),
        {},
    ),
}


@pytest.mark.parametrize(("fn", "options"), MISUSES.values(), ids=MISUSES.keys())
def test_fails_as_jax_does_while_tracing(fn, options):
    with pytest.raises((TypeError, ValueError)) as expected:
        jax.eval_shape(jax.grad(fn, **options), TABLE, IDS)
    with pytest.raises(expected.type):
        jax.eval_shape(jaxkv.grad(fn, **options), TABLE, IDS)


def test_an_argument_named_twice_is_refused():
    with pytest.raises(ValueError, match="twice"):
        jaxkv.grad(loss, argnums=(0, -2))(PARAMS, IDS)


def test_host_ids_that_jax_would_wrap_are_refused():
    with pytest.raises(ValueError, match="hash_ids"):
        jaxkv.grad(loss)(PARAMS, np.int64([1, 2**32 + 1]))


def test_a_large_table_that_is_also_read_whole_warns_once_and_says_where():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gradients = jax.eval_shape(jaxkv.grad(tied_loss), {"words": LARGE})
    assert kinds(gradients) == {"words": False}
    (warning,) = caught
    assert "words" in str(warning.message) and TIED_LINE in str(warning.message)


def test_no_warning_for_a_large_matrix_that_is_never_looked_up():
    assert not is_sparse(jax.eval_shape(jaxkv.grad(jnp.sum), LARGE))


INDEXED_DENSELY = {
    "columns": lambda t: t[:, IDS],
    "flat take": lambda t: jnp.take(t, IDS),
}


@pytest.mark.parametrize("read", INDEXED_DENSELY.values(), ids=INDEXED_DENSELY.keys())
def test_a_large_table_that_is_indexed_without_a_row_lookup_warns(read):
    with pytest.warns(UserWarning, match="whole table.*test_grad.py"):
        jax.eval_shape(jaxkv.grad(lambda t: read(t).sum()), LARGE)


MOVED = {
    "elements": lambda t: t[IDS, IDS],
    "part of each row": lambda t: t[IDS, :8],
    "columns first": lambda t: t[:, :8][IDS],
    "split first": lambda t: jnp.split(t, 2, axis=1)[1][IDS],
    "normalised first": lambda t: (t / jnp.linalg.norm(t, axis=1, keepdims=True))[IDS],
    "row zeroed first": lambda t: t.at[0].set(0)[IDS],
    "row added first": lambda t: jnp.concatenate([jnp.zeros((1, 64)), t])[IDS],
    "custom derivative": lambda t: jax.nn.relu(t)[IDS],
    "logits picked by label": lambda w: (jnp.ones((128, 64)) @ w.T)[IDS, IDS],
    "positions added to a batch": lambda w: (jnp.ones((2, *w.shape)) + w[None])[0, IDS],
}


@pytest.mark.parametrize("read", MOVED.values(), ids=MOVED.keys())
def test_a_large_table_that_is_indexed_after_work_or_in_part_lists_rows(read):
    assert len(jax.eval_shape(jaxkv.grad(lambda t: read(t).sum()), LARGE).values) == len(IDS)


def test_no_warning_for_a_large_weight_that_is_needed_whole():
    gradient = jaxkv.grad(lambda w: w[:, np.arange(64)[::-1]].sum())
    assert not is_sparse(jax.eval_shape(gradient, LARGE))


@pytest.mark.parametrize("sparse", [False, {"words": False}])
def test_sparse_false_silences_the_warning(sparse):
    gradients = jax.eval_shape(jaxkv.grad(tied_loss, sparse=sparse), {"words": LARGE})
    assert kinds(gradients) == {"words": False}


@pytest.mark.parametrize("sparse", [True, {"words": True}])
def test_sparse_true_names_the_operation_and_its_line(sparse):
    with pytest.raises(ValueError) as error:
        jax.eval_shape(jaxkv.grad(tied_loss, sparse=sparse), {"words": TABLE})
    assert all(part in str(error.value) for part in ("words", "reshape", TIED_LINE))


def test_sparse_is_a_prefix_of_the_parameters():
    def three_lookups(p, ids):
        return score(p["pair"][0][ids] * p["pair"][1][ids] * p["single"][ids])

    params = {"pair": (TABLE, -TABLE), "single": 2 * TABLE}
    gradients = checked_grad(three_lookups, params, IDS, sparse={"pair": True, "single": False})
    assert kinds(gradients) == {"pair": (True, True), "single": False}


@pytest.mark.parametrize("sparse", ["yes", 1, {"tabel": True}, [True, False]])
def test_a_bad_sparse_option_is_named(sparse):
    with pytest.raises((TypeError, ValueError), match="sparse"):
        jax.eval_shape(jaxkv.grad(loss, sparse=sparse), PARAMS, IDS)


def test_explain_reports_each_leaf_and_why_without_warning():
    def fn(params):
        return tied_loss(params) + params["users"][IDS].sum()

    large = np.zeros((10**5, 2), np.float32)
    report = str(jaxkv.explain(fn, {"words": large, "users": large, "spare": large}))
    line = {name: next(x for x in report.splitlines() if name in x) for name in ("words", "users")}
    assert "dense" in line["words"] and TIED_LINE in report
    assert "sparse" in line["users"].lower() and "dense" not in line["users"]
    assert "spare" in report


@pytest.mark.parametrize(
    ("operation", "name"),
    [(jnp.linalg.norm, "norm"), (functools.partial(jnp.take, indices=IDS, axis=0), "take")],
)
def test_operations_inside_jax_functions_are_reported_at_the_callers_line(operation, name):
    def fn(table):
        return operation(table).sum()

    report = str(jaxkv.explain(fn, TABLE))
    assert name in report and f"test_grad.py:{fn.__code__.co_firstlineno + 1}" in report


def test_the_function_is_traced_once_for_any_ids():
    chex.clear_trace_counter()
    grad = jax.jit(jaxkv.grad(chex.assert_max_traces(loss, n=1)))
    for ids in BATCHES[[0, 2, 3]]:
        assert listed(grad(PARAMS, ids)["table"]) == sorted(ids)


def test_the_gradient_needs_no_table_sized_scratch():
    def nested(table, ids):
        read = jax.checkpoint(lambda i: jnp.take(table.astype(jnp.bfloat16), i, axis=0))
        return score(read(ids)) + score(jax.lax.map(lambda i: table[i], ids))

    memory = jax.jit(jaxkv.grad(nested)).lower(LARGE, IDS).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 2**20


def dense_grad(params, ids):
    gradients = jaxkv.grad(loss)(params, ids)
    return {**gradients, "table": gradients["table"].todense()}


def per_batch_gradients():
    return run(jax.vmap(jax.grad(loss), (None, 0)), PARAMS, BATCHES)


def test_vmap_over_batches():
    assert_close(run(jax.vmap(dense_grad, (None, 0)), PARAMS, BATCHES), per_batch_gradients())


def test_vmap_over_models():
    models = jax.tree.map(lambda x: np.stack([x, -x]), PARAMS)
    actual, expected = (
        run(jax.vmap(g, (0, None)), models, IDS) for g in (dense_grad, jax.grad(loss))
    )
    assert_close(actual, expected)


def test_second_derivatives_in_both_modes():
    def derivatives(grad, params, ids):
        penalty = jax.grad(lambda p: sum(map(score, jax.tree.leaves(grad(p, ids)))))(params)
        return penalty, jax.jvp(lambda p: grad(p, ids), (params,), (params,))[1]

    expected = run(functools.partial(derivatives, jax.grad(loss)), PARAMS, IDS)
    assert_close(run(functools.partial(derivatives, dense_grad), PARAMS, IDS), expected)


def test_the_gradient_of_a_sparse_gradient_is_sparse():
    def penalty(table, ids):
        return score(jaxkv.grad(lambda t: score(jnp.sin(t[ids])))(table).values)

    assert listed(checked_grad(penalty, TABLE, IDS)) == sorted(IDS)


def test_pmap_gives_each_device_its_own_gradient():
    assert_close(jax.pmap(dense_grad, in_axes=(None, 0))(PARAMS, BATCHES), per_batch_gradients())


def on_each_device(fn, **options):
    def stacked(params, ids):
        return jax.tree.map(lambda x: x[None], fn(params, ids[0]))

    mesh = jax.sharding.Mesh(jax.devices(), ("i",))
    return jax.shard_map(stacked, mesh=mesh, in_specs=(P(), P("i")), out_specs=P("i"), **options)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_gives_each_device_its_own_gradient(check_vma):
    actual = run(on_each_device(dense_grad, check_vma=check_vma), PARAMS, BATCHES)
    assert_close(actual, per_batch_gradients())


def test_shard_map_with_constant_ids_scan_and_cond():
    def nested(table, ids):
        def body(total, i):
            row = jax.lax.cond(i > 3, lambda: table[i], lambda: table[i] * table[1])
            return total + score(row), None

        return jax.lax.scan(body, score(table[IDS] * ids[0]), ids)[0]

    actual = run(on_each_device(lambda t, i: jaxkv.grad(nested)(t, i).todense()), TABLE, BATCHES)
    assert_allclose(actual, run(jax.vmap(jax.grad(nested), (None, 0)), TABLE, BATCHES), atol=1e-5)


def test_shard_map_inside_the_function():
    def sharded_loss(params, batches):
        return on_each_device(loss)(params, batches).sum()

    assert densify(checked_grad(sharded_loss, PARAMS, BATCHES))["table"].any()


def test_a_batch_split_over_devices():
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), ("i",))):
        gradients = checked_grad(loss, PARAMS, jax.device_put(BATCHES, P("i")))
    assert len(listed(gradients["table"])) == BATCHES.size


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_lowers_for_every_platform_and_only_cpu_merges_in_a_loop(platform):
    def merged(table, ids):
        return jaxkv.grad(lambda t: jaxkv.lookup(t, ids).sum())(table).coalesce().values

    module = jax.export.export(jax.jit(merged), platforms=[platform])(LARGE, IDS).mlir_module()
    assert ("stablehlo.while" in module) == (platform == "cpu")
