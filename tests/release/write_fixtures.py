"""Writes a release's part of `fixtures/`: `python -m tests.release.write_fixtures RELEASE`.

It takes that release's code from git, whatever is checked out. Run it only to add a case, and with
the oldest supported JAX, since a newer JAX may write pickles that an older one cannot read.
"""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxkv
from tests import manual
from tests.hosts import jobs
from tests.release import cases, names, runs, vocabularies
from tests.release.stored import FIXTURES

SCRIPT = Path(__file__).resolve()
ROOT = SCRIPT.parents[2]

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


def run_with(release):
    """Runs this script again, with the release's code first on the path."""
    with tempfile.TemporaryDirectory() as checkout:
        paths = "jaxkv", "docs", "README.md"
        code = subprocess.check_output(["git", "archive", release, *paths], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=code, cwd=checkout, check=True)
        env = jobs.environment(devices=4, PYTHONPATH=os.pathsep.join([checkout, str(ROOT)]))
        # Ray's servers import from the working directory first.
        command = [*jobs.unshare(), sys.executable, SCRIPT, release, checkout]
        return subprocess.run(command, cwd=checkout, env=env).returncode


def write(release, checkout):
    if Path(jaxkv.__file__).resolve().parents[1] != checkout or checkout == ROOT:
        sys.exit(f"This is not release {release}. Run the script with only the release's name.")
    folder = checkout / "fixtures"
    for name, case in cases.RELEASES[release].items():
        write_case(folder / name, cases.on_servers(name, 2) if name in cases.ON_SERVERS else case)
    objects = cases.small_objects()
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects))
    write_arrays(folder / "objects.npz", cases.use_small_objects(objects))
    if release == "6a60baa":
        write_hashes()
    else:
        write_vocabularies(folder / "vocabularies")
        write_stack_gradient(folder / "stack_gradient.pickle")
        write_runs(folder / "runs")
        write_manual(checkout)
    # A history for catching up takes megabytes, nearly all of them alike.
    with tarfile.open(FIXTURES / f"{release}.tar.xz", "w:xz") as archive:
        archive.add(folder, ".", filter=without_owner)


def write_case(directory, case):
    print(directory.name, flush=True)
    directory.mkdir(parents=True)
    state = case.begin()
    jaxkv.save(directory / "checkpoint", state)
    if directory.name not in cases.ON_SERVERS:
        (directory / "state.pickle").write_bytes(pickle.dumps(state))
    if isinstance(case, cases.Loop) and directory.name not in cases.HOLD_CLOSURES:
        (directory / "optimizer.pickle").write_bytes(pickle.dumps(case.optimizer))
    if case.is_stack:
        write_arrays(directory / "saved.npz", case.arrays(state))
    write_arrays(directory / "outcome.npz", case.finish(state))


def write_vocabularies(directory):
    trainer, batches = vocabularies.make_trainer(), vocabularies.BATCHES[:3]
    state, _ = trainer.fit(trainer.init(vocabularies.make_params()), batches, progress=False)
    directory.mkdir()
    jaxkv.save(directory / "checkpoint", state)
    trainer.export(directory / "model.safetensors", state)
    (directory / "state.pickle").write_bytes(pickle.dumps(state))
    (directory / "alone.pickle").write_bytes(pickle.dumps(vocabularies.alone()))
    write_arrays(directory / "alone.npz", vocabularies.use_alone(vocabularies.alone()))
    write_arrays(directory / "outcome.npz", vocabularies.outcome(trainer, state))


def write_stack_gradient(path):
    case = cases.LATER_CASES["stack_adam"]
    grads = jaxkv.grad(cases.loss_fn, sparse="rewrite")(case.params(), case.batch(0))
    path.write_bytes(pickle.dumps(jax.jit(lambda grads: grads)(grads)))


def write_runs(directory):
    with contextlib.suppress(OSError):
        runs.script(runs.make_trainer(), directory / "killed", crash=7)
    runs.script(runs.make_trainer(), directory / "finished", epochs=1)


def write_manual(checkout):
    pages = {page.name: manual.blocks_of(page) for page in manual.pages_under(checkout)}
    write_json("manual.json", {name: blocks for name, blocks in pages.items() if blocks})
    shown = names.shown_names((checkout / "docs" / "api.md").read_text())
    described = {name: names.description_of(name) for name in shown}
    # A class does not show the attributes that only its instances have.
    write_json("names.json", {name: text for name, text in described.items() if text != "gone"})


def write_hashes():
    hashes = {
        f"{rows} {salt}": [[value, int(jaxkv.hash_ids(value, rows, salt))] for value in HASHED]
        for rows, salt in HASH_OPTIONS
    }
    write_json("hash_ids.json", hashes)


def write_json(name, entries):
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    (FIXTURES / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_arrays(path, arrays):
    assert all(np.isfinite(array).all() for array in arrays.values()), path
    np.savez(path, **arrays)


def without_owner(member):
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return member


if __name__ == "__main__":
    match sys.argv[1:]:
        case [release] if release in cases.RELEASES:
            sys.exit(run_with(release))
        case [release, checkout]:
            write(release, Path(checkout).resolve())
        case _:
            sys.exit(f"Name one release: {' or '.join(cases.RELEASES)}.")
