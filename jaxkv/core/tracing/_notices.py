"""Warnings of a cost that are given only if a compiled program has that cost.

A trace may be made only for its shapes, and may hold values that nothing uses. Neither is lowered.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

_primitive = core.Primitive("jaxkv_notice")


def if_computed(array: jax.Array, notify: Callable[[], None]) -> jax.Array:
    """Returns `array`. `notify` is called when a program that needs the result is compiled."""
    return _primitive.bind(array, notify=notify)


def _run(array: Any, *, notify: Callable[[], None]) -> Any:
    notify()
    return array


_primitive.def_impl(_run)
_primitive.def_abstract_eval(lambda array, *, notify: array)
ad.defjvp(_primitive, lambda tangent, array, *, notify: tangent)
batching.defvectorized(_primitive)
mlir.register_lowering(_primitive, lambda _, array, *, notify: [_run(array, notify=notify)])
