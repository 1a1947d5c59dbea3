"""Fixtures for files that build many trainers, and so spend their time compiling."""

import contextlib

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache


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
