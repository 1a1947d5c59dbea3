"""The cache of compiled code, and the limits on a build."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys

import pytest

from jaxkv.kernels.core import _building, _cache, compiled_cpp
from jaxkv.kernels.core._cache import cached


def build(path):
    path.write_bytes(b"sound")


def test_a_library_is_built_once_in_a_folder_that_only_its_user_can_open(home):
    path = cached("key", build)

    assert cached("key", build=None) == path
    assert path.parent.parent == home and home.stat().st_mode & 0o777 == 0o700


def test_other_source_or_flags_give_another_library(home):
    home.mkdir(mode=0o700)

    def answer(source, *flags):
        return ctypes.c_int.in_dll(
            compiled_cpp(f"int answer = {source};", home, *flags), "answer"
        ).value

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


def test_a_full_cache_drops_what_was_used_longest_ago(home, monkeypatch):
    monkeypatch.setattr(_cache, "MOST_BYTES", 3 * len(b"sound"))
    for age, key in enumerate("cba"):
        os.utime(cached(key, build).parent, (1000 - age,) * 2)

    cached("a", build=None)
    cached("d", build)

    assert sorted(os.listdir(home)) == ["a", "c", "d"]


def test_a_compiler_that_hangs_is_ended_with_its_children(monkeypatch, tmp_path):
    monkeypatch.setattr(_building, "MOST_SECONDS", 1)
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    child = f"{{ echo started; '{sys.executable}' -c 'import time; time.sleep(60)'; echo ended; }}"

    with pytest.raises(subprocess.SubprocessError, match="`sh` took over 1 seconds"):
        _building.run_compiler(["sh", "-c", f"{child} > '{pipe}' & wait"], "")

    os.set_blocking(reader, True)
    with open(reader) as written:  # It ends once no process can write to it.
        assert written.read() == "started\n"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="It names such processors.")
def test_a_processor_that_cxx_names_is_the_one_that_is_built_for(monkeypatch):
    def macros(compiler):
        monkeypatch.setenv("CXX", compiler)
        return _building._predefined.__wrapped__()

    assert macros("c++") == macros("c++ -march=native")
    assert "#define __AVX__ 1" not in macros("env c++ -march=x86-64")
    assert "#define __AVX512F__ 1" in macros("c++ -march=skylake-avx512")
