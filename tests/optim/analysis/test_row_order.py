"""What several servers accept gives the whole array's result on their blocks, and no more."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv import extend
from jaxkv.optim.state import StateSpec
from jaxkv.store.servers import _partitioner
from jaxkv.tables import Policy
from tests.optim.table import OPTIMIZERS

GRAD = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
TYPES = {"w": jax.ShapeDtypeStruct(GRAD.shape, GRAD.dtype)}
COLUMNS = np.array([2, 0, 1])

NOT_BY_ROW = {
    "cumsum": lambda x: jnp.cumsum(x, axis=0),
    "sort": lambda x: jnp.sort(x, axis=0),
    "reverse": lambda x: x[::-1],
    "roll": lambda x: jnp.roll(x, 1, axis=0),
    "shift": lambda x: jax.lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0)]),
    "less row 0": lambda x: x - x[:1],
    "median": lambda x: x - jnp.median(x),
    "mean": lambda x: x - x.mean(),
    "row number": lambda x: x / (1.0 + jnp.arange(len(x)))[:, None],
    "row number in NumPy": lambda x: x / np.arange(1, len(x) + 1, dtype="f")[:, None],
    "mask of the real size": lambda x: x * GRAD,
    "freeze row 0": lambda x: x.at[0].set(0),
    "overwrite row 0": lambda x: jax.lax.dynamic_update_slice(x, jnp.zeros((1, 3)), (0, 0)),
    "reshape": lambda x: x.reshape(3, -1).T,
    "rows by value": lambda x: x[(x[:, 0] > 0).astype(int)],
    "running": lambda x: jax.lax.scan(lambda c, row: (c + row, c), x[0] * 0, x)[1],
    "branch on all rows": lambda x: jax.lax.cond(x.max() > 1.2, lambda: x, lambda: -x),
    "count": lambda x: x / len(x),
    "branch on the count": lambda x: x if len(x) > 4 else -x,
    "count in NumPy": lambda x: x * np.full((len(x), 1), 1 / len(x), "f"),
    "count as a power": lambda x: x ** len(x),
    "noise": lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
}
BY_ROW = {
    "unit rows": lambda x: x / jnp.linalg.norm(x, axis=1, keepdims=True),
    "within rows": lambda x: jnp.sort(jnp.cumsum(x[:, ::-1], axis=1), axis=1),
    "columns": lambda x: jnp.roll(x[:, COLUMNS], 1, axis=1).at[:, 0].set(0),
    "product": lambda x: (jnp.ones((3, 3)) @ x.T).T @ GRAD[:3],
    "mapped": lambda x: jax.lax.map(jax.nn.softmax, x),
    "loop": lambda x: jax.lax.fori_loop(0, 3, lambda _, y: jax.nn.relu(y) - x, x),
    "by size, alike on all": lambda x: -x if len(x) > 100 else x,
}


def check_separable(policy, types):
    _partitioner.checked_spec(policy, types, _partitioner.Partitioner(2))


def check_sparse_push(policy, types, sparse):
    return _partitioner.check_sparse_push(policy.spec(types, sparse), sparse)


def stateless(function):
    return optax.stateless(lambda grads, _: {key: function(g) for key, g in grads.items()})


def policies(function):
    return Policy(stateless(function)), Policy(updater=lambda key, merged, old: function(merged))


@pytest.mark.parametrize("name", NOT_BY_ROW)
def test_what_goes_by_other_rows_or_by_place_is_refused(name):
    for policy in policies(NOT_BY_ROW[name]):
        with pytest.raises(jaxkv.KVStoreError, match="Use num_servers=1"):
            check_separable(policy, TYPES)


@pytest.mark.parametrize("name", BY_ROW)
def test_what_goes_row_by_row_is_accepted_and_right(name):
    function = BY_ROW[name]
    for policy in policies(function):
        check_separable(policy, TYPES)
    whole = function(jnp.asarray(GRAD))
    np.testing.assert_allclose(function(jnp.asarray(GRAD[1::2])), whole[1::2], rtol=1e-5)


OWN = {name: make() for name, make in OPTIMIZERS.items() if name not in ("lamb", "lars")} | {
    "catching up": jaxkv.adamw(0.1, sparse_mode="catch_up"),
    "stochastic": jaxkv.adam(0.1, multi_precision="stochastic", clip_weights=1.0),
    "accumulating": jaxkv.accumulate(jaxkv.adamw(0.1, sparse_mode="catch_up"), 2),
    "lazy": jaxkv.lazy(optax.inject_hyperparams(optax.yogi)(0.1)),
}


@pytest.mark.parametrize("name", OWN)
def test_jaxkvs_own_rules_are_accepted(name):
    types = TYPES | {"narrow": jax.ShapeDtypeStruct((3,), jnp.bfloat16)}
    check_separable(Policy(OWN[name]), types)
    check_sparse_push(Policy(OWN[name]), types, {"['w']", "['narrow']"})


def on_entries(function):
    def update(g):
        if not isinstance(g, jaxkv.RowSparse):
            return g
        new = function(g)
        return new if isinstance(new, jaxkv.RowSparse) else jaxkv.RowSparse(g.indices, new, g.shape)

    return stateless(update)


BY_ID = {
    "freeze row 1": lambda g: jnp.where((g.indices == 1)[:, None], 0, g.values),
    "scale by id": lambda g: g.values / (1.0 + g.indices)[:, None],
    "retain": lambda g: g.retain([1, 2]),
}


BY_ALL_ENTRIES = [
    lambda g: g.values / g.values.max(),
    lambda g: g / jaxkv.global_norm(g),
    lambda g: g / len(g.values),
    lambda g: g / g.shape[0],
]


@pytest.mark.parametrize("function", [*BY_ID.values(), *BY_ALL_ENTRIES])
def test_a_sparse_push_may_not_go_by_ids_or_mix_entries(function):
    with pytest.raises(jaxkv.KVStoreError, match=r"(sparse gradient|number of).*Use num_servers=1"):
        check_sparse_push(Policy(on_entries(function)), TYPES, {"['w']"})


WRAPPERS = {
    "accumulate": lambda tx: jaxkv.accumulate(tx, 2),
    "apply_if_finite": lambda tx: jaxkv.apply_if_finite(tx, 1),
    "ema": lambda tx: jaxkv.ema(tx, 0.9),
    "partition": lambda tx: jaxkv.partition({"all": tx}, "all"),
    "stacked": lambda tx: jaxkv.stacked(tx, False),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_does_not_vouch_for_the_optimizer_in_it(name):
    def mixing(function):
        spec = StateSpec(WRAPPERS[name](on_entries(function)), TYPES, {"['w']"})
        return spec.sparse_mixing({"['w']"}, may_mix_entries=True)

    assert "goes by the ids" in mixing(BY_ID["scale by id"])
    assert mixing(lambda g: -g.coalesce() * 2) is None


def descend(step):
    return -step.grad * step.context.settings.get("factor", 1), step.slots


@pytest.mark.parametrize(
    ("rule", "settings"),
    [
        (extend.Rule(lambda step: (jnp.cumsum(step.grad, axis=0), {})), None),
        (extend.Rule(descend, {"sums": functools.partial(jnp.cumsum, axis=0)}), None),
        (extend.Rule(descend), {"factor": functools.partial(jax.tree.map, jnp.median)}),
    ],
)
def test_nor_does_build_for_a_users_functions_even_if_no_line_of_theirs_runs(rule, settings):
    tx = extend.build(rule, 0.1, extend.Options(), settings)
    with pytest.raises(jaxkv.KVStoreError, match="combines the rows of a sparse gradient"):
        check_sparse_push(Policy(tx), TYPES, {"['w']"})


def test_an_updater_may_index_with_the_ids():
    def updater(key, merged, stored):
        ids = merged.indices
        real = (ids < len(stored))[:, None]
        return stored.at[ids].add(jnp.where(real, merged.values - 0.1 * stored[ids], 0))

    assert check_sparse_push(Policy(updater=updater), TYPES, {"['w']"}) is None


@pytest.mark.parametrize(
    "rows", [7, 37, 4096, 9001]
)  # Around the sizes at which code paths change.
def test_jaxkvs_own_wrappers_take_a_sharded_table_as_it_is_stored(rows):
    inner = optax.chain(
        jaxkv.clip_by_global_norm(1.0), jaxkv.lazy(optax.clip(1.0)), jaxkv.lamb(0.1)
    )
    tx = jaxkv.accumulate(jaxkv.apply_if_finite(inner, 1), 2)
    spec = StateSpec(tx, jax.ShapeDtypeStruct((rows, 2), "f"), {""})
    assert spec.sparse_mixing({""}, may_mix_entries=True) is None


def sharded_step(tx, grad):
    trainer = jaxkv.Trainer(None, tx, devices=jax.devices()[:2], shard={"w": True})
    return trainer.params(trainer.apply_gradients(trainer.init({"w": 0 * GRAD}), {"w": grad}))["w"]


@pytest.mark.parametrize("name", ["cumsum", "row number", "mask of the real size", "roll"])
def test_a_sharded_table_is_handed_to_such_a_rule_in_the_order_of_ids(name):
    expected = NOT_BY_ROW[name](jnp.asarray(GRAD))
    np.testing.assert_allclose(sharded_step(stateless(NOT_BY_ROW[name]), GRAD), expected, 1e-6)


@pytest.mark.parametrize("name", BY_ID)
def test_so_is_one_whose_sparse_gradient_goes_by_ids(name):
    tx, grad = on_entries(BY_ID[name]), jaxkv.RowSparse([1, 2, 5], GRAD[:3], GRAD.shape)
    with pytest.warns(UserWarning, match="cost the whole of the sharded"):
        found = sharded_step(tx, grad)
    np.testing.assert_allclose(found, tx.update({"w": grad}, ())[0]["w"].todense(), 1e-6)


@pytest.mark.parametrize("name", ["count", "branch on the count", "row number in NumPy"])
def test_lazy_refuses_what_goes_by_the_number_or_place_of_rows(name):
    tx, grad = jaxkv.lazy(stateless(NOT_BY_ROW[name])), jaxkv.RowSparse([1], GRAD[:1], GRAD.shape)
    with pytest.raises(ValueError, match=r"number of rows|mixes rows"):
        tx.update({"w": grad}, tx.init({"w": GRAD}))
