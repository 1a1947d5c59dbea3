"""Building, caching and running kernels in real processes."""

import os
import platform
import re

import jax
import jax.numpy as jnp
import pytest

from jaxkv.kernels import Lookup
from jaxkv.kernels.cpu._library import target_for
from jaxkv.kernels.cpu._lookups import call_to_look_up
from tests.kernels.helpers import finished, start_python

STEP = """
import jax, jax.numpy as jnp, jaxkv
for width in (2, 3):
    step = jax.jit(lambda table: table + jaxkv.grad(lambda x: x[jnp.array([1, 1])].sum())(table))
    assert step(jnp.zeros((3, width)))[:, 0].tolist() == [0, 2, 0]
    print("width", width, jaxkv.explain_kernels(step, jnp.zeros((3, width))).native)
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

    assert "XLA, because a kernel could not be built or loaded" in output
    assert errors.count("is left to XLA") == 1
    assert "JAXKV_KERNELS=0" in errors


@pytest.mark.slow
def test_a_kernel_that_fails_to_build_leaves_the_others_on(tmp_path):
    picky = tmp_path / "picky"
    picky.write_text('source=$(cat); case $source in *"kWidth = 2;"*) exit 1;; esac\n')
    with picky.open("a") as script:
        script.write('printf "%s\\n" "$source" | c++ "$@"\n')

    output, errors = finished(start_python("-W", "always", "-c", STEP, CXX=f"sh {picky}"))

    assert re.findall(r"width (\d) (\w+)", output) == [("2", "False"), ("3", "True")]
    assert errors.count("is left to XLA") == 1


def test_a_kernel_refuses_operands_of_other_types_ranks_or_counts():
    call = call_to_look_up(Lookup(jnp.ones((3, 2)), jnp.int32([1])))
    numbers, ids, table, after = call.operands

    def run(*operands, types=call.types):
        return jax.ffi.ffi_call(target_for(call.kernel.source), types)(*operands)[0].tolist()

    assert run(numbers, ids, table, after) == [[1, 1]]
    wrong = [(numbers, ids, table.astype("float16"), after), (numbers, ids[None], table, after)]
    for operands in [*wrong, (numbers, ids, table), call.operands * 2]:
        with pytest.raises((ValueError, RuntimeError), match="other types or ranks"):
            run(*operands)
    with pytest.raises((ValueError, RuntimeError), match="other types or ranks"):
        run(*call.operands, types=[jax.ShapeDtypeStruct((1, 2), "bfloat16")])


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="Others have only the portable code.")
def test_the_code_for_other_processors_passes_too():
    compiler = f"{os.environ.get('CXX', 'c++')} -mno-avx"
    tests = "tests/kernels/test_arithmetic.py"
    output, _ = finished(start_python("-m", "pytest", "-q", tests, CXX=compiler))

    assert " passed" in output


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="It counts threads there.")
def test_results_do_not_depend_on_the_number_of_threads():
    processes = [start_python("-c", THREADS, PJRT_NPROC=count) for count in (1, 2, 7)]
    digests, threads = zip(*(finished(process)[0].split() for process in processes), strict=True)

    assert len(set(digests)) == 1
    assert len(set(threads)) == 3
