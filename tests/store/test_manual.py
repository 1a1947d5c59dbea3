"""The example and jaxkv's side of the benchmark run."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from benchmarks.contenders.base import LEARNING_RATE
from benchmarks.stores.kvstore import CASES
from benchmarks.stores.kvstore_inputs import dense_gradient, device_ids
from benchmarks.stores.kvstore_jaxkv import Jaxkv

ROOT = Path(__file__).resolve().parents[2]


def test_the_pmap_example_learns(capsys):
    runpy.run_path(str(ROOT / "examples/pmap_push_pull.py"), run_name="__main__")
    output = capsys.readouterr().out
    first, *_, last = map(float, re.findall(r"loss (\S+) on 4 devices", output))
    assert last < first / 20
    assert "Mean rating: 3.00" in output


@pytest.mark.parametrize("case", ["small", "sparse"])
def test_a_benchmark_step_applies_every_gradient(case):
    sparse, workload = CASES[case]
    problem = workload.tiny().draw()
    step = Jaxkv().build(problem, "sgd", sparse, count=4)
    step(0)
    (expected,) = problem.initial_tables()
    for ids in device_ids(problem, 4)[0]:
        if sparse:
            expected[ids] -= LEARNING_RATE * problem.targets[0, : len(ids)]
        else:
            expected -= LEARNING_RATE * dense_gradient(problem)
    np.testing.assert_allclose(step.tables()[0], expected, atol=1e-6)
