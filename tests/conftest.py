"""Strict settings, several CPU devices and quick compilation for every test.

Thousands of tiny programs are compiled and run once, so tuning their machine code only costs time.
"""

import contextlib
import functools
import gc
import os
import signal

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
# XLA's own rewrites, which decide what is updated in place, still run.
jax.config.update("jax_disable_most_optimizations", True)

# JAX 0.10 still has an older code generator, which compiles in a third of the time. Setting
# XLA_FLAGS, even to nothing, keeps to the default one.
OLDER_GENERATOR = "--xla_cpu_use_fusion_emitters=false"
# The tests' processes already use every core, so splitting a compilation only adds work.
FLAGS = ["--xla_cpu_parallel_codegen_split_count=1"]
FLAGS += [OLDER_GENERATOR] if jax.__version_info__[:2] == (0, 10) else []
os.environ.setdefault("XLA_FLAGS", " ".join(FLAGS))
os.environ["KERAS_BACKEND"] = "jax"
# Tracing makes millions of objects, and looking for cycles so often takes 5% of the time.
gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("exhaustive"):
            item.add_marker("slow")


def pytest_ignore_collect(collection_path):
    """The search for docstring examples would otherwise import the scripts that tests start."""
    is_script = collection_path.suffix == ".py" and not collection_path.name.startswith("test_")
    return is_script or None


@pytest.fixture(scope="session", autouse=True)
def inspected_programs_are_the_users():
    """Tests compile ahead of time to read a program's buffers, which depend on the generator."""
    compile_lowered = jax.stages.Lowered.compile

    @functools.wraps(compile_lowered)
    def compile_by_default(lowered, compiler_options=None, **keywords):
        options = {"xla_cpu_use_fusion_emitters": True} | (compiler_options or {})
        return compile_lowered(lowered, options, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        if OLDER_GENERATOR in os.environ.get("XLA_FLAGS", ""):
            patch.setattr(jax.stages.Lowered, "compile", compile_by_default)
        yield


@pytest.fixture
def full_optimisation():
    """For results that the last bit decides, which fused multiply-adds could change."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def ctrl_c():
    """A shell starts background jobs with SIGINT ignored."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, usual)


@contextlib.contextmanager
def configured(**options):
    before = {name: jax.config.values[name] for name in options}
    for name, value in options.items():
        jax.config.update(name, value)
    yield
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.fixture(scope="module")
def shared_compilations(tmp_path_factory):
    """Lets trainers whose programs are the same compile them once."""
    compilation_cache.reset_cache()
    with configured(
        jax_compilation_cache_dir=str(tmp_path_factory.mktemp("compiled")),
        jax_persistent_cache_min_compile_time_secs=0,
    ):
        yield
    compilation_cache.reset_cache()
