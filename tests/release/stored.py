"""What the releases left in `fixtures/`, and comparing with the results that they recorded."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.release.cases import CASES, RELEASES

FIXTURES = Path(__file__).with_name("fixtures")
# To keep `make test` short, these wait for the slow tests. Each has a near relative that does not.
VARIANTS = {name for name in CASES if name.startswith("mxnet_")}
VARIANTS -= {"mxnet_sgd", "mxnet_adam", "mxnet_nadam", "mxnet_lbsgd"}
VARIANTS |= {"dense_mode", "narrow_slot", "schedule", "sgd", "store_1bit", "accumulate_large_table"}
VARIANTS |= {"max_norm", "store_donating", "stack_adam", "trainer_stack_accumulate"}
VARIANTS |= {f"trainer_{x}" for x in ("replicated", "without_store", "dense", "ema", "catch_up")}
VARIANTS |= {f"trainer_{x}" for x in ("untrained_sharded", "packed", "sharded_catch_up")}
VARIANTS |= {"trainer_stack_catch_up", "store_catch_up", "catch_up_sgd", "trainer_stack_packed"}


def sampled(is_wanted):
    """Pairs of a release and a case, as pytest's parameters."""
    return [
        pytest.param(release, name, marks=[pytest.mark.slow] * (name in VARIANTS))
        for release, cases in RELEASES.items()
        for name in cases
        if is_wanted(release, name)
    ]


def extracted(release, directory):
    with tarfile.open(FIXTURES / f"{release}.tar.xz") as archive:
        # Python has had the filter since 3.11.4, and from 3.12 warns if there is none.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(directory)
    return directory


def assert_recorded(found, path):
    # Sums may be taken in another order, and versions of JAX round their normal noise differently.
    tolerance = 2e-5 if path.parent.name.endswith("sgld") else 1e-6
    with np.load(path) as recorded:
        assert set(found) == set(recorded)
        for name, array in found.items():
            np.testing.assert_allclose(
                array, recorded[name], rtol=1e-6, atol=tolerance, err_msg=name, strict=True
            )
