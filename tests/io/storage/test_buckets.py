"""Runs the checks in `buckets/`, with their server, in a network that has only loopback."""

import sys
from pathlib import Path

import pytest

from tests.hosts import jobs

CHECKS = sorted(Path(__file__).with_name("buckets").glob("check_*.py"))


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_object_stores(marks, tmp_path):
    if not jobs.unshare():
        pytest.skip("needs a network namespace, since clients look for cloud metadata")
    options = "-m", marks, "--basetemp", tmp_path / "inside", "-p", "no:cacheprovider"
    done = jobs.run([sys.executable, "-m", "pytest", *options, *CHECKS])
    assert done.returncode == 0, done.stdout + done.stderr
