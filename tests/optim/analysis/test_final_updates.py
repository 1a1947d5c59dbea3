"""Updates that must be applied as they are cannot be changed unnoticed, but can be scaled."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv.tables import Policy

SHAPE = (4, 2)
SPARSE = jaxkv.RowSparse([1], np.ones((1, 2), np.float32), SHAPE)
DENSE = SPARSE.todense()
ADAM = jaxkv.adam(1e-3)
CATCHING_UP = jaxkv.adam(0.1, sparse_mode="catch_up")
REFUSAL = "after the optimizer.*update_scale"


def run(tx, grad, dtype, steps=200):
    def step(_, carry):
        updates, state = tx.update(grad, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    table = jnp.ones(SHAPE, dtype)
    return np.float32(jax.lax.fori_loop(0, steps, step, (table, tx.init(table)))[0])


def halved_by_hand(tx):
    def update(grads, state, params=None):
        updates, state = tx.update(grads, state, params)
        return updates * 0.5, state

    return optax.GradientTransformation(tx.init, update)


CHANGING = {
    "scale": lambda tx, wrap: optax.chain(tx, wrap(optax.scale(0.5))),
    "named": lambda tx, wrap: optax.named_chain(("a", tx), ("b", wrap(optax.clip(1e-4)))),
    "far": lambda tx, wrap: optax.chain(
        jaxkv.apply_if_finite(jaxkv.accumulate(optax.chain(tx), 2), 1),
        optax.identity(),
        wrap(optax.clip(1e-4)),
    ),
    "norm": lambda tx, _: optax.chain(tx, jaxkv.clip_by_global_norm(1e-3)),
    "own wrapper": lambda tx, _: jaxkv.accumulate(halved_by_hand(tx), 2),
    "rule": lambda tx, _: optax.chain(tx, jaxkv.adadelta()),
    "mean": lambda tx, _: optax.chain(tx, jaxkv.accumulate(optax.identity(), 2)),
}


@pytest.mark.parametrize("name", CHANGING)
@pytest.mark.parametrize("is_sparse", [True, False])
def test_a_later_link_that_changes_a_rounded_update_is_refused(name, is_sparse):
    tx = CHANGING[name](ADAM, jaxkv.lazy if is_sparse else lambda link: link)
    with pytest.raises(ValueError, match=REFUSAL):
        run(tx, SPARSE if is_sparse else DENSE, jnp.bfloat16)


@pytest.mark.parametrize("grad", [SPARSE, DENSE], ids=["sparse", "dense"])
def test_trainers_and_stores_see_through_a_wrapper_of_ones_own(grad):
    tx, table = halved_by_hand(ADAM), jnp.ones(SHAPE, jnp.float16)
    trainer = jaxkv.Trainer(None, tx, shard=True)
    with pytest.raises(ValueError, match=REFUSAL):
        trainer.apply_gradients(trainer.init(table), grad)
    by_key = optax.chain(ADAM, jaxkv.lazy(optax.scale(0.5)))
    with pytest.raises(ValueError, match=REFUSAL):
        jaxkv.create(optimizer=by_key).init("w", table).push("w", grad)


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(ADAM, optax.identity(), optax.scale(1.0)),
        optax.chain(ADAM, optax.zero_nans(), optax.keep_params_nonnegative()),
        optax.chain(ADAM, optax.masked(optax.scale(3.0), False)),
        optax.MultiSteps(ADAM, 1).gradient_transformation(),
    ],
)
def test_links_that_keep_a_rounded_update_are_accepted(tx):
    table = jnp.ones(SHAPE, jnp.float16)
    trainer = jaxkv.Trainer(None, tx, devices=jax.devices()[:1])
    found = trainer.params(trainer.apply_gradients(trainer.init(table), DENSE))
    np.testing.assert_array_equal(found, run(ADAM, DENSE, jnp.float16, steps=1))
    assert found[1, 0] < 1


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("grad", [SPARSE, DENSE], ids=["sparse", "dense"])
def test_update_scale_gives_the_float32_result(dtype, grad):
    expected = run(optax.chain(optax.adam(1e-3), optax.scale(0.5)), DENSE, jnp.float32)
    found = run(jaxkv.adam(1e-3, update_scale=lambda count: 0.5), grad, dtype)
    np.testing.assert_allclose(found, expected, atol=float(jnp.finfo(dtype).eps) / 2)
    assert abs(expected[1, 0] - 0.9) < 1e-3


def test_without_a_master_a_later_link_scales_the_step_before_it_is_rounded():
    tx = jaxkv.sgd(1e-3, multi_precision=False)  # Less than half of the last place of 1.
    found = run(optax.chain(tx, jaxkv.lazy(optax.scale(125.0))), SPARSE, jnp.bfloat16, steps=1)
    assert found[1, 0] == 0.875


@pytest.mark.parametrize(("tx", "dtype"), [(ADAM, jnp.bfloat16), (CATCHING_UP, jnp.float32)])
def test_scaling_rows_by_hand_is_refused_even_after_jit(tx, dtype):
    table = jnp.ones(SHAPE, dtype)
    updates, _ = jax.jit(tx.update)(SPARSE, tx.init(table), table)
    for change in (
        lambda u: u * 0.1,
        lambda u: u / 2,
        lambda u: -u,
        lambda u: u + u,
        lambda u: u.retain([1]) * 0.5,
        jax.jit(lambda u: u * u.values[0, 0]),
    ):
        with pytest.raises(ValueError, match=REFUSAL):
            change(updates)
    np.testing.assert_array_equal((updates * 1.0).todense(), updates.todense())


BY_HAND = {
    "times": lambda u: u * 0.25,
    "traced factor": lambda u: jnp.float32(2) * u,
    "NumPy factor": lambda u: np.float32(2) * u,
    "over": lambda u: u / 2,
    "negated": lambda u: -u,
    "twice": lambda u: u + u,
    "shifted": lambda u: u + 1e-3,
    "converted": lambda u: np.asarray(u) * 2,
    "optax.tree.scale": lambda u: optax.tree.scale(0.25, u),
    "mapped integer": lambda u: jax.tree.map(lambda x: x * jnp.asarray(2), u),
    "cast back": lambda u: jax.tree.map(lambda x: (0.3 * x).astype(x.dtype), u),
    "factor of its dtype": lambda u: jax.tree.map(lambda x: jnp.asarray(0.3, x.dtype) * x, u),
    "mapped sum": lambda u: optax.tree.add(u, u),
    "mapped clip": lambda u: jax.tree.map(lambda x: jnp.clip(x, -1e-4, 1e-4), u),
    "in another function": jax.jit(lambda u: jax.tree.map(lambda x: -x, u)),
    "norm": lambda u: jaxkv.clip_by_global_norm(1e-4).update(u, ())[0],
}


@pytest.mark.parametrize("apply", [optax.apply_updates, jaxkv.apply_updates])
@pytest.mark.parametrize(
    ("tx", "dtype", "refusal"),
    [(ADAM, jnp.bfloat16, REFUSAL), (jaxkv.ema(ADAM, 0.5), jnp.float32, "inside it")],
    ids=["rounded", "averaged"],
)
def test_changing_a_dense_update_by_hand_is_refused(tx, dtype, refusal, apply):
    table = jax.ShapeDtypeStruct(SHAPE, dtype)
    state = jax.eval_shape(tx.init, table)
    for update in tx.update, jax.jit(tx.update):
        for change in BY_HAND.values():

            def step(table, state, update=update, change=change):
                return apply(table, change(update(DENSE, state, table)[0]))

            with pytest.raises(ValueError, match=refusal):
                jax.eval_shape(step, table, state)


def test_a_dense_update_may_be_measured_and_applied_by_another_function():
    tx, table = jaxkv.sgd(1e-3), jnp.ones(SHAPE, jnp.bfloat16)
    update, apply, state = jax.jit(tx.update), jax.jit(optax.apply_updates), tx.init(table)
    moved = 0.0
    for _ in range(200):
        updates, state = update(DENSE, state, table)
        table, moved = apply(table, updates), moved + optax.tree.norm(updates)

    np.testing.assert_allclose(np.float32(table), 1 - 0.2 * DENSE, atol=2**-9)
    np.testing.assert_allclose(moved, 2**0.5 * (1 - float(table[1, 0])), rtol=1e-5)


def test_rows_stay_final_when_a_stock_link_is_given_them_as_an_array():
    tx = optax.chain(ADAM, jaxkv.partition({"all": optax.scale(0.5)}, "all"))
    with pytest.raises(ValueError, match=REFUSAL):
        run(tx, SPARSE, jnp.bfloat16)


def test_a_trace_for_a_free_update_does_not_serve_a_final_one():
    halve = jax.jit(lambda updates: updates * 0.5)

    def halved(table):
        return halve(ADAM.update(SPARSE, ADAM.init(table), table)[0])

    jax.eval_shape(halved, jnp.ones(SHAPE))
    with pytest.raises(ValueError, match=REFUSAL):
        jax.eval_shape(halved, jnp.ones(SHAPE, jnp.bfloat16))


@pytest.mark.parametrize("value", [np.ones(2), float("nan"), "half"])
def test_update_scale_is_one_finite_number(value):
    with pytest.raises((TypeError, ValueError), match="update_scale must be a finite number"):
        jaxkv.adam(0.1, update_scale=value)


def test_a_later_link_whose_state_is_arrays_cannot_take_a_dense_update():
    with pytest.raises(ValueError, match="FinalArray"):
        run(optax.chain(ADAM, optax.ema(0.5)), DENSE, jnp.bfloat16)


def joined_by_hand(first, second):
    def update(grads, states, params=None, **extra):
        updates, own = first.update(grads, states[0], params, **extra)
        updates, other = second.update(updates, states[1], params)
        return updates, (own, other)

    return optax.GradientTransformationExtraArgs(lambda x: (first.init(x), second.init(x)), update)


def at_even_steps(step):
    return step % 2 == 0


def times_a_flag(updates, count, params=None):
    return jax.tree.map(lambda x: at_even_steps(count) * x, updates), count + 1


DROPPING = {
    "transform": optax.conditionally_transform(optax.set_to_zero(), at_even_steps),
    "mask": optax.conditionally_mask(optax.identity(), at_even_steps),
    "finite": jaxkv.apply_if_finite(optax.identity(), 1),
    "flag": optax.GradientTransformation(lambda _: jnp.int32(0), times_a_flag),
}
FINAL = {
    "rounded": (ADAM, jnp.bfloat16, REFUSAL),
    "skipping": (jaxkv.apply_if_finite(ADAM, 1), jnp.bfloat16, REFUSAL),
    "averaged": (jaxkv.ema(ADAM, 0.5), jnp.float32, "inside it"),
}


@pytest.mark.parametrize("join", [optax.chain, joined_by_hand])
@pytest.mark.parametrize("first", FINAL)
@pytest.mark.parametrize("later", DROPPING)
def test_a_later_link_may_not_drop_some_steps(later, first, join):
    optimizer, dtype, refusal = FINAL[first]
    tx, table = join(optimizer, DROPPING[later]), jax.ShapeDtypeStruct(SHAPE, dtype)
    state = jax.eval_shape(tx.init, table)

    with pytest.raises((TypeError, ValueError), match=refusal):
        jax.eval_shape(Policy(tx).apply, table, state, DENSE)
    if later != "flag":  # No type tells that from `optax.MultiSteps`, which keeps the state too.
        with pytest.raises((TypeError, ValueError), match=refusal):
            jax.eval_shape(tx.update, DENSE, state, table)


@pytest.mark.parametrize("later", [optax.set_to_zero(), optax.freeze(True)])
def test_a_later_link_may_drop_every_step(later):
    assert (run(optax.chain(ADAM, later), DENSE, jnp.bfloat16, steps=20) == 1).all()


def test_a_step_may_be_skipped_with_its_state_in_a_cond_of_ones_own():
    def update(grad, state, table):
        skipped = jax.tree.map(jnp.zeros_like, grad), state
        return jax.lax.cond(
            table[1, 0] > 0.9, lambda: ADAM.update(grad, state, table), lambda: skipped
        )

    found = run(optax.GradientTransformation(ADAM.init, update), SPARSE, jnp.float16)
    np.testing.assert_allclose(found[1], 0.9, atol=1.5e-3)


def test_a_provenance_holds_no_tracer():
    def make(decay):
        return jaxkv.accumulate(optax.chain(jaxkv.lazy(optax.trace(decay)), jaxkv.sgd(decay)), 1)

    tx = jaxkv.apply_if_finite(optax.inject_hyperparams(make)(0.5), 1)
    with jax.checking_leaks():
        assert run(tx, SPARSE, jnp.float32, steps=1)[1, 0] == 0.5
