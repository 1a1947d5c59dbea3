"""Writes `fixtures/` with the code of the release: `python -m tests.release.write_fixtures`.

It takes that code from git, whatever is checked out. Run it only to add a case, and with the oldest
supported JAX, since a newer JAX may write pickles that an older one cannot read.
"""

import json
import os
import pickle
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import jaxkv
from tests.hosts import jobs
from tests.release import cases, names

RELEASE = "6a60baa"
SCRIPT = Path(__file__).resolve()
ROOT, FIXTURES = SCRIPT.parents[2], SCRIPT.with_name("fixtures")

HASHED = [0, 1, 7, -1, 2**31, 2**40, 2**63 - 1, -(2**63), 2**64 - 1]
HASHED += [
    "",
    "7",
    "a",
    "apple",
    "8 bytes.",
    "9 bytes..",
    "a\0b",
    "naïve",
    "日本語",
    "🙂",
    "long" * 20,
]
HASH_OPTIONS = [(1000, 0), (1000, 1), (2**20, 0), (2**31 - 1, 0), (2**31 - 1, 2**64 - 1)]


def run_with_the_release():
    with tempfile.TemporaryDirectory() as release:
        code = subprocess.check_output(["git", "archive", RELEASE, "jaxkv"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=code, cwd=release, check=True)
        env = jobs.environment(devices=4, PYTHONPATH=os.pathsep.join([release, str(ROOT)]))
        # Ray's servers import from the working directory first.
        command = [*jobs.unshare(), sys.executable, SCRIPT, release]
        return subprocess.run(command, cwd=release, env=env).returncode


def write(release):
    if Path(jaxkv.__file__).resolve().parents[1] != release or release == ROOT:
        sys.exit(f"This is not release {RELEASE}. Run the script with no arguments.")
    FIXTURES.mkdir(exist_ok=True)
    write_json("names.json", names.public_names())
    hashes = {
        f"{rows} {salt}": [[value, int(jaxkv.hash_ids(value, rows, salt))] for value in HASHED]
        for rows, salt in HASH_OPTIONS
    }
    write_json("hash_ids.json", hashes)

    states = release / "states"
    for name, case in cases.CASES.items():
        write_case(states / name, cases.on_servers(name, 2) if name in cases.ON_SERVERS else case)
    write_json("server_names.json", names.members(type(jaxkv.create("dist_async"))))
    objects = cases.small_objects()
    (states / "objects.pickle").write_bytes(pickle.dumps(objects))
    write_arrays(states / "objects.npz", cases.use_small_objects(objects))
    # A history for catching up takes megabytes, nearly all of them alike.
    with tarfile.open(FIXTURES / "states.tar.xz", "w:xz") as archive:
        archive.add(states, ".", filter=without_owner)


def write_case(directory, case):
    print(directory.name, flush=True)
    directory.mkdir(parents=True)
    state = case.begin()
    jaxkv.save(directory / "checkpoint", state)
    if case.pickles:
        (directory / "state.pickle").write_bytes(pickle.dumps(state))
    if isinstance(case, cases.Loop) and directory.name not in cases.HOLD_CLOSURES:
        (directory / "optimizer.pickle").write_bytes(pickle.dumps(case.optimizer))
    write_arrays(directory / "outcome.npz", case.finish(state))


def write_arrays(path, arrays):
    assert all(np.isfinite(array).all() for array in arrays.values()), path
    np.savez(path, **arrays)


def write_json(name, entries):
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (FIXTURES / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def without_owner(member):
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return member


if __name__ == "__main__":
    sys.exit(write(Path(sys.argv[1]).resolve()) if sys.argv[1:] else run_with_the_release())
