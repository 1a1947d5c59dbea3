"""What a step's function may do besides arithmetic, against a loop over the rows in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

from jaxkv import kernels
from jaxkv.core import ordering
from jaxkv.kernels import Bags, Entries, KernelStep
from tests.kernels.helpers import both, paths
from tests.kernels.test_agreement import draw_ids, eighths, pick, seeds

pytestmark = pytest.mark.usefixtures("backend")


@jax.named_scope(ordering.KEEPS_ROWS_APART)
def any_row(flags):
    return jnp.any(flags)


@pytest.mark.parametrize("seed", seeds(2, times=4))
def test_each_row_runs_its_own_loop_over_shared_records(seed):
    rng, is_distinct = np.random.default_rng(seed), bool(seed % 2)
    num_rows, width, size = pick(rng, [5, 400]), pick(rng, [1, 3, 13, 32, 700]), 40
    ids = draw_ids(rng, size, num_rows)
    if is_distinct:
        ids[np.setdiff1d(range(size), np.unique(ids, return_index=True)[1])] = -1
    values, table = eighths(rng, (size, width)), eighths(rng, (num_rows, width))
    values[30:] = 0  # The kernel is not given these.
    turns, records = rng.integers(5, size=num_rows, dtype="uint32"), eighths(rng, (3, 3))
    strides = rng.integers(1, 3, 3, dtype="uint16")
    places = size if is_distinct else min(size, num_rows)
    by_place = eighths(rng, places), eighths(rng, (places, width))

    def step(values, table, turns, is_on):
        def turn(carry):
            left, rows = carry
            record = 2 * kernels.take_rows(records, left)
            new = rows * record[:, 0, None] + record[:, 2, None]
            left_over = jnp.maximum(left - kernels.take_rows(strides, left).astype("int32"), 0)
            return left_over, jnp.where(left[:, None] > 0, new, rows)

        def function(ids, sums, weight, state):
            start = state["turns"].astype("int32"), state["read"]
            _, rows = lax.while_loop(lambda carry: any_row(carry[0] > 0), turn, start)
            rows = lax.cond(is_on, lambda: rows + sums, lambda: rows)
            later = ordering.after(state["turns"] + 1, rows)
            return rows + by_place[0][:, None] * by_place[1], state | {"turns": later}

        grad = Entries(num_rows, jnp.asarray(ids), values, Bags(values[:30]), is_distinct)
        [done] = kernels.step([KernelStep(grad, None, {"turns": turns, "read": table}, function)])
        assert done.state["read"] is table
        return done.ids, done.update, done.state["turns"]

    arguments = values, table, turns, True
    assert paths(step, *arguments) == {"stepping rows": None}
    listed = np.unique(ids[(ids >= 0) & (ids < num_rows)])
    for found, update, new_turns in both(step, *arguments):
        assert sorted(found[found != num_rows]) == list(listed)
        assert_array_equal(new_turns, turns + np.isin(range(num_rows), listed))
        for place in np.flatnonzero(found != num_rows):
            row, left = table[found[place]], int(turns[found[place]])
            while left > 0:
                row = row * 2 * records[min(left, 2), 0] + 2 * records[min(left, 2), 2]
                left -= int(strides[min(left, 2)])
            row = row + values[ids == found[place]].sum(0) + by_place[0][place] * by_place[1][place]
            assert_array_equal(update[place], row)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: lax.while_loop(lambda x: jnp.any(x[:, :1] > 9), lambda x: x / 2, x), "the rule"),
        (lambda x: x * any_row(x.sum(1) > 0), "across rows"),
        (lambda x: x[jnp.sum(x, 1).view("int32") & 1], "gather"),
    ],
)
def test_what_goes_across_rows_is_left_to_xla(function, reason):
    def step(values):
        grad = Entries(9, jnp.arange(4), values)
        return kernels.step([KernelStep(grad, None, (), lambda _, x, *rest: (function(x), ()))])

    assert reason in paths(step, np.ones((4, 3), "float32"))["stepping rows"]
