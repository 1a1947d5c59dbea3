"""A dense step that is run on the touched rows, against that step itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkv import RowSparse
from jaxkv.optim.on_rows import MixesRowsError, TracedStep, Window

RNG = np.random.default_rng(0)
TABLE, OTHER, SLOT = (jnp.float32(RNG.normal(size=(9, 3))) for _ in range(3))
GRAD = RowSparse([7, 2, 7, -1], jnp.float32(RNG.normal(size=(4, 3))), TABLE.shape)
IS_TOUCHED = np.isin(np.arange(9), [2, 7])[:, None]


def as_step(rule):
    """`rule(g, w, slot, other)` gives the new `w` and `slot`. `other` is a dense parameter."""

    def step(grads, params, state):
        weight, slot = rule(grads[0], params[0], state[0], params[1])
        return [weight, params[1] - grads[1]], [slot, state[1] + 1]

    return step


def on_rows(rule, has_partial_totals=False):
    step = TracedStep(as_step(rule), [TABLE, OTHER], [SLOT, jnp.int32(0)])
    return step.run([GRAD, OTHER], {0: step.plan(0, GRAD, None, has_partial_totals)}, {})


@pytest.mark.parametrize(
    "rule",
    [
        lambda g, w, s, _: (w - g * s, s + g),
        lambda g, w, s, _: (w - g, g),  # State that is only written.
        lambda g, w, s, _: (w - g * s, jnp.zeros_like(s)),
        lambda g, w, s, _: (w - g / jnp.linalg.norm(w, axis=1, keepdims=True), s + g),
        lambda g, w, s, o: (w - g * o.sum(0, keepdims=True), s + g),
        lambda g, w, s, _: (w - g / jnp.sum(g * g + 1), s + g),  # Absent rows add to this total.
        lambda g, w, s, _: (
            w - g / jnp.cos(g).sum(0, keepdims=True),
            s + g / jnp.sum(jnp.abs(g) / jnp.abs(g).sum()),
        ),
        lambda g, w, s, _: (w + jnp.all(g != 0), s + jnp.all(g < 9) * g),
        lambda g, w, s, _: jax.lax.cond(g.sum() > 0, lambda: (w - g, s), lambda: (w, s + g)),
        lambda g, w, s, _: jax.lax.switch(
            jnp.int32(2), [lambda k=k: (w + k, s + g) for k in range(3)]
        ),
    ],
)
def test_touched_rows_get_the_dense_result_and_the_others_stay(rule):
    dense = as_step(rule)([GRAD.todense(), OTHER], [TABLE, OTHER], [SLOT, 0])
    (table, other), (slot, count) = jax.jit(lambda: on_rows(rule))()

    np.testing.assert_allclose(table, np.where(IS_TOUCHED, dense[0][0], TABLE), atol=1e-6)
    np.testing.assert_allclose(slot, np.where(IS_TOUCHED, dense[1][0], SLOT), atol=1e-6)
    assert (other == 0).all() and count == 1


def test_a_total_of_the_weights_covers_the_touched_rows_only_if_that_is_declared():
    def rule(g, w, s, _):
        return w * jnp.sum(w), s

    with pytest.raises(MixesRowsError, match="reduce_sum"):
        on_rows(rule)
    table = on_rows(rule, has_partial_totals=True)[0][0]

    expected = np.where(IS_TOUCHED, TABLE * np.sum(TABLE * IS_TOUCHED), TABLE)
    np.testing.assert_allclose(table, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (lambda g, w, s, _: (w - jnp.cumsum(g, 0), s), "cumsum"),
        (lambda g, w, s, _: (w - g, s[::-1] + g), "rev"),
        (lambda g, w, s, _: (w - g @ (g.T @ g), s), "transpose|dot_general"),
        (lambda g, w, s, _: (w - g / g.max(), s), "reduce_max"),
        (lambda g, w, s, _: (w - g * jnp.arange(9.0)[:, None], s), "iota"),
        (lambda g, w, s, _: (w - g + jax.random.normal(jax.random.key(0), w.shape), s), "random"),
        (lambda g, w, s, o: (w - g * o, s), "another array"),
        (lambda g, w, s, _: (w - g * np.ones((9, 3), "f4"), s), "another array"),
    ],
)
def test_a_step_that_needs_other_rows_is_refused(rule, cause):
    with pytest.raises(MixesRowsError, match=cause):
        on_rows(rule, has_partial_totals=True)


def test_a_table_may_not_be_written_into_another_parameter():
    step = TracedStep(lambda g, p, s: ([p[0] - g[0], p[0]], s), [TABLE, OTHER], [])
    with pytest.raises(MixesRowsError, match="another array"):
        step.plan(0, GRAD, None, False)


def test_a_window_lists_each_earlier_row_once():
    @jax.jit
    def after(window, ids, is_due):
        window = window.including(RowSparse(ids, jnp.ones(len(ids)), (5000,)))
        count = lambda ids, counts: counts.at[ids].add(1, mode="drop")  # noqa: E731
        counts = window.earlier(is_due, len(ids)).fold(count, jnp.zeros(5000, jnp.int32))
        return window.emptied_if(is_due), counts

    rng = np.random.default_rng(0)
    window, held = Window.of(jnp.zeros((5000, 2)).at[[3, 4999], 1].set(1)), {3, 4999}
    for size, is_due in [(900, False), (900, False), (5, True), (5, True), (900, False), (5, True)]:
        ids = rng.integers(-1, 5000, size)
        window, counts = after(window, ids, is_due)
        expected = held - set(ids) - {-1} if is_due else set()
        np.testing.assert_array_equal(counts, np.isin(np.arange(5000), list(expected)))
        held = set() if is_due else held | set(ids)
