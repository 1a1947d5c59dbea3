"""Nothing that another process does to a folder takes a live run's rows away."""

import errno
import os
import stat
import subprocess
import sys

import numpy as np
import pytest

import jaxkv
from jaxkv.tables.offload import Folder
from tests.hosts import jobs

fcntl = pytest.importorskip("fcntl")
ROWS = np.arange(12, dtype="f").reshape(6, 2)


def no_locks(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.mark.parametrize("flock", [no_locks, lambda *_: None], ids=["none", "of one host"])
def test_without_a_lock_a_second_run_leaves_the_first_its_rows(tmp_path, monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", flock)
    first, second = (
        jaxkv.Trainer(
            lambda table, ids: table[ids].sum(), jaxkv.sgd(1.0), offload=tmp_path / "rows"
        )
        for _ in range(2)
    )
    state = first.init(np.zeros((20_000, 4), "f"))
    other = second.init(np.ones((20_000, 4), "f"))

    jaxkv.save(tmp_path / "run", first.step(state, np.array([1]))[0])

    found = second.params(jaxkv.restore(tmp_path / "run", other))
    assert found[:3, 0].tolist() == [0, -1, 0]


def test_without_locks_no_file_is_deleted_and_none_can_be_left_over(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", no_locks)
    (anothers := tmp_path / f"jaxkv-offload-{'0' * 16}.rows").touch()

    file = Folder(tmp_path).mapped(ROWS, [ROWS])

    assert sorted(os.listdir(tmp_path)) == [anothers.name, "jaxkv-offload.lock"]
    np.testing.assert_array_equal(file.rows(2, 5), ROWS[2:5])


def test_a_file_is_private_and_a_pass_sees_what_steps_wrote(tmp_path):
    file = Folder(tmp_path).mapped(ROWS, [ROWS])
    assert [stat.S_IMODE(x.stat().st_mode) for x in tmp_path.glob("*.rows")] == [0o600]
    for value in 1, 2:
        file.array[3] = value
        assert [file.rows(n, n + 1)[0, 0] for n in (2, 3, 0)] == [4, value, 0]


FORKING = """
import os, sys, threading, time
from pathlib import Path
import numpy as np, jaxkv
from jaxkv.distributed.streams import ArrayStream
from jaxkv.core.files import temporary_folder
from jaxkv.tables.offload import Folder

class Slow(ArrayStream):
    shape, dtype = (2,), np.dtype("f")
    def read(self, pieces):
        started.release(), go.wait()
        yield np.ones(2, "f")

root, rows = Path(sys.argv[1]), np.arange(4.0)
started, go = threading.Semaphore(0), threading.Event()
file, kernels = Folder(root / "rows").mapped(rows, [rows]), temporary_folder("kernels")
calls = [(jaxkv.save, "run"), (jaxkv.export, "model")]
threads = [threading.Thread(target=call, args=(root / x, Slow())) for call, x in calls]
for thread in threads:
    thread.start(), started.acquire()
before = sorted(root.rglob("*"))
if not (child := os.fork()):
    try:
        file.rows(0, 1)
    except RuntimeError as error:
        print("forked from" in str(error))
    sys.exit()
os.waitpid(child, 0)
print(sorted(root.rglob("*")) == before, kernels.exists(), file.rows(1, 3))
go.set(), [thread.join() for thread in threads]
print(jaxkv.restore(root / "run", np.zeros(2, "f")), jaxkv.load(root / "model").params())

reader, writer = os.pipe()
if not os.fork():  # As a loader's worker, which outlasts the run.
    os.close(writer), os.read(reader, 1), os._exit(0)
del file
print(Folder(root / "rows").path.name)
"""


def test_a_forked_child_leaves_files_drafts_and_locks_to_its_parent(tmp_path):
    command = [sys.executable, "-c", FORKING, tmp_path]
    done = subprocess.run(
        command, env=jobs.environment(), capture_output=True, text=True, timeout=120
    )

    assert done.stdout == "True\nTrue True [1. 2.]\n[1. 1.] [1. 1.]\nrows\n", done.stderr
