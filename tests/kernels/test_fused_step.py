"""A step stays one pass of a kernel, however its gradient and its update are handed on."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxkv
from jaxkv.tables import Policy
from tests.kernels.helpers import calls_in

RNG = np.random.default_rng(0)
TABLES = [RNG.normal(size=(200 + i, 64)).astype("float32") for i in range(6)]
IDS = RNG.integers(50, size=(4, 30)).astype("int32")
OPTIMIZER = jaxkv.adagrad(0.1)  # Lazy and dense agree, so optax is an oracle.
STATE = OPTIMIZER.init(TABLES)
ONE_FOR_EACH_ID = f"tensor<{IDS.size}x64xf32>"


def loss_fn(tables, ids):
    return sum(jnp.sum(jnp.tanh(table[ids].sum(1))) for table in tables)


def as_it_is(tree):
    return tree


def mapped(tree):
    return jax.tree.map(lambda leaf: leaf, tree)


def halved(tree):
    return jax.tree.map(lambda x: x * 0.5, tree, is_leaf=lambda x: isinstance(x, jaxkv.RowSparse))


def values_halved(tree):
    return jax.tree.map(lambda leaf: leaf * 0.5 if leaf.dtype == jnp.float32 else leaf, tree)


def make_step(on_grads=as_it_is, on_updates=as_it_is, apply=optax.apply_updates):
    def step(tables, state, ids):
        grads = on_grads(jaxkv.grad(loss_fn)(tables, ids))
        updates, state = OPTIMIZER.update(grads, state, tables)
        return apply(tables, on_updates(updates)), state

    return jax.jit(step)


def kernel_calls(lowered):
    return [line for line in lowered.as_text().splitlines() if "custom_call @jaxkv_" in line]


@pytest.mark.parametrize(
    "maps", [(mapped, as_it_is), (as_it_is, mapped), (mapped, mapped)], ids=["g", "u", "both"]
)
@pytest.mark.usefixtures("backend")
def test_a_tree_map_leaves_the_program_as_it_is(maps):
    plain, found = (make_step(*own).lower(TABLES, STATE, IDS) for own in [(), maps])

    assert found.as_text() == plain.as_text()
    assert kernel_calls(found)
    assert not any(ONE_FOR_EACH_ID in call for call in kernel_calls(found))


def test_a_map_that_changes_the_values_is_not_undone():
    dense = optax.chain(optax.scale(0.5), optax.adagrad(0.1), optax.scale(0.5))
    updates, _ = dense.update(jax.grad(loss_fn)(TABLES[:1], IDS), dense.init(TABLES[:1]))

    step = make_step(values_halved, values_halved)
    [found], _ = step(TABLES[:1], OPTIMIZER.init(TABLES[:1]), IDS)

    assert_allclose(found, TABLES[0] + updates[0], rtol=1e-5, atol=1e-5)


@pytest.mark.usefixtures("backend")
def test_changed_updates_are_added_in_one_more_call():
    plain = make_step().lower(TABLES, STATE, IDS)
    changed = make_step(as_it_is, halved, jaxkv.apply_updates).lower(TABLES, STATE, IDS)

    assert added_by(changed) == 1 and added_by(plain) == 0


def added_by(lowered):
    """How many calls of a kernel take a list of updates and a table."""
    operands = (call.rpartition(" : (")[2].partition("->")[0] for call in kernel_calls(lowered))
    return sum(ONE_FOR_EACH_ID in own and "tensor<200x64xf32>" in own for own in operands)


@pytest.mark.usefixtures("backend")
def test_a_table_fuses_its_step_in_a_program_that_jax_does_not_prune():
    grads = [jaxkv.RowSparse(IDS[0], np.ones((30, 64), "float32"), x.shape) for x in TABLES]
    pruned, kept = (
        jax.jit(Policy(OPTIMIZER).apply, keep_unused=flag).lower(TABLES, STATE, grads)
        for flag in (False, True)
    )

    assert calls_in(kept) == calls_in(pruned) <= 2


@pytest.mark.usefixtures("backend")
def test_an_unused_sum_copies_no_table_in_a_program_that_jax_does_not_prune():
    def step(tables, state, grads):
        (first, second), state = OPTIMIZER.update(grads, state, tables)
        return [tables[0] + first, tables[1] + second * 0.5], state

    tables = [jax.ShapeDtypeStruct((500_000, 8), jnp.float32)] * 2
    grads = [jaxkv.RowSparse(IDS[0], np.ones((30, 8), "float32"), tables[0].shape)] * 2
    jitted = jax.jit(step, donate_argnums=(0, 1), keep_unused=True)
    compiled = jitted.lower(tables, jax.eval_shape(OPTIMIZER.init, tables), grads).compile()

    assert compiled.memory_analysis().temp_size_in_bytes < tables[0].size


def test_a_branch_may_give_an_update_or_the_zeros_of_a_bags_gradient():
    def step(table, state, is_taken):
        grad = jaxkv.grad(lambda table: loss_fn([table], IDS))(table)
        skipped = jax.tree.map(jnp.zeros_like, grad), state
        updates, _ = jax.lax.cond(is_taken, lambda: OPTIMIZER.update(grad, state), lambda: skipped)
        return table + updates

    table, dense = TABLES[0], optax.adagrad(0.1)
    updates, _ = dense.update(jax.grad(lambda x: loss_fn([x], IDS))(table), dense.init(table))
    with jax.checking_leaks():
        taken, skipped = (jax.jit(step)(table, OPTIMIZER.init(table), x) for x in (True, False))

    assert_allclose(taken, table + updates, rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(skipped, table)
