"""The state spec knows each array of a state, and whether a step keeps to the rows listed."""

import jax
import optax
import pytest

import jaxkv
from jaxkv.core import by_name
from jaxkv.optim.state import Role, StateSpec

# Equal lengths, and a width equal to them, would mislead a guess from the shapes alone.
TYPES = {name: jax.ShapeDtypeStruct((4, 4), "f") for name in ("a", "b", "dense")}
A, B = "['a']", "['b']"


def test_each_array_has_its_role_and_its_table():
    spec = StateSpec(jaxkv.accumulate(jaxkv.rowwise_adagrad(0.1), 2), TYPES, [A, B])
    described = zip(by_name(spec.state_types), spec.roles, spec.owners, strict=True)
    found = {name: (role, owner) for name, role, owner in described if role is not Role.SHARED}

    assert found == {
        name: described
        for table in (A, B)
        for name, described in {
            f".pending{table}.sums": (Role.ROWS, table),
            f".pending{table}.listings": (Role.ROWS, table),
            f".pending{table}.touched": (Role.IDS, table),
            f".pending{table}.num_touched": (Role.LENGTH, None),
            f".inner_state.slots['sum_of_squares']{table}": (Role.ROWS, table),
        }.items()
    }
    assert spec.goes_by_row({A: 1, B: 9})


@pytest.mark.parametrize("init", [lambda x: x.T, lambda x: x.ravel(), lambda x: x[1:]])
def test_state_with_its_rows_elsewhere_does_not_go_by_row(init):
    optimizer = optax.GradientTransformation(lambda params: init(params["a"]), None)
    assert not StateSpec(optimizer, TYPES, [A]).goes_by_row()


@pytest.mark.parametrize(
    ("optimizer", "is_lazy"),
    [
        (jaxkv.adam(0.1), True),
        (optax.chain(jaxkv.clip_by_global_norm(1.0), jaxkv.lazy(optax.yogi(0.1))), True),
        (jaxkv.adam(0.1, sparse_mode="dense"), False),
        (jaxkv.adam(0.1, sparse_mode="catch_up"), False),
        (jaxkv.accumulate(jaxkv.sgd(0.1), 2), False),
        (optax.adam(0.1), False),
    ],
)
def test_only_a_step_that_keeps_to_the_listed_rows_is_lazy(optimizer, is_lazy):
    assert StateSpec(optimizer, TYPES, ()).is_lazy({A}) == is_lazy
