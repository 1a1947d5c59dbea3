"""Replays MXNet's recorded store calls."""

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv import KVStoreError, RowSparse
from jaxkv.compat.mxnet import create_optimizer
from tests.recordings import load
from tests.store.helpers import densified, make_rows

RECORDING = load("mxnet_kvstore")
CASES = {case["id"]: case for case in RECORDING["cases"]}

ACCEPTED, REFUSED, SAME_NUMBERS, THE_PULL = "accepted", "refused", "same numbers", "the pull"

# Every deliberate difference: by case and position of the call, what jaxkv does instead, and why.
DIFFERENCES = {
    ("row_sparse_pull_dense_store", 1): (ACCEPTED, "no storage types"),
    ("dense_push_to_sparse_key", 3): (ACCEPTED, "no storage types"),
    ("row_ids_absent_rows", 2): (SAME_NUMBERS, "no storage types"),
    ("pull_not_ignoring_sparse", 2): (SAME_NUMBERS, "no storage types"),
    ("sparse_push_assigns", 2): (SAME_NUMBERS, "no storage types"),
    ("sparse_push_assigns", 5): (SAME_NUMBERS, "no storage types"),
    ("sparse_push_assigns", 7): (SAME_NUMBERS, "no storage types"),
    ("sparse_push_sums_devices", 2): (SAME_NUMBERS, "no storage types"),
    ("sparse_push_cancelling_rows", 2): (SAME_NUMBERS, "no storage types"),
    ("row_ids", 4): (REFUSED, "no float ids"),
    ("pushpull_int", 2): (THE_PULL, "pushed values are never written to"),
    ("pushpull_str", 2): (THE_PULL, "pushed values are never written to"),
    ("sparse_pushpull", 2): (THE_PULL, "pushed values are never written to"),
    ("compression_bad_params/device", 0): (ACCEPTED, "1-bit compression exists, as in MXNet 2.0"),
}

RULES = {
    "add": lambda merged, stored: stored + merged,
    "halve_minus": lambda merged, stored: stored / 2 - merged,
}


def build(names):
    if isinstance(names, list):
        return [build(name) for name in names]
    name, _, device = names.partition("@")
    array = RECORDING["arrays"][name]
    value = np.array(array["values"], array["dtype"])
    if "indices" in array:
        value = value.reshape(-1, *array["shape"][1:])
        value = make_rows(np.int32(array["indices"]), value, tuple(array["shape"]))
    elif not device and name.startswith("ids"):
        return value.reshape(array["shape"])
    else:
        value = value.reshape(array["shape"])
    return jax.device_put(value, jax.devices()[int(device or 0)])


def flat(values):
    return jax.tree.leaves(values, is_leaf=lambda value: isinstance(value, RowSparse))


def call(kv, op, updater_keys):
    """Returns the store after a recorded call, and the call's result."""
    name = op["op"]
    arguments = {k: build(op[k]) for k in ("value", "out", "row_ids") if k in op}
    arguments |= {k: op[k] for k in ("key", "ignore_sparse") if k in op}
    if name == "info":
        assert {"type": kv.type, "rank": kv.rank, "num_workers": kv.num_workers} == op["info"]
        return kv, None
    if name == "zero_previous_value":  # JAX arrays cannot be written to; see the test of aliasing.
        return kv, None
    if name == "set_updater":

        def updater(key, merged, stored):
            updater_keys.append(key)
            return RULES[op["rule"]](merged, stored)

        return kv.set_updater(updater), None
    if name == "set_optimizer":
        return kv.set_optimizer(create_optimizer(op["name"], **op["params"])), None
    if name == "set_gradient_compression":
        params = dict(op["params"])
        return kv.set_gradient_compression(params.pop("type"), **params), None
    result = getattr(kv, name)(**arguments)
    if name in ("init", "push"):
        return result, None
    return result if name in ("pushpull", "broadcast") else (kv, result)


def check_result(op, result, tolerance, compare_ids):
    templates = flat(build(op["out"]))
    for got, template, recorded in zip(flat(result), templates, op["result"], strict=True):
        expected = np.array(recorded["values"], np.float32).reshape(-1, *got.shape[1:])
        assert isinstance(got, RowSparse) == ("indices" in recorded)
        assert got.dtype == template.dtype
        assert jax.tree.leaves(got)[-1].devices() == jax.tree.leaves(template)[-1].devices()
        if isinstance(got, RowSparse):
            listed = [i for i in got.indices.tolist() if i < got.shape[0]]
            assert (listed == recorded["indices"]) == compare_ids
            whole = np.zeros(got.shape, np.float32)
            whole[recorded["indices"]] = expected
            got, expected = densified(got), whole
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "kind"),
    [(n, kind) for n, case in CASES.items() if "quirk" not in case for kind in case["kvstores"]],
)
def test_recorded_case(name, kind):
    kv, updater_keys = jaxkv.create(kind), []
    for position, op in enumerate(CASES[name]["ops"]):
        difference, _ = DIFFERENCES.get((name, position), (None, None))
        assert difference != ACCEPTED or "error" in op
        if difference == REFUSED or ("error" in op and difference != ACCEPTED):
            with pytest.raises(KVStoreError):
                call(kv, op, updater_keys)
            continue
        updater_keys.clear()
        kv, result = call(kv, op, updater_keys)
        assert updater_keys == op.get("updater_keys", [])
        if difference == THE_PULL:  # The next recorded call pulls the key.
            np.testing.assert_array_equal(result, kv.pull(op["key"]))
        elif "result" in op:
            check_result(op, result, 1e-5 if kv.optimizer else 0, difference != SAME_NUMBERS)


def test_every_difference_names_a_call_that_is_replayed():
    for name, position in DIFFERENCES:
        assert "quirk" not in CASES[name]
        assert position < len(CASES[name]["ops"])
