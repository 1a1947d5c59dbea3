"""Compiling kernels on first use.

No binary is shipped. One that was built for another jaxlib can stop JAX's CPU backend from
starting, and one that is built here can know the processor, the row's width and the rule.
"""

import ctypes
import functools
import os
import re
import shlex
import signal
import subprocess
import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax

from jaxkv.core import warn

from ._cache import cached, digest
from ._switch import SWITCH, Declined

MOST_SECONDS = 120  # A build takes about one.
_SHARED_HEADERS = Path(__file__).with_name("native")
# Without fused multiply-adds, a number does not depend on which kernel has worked it out.
_FLAGS = "-std=c++17 -O2 -ftree-vectorize -ffp-contract=off -fno-math-errno"
_FLAGS += " -fno-trapping-math -fwrapv -fno-exceptions -fPIC -pipe"
_TARGET_FLAGS = "-march=", "-mcpu="
_ERROR_LINES = 5
_FAILURES = (OSError, ImportError, ValueError, RuntimeError, subprocess.SubprocessError)
_Built = TypeVar("_Built")

failed_builds: set[str] = set()
"""A digest of each build that has failed in this process."""


class Builds:
    """One platform's kernels. Each is tried once, and only the first failure gives a warning."""

    def __init__(self, platform: str, remedy: str) -> None:
        self._platform, self._remedy = platform, remedy
        self._lock, self._has_warned = threading.RLock(), False
        self._built: dict[Hashable, Any] = {}
        self._failures: dict[Hashable, str] = {}

    def once(self, build: Callable[..., _Built], *arguments: Hashable) -> _Built:
        """Calls `build(*arguments)` once and remembers the result. A failure raises `Declined`."""
        key = build, arguments
        with self._lock:
            if key not in self._built and key not in self._failures:
                try:
                    self._built[key] = build(*arguments)
                except _FAILURES as error:
                    self._failures[key] = f"a kernel could not be built or loaded: {error}"
                    failed_builds.add(digest(repr([build.__name__, arguments]).encode()))
                    self.warn_once(f"{self._failures[key]}\n{self._remedy}")
            if key in self._failures:
                raise Declined(self._failures[key])
            return self._built[key]

    def warn_once(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"Some of jaxkv's work on the {self._platform} is left to XLA, which is slower, "
                f"because {reason} `jaxkv.explain_kernels` says which work. {SWITCH}=0 does "
                "without kernels, and without this warning."
            )


def built(
    source: str, headers: Path, command: Callable[[Path], Sequence[str]], version: object
) -> Path:
    """Compiles `source`, or finds the result in the cache, and returns the binary's path.

    Args:
        source: The compiler's input, which may include `headers` and the shared ones.
        headers: The folder of a platform's headers.
        command: Gives the compiler's command for the path of its output.
        version: Anything else that affects the output. Its `repr` is part of the cache's key.
    """
    folders = headers, _SHARED_HEADERS
    key = [source, *map(_contents, folders), command(Path()), version]

    def build(path: Path) -> None:
        run_compiler([*command(path), *(f"-I{folder}" for folder in folders)], source)

    return cached(digest(repr(key).encode()), build)


def compiled_cpp(source: str, headers: Path, *flags: str) -> ctypes.CDLL:
    """Compiles C++ for this processor, and loads it as a shared library."""

    def command(path: Path) -> list[str]:
        return _cpp(*flags, "-shared", "-o", str(path))

    return ctypes.CDLL(str(built(source, headers, command, _predefined())))


def xla_library(name: str, headers: Path) -> ctypes.CDLL:
    """Compiles and loads a file that uses XLA's FFI. It is rebuilt when that interface changes."""
    interface = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_bytes()
    source = f'#include "{name}"  // For the interface {digest(interface)}.\n'
    return compiled_cpp(source, headers, "-isystem", jax.ffi.include_dir())


@functools.cache
def toolchain(source: str) -> str | None:
    """A digest of all that decides the numbers of some C++. None if there is no compiler.

    The flags allow no rounding but the source's. So the processor counts only through the macros
    that the source reads, such as the one that sets the width of vectors.
    """
    try:
        command = [word for word in _cpp() if not word.startswith(_TARGET_FLAGS)]
        read = {"__VERSION__", *re.findall(r"__\w+", source)}
        macros = [line for line in _predefined() if read.intersection(line.split()[1:2])]
    except _FAILURES:
        return None
    return digest(repr([source, command, os.uname().machine, macros]).encode())[:16]


def run_compiler(command: Sequence[str], source: str) -> str:
    """Runs a compiler on `source`, and returns what it prints.

    The compiler gets its own process group, so that a timeout ends its child processes too.
    """
    pipes: Any = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, **pipes, text=True, errors="replace", process_group=0) as child:
        try:
            output, errors = child.communicate(source, timeout=MOST_SECONDS)
        except subprocess.TimeoutExpired:
            raise subprocess.SubprocessError(
                f"`{command[0]}` took over {MOST_SECONDS} seconds."
            ) from None
        finally:
            if child.returncode is None:
                os.killpg(child.pid, signal.SIGKILL)
    if child.returncode:
        lines = "\n".join(errors.splitlines()[:_ERROR_LINES])
        raise subprocess.SubprocessError(
            f"`{command[0]}` ended with status {child.returncode}. {lines}".strip()
        )
    return output


@functools.cache
def _contents(folder: Path) -> str:
    files = sorted(path for path in folder.iterdir() if path.suffix in (".h", ".cc"))
    return digest(b"".join(path.read_bytes() for path in files))


@functools.cache
def _predefined() -> list[str]:
    """The compiler's macros, which tell its version and what this processor can do."""
    return sorted(run_compiler(_cpp("-dM", "-E"), "").splitlines())


def _cpp(*arguments: str) -> list[str]:
    if os.name != "posix":
        raise OSError("they need Linux or macOS")
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    # A later flag would override the user's, and ours cannot go first: CXX may name a wrapper.
    if not any(word.startswith(_TARGET_FLAGS) for word in compiler):
        compiler.append("-march=native")
    return [*compiler, *_FLAGS.split(), *arguments, "-x", "c++", "-"]
