"""In a loop of one's own, a stack trains as its separate tables do, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from tests import stacks
from tests.stacks import BATCHES, FIELDS, IS_STACK, ROWS, WIDTH, loss_fn, make_params
from tests.tables.mesh.runs import assert_close, on_one_device


def drawn_cases(quick, count):
    return [pytest.param(x, marks=() if x < quick else pytest.mark.slow) for x in range(count)]


@pytest.mark.parametrize("seed", drawn_cases(2, len(stacks.RULES)))
def test_a_declared_stack_trains_as_its_tables(seed):
    optimizer, params = stacks.drawn(seed)

    found = on_one_device(jaxkv.stacked(optimizer, IS_STACK), params, BATCHES, loss_fn)

    assert_close(found, stacks.trained_apart(seed))


@pytest.mark.parametrize(
    "optimizer",
    [jaxkv.ema(jaxkv.adam(0.05, max_norm=1.5), 0.5), jaxkv.lazy(optax.adagrad(0.1))],
    ids=["ema", "lazy"],
)
def test_state_for_each_weight_needs_no_declaration(optimizer):
    found = on_one_device(optimizer, make_params(), BATCHES, loss_fn)

    assert_close(found, stacks.apart(optimizer, make_params()))


@pytest.mark.parametrize("optimizer", [jaxkv.sgld(0.01), jaxkv.lamb(0.02)], ids=["noise", "norms"])
def test_what_goes_by_the_leaf_sees_one_table(optimizer):
    params, table = make_params(), lambda x: x | {"stack": x["stack"].reshape(-1, WIDTH)}

    def on_table(params, ids):
        rows = params["stack"][ids + ROWS * np.arange(FIELDS)[None]]
        return stacks.loss_of_rows(params, rows)

    found = on_one_device(jaxkv.stacked(optimizer, IS_STACK), params, BATCHES, loss_fn)

    assert_close(table(found), on_one_device(optimizer, table(params), BATCHES, on_table))


UNDECLARED = {
    "a row-wise rule": (jaxkv.rowwise_adam(0.1), (WIDTH,)),
    "`accumulate`": (jaxkv.accumulate(jaxkv.sgd(0.1), 2), (WIDTH,)),
    "catch_up": (jaxkv.adamw(0.1, sparse_mode="catch_up"), (WIDTH,)),
    "`ema`": (jaxkv.ema(jaxkv.sgd(0.1), 0.5), ()),
}


@pytest.mark.parametrize("keeper", UNDECLARED)
def test_a_number_for_each_field_refuses_only_a_sparse_gradient(keeper):
    optimizer, row = UNDECLARED[keeper]

    def update(sparse, params):
        state = optimizer.init(params)
        grads = jaxkv.grad(loss_fn, sparse=sparse)(jaxkv.current(params, state), BATCHES[0])
        return optimizer.update(grads, state, params)[1]

    jax.eval_shape(lambda x: update(False, x), make_params(row))
    with pytest.raises(ValueError, match=f"{keeper}.*jaxkv.stacked"):
        jax.eval_shape(lambda x: update("auto", x), make_params(row))


@pytest.mark.parametrize("rows", [32, 33])
def test_the_rows_of_a_dense_gradient_are_declared_and_not_guessed(rows):
    def bounded(optimizer, weight):
        updates, _ = optimizer.update(jnp.zeros_like(weight), optimizer.init(weight), weight)
        return (weight + updates)[0, 0, 0]

    weight, optimizer = jnp.ones((2, rows, 4)), jaxkv.sgd(0.0, max_norm=1)

    assert_close(bounded(optimizer, weight), (rows * 4) ** -0.5)
    assert_close(bounded(jaxkv.stacked(optimizer), weight), 0.5)


def test_whole_fields_join_single_rows():
    stack = make_params()["stack"]
    rows = jaxkv.grad(lambda x: x[0][np.array([3])].sum())(stack)
    fields = jaxkv.RowSparse([2, -1], stack[:2], stack.shape)

    for total in (rows + fields, fields + rows):
        listed = total.indices[total.indices < FIELDS * ROWS]
        assert sorted(listed.tolist()) == [3, *range(2 * ROWS, 3 * ROWS)]
        assert_close(total.todense(), rows.todense() + fields.todense())


def test_each_row_gets_the_state_of_its_field(tmp_path):
    stack = make_params()["stack"]
    plain = jaxkv.accumulate(jaxkv.rowwise_adagrad(0.1, eps=0.0), 2)
    declared, state = jaxkv.stacked(plain), plain.init(stack)
    for ids in ([0, 1, 2], [0, 1, 2], [2]):
        state = plain.update(jaxkv.RowSparse(ids, stack[np.array(ids)], stack.shape), state)[1]
    jaxkv.save(tmp_path, state)
    one = jaxkv.grad(lambda x: x[0][np.array([3])].sum())(stack)
    first = jax.tree.leaves(plain.init(stack).inner_state.slots)[0][0]
    mean = np.array(one.todense()) / 2
    mean[2] = stack[2] / 2
    sums = first + np.mean(stack**2, (1, 2), keepdims=True) + np.mean(mean**2, -1, keepdims=True)

    for old in (state, jaxkv.restore(tmp_path, declared.init(stack))):
        assert_close(declared.update(one, old, stack)[0].todense(), -0.1 * mean / np.sqrt(sums))


def test_the_optimizer_of_flax_takes_a_declaration():
    nnx = pytest.importorskip("flax.nnx", exc_type=ModuleNotFoundError)
    model, rule = nnx.Module(), jaxkv.rowwise_adam(0.05)
    model.stack, model.head = (nnx.Param(jnp.asarray(x)) for x in make_params().values())
    declared = jaxkv.stacked(rule, lambda params: jax.tree.map(lambda x: x.ndim == 3, params))
    optimizer = nnx.Optimizer(model, declared, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, ids):
        loss = lambda x: loss_fn({"stack": x.stack[...], "head": x.head[...]}, ids)  # noqa: E731
        optimizer.update(model, jaxkv.nnx.grad(loss)(model))

    for ids in BATCHES:
        step(model, optimizer, ids)

    assert_close(model.stack[...], stacks.apart(rule, make_params())["stack"])


def test_wrong_declarations_are_refused():
    with pytest.raises(ValueError, match=r"params\['head'\].*no stack"):
        jaxkv.stacked(jaxkv.sgd(0.1)).init(make_params())
    with pytest.raises(ValueError, match="once"):
        jaxkv.stacked(jaxkv.stacked(jaxkv.sgd(0.1))).init(make_params()["stack"])


@pytest.mark.parametrize("name", ["rule", "accumulate", "catch_up"])
def test_a_declared_stack_costs_only_its_rows(name):
    optimizer = {
        "accumulate": jaxkv.accumulate(jaxkv.rowwise_adam(0.1), 2),
        "catch_up": jaxkv.adamw(0.1, sparse_mode="catch_up"),
        "rule": jaxkv.rowwise_adam(0.1),
    }[name]
    optimizer = jaxkv.stacked(optimizer, IS_STACK)
    params = make_params() | {"stack": jax.ShapeDtypeStruct((FIELDS, 400_000, WIDTH), np.float32)}

    def step(params, state, ids):
        grads = jaxkv.grad(loss_fn)(jaxkv.current(params, state), ids)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = jax.eval_shape(optimizer.init, params)
    report = jaxkv.audit(jax.jit(step, donate_argnums=(0, 1)).lower(params, state, BATCHES[0]))

    assert report.ok, report


def test_a_store_does_not_blame_stock_optax_for_an_undeclared_stack():
    params, optimizer = make_params(), jaxkv.rowwise_adagrad(0.1)
    store = jaxkv.create("local").set_optimizer(optimizer).init("w", params["stack"])

    with pytest.raises(ValueError, match=r"jaxkv\.stacked") as caught:
        store.push("w", jaxkv.grad(loss_fn)(params, BATCHES[0])["stack"])
    assert "stock optax" not in str(getattr(caught.value, "__notes__", ()))
