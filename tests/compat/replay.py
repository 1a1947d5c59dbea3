"""Running the recorded cases through jaxkv."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkv
from jaxkv.compat import mindspore, mxnet
from tests.recordings import load

MXNET = load("mxnet_optimizers")
MINDSPORE = load("mindspore_sparse")
SCHEDULES = load("mxnet_schedules")


_ENTRIES = 6  # Every sparse gradient is padded to one size, so that cases share compilations.


def select(recording, keep):
    """The cases of a recording for which `keep` is true, by id."""
    return {case["id"]: case for case in recording["cases"] if keep(case)}


def find(recording, case_id):
    (case,) = select(recording, lambda case: case["id"] == case_id).values()
    return case


def with_quirk(recording, quirk):
    cases = select(recording, lambda case: case.get("quirk") == quirk)
    assert cases, f"No case has the quirk {quirk}."
    return cases


def array(values, shape, dtype="float32"):
    return np.array(values, np.float32).reshape(shape).astype(dtype)


def inputs(recording, case):
    """The first weight of a case, and its gradients."""
    source, dtype = recording["inputs"][case["input"]], case.get("dtype", "float32")
    shape = tuple(source["shape"])

    def gradient(recorded):
        if isinstance(recorded, list):
            return jnp.asarray(array(recorded, shape, dtype))
        listed = len(recorded["indices"])
        ids, values = np.full(_ENTRIES, -1, np.int32), np.full((_ENTRIES, *shape[1:]), 7, dtype)
        ids[:listed] = recorded["indices"]
        values[:listed] = array(recorded["values"], (listed, *shape[1:]))
        return jaxkv.RowSparse(ids, values, shape)

    weight = jnp.asarray(array(source["weight"], shape, dtype))
    return weight, [gradient(recorded) for recorded in source[case["grad"]]]


def train(optimizer, params, grads):
    """The parameters after each step.

    Hundreds of different optimizers pass through here. Run eagerly, they share the compilations of
    their operations.
    """
    state, history = optimizer.init(params), []
    for grad in grads:
        updates, state = optimizer.update(grad, state, params)
        params = optax.apply_updates(params, updates)
        history.append(params)
    return history


def train_in_scan(optimizer, weight, grads):
    """The weight after each step, with one step compiled. The state must keep its types."""

    def step(carried, grad):
        weight, state = carried
        updates, state = optimizer.update(grad, state, weight)
        weight = optax.apply_updates(weight, updates)
        return (weight, state), weight

    stacked = jax.tree.map(lambda *steps: jnp.stack(steps), *grads)
    return jax.lax.scan(step, (weight, optimizer.init(weight)), stacked)[1]


def mxnet_optimizer(case, **changes):
    options = case["params"] | {name: case[name] for name in ("lr_mult", "wd_mult") if name in case}
    if "lr_scheduler" in case:
        schedule = case["lr_scheduler"]
        options["lr_scheduler"] = mxnet.create_schedule(schedule["name"], **schedule["params"])
    return mxnet.create_optimizer(case["optimizer"], **options | changes)


def mindspore_optimizer(case, **changes):
    return mindspore.create_optimizer(case["optimizer"], **case["params"] | changes)


def replay(recording, case, optimizer=None):
    """The weight after each step, from the case's own optimizer unless another is given."""
    if optimizer is None:
        optimizer = (mxnet_optimizer if recording is MXNET else mindspore_optimizer)(case)
    weight, grads = inputs(recording, case)
    history = np.stack(jax.device_get(train(optimizer, weight, grads)))
    assert history.dtype == weight.dtype
    return history


def tolerance(case):
    if case.get("dtype", "float32") == "float32":
        return 1e-5
    return 1e-3 if case["params"].get("multi_precision") else 5e-3


def assert_close(ours, expected, case):
    ours, expected = np.asarray(ours, np.float32), np.asarray(expected, np.float32)
    bound = tolerance(case)
    np.testing.assert_allclose(
        ours, expected, rtol=bound, atol=bound, equal_nan=False, err_msg=case["id"]
    )


def at_recorded_steps(history, case):
    """Our weights and the original's, at the steps that the case kept."""
    steps = case.get("steps", range(1, len(case["weights"]) + 1))
    ours = history[[step - 1 for step in steps]].astype(np.float32)
    return ours, array(case["weights"], ours.shape)


def assert_matches(history, case):
    assert_close(*at_recorded_steps(history, case), case)


def assert_differs(history, case):
    bound = tolerance(case)
    assert not np.allclose(*at_recorded_steps(history, case), rtol=bound, atol=bound), case["id"]


def assert_absent_rows_are_untouched(recording, case, history):
    source = recording["inputs"][case["input"]]
    before = array(source["weight"], source["shape"], history.dtype)
    for grad, after in zip(source[case["grad"]], history, strict=True):
        absent = np.setdiff1d(np.arange(len(before)), grad["indices"])
        assert after[absent].tobytes() == before[absent].tobytes(), case["id"]
        before = after
