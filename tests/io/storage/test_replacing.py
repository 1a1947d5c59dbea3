"""A checkpoint or an export keeps the readers of the one that it replaces, and its new folders."""

import errno
import os
import stat
import struct

import numpy as np
import pytest

import jaxkv

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
each_writer = pytest.mark.parametrize("write", [jaxkv.save, jaxkv.export], ids=["save", "export"])
TREE, ACL = {"a": np.ones(3), "b": 2}, "system.posix_acl_access"


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def files_in(path):
    return [x for x in [path, *path.rglob("*")] if x.is_file()]


def folders_in(path):
    return [x for x in [path, *path.rglob("*")] if x.is_dir()]


def exposed(folder, bits):
    """The files that those with these bits of a mode can reach and read."""
    inside = [x for x in folder.iterdir() if mode_of(x) & bits & (0o111 if x.is_dir() else 0o444)]
    return [file for x in inside for file in (exposed(x, bits) if x.is_dir() else [x])]


@each_writer
@pytest.mark.parametrize(
    ("files", "folders"), [(0o600, 0o700), (0o600, 0o755), (0o440, 0o750), (0o664, 0o775)], ids=oct
)
def test_modes_are_kept_and_no_draft_is_more_readable(path, monkeypatch, write, files, folders):
    write(path, TREE)
    assert {*map(mode_of, files_in(path))} == {0o644}
    for found, mode in (files_in(path), files), (folders_in(path), folders):
        for each in found:
            each.chmod(mode)
    moments = []

    def watched(call):
        def wrapper(*arguments):
            moments.append(exposed(path.parent, 0o044 & ~files | (0o044 & ~files) >> 2))
            return call(*arguments)

        return wrapper

    for name in "chmod", "fsync", "replace":
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    write(path, TREE | {"c": np.ones(2)})

    assert moments and not any(moments)
    assert {*map(mode_of, files_in(path))} == {files}
    assert {*map(mode_of, folders_in(path))} <= {folders}


def test_private_data_stays_so_beside_a_damaged_index(path):
    jaxkv.save(path, TREE)
    next(path.glob("*-data-*")).chmod(0o700)
    (path / "jaxkv-checkpoint.json").write_text("{")
    jaxkv.save(path, TREE)
    assert [*map(mode_of, path.glob("*-data-*"))] == [0o700]


@each_writer
def test_the_group_is_kept_or_else_its_rights_are_not_passed_on(path, monkeypatch, write):
    group = next(iter({*os.getgroups()} - {os.getegid()}), None) if os.geteuid() else 4321
    if group is None:
        pytest.skip("needs a second group")
    write(path, TREE)
    for file in files_in(path):
        os.chown(file, -1, group)
        file.chmod(0o640)
    write(path, TREE)
    assert {(x.stat().st_gid, mode_of(x)) for x in files_in(path)} == {(group, 0o640)}

    def refused(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "chown", refused)
    write(path, TREE)
    assert {*map(mode_of, files_in(path))} == {0o600}


@each_writer
def test_an_acl_is_kept_and_a_folders_default_adds_no_reader(path, write):
    # The owner, one more user, nothing for the group, a mask that shows as the group's bits.
    entries = [(1, 6, -1), (2, 4, os.getuid()), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *x) for x in entries)
    write(path, TREE)
    try:
        for file in files_in(path):
            os.setxattr(file, ACL, acl)
    except (AttributeError, OSError):
        pytest.skip("needs POSIX ACLs")
    write(path, TREE)
    assert {os.getxattr(file, ACL) for file in files_in(path)} == {acl}

    for file in files_in(path):
        os.removexattr(file, ACL)
    default = acl.replace(struct.pack("<HH", 1, 6), struct.pack("<HH", 1, 7), 1)
    os.setxattr(path if path.is_dir() else path.parent, "system.posix_acl_default", default)
    write(path, TREE)
    assert not any(ACL in os.listxattr(file) for file in files_in(path))


@each_writer
def test_every_folder_that_gains_a_name_is_synced(tmp_path, monkeypatch, write):
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda x: synced.add(os.fstat(x).st_ino) or fsync(x))
    write(path := tmp_path / "a" / "b" / "c" / "model", TREE)
    assert synced >= {x.stat().st_ino for x in [path, *path.parents[:4]]}
