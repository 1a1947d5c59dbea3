"""A row-wise rule's value for each field, as 81e6be5 kept it, goes to each row of that field."""

import jax
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv.compat import load_pickle
from tests.release.cases import BY_FIELD, FIELDS, RATE, STEPS_AFTER
from tests.release.stored import assert_recorded


def loss_of_one_table(params, batch):
    rows = params["table"][batch["ids"]].sum(1)
    return (((rows @ params["out"])[:, 0] - batch["labels"]) ** 2).mean()


def as_one_table(path, array, rows):
    if path[-1] != jax.tree_util.DictKey("table"):
        return array
    return np.repeat(array, rows) if array.ndim == 1 else array.reshape(FIELDS * rows, -1)


def outcome_of_one_table(case, optimizer, arrays):
    """The weights that the same rows reach as a plain table, which needs no migration."""

    @jax.jit
    def step(params, opt_state, batch):
        grads = jaxkv.grad(loss_of_one_table)(params, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    arrays = jax.tree.map_with_path(lambda *own: as_one_table(*own, case.rows), arrays)
    for number in range(case.steps_before, case.steps_before + STEPS_AFTER):
        batch = case.batch(number)
        batch["ids"] = batch["ids"] + case.rows * np.arange(FIELDS)[None]
        arrays = step(*arrays, batch)
    return arrays[0] | {"table": arrays[0]["table"].reshape(FIELDS, case.rows, -1)}


@pytest.mark.parametrize("name", BY_FIELD)
def test_a_pickle_and_a_checkpoint_go_on_as_one_table_would(stored, name, tmp_path):
    case, directory = BY_FIELD[name], stored / "81e6be5" / name
    old = load_pickle(directory / "state.pickle")
    arrays = (old["params"], old["opt_state"]) if isinstance(old, dict) else old.table.arrays()
    rule = jaxkv.rowwise_adam if name.endswith("adam") else jaxkv.rowwise_adagrad
    expected = outcome_of_one_table(case, rule(RATE), arrays)

    for state in case.placed(old, tmp_path), jaxkv.restore(directory / "checkpoint", case.start()):
        assert_recorded(case.arrays(state), directory / "saved.npz")
        found = case.finish(state)
        for key, weights in expected.items():
            np.testing.assert_allclose(found[key], weights, atol=1e-6)
