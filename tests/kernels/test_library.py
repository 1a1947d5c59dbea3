"""Building, caching and running kernels in real processes."""

import ctypes
import os
import shutil

import pytest

from jaxkv.kernels._cache import cached
from jaxkv.kernels._library import load
from tests.kernels.helpers import finished, start_python

STEP = """
import jax, jax.numpy as jnp, jaxkv
for width in (2, 3):
    step = jax.jit(lambda table: table + jaxkv.grad(lambda x: x[jnp.array([1, 1])].sum())(table))
    assert step(jnp.zeros((3, width)))[:, 0].tolist() == [0, 2, 0]
print(jaxkv.explain_kernels())
"""

THREADS = """
import hashlib, os, jax, jax.numpy as jnp, numpy as np, jaxkv
rng, optimizer = np.random.default_rng(0), jaxkv.rowwise_adagrad(0.1)
tables = [rng.normal(size=(rows, 13)).astype("float32") for rows in (50, 9000, 90_000)]
tables[0] *= 1e-38  # Threads could treat subnormal numbers differently.
ids = rng.zipf(1.2, (4000, 5)).astype("int32") % 99_000 - 1

def step(tables):
    grads = jaxkv.grad(lambda x: sum(jnp.sum(t[ids].sum(1) * t[ids[:, 0]]) for t in x))(tables)
    updates, state = optimizer.update(grads, optimizer.init(tables), tables)
    return jaxkv.apply_updates(tables, updates), state, [(x.indices, x.values) for x in updates]

assert jaxkv.explain_kernels(step, tables).native
results = jax.tree.leaves(jax.jit(step)(tables))
print(hashlib.sha256(b"".join(x.tobytes() for x in results)).hexdigest())
print(len(os.listdir("/proc/self/task")))
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "jaxkv"


def build(path):
    path.write_bytes(b"sound")


@pytest.mark.slow
def test_processes_that_start_together_share_a_cache_that_survives_damage(home):
    for process in [start_python("-W", "error", "-c", STEP) for _ in range(3)]:
        assert "native kernel" in finished(process)[0]
    libraries = {path: path.read_bytes() for path in home.glob("*/*")}
    for path, library in libraries.items():
        path.write_bytes(library[: len(library) // 2])

    assert "native kernel" in finished(start_python("-W", "error", "-c", STEP))[0]
    assert {path: path.read_bytes() for path in home.glob("*/*")} == libraries != {}


@pytest.mark.parametrize("compiler", ["no-such-compiler", "c++ -fsyntax-only -Dint64_t=}"])
@pytest.mark.slow
def test_without_a_working_compiler_there_is_one_warning_and_the_same_result(compiler):
    output, errors = finished(start_python("-W", "always", "-c", STEP, CXX=compiler))

    assert "XLA, because they could not be built or loaded" in output
    assert errors.count("native kernels are off") == 1
    assert "JAXKV_KERNELS=0" in errors


def test_a_library_is_built_once_in_a_folder_that_only_its_user_can_open(home):
    path = cached("key", build)

    assert cached("key", build=None) == path
    assert path.parent.parent == home and home.stat().st_mode & 0o777 == 0o700


def test_other_source_or_flags_give_another_library(home):
    def answer(source, *flags):
        return ctypes.c_int.in_dll(load(f"int answer = {source};", *flags), "answer").value

    assert [answer("1"), answer("2"), answer("X", "-DX=3"), answer("X", "-DX=4")] == [1, 2, 3, 4]


@pytest.mark.parametrize("fault", ["open to others", "someone else's", "cannot be made"])
def test_a_cache_that_is_unsafe_or_unusable_is_left_alone(home, fault, monkeypatch):
    cached(fault, lambda path: path.write_bytes(b"planted"))
    if fault == "open to others":
        home.chmod(0o777)
    elif fault == "someone else's":
        monkeypatch.setattr(os, "getuid", lambda: home.stat().st_uid + 1)
    else:  # Permissions would not stop root.
        shutil.rmtree(home)
        home.touch()

    path = cached(fault, build)

    assert path.read_bytes() == b"sound" and not path.is_relative_to(home)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="It counts threads there.")
def test_results_do_not_depend_on_the_number_of_threads():
    processes = [start_python("-c", THREADS, PJRT_NPROC=count) for count in (1, 2, 7)]
    digests, threads = zip(*(finished(process)[0].split() for process in processes), strict=True)

    assert len(set(digests)) == 1
    assert len(set(threads)) == 3
