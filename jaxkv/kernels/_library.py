"""Compiling kernels on first use, and handing them to XLA.

No binary is shipped. One that was built for another jaxlib can stop JAX's CPU backend from
starting, and one that is built here can know the processor, the row's width and the rule.
"""

import ctypes
import functools
import os
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import jax

from jaxkv.common import warn

from ._cache import cached, digest
from ._switch import SWITCH, Declined

NATIVE = Path(__file__).with_name("native")

# Without fused multiply-adds, a number does not depend on which kernel has worked it out.
_FLAGS = "-std=c++17 -O2 -march=native -ftree-vectorize -ffp-contract=off -fno-math-errno"
_FLAGS += " -fno-trapping-math -fwrapv -fno-exceptions -fPIC -pipe"
# A kernel needs no library, and reading them takes the linker longer than compiling does.
_KERNEL_FLAGS = ["-nodefaultlibs"] if sys.platform == "linux" else []
_ERROR_LINES = 5

_lock = threading.RLock()
_failures: list[str] = []


def target_for(source: str) -> str:
    """The name under which XLA can call the kernel with this source."""
    with _lock:
        if not _failures:
            try:
                return _registered(source)
            except (
                OSError,
                ValueError,
                subprocess.SubprocessError,
                jax.errors.JaxRuntimeError,
            ) as error:
                _failures.append(f"they could not be built or loaded: {error}")
                warn(
                    f"jaxkv's native kernels are off, so steps on the CPU are slower: {error}\n"
                    "Install a C++17 compiler as `c++`, or name one in the variable CXX. "
                    f"{SWITCH}=0 does without them, and without this warning."
                )
        raise Declined(_failures[0])


def load(source: str, *flags: str) -> ctypes.CDLL:
    """Compiles C++ that may include the files of `native`, unless the cache has it."""
    arguments = [*_FLAGS.split(), *flags]
    key = digest(repr([source, _headers(), _compiler(), arguments, _predefined()]).encode())

    def build(path: Path) -> None:
        _compile([*arguments, f"-I{NATIVE}", "-shared", "-o", str(path)], source)

    return ctypes.CDLL(str(cached(key, build)))


@functools.cache
def _registered(source: str) -> str:
    # The name is the same on every machine, so that JAX's own cache of programs can be shared.
    name, library = f"jaxkv_{digest((source + _headers()).encode())}", load(source, *_KERNEL_FLAGS)
    execute = ctypes.cast(_runtime().jaxkv_execute, ctypes.c_void_p)
    ctypes.c_void_p.in_dll(library, "jaxkv_runtime").value = execute.value
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library.jaxkv_handler), platform="cpu")
    return name


@functools.cache
def _runtime() -> ctypes.CDLL:
    interface = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_bytes()
    source = f'#include "runtime.cc"  // For the interface {digest(interface)}.\n'
    return load(source, "-isystem", jax.ffi.include_dir())


@functools.cache
def _headers() -> str:
    files = sorted(path for path in NATIVE.iterdir() if path.suffix in (".h", ".cc"))
    return digest(b"".join(path.read_bytes() for path in files))


@functools.cache
def _predefined() -> list[str]:
    """The compiler's macros, which tell its version and what this processor can do."""
    return sorted(_compile([*_FLAGS.split(), "-dM", "-E"], "").splitlines())


def _compiler() -> list[str]:
    if os.name != "posix":
        raise OSError("they need Linux or macOS")
    return shlex.split(os.environ.get("CXX") or "c++")


def _compile(arguments: list[str], source: str) -> str:
    command = [*_compiler(), *arguments, "-x", "c++", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
    if result.returncode:
        lines = "\n".join(result.stderr.splitlines()[:_ERROR_LINES])
        raise subprocess.SubprocessError(
            f"`{command[0]}` ended with status {result.returncode}. {lines}".strip()
        )
    return result.stdout
