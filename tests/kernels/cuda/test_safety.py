"""CUDA kernels that cannot be built or loaded, or that are wrong, give one warning and XLA."""

import os
import shlex
import subprocess
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkv import kernels
from jaxkv.kernels.core import Declined, call
from jaxkv.kernels.cuda import Emulator, Gpus, _launches, _lookups
from tests.kernels.cpu.test_library import STEP
from tests.kernels.helpers import finished, start_python

needs_nvrtc = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed on Linux.")
COMPILER = os.environ.get("CXX", "c++")
LOAD = """
import jax, jax.numpy as jnp
from jaxkv.kernels.cuda import Cuda, Gpus
for rows in (9, 8):
    jax.make_jaxpr(lambda ids: print(*Cuda(Gpus(90, (0, 1))).merge([(ids, rows)])))(jnp.arange(3))
"""
WITHOUT_NVRTC = """
import sys
sys.modules["cuda"] = None
import jax, jax.numpy as jnp, jaxkv
step = jax.jit(lambda table: table + jaxkv.grad(lambda x: x[jnp.array([1, 1])].sum())(table))
for width in (2, 3):
    print(step.trace(jnp.zeros((3, width))).lower(lowering_platforms=("cuda",)).as_text())
"""


@pytest.mark.slow
def test_kernels_that_disagree_with_xla_are_never_used(tmp_path):
    header = tmp_path / "faulty.h"
    header.write_text("#include <math.h>\n#define sqrtf(x) (sqrtf(x) * 1.001f)\n")
    settings = {"CXX": f"{COMPILER} -include {header}", "JAXKV_KERNELS": "emulate"}

    output, errors = finished(start_python("-W", "always", "-c", STEP, **settings))

    assert "XLA, because the CUDA kernels disagreed with XLA" in output and "True" not in output
    assert errors.count("is left to XLA") == 1


@pytest.mark.slow
def test_the_trial_does_not_fail_a_thread_that_outlives_the_main_one():
    script = f"""
import threading, jaxkv
def train():
    threading.main_thread().join()
    exec({STEP!r}, {{}})
threading.Thread(target=train).start()
"""

    assert "width 3" in finished(start_python("-c", script, JAXKV_KERNELS="emulate"))[0]


@pytest.mark.slow
def test_without_nvrtc_one_warning_names_the_extras():
    output, errors = finished(start_python("-W", "always", "-c", WITHOUT_NVRTC))

    assert "stablehlo.gather" in output and "@jaxkv_" not in output
    assert errors.count("is left to XLA") == 1 and "`cuda12` or `cuda13`" in errors


@needs_nvrtc
@pytest.mark.slow
@pytest.mark.parametrize("failing", ["", "cuLibraryLoadData", "cuKernelGetFunction"])
def test_a_cubin_is_loaded_on_each_gpu_or_declined(failing, tmp_path):
    source, library = Path(__file__).with_name("driver.cc"), tmp_path / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library, "-ldl"]
    subprocess.run([*shlex.split(COMPILER), *flags], check=True)

    process = start_python("-W", "always", "-c", LOAD, LD_LIBRARY_PATH=tmp_path, FAILING=failing)
    output, errors = finished(process)

    if failing:
        assert output.count(f"`{failing}` gave CUDA_ERROR_INVALID_IMAGE") == 2
    else:
        assert output.count("loaded jaxkv_merge") == 2 and "could not" not in output
    assert errors.count("is left to XLA") == bool(failing)


def test_kernels_are_built_for_the_gpus_that_a_backend_has_or_describes():
    def client(local, remote=()):
        own, others = (
            [types.SimpleNamespace(compute_capability=x, local_hardware_id=2) for x in found]
            for found in (local, remote)
        )
        devices = {"local_devices": lambda: own, "devices": lambda: own + others}
        return types.SimpleNamespace(platform="gpu", **devices)

    assert Gpus.of(client(["8.6"], ["9.0"])) == Gpus(86, (2,))
    assert Gpus.of(client([], ["10.0"])) == Gpus(100)
    assert Gpus.of(jax.devices("cpu")[0].client) == Gpus(80)
    for capabilities in ["8.0", "9.0"], ["6.1"]:
        with pytest.raises(Declined, match="compute capabilit"):
            Gpus.of(client(capabilities))


def test_the_launcher_refuses_what_a_kernel_does_not_take():
    table, ids, factors = jnp.ones((3, 2)), jnp.int32([1]), jnp.ones(1)
    module = _lookups._module([kernels.Lookup(table, ids)]).for_tables(1)
    loaded, like = _launches._load(Emulator(), module), jax.ShapeDtypeStruct((1, 2), "float32")
    numbers = [1, 0, 1, 3, 0, 1, 0, 0]

    def run(*tables, numbers=numbers, loaded=loaded):
        operands = ids, factors, ids, *tables
        return loaded.launch(
            "look_up", [_launches.Share(1, numbers)], operands, [like] * len(tables)
        )[0].tolist()

    assert run(table) == [[1, 1]]
    refusals = [
        (lambda: run(table.astype("bfloat16")), "other types or ranks"),
        (lambda: run(table.ravel()), "other types or ranks"),
        (lambda: run(*[table] * 5), "no room"),
        (lambda: run(table, numbers=numbers * 9), "no room"),
        (lambda: run(table, loaded=loaded._replace(key="unknown")), "has not loaded"),
        (lambda: np.asarray(call("jaxkv_cuda", [ids], [like], {}, ())[0]), "has not loaded"),
    ]
    for attempt, message in refusals:
        with pytest.raises((ValueError, RuntimeError), match=message):
            attempt()
