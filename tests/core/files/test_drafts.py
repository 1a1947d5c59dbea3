"""Writers that replace one file at the same time."""

import collections
import contextlib
import errno
import os
import shutil

import pytest

from jaxkv.core.files import LeftoversDeletedError, replacing_file


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def begun(stack, path, content):
    stack.enter_context(replacing_file(path, 1)).write(content)


def test_a_draft_in_use_is_deleted_only_by_one_that_has_overtaken_it(path):
    with contextlib.ExitStack() as slow:
        begun(slow, path, b"first")
        os.utime(next(path.parent.iterdir()), (0, 0))
        with pytest.raises(KeyboardInterrupt), replacing_file(path, 1):
            raise KeyboardInterrupt
    assert path.read_bytes() == b"first"

    with contextlib.ExitStack() as slow:
        begun(slow, path, b"earlier")
        with contextlib.ExitStack() as quick:
            begun(quick, path, b"later")
        assert [*path.parent.iterdir()] == [path]
    assert path.read_bytes() == b"later"


def test_a_draft_that_was_deleted_for_its_room_fails(path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("Disk", "free")(0))
    with contextlib.ExitStack() as later, contextlib.ExitStack() as earlier:
        begun(earlier, path, b"earlier")
        begun(later, path, b"later")
        with pytest.raises(OSError, match="for lack of room"):
            earlier.close()
    assert path.read_bytes() == b"later"


def test_a_full_quota_deletes_the_earlier_drafts_and_keeps_the_file(path):
    path.write_bytes(b"old")
    with pytest.raises(OSError, match="was deleted"), replacing_file(path, 1):
        with pytest.raises(LeftoversDeletedError), replacing_file(path, 1):
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        left = [*path.parent.iterdir()]
    assert (left, path.read_bytes()) == ([path], b"old")
