"""With no working lock, as between hosts under NFS, a whole checkpoint always remains."""

import collections
import contextlib
import errno
import itertools
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from jaxkv import restore, save
from jaxkv.core import TENSORSTORE
from jaxkv.io.storage import DamagedCheckpointError
from jaxkv.io.storage._zarr import Arrays, Writer
from tests.io.storage.test_safety import INDEX, assert_no_leftovers, python, saved_step, tree_at

fcntl = pytest.importorskip("fcntl")
STARTS = ["missing", "empty", "checkpoint"]


@pytest.fixture(autouse=True)
def no_locks(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)


@pytest.fixture
def plain_pieces(monkeypatch):
    """Stands in for TensorStore and the disk, so that hundreds of saves take a second."""

    def write(writer, number, entry, box, values):
        with writer._attempt():
            (piece := writer._location._at(writer._data) / str(number)).mkdir()
            with contextlib.suppress(FileExistsError):
                piece.mkdir(parents=True)  # Like TensorStore, this brings deleted directories back.
            (piece / "bytes").write_bytes(values.tobytes())

    def read(arrays, name, pieces):
        array = arrays._arrays[name]
        try:
            content = (arrays._location._at(array._folder) / "bytes").read_bytes()
        except FileNotFoundError as error:
            raise DamagedCheckpointError.at(arrays._location, name) from error
        yield np.ndarray(array._entry.shape, array._entry.dtype, content)

    monkeypatch.setattr(Writer, "write", write)
    monkeypatch.setattr(Arrays, "read", read)
    monkeypatch.setattr(os, "fsync", lambda _: None)


def prepared(path, start):
    (path if start == "empty" else path.parent).mkdir(parents=True, exist_ok=True)
    if start == "checkpoint":
        save(path, tree_at(0))
    return path


class SlowSave(threading.Thread):
    """A save that stops before each change to a directory, and each look at one or at a file."""

    def __init__(self, path, step):
        super().__init__(daemon=True)
        self.path, self.step, self.error, self.is_over = path, step, None, False
        self._go, self._stopped, self._calls = threading.Semaphore(0), threading.Semaphore(0), 0
        self.start()

    def run(self):
        self._go.acquire()
        try:
            save(self.path, tree_at(self.step))
        except Exception as error:
            self.error = error
        self.is_over = True
        self._stopped.release()

    def before_a_call(self):
        if self._calls == 0:
            self._stopped.release()
            self._go.acquire()
        self._calls -= 1

    def advance(self, calls=-1):
        if not self.is_over:
            self._calls = calls
            self._go.release()
            assert self._stopped.acquire(timeout=60), "the save waits for one that has stopped"
        return self

    def finish(self):
        if self.advance().error:
            raise self.error


@pytest.fixture
def slow_save(monkeypatch, plain_pieces):
    TENSORSTORE.load()  # A save that stopped while importing it would block the others.

    def pausing(call):
        def wrapper(*args, **kwargs):
            if isinstance(thread := threading.current_thread(), SlowSave):
                thread.before_a_call()
            return call(*args, **kwargs)

        return wrapper

    for name in ["mkdir", "rename", "replace", "unlink", "listdir"]:
        monkeypatch.setattr(os, name, pausing(getattr(os, name)))
    for name in ["touch", "open"]:
        monkeypatch.setattr(Path, name, pausing(getattr(Path, name)))
    return SlowSave


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("stride", [6, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_two_saves_may_stop_for_each_other_anywhere(tmp_path, slow_save, start, stride):
    for ahead in itertools.count():
        for behind in itertools.count(ahead % stride, stride):
            path = prepared(tmp_path / f"{ahead}-{behind}" / "c", start)
            first = slow_save(path, 1).advance(ahead)
            second = slow_save(path, 2).advance(behind)
            are_over = first.is_over, second.is_over
            for each in (first, second):
                each.finish()
                assert saved_step(path) in (1, 2)
            assert_no_leftovers(path)
            assert not are_over[0] or saved_step(path) == 2
            if are_over[1]:
                break
        if are_over[0]:
            break
    assert ahead > 8


@pytest.mark.parametrize("start", STARTS)
def test_a_save_may_be_overtaken_or_die_anywhere(tmp_path, slow_save, start):
    for calls in itertools.count():
        path = prepared(tmp_path / str(calls) / "c", start)
        slow = slow_save(path, 1).advance(calls)
        was_over = slow.is_over
        save(path, tree_at(2))
        assert saved_step(path) == 2
        assert_no_leftovers(path)
        slow.finish()
        assert saved_step(path) in (1, 2)
        assert_no_leftovers(path)
        if was_over:
            break


def test_a_first_save_may_be_overtaken_while_it_moves_in(tmp_path, slow_save):
    for calls in itertools.count():
        path = prepared(tmp_path / str(calls) / "c", "missing")
        first, second = (until_it_writes(slow_save(path, step)) for step in (1, 2))
        first.finish()
        was_over = second.advance(calls).is_over
        assert not was_over or saved_step(path) == 2
        save(path, tree_at(3))
        second.finish()
        assert saved_step(path) == 3
        assert_no_leftovers(path)
        if was_over:
            break


def until_it_writes(slow):
    count = lambda: len(list(slow.path.parent.rglob("bytes")))  # noqa: E731
    before = count()
    while count() == before:
        slow.advance(1)
    return slow


def failing(code):
    def write(*_):
        raise OSError(code, os.strerror(code))

    return write


@pytest.mark.parametrize("start", STARTS)
def test_a_failed_save_leaves_a_running_one_alone(tmp_path, monkeypatch, slow_save, start):
    path = prepared(tmp_path / "c", start)
    slow = until_it_writes(slow_save(path, 1))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No checkpoint was lost"):
        patch.setattr(Writer, "write", failing(errno.EIO))
        save(path, tree_at(2))
    slow.finish()
    assert saved_step(path) == 1
    assert_no_leftovers(path)


@pytest.mark.parametrize("start", STARTS)
def test_leftovers_go_first_if_the_disk_lacks_room(tmp_path, monkeypatch, slow_save, start):
    path = prepared(tmp_path / "c", start)
    kept = set(tmp_path.rglob("bytes"))
    stopped = until_it_writes(slow_save(path, 1))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("Disk", "free")(0))
    later = slow_save(path, 2)
    while set(tmp_path.rglob("bytes")) != kept:
        assert not later.advance(1).is_over
    with pytest.raises(OSError, match=r"lacked room on the disk\. Free some space"):
        stopped.finish()
    later.finish()
    assert saved_step(path) == 2
    assert_no_leftovers(path)


def test_leftovers_that_use_up_a_quota_fail_only_one_save(tmp_path, monkeypatch, slow_save):
    path = prepared(tmp_path / "c", "checkpoint")
    stopped = until_it_writes(slow_save(path, 1))
    monkeypatch.setattr(Writer, "write", failing(errno.EDQUOT))
    with pytest.raises(OSError, match="Free some space"):
        save(path, tree_at(2))
    assert_no_leftovers(path)
    assert stopped.advance().error
    assert saved_step(path) == 0


def test_a_save_tries_again_in_the_room_that_leftovers_took(tmp_path, monkeypatch, slow_save):
    path, write = prepared(tmp_path / "c", "checkpoint"), Writer.write
    until_it_writes(slow_save(path, 1))

    def within_quota(*arguments):
        is_full = len(list(path.glob("*.draft"))) > 1
        (failing(errno.EDQUOT) if is_full else write)(*arguments)

    monkeypatch.setattr(Writer, "write", within_quota)
    save(path, tree_at(2))
    assert saved_step(path) == 2


def test_what_an_earlier_release_left_is_deleted(tmp_path):
    (tmp_path / ".c.jaxkv-partial" / f"jaxkv-data-{'0' * 16}").mkdir(parents=True)
    (tmp_path / ".c.jaxkv-partial.jaxkv-partial").mkdir()  # Of another checkpoint.
    save(tmp_path / "c", tree_at(1))
    assert sorted(os.listdir(tmp_path)) == [".c.jaxkv-partial.jaxkv-partial", "c"]


def saving_before_reads(monkeypatch, path, steps):
    read, steps = Arrays.read, iter(steps)

    def after_a_save(*args):
        for step in itertools.islice(steps, 1):
            save(path, tree_at(step))
        return read(*args)

    monkeypatch.setattr(Arrays, "read", after_a_save)


def test_a_restore_whose_data_is_deleted_reads_the_new_checkpoint(tmp_path, monkeypatch):
    saving_before_reads(monkeypatch, prepared(tmp_path / "c", "checkpoint"), [1, 2])
    assert saved_step(tmp_path / "c") == 2


def test_a_restore_does_not_chase_saves_for_ever(tmp_path, monkeypatch, plain_pieces):
    saving_before_reads(monkeypatch, prepared(tmp_path / "c", "checkpoint"), itertools.count())
    with pytest.raises(OSError, match=r"saves replaced it.*Save less often"):
        restore(tmp_path / "c", like=tree_at(0))


SAVER = """
import fcntl, itertools
fcntl.flock = lambda *_: None
tree = lambda step: {"step": step, "table": np.full(1000, step, np.float32)}
for step in itertools.count():
    # The first to reach a path makes it, and the others find it made or race to make it too.
    newest = max(map(int, filter(str.isdigit, os.listdir(sys.argv[1]))), default=0)
    path = os.path.join(sys.argv[1], str(newest + (step % 4 == 0)))
    save(path, tree(step))
    try:
        found = restore(path, like=tree(0))
        assert (found["table"] == found["step"]).all()
    except OSError as error:
        assert "saves replaced it" in str(error)
    print(step, flush=True)
"""


@pytest.mark.slow
def test_processes_save_to_the_same_paths_and_are_killed(tmp_path):
    savers = [python(SAVER, tmp_path) for _ in range(3)]
    try:
        for step, saver in itertools.product(range(60), savers):
            assert saver.stdout.readline() == f"{step}\n"
    finally:
        for saver in savers:
            saver.kill()
            saver.communicate()
    for index in tmp_path.glob(f"[0-9]*/{INDEX}"):
        saved_step(index.parent)
        save(index.parent, tree_at(0))
        assert_no_leftovers(index.parent)
