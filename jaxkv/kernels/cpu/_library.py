"""Building a kernel, and handing it to XLA."""

import ctypes
import sys
from pathlib import Path

import jax

from jaxkv.kernels.core import Builds, compiled_cpp, digest, xla_library

NATIVE = Path(__file__).with_name("native")
# A kernel needs no library, and reading them takes the linker longer than compiling does.
_KERNEL_FLAGS = ["-nodefaultlibs"] if sys.platform == "linux" else []

_builds = Builds("CPU", "It needs a C++17 compiler, as `c++` or named in the variable CXX.")


def target_for(source: str) -> str:
    """The name under which XLA can call the kernel with this source."""
    return _builds.once(_registered, source)


def host_library(header: str) -> ctypes.CDLL:
    """Compiles a header whose functions Python calls directly, without XLA."""
    return _builds.once(compiled_cpp, f'#include "{header}"\n', NATIVE)


def _registered(source: str) -> str:
    runtime = _builds.once(xla_library, "runtime.cc", NATIVE)
    library = compiled_cpp(source, NATIVE, *_KERNEL_FLAGS)
    execute = ctypes.cast(runtime.jaxkv_execute, ctypes.c_void_p)
    ctypes.c_void_p.in_dll(library, "jaxkv_runtime").value = execute.value
    # The name is the same on every machine, so that JAX's own cache of programs can be shared.
    name = f"jaxkv_{digest(source.encode())}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library.jaxkv_handler), platform="cpu")
    return name
