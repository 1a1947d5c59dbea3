"""Where CUDA source runs: on GPUs, or for tests on the host."""

import abc
import ctypes
import dataclasses
import functools
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxkv.kernels.core import Builds, Declined, built, compiled_cpp

NATIVE = Path(__file__).with_name("native")
# Without fused multiply-adds, a rule gives the numbers that it does on a CPU.
_OPTIONS = ["--std=c++17", "--device-as-default-execution-space", "--fmad=false"]
# On the host, building takes longer than running. As on a GPU, an overflow is not defined.
_HOST_FLAGS = ["-Og", "-fno-tree-vectorize", "-fno-wrapv"]
_LEAST_CAPABILITY, _USUAL_CAPABILITY = 70, 80

builds = Builds(
    "GPU", "It needs the extra `cuda12` or `cuda13`, and a C++17 compiler as `c++` or in CXX."
)
warn_once = builds.warn_once


class Target(abc.ABC):
    """Builds modules, and loads their kernels.

    Attributes:
        name: What `explain_kernels` calls it.
        platform: XLA's name for the platform of the programs that launch them.
        handler: The function of `native/launcher.cc` that XLA calls there.
    """

    name: str
    platform: str
    handler: str

    @abc.abstractmethod
    def load(self, source: str, kernels: Sequence[str]) -> tuple[int, list[int]] | None:
        """Builds a module. Returns the address of the launch function and each kernel's handle.

        The launch function has the signature of `cuLaunchKernel`. The result is None if the source
        was built, but there is no device to load it on.
        """


@dataclasses.dataclass(frozen=True)
class Emulator(Target):
    """Runs the CUDA source on a CPU, through `native/on_host.h`."""

    name, platform, handler = "emulated CUDA", "cpu", "jaxkv_on_host"

    def load(self, source: str, kernels: Sequence[str]) -> tuple[int, list[int]]:
        library = compiled_cpp(f'#include "on_host.h"\n{source}', NATIVE, *_HOST_FLAGS)
        handles = [_address(getattr(library, f"{kernel}_on_host")) for kernel in kernels]
        return _address(library.jaxkv_launch_on_host), handles


@dataclasses.dataclass(frozen=True)
class Gpus(Target):
    """GPUs of one compute capability, such as 90. `ordinals` are CUDA's ids of the local ones."""

    capability: int
    ordinals: tuple[int, ...] = ()
    name, platform, handler = "CUDA", "CUDA", "jaxkv_on_gpu"

    @classmethod
    def of(cls, client: Any) -> "Gpus":
        """The GPUs of a JAX client. There are no local ones when compiling for another machine."""
        is_gpu = client is not None and client.platform != "cpu"
        local = client.local_devices() if is_gpu else []
        found = {x.compute_capability for x in local or (client.devices() if is_gpu else [])}
        if len(found) > 1:
            raise Declined("this process has GPUs of several compute capabilities")
        capability = int(found.pop().replace(".", "")) if found else _USUAL_CAPABILITY
        if capability < _LEAST_CAPABILITY:
            raise Declined("the GPU's compute capability is below 7.0")
        return cls(capability, tuple(device.local_hardware_id for device in local))

    def toolchain(self) -> str:
        """Names what compiles a module, and what for."""
        return f"NVRTC {'.'.join(map(str, _nvrtc_version()))} for sm_{self.capability}"

    def command(self, output: Path) -> list[str]:
        """The command that compiles to a cubin. Unlike PTX, that loads on an older driver."""
        script = str(Path(__file__).with_name("_nvrtc.py"))
        architecture = f"--gpu-architecture=sm_{self.capability}"
        return [sys.executable, "-P", script, str(output), architecture, *_OPTIONS]

    def load(self, source: str, kernels: Sequence[str]) -> tuple[int, list[int]] | None:
        cubin = built(source, NATIVE, self.command, _nvrtc_version()).read_bytes()
        if not self.ordinals:
            return None
        driver = importlib.import_module("cuda.bindings.driver")
        _images.append(cubin)
        library = _checked(driver.cuLibraryLoadData, cubin, [], [], 0, [], [], 0)
        handles = [_checked(driver.cuLibraryGetKernel, library, x.encode()) for x in kernels]
        # Loading is lazy. Left to the first launch, it could fail there, or wait for a collective.
        for ordinal in self.ordinals:
            device = _checked(driver.cuDeviceGet, ordinal)
            _checked(driver.cuCtxPushCurrent, _checked(driver.cuDevicePrimaryCtxRetain, device))
            try:
                for handle in handles:
                    _checked(driver.cuKernelGetFunction, handle)
            finally:
                driver.cuCtxPopCurrent()
                driver.cuDevicePrimaryCtxRelease(device)
        return _address(ctypes.CDLL("libcuda.so.1").cuLaunchKernel), list(map(int, handles))


_images: list[bytes] = []  # The driver may read one whenever it loads a kernel of it.


@functools.cache
def _nvrtc_version() -> tuple[int, ...]:
    return tuple(importlib.import_module("cuda.bindings.nvrtc").nvrtcVersion()[1:])


def _checked(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"`{function.__name__}` gave {status.name}.")
    return results[0] if results else None


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
