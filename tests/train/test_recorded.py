"""The trainer against recordings of MXNet's `gluon.Trainer`."""

import functools
import json

import jax
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv.compat import mxnet
from tests.recordings import load

pytestmark = pytest.mark.usefixtures("shared_compilations")

RECORDING = load("mxnet_trainer")
CASES = {case["id"]: case for case in RECORDING["cases"]}


def ids(group, numbers):
    return [f"{group}/{number}" for number in numbers]


# Every case without a quirk in which jaxkv deliberately does something else, and the test of it.
DIFFERENCES = {
    # All weights are dense, so a row-sparse one neither needs a store nor decides where updates
    # run. Only the choice of store and the refusals differ; the weights are MXNet's.
    "no_storage_types": ids("decision", range(36, 54)) + ids("two_parameters", [5, 14]),
    # There is one copy of the weights, so without a store the devices' gradients are still summed.
    "no_drifting_copies": ids("decision", [9, 11, 27, 28, 29]),
    # Gradients are arguments, and cannot be old. None skips a parameter, but not its step count.
    "no_stale_gradients": ids("stale", range(4)),
    # Where updates run is an argument, and no environment variable changes it.
    "no_environment": ids("decision", [56]),
    # Reducing and updating are one call, which works wherever the update runs.
    "no_split_step": ids("split", [1]),
    # Compression is a setting of a store object, and a store object is used on one device too.
    "no_ignored_compression": ids("compression", [3]),
}
DIFFERENT = {case_id for listed in DIFFERENCES.values() for case_id in listed}
ALIKE = [name for name, case in CASES.items() if name not in DIFFERENT and "quirk" not in case]
INPUTS = ("optimizer", "params", "lr_scheduler", "parameters", "steps", "contexts", "kvstore")
INPUTS += ("update_on_kvstore", "kvstore_instance", "compression_params")


def with_quirk(quirk):
    return [name for name, case in CASES.items() if case.get("quirk") == quirk]


def inputs_of(case, **changes):
    """What was given to MXNet, apart from the weights' storage types."""
    given = {name: case[name] for name in INPUTS if name in case}
    given["parameters"] = [
        {name: value for name, value in parameter.items() if name != "stype"}
        for parameter in case["parameters"]
    ]
    return given | changes


def twin_of(case, **changes):
    """The first case that was recorded with these changes to the inputs."""
    wanted = inputs_of(case, **changes)
    return next(other for other in CASES.values() if inputs_of(other) == wanted)


def make_optimizer(case):
    options = dict(case["params"])
    for name in ("lr_mult", "wd_mult"):
        options[name] = {p["name"]: p.get(name, 1.0) for p in case["parameters"]}
    if schedule := case.get("lr_scheduler"):
        options["lr_scheduler"] = mxnet.create_schedule(schedule["name"], **schedule["params"])
    elif any("set_learning_rate" in step for step in case["steps"]):

        def with_rate(learning_rate):
            changed = options | {"learning_rate": learning_rate}
            return mxnet.create_optimizer(case["optimizer"], **changed)

        return optax.inject_hyperparams(with_rate)(options["learning_rate"])
    return mxnet.create_optimizer(case["optimizer"], **options)


def make_store(case):
    if compression := case.get("compression_params"):
        store = jaxkv.create(case["kvstore"])
        return store.set_gradient_compression(
            compression["type"], compression.get("threshold", 0.5)
        )
    return jaxkv.create(case["kvstore"]) if case.get("kvstore_instance") else case["kvstore"]


def gradient(parameter, step, index, device):
    if parameter.get("grad_req") == "null" or parameter["name"] in step.get("stale", ()):
        return None
    source = RECORDING["inputs"][parameter["input"]]
    shape = tuple(source["shape"])
    if parameter.get("grad_stype") != "row_sparse":
        return np.float32(source["dense"][index][device]).reshape(shape)
    # Padded to one size, so that the steps share a compilation.
    recorded = source["row_sparse"][index][device]
    listed = len(recorded["indices"])
    rows, values = np.full(shape[0], -1, np.int32), np.full(shape, 7, np.float32)
    rows[:listed] = recorded["indices"]
    values[:listed] = np.float32(recorded["values"]).reshape(listed, *shape[1:])
    return jaxkv.RowSparse(rows, values, shape)


def replay(case):
    """The weights after each step, and the store and placement that the trainer chose."""
    return _replay(json.dumps(inputs_of(case)))


@functools.cache
def _replay(inputs):
    case = json.loads(inputs)
    devices = jax.devices()[: case["contexts"]]
    trainer = jaxkv.Trainer(
        None, make_optimizer(case), make_store(case), case["update_on_kvstore"], devices
    )
    sources = {p["name"]: RECORDING["inputs"][p["input"]] for p in case["parameters"]}
    state = trainer.init(
        {name: np.float32(x["weight"]).reshape(x["shape"]) for name, x in sources.items()}
    )
    history = []
    for index, step in enumerate(case["steps"]):
        if "set_learning_rate" in step:
            state = trainer.set_learning_rate(state, step["set_learning_rate"])
        grads = [
            {p["name"]: gradient(p, step, index, device) for p in case["parameters"]}
            for device in range(len(devices))
        ]
        state = trainer.apply_gradients(state, grads, step["batch_size"])
        history.append(jax.device_get(trainer.params(state)))
    store = None if trainer.kvstore is None else trainer.kvstore.type
    return history, {"kvstore": store, "update_on_kvstore": trainer.update_on_kvstore}


def assert_weights(history, recorded):
    for ours, theirs in zip(history, recorded, strict=True):
        for name, (weight,) in theirs.items():
            np.testing.assert_allclose(ours[name].ravel(), weight, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in ALIKE if "error" not in CASES[name]])
def test_weights_and_store_are_mxnets(name):
    history, resolved = replay(CASES[name])
    assert resolved == CASES[name]["resolved"]
    assert_weights(history, CASES[name]["weights"])


@pytest.mark.parametrize("name", [name for name in ALIKE if "error" in CASES[name]])
def test_refuses_what_mxnet_refuses(name):
    reasons = {
        "set_learning_rate/1": "set_learning_rate needs",
        "compression/2": "no exchange to compress",
    }
    with pytest.raises(ValueError, match=reasons[name]):
        replay(CASES[name])


@pytest.mark.parametrize("name", DIFFERENCES["no_storage_types"])
def test_no_storage_types(name):
    case = CASES[name]
    history, resolved = replay(case)
    recorded = twin_of(case, kvstore="device") if "error" in case else case
    assert_weights(history, recorded["weights"])
    if name.startswith("decision"):
        assert resolved == twin_of(case)["resolved"]


@pytest.mark.parametrize("name", DIFFERENCES["no_drifting_copies"])
def test_no_drifting_copies(name):
    history, resolved = replay(CASES[name])
    assert resolved == CASES[name]["resolved"]
    assert_weights(history, twin_of(CASES[name], kvstore="device")["weights"])


@pytest.mark.parametrize("name", DIFFERENCES["no_stale_gradients"] + with_quirk("stale_on_kvstore"))
def test_no_stale_gradients(name):
    ignoring = CASES["stale/1" if CASES[name]["contexts"] == 1 else "stale/3"]
    history, _ = replay(CASES[name] | {"steps": ignoring["steps"]})
    *before, last = ignoring["weights"]
    assert_weights(history, [*before, {"fc_weight": last["fc_weight"]}])
    np.testing.assert_array_equal(history[1]["fc_bias"], history[0]["fc_bias"])


@pytest.mark.parametrize("name", DIFFERENCES["no_environment"])
def test_no_environment(name, monkeypatch):
    case = CASES[name]
    for variable, value in case["env"].items():
        monkeypatch.setenv(variable, value)
    history, resolved = _replay.__wrapped__(json.dumps(inputs_of(case)))
    assert resolved == twin_of(case)["resolved"] != case["resolved"]
    assert_weights(history, case["weights"])


@pytest.mark.parametrize("name", DIFFERENCES["no_split_step"])
def test_no_split_step(name):
    history, resolved = replay(CASES[name])
    assert resolved == CASES[name]["resolved"]
    assert_weights(history, twin_of(CASES[name], update_on_kvstore=False)["weights"])


@pytest.mark.parametrize("name", DIFFERENCES["no_ignored_compression"])
def test_no_ignored_compression(name):
    case, source = CASES[name], RECORDING["inputs"]["table"]
    history, resolved = replay(case)
    assert resolved["kvstore"] == "device"
    weight, grad, options = (
        np.array(source["weight"]),
        np.array(source["dense"][0][0]),
        case["params"],
    )
    sent = 0.5 * np.sign(grad) * (abs(grad) >= 0.5) / case["steps"][0]["batch_size"]
    expected = weight - options["learning_rate"] * (sent + options["wd"] * weight)
    assert_weights(history[:1], [{"fc_weight": [expected]}])


@pytest.mark.parametrize("name", with_quirk("no_store_attribute_error"))
def test_update_on_kvstore_without_a_store_trains(name):
    case = CASES[name]
    history, resolved = replay(case)
    assert resolved == {"kvstore": None, "update_on_kvstore": None}
    assert_weights(history, twin_of(case, kvstore="device", update_on_kvstore=None)["weights"])
