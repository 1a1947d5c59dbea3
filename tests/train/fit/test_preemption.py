"""A real script, killed at random steps and run again each time, equals an unbroken run.

It has skipped steps, accumulation, raw ids that are evicted, sharding and early stopping.
"""

import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from jaxkv.io.storage import read_index
from tests.hosts import jobs

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).with_name("script.py")


def contents(folder):
    """Checksums of both checkpoints but for the run's identity, and the bytes of the export."""
    arrays = [read_index(folder / name).arrays for name in ("last", "best")]
    for own in arrays:
        del own["['run']"]
    # An evaluation that a signal put off sees the restored state, which lists its rows by shard.
    del arrays[1]["['opt_state'].pending['mix'].touched"]
    return arrays, (folder / "model").read_bytes()


def position(folder):
    (count,) = {worker["calls"][0][0][0] for worker in read_index(folder / "last").notes["fit"]}
    return count


def test_sigterm_ends_the_first_process_of_a_container(tmp_path):
    contained = ["unshare", "--map-root-user", "--pid", "--fork"]
    if not shutil.which("unshare") or subprocess.run([*contained, "true"]).returncode:
        pytest.skip("This machine gives a process no namespace of process ids.")

    done = jobs.run([*contained, sys.executable, SCRIPT, tmp_path, "SIGTERM", 0, 1])

    assert (done.returncode, position(tmp_path)) == (128 + signal.SIGTERM, 2), done.stderr


@pytest.mark.parametrize("workers", [1, 2])
def test_it_ends_with_the_same_bits(tmp_path, workers):
    def run(folder, *signalling):
        env = jobs.environment(devices=2 // workers, **jobs.sharing_compilations(tmp_path))
        command = [sys.executable, SCRIPT] if workers == 1 else jobs.launcher(workers, SCRIPT)
        return jobs.run([*command, folder, *signalling], env)

    done = run(unbroken := tmp_path / "unbroken")
    assert done.returncode == 0, done.stderr
    assert position(unbroken) == 20

    rng, folder = random.Random(workers), tmp_path / "broken"
    first, second = rng.randrange(1, 8), rng.randrange(11, 15)
    # The last is in the middle of the next save.
    for name, when, saved in (
        ("SIGTERM", first, first + 1),
        ("SIGKILL", second, 10),
        ("SIGKILL", "12+", 10),
    ):
        done = run(folder, name, rng.randrange(workers), when)
        assert done.returncode == -signal.Signals[name] or f"killed by {name}" in done.stderr
        assert position(folder) == saved, done.stderr
    done = run(folder)

    assert done.returncode == 0, done.stderr
    assert contents(folder) == contents(unbroken)
