"""Strict settings, several CPU devices and quick compilation for every test."""

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
# Thousands of tiny programs are compiled and run once, so tuning their machine code only costs
# time. XLA's own rewrites, which decide what is updated in place, still run.
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def full_optimisation():
    """For results that the last bit decides, which fused multiply-adds could change."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
