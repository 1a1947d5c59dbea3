"""Kills, full disks and damaged files never lose a checkpoint or yield wrong numbers."""

import concurrent.futures
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import jaxkv
from jaxkv import restore, save
from jaxkv.io.storage import _index

INDEX = "jaxkv-checkpoint.json"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX limits and locks")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


def tree_at(step):
    return {"step": step, "table": np.full(1000, step, np.float32)}


def saved_step(path):
    restored = restore(path, like=tree_at(-1))
    np.testing.assert_array_equal(restored["table"], tree_at(restored["step"])["table"])
    return restored["step"]


def assert_no_leftovers(path):
    assert sorted(os.listdir(path)) == [INDEX, json.loads((path / INDEX).read_text())["data"]]
    assert not list(path.parent.glob(f".{path.name}.*"))


def python(script, *args, prefix=()):
    preamble = "import os, sys, numpy as np\nfrom jaxkv import restore, save\n"
    return subprocess.Popen(
        [*prefix, sys.executable, "-c", preamble + script, *map(str, args)],
        cwd=Path(jaxkv.__file__).parents[1],
        env={**os.environ, "JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        text=True,
    )


SAVER = """
import itertools, threading

def save_forever(name):
    for step in itertools.count():
        tree = {"step": step, "table": np.full(1000, step, np.float32)}
        save(os.path.join(sys.argv[1], name.format(step)), tree)
        os.write(1, f"{name} {step}\\n".encode())

save(os.path.join(sys.argv[1], "warm"), 0)
for name in sys.argv[2:]:
    threading.Thread(target=save_forever, args=[name]).start()
threading.Event().wait(120)
os._exit(1)
"""


@pytest.mark.parametrize("seed", range(2))
def test_a_killed_process_leaves_whole_checkpoints(tmp_path, seed):
    # Starting Python is the cost, so one kill interrupts many saves, each at another point.
    names = [f"same{n}" for n in range(5)] + [f"new{n}-{{}}" for n in range(3)]
    finished = {}
    with python(SAVER, tmp_path, *names) as saver:
        try:
            while len(finished) < len(names):
                name, step = saver.stdout.readline().split()
                finished[name] = int(step)
            time.sleep(random.Random(seed).uniform(0, 0.3))
        finally:
            saver.kill()
        finished.update((name, int(step)) for name, step in map(str.split, saver.stdout))
    for name, step in finished.items():
        interrupted = tmp_path / name.format(step + 1)
        if name.startswith("same"):
            assert saved_step(interrupted) in (step, step + 1)
        elif interrupted.exists():
            assert saved_step(interrupted) == step + 1
        save(interrupted, tree_at(0))
        assert_no_leftovers(interrupted)


@pytest.mark.parametrize("start", ["missing", "empty", "checkpoint"])
def test_the_files_are_whole_between_any_two_steps_of_a_save(tmp_path, monkeypatch, start):
    live = tmp_path / "live"
    (live / "c" if start == "empty" else live).mkdir(parents=True)
    if start == "checkpoint":
        save(live / "c", tree_at(1))
    snapshots = {}

    def after_a_snapshot(call):
        def wrapper(*args, **kwargs):
            files = {file: file.read_bytes() for file in live.rglob("*") if file.is_file()}
            snapshots[frozenset(files.items())] = files
            return call(*args, **kwargs)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ["fsync", "replace", "rename", "unlink"]:
            patch.setattr(os, name, after_a_snapshot(getattr(os, name)))
        save(live / "c", tree_at(2))

    found = []
    for number, files in enumerate(snapshots.values()):
        for file, content in files.items():
            copy = tmp_path / str(number) / file.relative_to(live)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        left = tmp_path / str(number) / "c"
        exists = (left / INDEX).exists() if start == "empty" else left.exists()
        found.append(saved_step(left) if exists else None)
        save(left, tree_at(3))
        assert_no_leftovers(left)
    before = 1 if start == "checkpoint" else None
    assert [step for step, _ in itertools.groupby(found)] == [before, 2]


@pytest.mark.parametrize(("renamed", "step"), [(False, 1), (True, 2)])
def test_ctrl_c_around_the_commit(path, monkeypatch, renamed, step):
    save(path, tree_at(1))
    replace = os.replace

    def interrupted(source, target):
        if Path(target).name != INDEX:
            return replace(source, target)
        if renamed:
            replace(source, target)
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save(path, tree_at(2))
    assert saved_step(path) == step
    assert_no_leftovers(path)


@posix_only
def test_saves_and_restores_may_overlap(path):
    def work(worker):
        for _ in range(3):
            save(path, tree_at(worker))
            assert saved_step(path) in range(4)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert_no_leftovers(path)


FILLER = """
import errno, resource

root, code = sys.argv[1], getattr(errno, sys.argv[2])
if code == errno.EFBIG:
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**18, 2**18))
save(root + "/old", np.arange(5))
before = sorted(os.walk(root))
for name in ["old", "new"]:
    try:
        save(f"{root}/{name}", [np.ones(2**17), *np.ones((8, 2**13))])
    except OSError as error:
        assert error.errno == code
        print(error)
    assert sorted(os.walk(root)) == before
print(restore(root + "/old", like=np.zeros(5, int)))
save(root + "/old", np.arange(6))
"""


@posix_only
def test_a_full_disk_is_named_and_keeps_the_old_checkpoint(tmp_path):
    mount = 'mount -t tmpfs -o size=256k tmpfs "$0" && exec "$@"'
    small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(tmp_path)]
    if shutil.which("unshare") and not subprocess.run([*small_disk, "true"]).returncode:
        prefix, code, reason = small_disk, "ENOSPC", "No space left on device"
    else:  # Where mounting is not permitted, a limit on the size of files makes writes fail.
        prefix, code, reason = [], "EFBIG", "File too large"
    with python(FILLER, tmp_path, code, prefix=prefix) as filler:
        try:
            lines = filler.communicate(timeout=120)[0].splitlines()
        finally:
            filler.kill()
    assert filler.returncode == 0
    assert f"Could not save to {tmp_path.resolve()}/old: {reason}" in lines[0]
    assert f"Could not save to {tmp_path.resolve()}/new: {reason}" in lines[1]
    assert lines[2:] == ["[0 1 2 3 4]"]


def flip(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], flip, None])
def test_damage_to_any_file_is_reported_or_harmless(path, damage):
    save(path, tree_at(1))
    reported = set()
    for file in [file for file in path.rglob("*") if file.is_file()]:
        content = file.read_bytes()
        file.write_bytes(damage(content)) if damage else file.unlink()
        try:
            assert saved_step(path) == 1
        except (ValueError, FileNotFoundError) as error:
            assert "is damaged" in str(error) or f"holds no {INDEX}" in str(error)
            reported.add(file)
        file.write_bytes(content)
    chunks = set(path.glob("*/*/c*"))
    assert len(chunks) == 2
    assert reported >= {path / INDEX, *chunks}


@pytest.mark.parametrize(
    ("pattern", "reason"), [("*/1/c.0", "has another size"), (INDEX, "larger than any index")]
)
def test_a_file_that_has_grown_is_refused_unread(path, pattern, reason):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1]) if is_counted else 0

    save(path, tree_at(1))
    os.truncate(next(path.glob(pattern)), 2**28)
    is_counted = os.path.exists("/proc/self/io")
    before = bytes_read()
    with pytest.raises(ValueError, match=f"damaged.*{reason}"):
        saved_step(path)
    assert bytes_read() - before < 2**24


def test_an_index_that_would_be_refused_is_not_written(path, monkeypatch):
    save(path, tree_at(1))
    monkeypatch.setattr(_index, "_MOST_BYTES", 1000)
    with pytest.raises(ValueError, match="index would take"):
        save(path, list(range(20)))
    assert saved_step(path) == 1
    assert_no_leftovers(path)


def test_files_that_have_changed_places_are_reported(path):
    save(path, [np.zeros(3), np.ones(3)])
    first, second = path.glob("*/*/c.0")
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])
    with pytest.raises(ValueError, match=r"damaged: a piece of the array \[0\]"):
        restore(path, like=[np.zeros(3)] * 2)


def test_the_index_is_checked_by_value(path):
    save(path, {"a": 1, "b": 2})
    text = (path / INDEX).read_text()
    (path / INDEX).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert restore(path, like={"a": 0, "b": 0}) == {"a": 1, "b": 2}
    (path / INDEX).write_text(text.replace("'a'", "'c'"))
    with pytest.raises(ValueError, match="fails its checksum"):
        restore(path, like={"c": 0, "b": 0})
    save(path, tree_at(1))  # A damaged checkpoint may be replaced.
    assert saved_step(path) == 1
    assert_no_leftovers(path)


def test_a_newer_version_is_neither_read_nor_replaced(path):
    path.mkdir()
    (path / INDEX).write_text('{"version": 3}')
    for call in [restore, save]:
        with pytest.raises(ValueError, match=r"format version 3.*Upgrade jaxkv"):
            call(path, 1)
    assert (path / INDEX).read_text() == '{"version": 3}'


@pytest.mark.parametrize("name", ["", "notes.txt", INDEX, "jaxkv-data-mine/notes.txt"])
def test_other_files_are_never_replaced(path, name):
    (path / name).parent.mkdir(parents=True, exist_ok=True)
    (path / name).write_text("mine")
    before = sorted(path.parent.rglob("*"))
    with pytest.raises(FileExistsError, match="not a jaxkv checkpoint"):
        save(path, 1)
    assert sorted(path.parent.rglob("*")) == before
    assert (path / name).read_text() == "mine"


def test_files_added_to_a_checkpoint_are_kept(path):
    save(path, tree_at(1))
    (path / "notes.txt").write_text("mine")
    save(path, tree_at(2))
    assert saved_step(path) == 2
    assert (path / "notes.txt").read_text() == "mine"


def test_a_missing_checkpoint(path):
    with pytest.raises(FileNotFoundError, match="the path does not exist"):
        restore(path, like=1)
    with pytest.raises(FileNotFoundError, match=f"holds no {INDEX}"):
        restore(path.parent, like=1)


@posix_only
@pytest.mark.parametrize("name", ["runs/7/last", "lr=0.1 é #1?%20|[a]", "run:1/x", "~/x", "."])
def test_any_local_path_works_and_a_checkpoint_can_move(tmp_path, monkeypatch, name):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setenv("HOME", str(home))
    save(name, tree_at(1))
    assert saved_step(name) == 1
    assert saved_step(home.rename(tmp_path / "moved") / name.removeprefix("~/")) == 1


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ("nowhere://bucket/run", ValueError, "cannot reach nowhere://"),
        (Path("nowhere://bucket/run"), ValueError, "cannot reach nowhere://"),
        ("", ValueError, "path is empty"),
        ({"w": 1}, TypeError, "first argument"),
    ],
)
def test_what_is_no_path_or_bucket_is_refused(tmp_path, monkeypatch, bad, error, message):
    monkeypatch.chdir(tmp_path)
    for call in [save, restore]:
        with pytest.raises(error, match=message):
            call(bad, 1)
