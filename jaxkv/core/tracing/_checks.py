"""A check that only `checkify` sees.

`checkify.debug_check` is the same, but leaves an effect in the program. With that, `jax.export`
cannot serialize it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify
from jax.extend import core
from jax.interpreters import batching, mlir

from jaxkv.core import checkify_rules

CHECK = "jaxkv_check"
"""This primitive returns its operand, but is no identity, since it must not be dropped."""

_primitive = core.Primitive(CHECK)
_rules = checkify_rules()


def checked_zeros(faults: jax.Array, message: str) -> jax.Array:
    """Returns some integers. `checkify` reports any that is positive, at a `{}` in the message."""
    if _rules is None:
        _check(faults, message)
        return faults
    return _primitive.bind(faults, message=message)


@functools.partial(jax.jit, static_argnums=1)
def _check(faults: jax.Array, message: str) -> None:
    worst = jnp.max(faults, initial=0)
    checkify.debug_check(worst == 0, message, *[worst] * message.count("{}"))


def _checkified(*arguments: Any, message: str) -> Any:
    """Hands over to the rule for `jit`, so that what comes before the operand does not matter."""
    assert _rules is not None
    (call,) = jax.make_jaxpr(lambda faults: _check(faults, message))(arguments[-1]).eqns
    return _rules[call.primitive](*arguments, **call.params)[0], arguments[-1]


_primitive.def_impl(lambda faults, *, message: faults)
_primitive.def_abstract_eval(lambda faults, *, message: faults)
batching.defvectorized(_primitive)
mlir.register_lowering(_primitive, lambda _, faults, *, message: [faults])
if _rules is not None:
    _rules[_primitive] = _checkified
