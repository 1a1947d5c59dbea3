"""`load_pickle` on small objects, odd containers and bad input. `test_states.py` has the runs."""

import argparse
import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv.compat import load_pickle
from tests.release import cases, vocabularies
from tests.release.cases import RELEASES
from tests.release.stored import assert_recorded


@pytest.mark.parametrize("release", RELEASES)
def test_rows_scales_schedules_and_errors_work_as_they_did(stored, release):
    with (stored / release / "objects.pickle").open("rb") as file:
        objects = load_pickle(file)

    assert_recorded(cases.use_small_objects(objects), stored / release / "objects.npz")
    assert list(map(type, objects["errors"])) == [jaxkv.KVStoreError, jaxkv.WorkerError]


def test_the_gradient_of_a_stack_lists_the_same_rows(stored):
    case = RELEASES["81e6be5"]["stack_adam"]
    dense = jax.grad(cases.loss_fn)(case.params(), case.batch(0))

    rows = load_pickle(stored / "81e6be5" / "stack_gradient.pickle")["table"]

    np.testing.assert_allclose(rows.todense(), dense["table"], atol=1e-6)
    assert {*rows.indices.tolist()} == {*(case.batch(0)["ids"] + np.array([[0, 11]])).flat}


def test_vocabularies_keep_their_keys_and_scores(stored):
    folder = stored / "81e6be5" / "vocabularies"
    state, alone = load_pickle(folder / "state.pickle"), load_pickle(folder / "alone.pickle")

    assert_recorded(vocabularies.use_alone(alone), folder / "alone.npz")
    assert_recorded(
        vocabularies.outcome(vocabularies.make_trainer(), state), folder / "outcome.npz"
    )


def call(module, name, *arguments):
    """The instructions of a pickle that call a name, on what other instructions make."""
    head = pickle.GLOBAL + f"{module}\n{name}\n".encode()
    return head + pickle.MARK + b"".join(arguments) + pickle.TUPLE + pickle.REDUCE


def opened(instructions):
    return load_pickle(io.BytesIO(instructions + pickle.STOP))


def first_sum(optimizer):
    return optimizer.init(jnp.ones((1, 2))).slots["sum_of_squares"].item()


@pytest.mark.parametrize("release", RELEASES)
def test_row_wise_adagrad_keeps_the_start_of_its_release(stored, release):
    path = stored / release / "rowwise_adagrad" / "optimizer.pickle"

    optimizer = load_pickle(path)

    assert optimizer == jaxkv.rowwise_adagrad(cases.RATE, 0.1)
    assert pickle.loads(pickle.dumps(optimizer)) == optimizer
    with pytest.raises((AttributeError, ModuleNotFoundError)):  # It would start at 0, silently.
        pickle.loads(path.read_bytes())


def test_the_pickled_function_keeps_its_default_and_todays_pickles_keep_theirs():
    old = opened(pickle.GLOBAL + b"jaxkv.optim.rules._adagrad\nrowwise_adagrad\n")
    injected = optax.inject_hyperparams(old)(1.0).init(jnp.ones((1, 2))).hyperparams

    assert first_sum(old(1.0)) == injected["initial_accumulator_value"] == np.float32(0.1)
    assert first_sum(old(1.0, 0.5)) == first_sum(old(1.0, initial_accumulator_value=0.5)) == 0.5
    assert first_sum(load_pickle(io.BytesIO(pickle.dumps(jaxkv.rowwise_adagrad(1.0))))) == 0


@pytest.mark.parametrize("is_pickled", [False, True])
def test_saved_sums_stay_and_new_rows_start_as_the_optimizer_says(stored, is_pickled):
    case, folder = RELEASES["81e6be5"]["rowwise_adagrad"], stored / "81e6be5" / "rowwise_adagrad"
    optimizer = load_pickle(folder / "optimizer.pickle") if is_pickled else case.optimizer
    start = np.float32(0.1 if is_pickled else 0)
    params = case.params() | {"table": jnp.zeros((case.rows + 2, 3))}
    larger = {"params": params, "opt_state": optimizer.init(params)}

    grown = jaxkv.restore(folder / "checkpoint", larger, grow="append")
    sums = np.array(grown["opt_state"].slots["sum_of_squares"]["table"])
    keys, vocabulary = jaxkv.to_keys(["new"]), jaxkv.Vocabulary(case.rows + 2, tables=["table"])
    vocabulary, rows, is_new = vocabulary.assign(keys)
    _, reset = vocabulary.reset(optimizer, grown["params"], grown["opt_state"], keys, rows, is_new)

    assert sums[: case.rows].min() == np.float32(0.1) and (sums[case.rows :] == start).all()
    assert reset.slots["sum_of_squares"]["table"][rows[0]] == start


def test_objects_are_found_in_a_container_that_is_no_pytree_and_stay_shared():
    lag = call("jaxkv.optim._lagging", "Lag", b"I3\n", b"I4\n")
    pairs = pickle.MARK + b"Vfirst\n" + lag + b"p0\nVsecond\ng0\n" + pickle.DICT

    found = opened(call("argparse", "Namespace") + pairs + pickle.BUILD)

    assert type(found) is argparse.Namespace and found.first is found.second
    assert jax.tree.leaves(found.first) == [3, 4]


def test_a_variable_of_flax_stays_one():
    nnx = pytest.importorskip("flax.nnx")

    found = load_pickle(io.BytesIO(pickle.dumps(nnx.Param(jnp.ones(2)))))

    assert type(found) is nnx.Param and found[...].tolist() == [1, 1]


def test_cloudpickled_code_opens_and_says_why_it_cannot_run():
    function = pickle.GLOBAL + b"jaxkv.optim._modes\nstep_leaf\n"
    module = call("ray.cloudpickle.cloudpickle", "subimport", b"Vjaxkv.optim._trees\n")

    function, module = opened(function), opened(module)

    for use in function, lambda: module.map_nodes, lambda: isinstance(1, function):
        with pytest.raises(RuntimeError, match="Make the optimizer again"):
            use()


def test_bad_input_is_refused(stored):
    folder = stored / "81e6be5" / "trainer"
    whole = (folder / "state.pickle").read_bytes()
    present = pickle.dumps(RELEASES["81e6be5"]["trainer"].start())
    trainer = call("jaxkv.train._trainer", "Trainer") + pickle.STOP
    for given, error, message in [
        (folder / "checkpoint", ValueError, "jaxkv.restore"),
        (folder / "outcome.npz", ValueError, "not a pickle"),
        (folder / "absent", FileNotFoundError, "absent"),
        (io.BytesIO(), ValueError, "cut short"),
        (io.BytesIO(whole[:-200]), ValueError, "cut short"),
        (io.BytesIO(trainer), ValueError, "Trainer, which load_pickle does not convert"),
        (io.BytesIO(present), ValueError, "release that wrote it"),
        (whole, TypeError, "io.BytesIO"),
        (io.StringIO(), TypeError, '"rb"'),
    ]:
        with pytest.raises(error, match=message):
            load_pickle(given)
