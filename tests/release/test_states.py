"""What release 6a60baa saved or pickled still opens, and leads to the weights that it reached."""

import dataclasses
import json
import pickle
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

import jaxkv
from tests.hosts import jobs
from tests.release import cases, names
from tests.release.cases import CASES

FIXTURES = Path(__file__).with_name("fixtures")
# To keep `make test` short, these wait for the slow tests. Each has a near relative that does not.
VARIANTS = {name for name in CASES if name.startswith("mxnet_")}
VARIANTS -= {"mxnet_sgd", "mxnet_adam", "mxnet_nadam", "mxnet_lbsgd"}
VARIANTS |= {"dense_mode", "narrow_slot", "schedule", "sgd", "store_1bit", "accumulate_large_table"}


def marked(chosen):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in VARIANTS)) for name in chosen]


def extracted(name, directory):
    with tarfile.open(FIXTURES / name) as archive:
        # Python has had the filter since 3.11.4, and from 3.12 warns if there is none.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(directory)
    return directory


@pytest.fixture(scope="module")
def states(tmp_path_factory):
    return extracted("states.tar.xz", tmp_path_factory.mktemp("release"))


def unpickled(path):
    return pickle.loads(path.read_bytes())


def assert_recorded(found, path):
    # Sums may be taken in another order, and versions of JAX round their normal noise differently.
    tolerance = 2e-5 if path.parent.name.endswith("sgld") else 1e-6
    with np.load(path) as recorded:
        assert set(found) == set(recorded)
        for name, array in found.items():
            np.testing.assert_allclose(
                array, recorded[name], rtol=1e-6, atol=tolerance, err_msg=name, strict=True
            )


@pytest.mark.parametrize("name", marked(CASES))
def test_a_checkpoint_leads_to_the_recorded_weights(states, name):
    state = jaxkv.restore(states / name / "checkpoint", like=CASES[name].start())

    assert_recorded(CASES[name].finish(state), states / name / "outcome.npz")


@pytest.mark.parametrize("name", marked(name for name, case in CASES.items() if case.pickles))
def test_a_pickled_state_and_optimizer_lead_to_the_recorded_weights(states, name):
    case, directory = CASES[name], states / name
    if name in cases.LOOPS.keys() - cases.HOLD_CLOSURES:
        optimizer = unpickled(directory / "optimizer.pickle")
        case = dataclasses.replace(case, make_optimizer=lambda: optimizer)

    assert_recorded(case.finish(unpickled(directory / "state.pickle")), directory / "outcome.npz")


def test_pickled_rows_scales_schedules_and_errors_work_as_they_did(states):
    objects = unpickled(states / "objects.pickle")

    assert_recorded(cases.use_small_objects(objects), states / "objects.npz")
    assert list(map(type, objects["errors"])) == [jaxkv.KVStoreError, jaxkv.WorkerError]


@pytest.mark.slow
def test_servers_take_up_the_checkpoints_and_keep_their_methods(states, tmp_path):
    script, result = Path(__file__).with_name("on_servers.py"), tmp_path / "result.pickle"

    done = jobs.run(
        [sys.executable, "-m", "jaxkv.launch", "--num-workers=1", script, states, result]
    )

    assert done.returncode == 0, done.stdout + done.stderr
    outcomes, members = unpickled(result)
    for name in cases.ON_SERVERS:
        assert_recorded(outcomes[name], states / name / "outcome.npz")
    assert names.breaches(json.loads((FIXTURES / "server_names.json").read_text()), members) == {}
