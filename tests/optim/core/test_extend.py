"""Mistakes in a rule of one's own are named."""

import jax.numpy as jnp
import pytest

import jaxkv
from jaxkv.extend import Options, Rule, build, filled


def test_a_rule_with_a_misspelt_place_for_its_decay_is_refused():
    with pytest.raises(ValueError, match=r"decay .*decoupled"):
        Rule(lambda step: (-step.grad, {}), decay="decouple")


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    "slots", [lambda g: {}, lambda g: {"Peak": g}, lambda g: {"peak": g.max(axis=1)}]
)
def test_a_rule_that_returns_other_slots_than_it_was_given_is_refused(slots, is_sparse):
    """The table is square, so one number for each row would broadcast along the wrong axis."""
    table = jnp.ones((3, 3))
    rule = Rule(lambda step: (-step.grad, slots(step.grad)), {"peak": filled()})
    optimizer = build(rule, 0.1, Options())
    grad = jaxkv.RowSparse([0, 1, 2], table, table.shape) if is_sparse else table
    with pytest.raises(ValueError, match=r"must return slots .*'peak'.*\(3, 3\)"):
        optimizer.update(grad, optimizer.init(table), table)
