"""The one place that imports private modules of JAX and Python, each only when it is needed."""

from typing import Any


def checkify_rules() -> dict[Any, Any] | None:
    """How `checkify` treats each primitive, or None if this JAX keeps that elsewhere."""
    try:
        from jax._src.checkify import error_checks
    except ImportError:
        return None
    return error_checks


def plain_signals() -> Any:
    """`signal` without its enums, which can take 15 µs for each handler that is swapped."""
    import _signal  # type: ignore[import-not-found]

    return _signal


def job_runtime() -> tuple[Any, Any, Any, Any]:
    """JAX's modules for detecting clusters, `jax.distributed`'s state, back ends, and jaxlib."""
    from jax._src import clusters, distributed, xla_bridge
    from jaxlib import _jax

    return clusters, distributed, xla_bridge, _jax
