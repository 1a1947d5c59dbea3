"""Updates that are right only if they are applied as they are, and finding what changes them.

The update of a half-precision weight is the distance to the rounded result, and that of a row that
catches up includes the steps it missed. Scaling either does not scale the optimizer's step. A
RowSparse says so in its provenance, and a dense update is a `FinalArray`. That is no array, which
some harmless links need. So where jaxkv sees the whole optimizer, as a table does, the update stays
an array, and is followed through the traced program by a name.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.ad_checkpoint import checkpoint_name

from jaxkv.core import is_narrow, is_trainable
from jaxkv.core.tracing import IDENTITIES, NO_TAGS, Equation, Tags, all_tags, jaxprs, propagate
from jaxkv.sparse import FinalArray, is_row_sparse, with_provenance

_REMEDY = (
    "Put other transformations before the optimizer, and give it any factor or schedule as its "
    "option `update_scale`."
)
ROUNDED = (
    "The update of a float16 or bfloat16 weight is the distance to its rounded new value, so "
    f"changing it after the optimizer would move the weight by the wrong amount. {_REMEDY}"
)
CATCHES_UP = (
    'With sparse_mode="catch_up" an update includes the steps that its rows missed, and the steps '
    f"of absent rows are recorded, so it cannot be changed after the optimizer. {_REMEDY}"
)
AVERAGED = (
    "jaxkv.ema follows the weights by their updates, so these cannot be changed after it. Put the "
    "whole optimizer inside it, as in `jaxkv.ema(optax.chain(...), decay)`."
)

_NAME = "jaxkv_rounded_update"
_AS_ARRAYS = "jaxkv_updates_as_arrays"
_KEPT, _CHANGED, _FLAG = (frozenset([tag]) for tag in ("kept", "changed", "flag"))
_COPIES = IDENTITIES | {"broadcast_in_dim", "convert_element_type"}


def as_final(update: Any, error: str, extra_args: Mapping[str, Any] | None = None) -> Any:
    """Marks an update, with the error for changing it. `extra_args` are those of `update`."""
    if is_row_sparse(update):
        return with_provenance(update, final=error)
    named = named_final(update)
    return named if _AS_ARRAYS in (extra_args or {}) else FinalArray(named, error)


def named_final(update: Any) -> Any:
    """A dense update that `changed_finals` follows."""
    return checkpoint_name(update, _NAME)


def update_as_arrays(optimizer: Any, grads: Any, state: Any, params: Any, **extra: Any) -> Any:
    """The optimizer's `update`, for a caller that puts it through `checked_update`, or drops it."""
    extra |= {_AS_ARRAYS: True} if _has_narrow(params) else {}
    return optax.with_extra_args_support(optimizer).update(grads, state, params, **extra)


def changed_finals(
    function: Callable[..., Any], *arguments: Any, may_skip: bool = False
) -> list[bool]:
    """For each array that `function` returns, whether it is a final update that was changed.

    Masking an update is no change. Dropping it at some steps is one, unless `may_skip` says that
    the optimizer's new state goes with it.
    """
    program = jax.make_jaxpr(function)(*arguments)
    outputs = propagate(
        program,
        [NO_TAGS] * len(program.in_avals),
        functools.partial(_transfer, may_skip=may_skip),
        opaque=() if may_skip else ("cond",),
    )
    return [tags >= _CHANGED for tags in outputs]


def checked_update(update: Callable[..., Any], grads: Any, state: Any, params: Any) -> Any:
    """`update(grads, state, params)`, unless it changes a dense final update of its own parts."""
    step = functools.partial(update, grads, state, params)
    if _has_narrow(params) and any(changed_finals(lambda: step()[0], may_skip=True)):
        raise ValueError(ROUNDED)
    return step()


def _has_narrow(params: Any) -> bool:
    return any(is_trainable(w) and is_narrow(jnp.result_type(w)) for w in jax.tree.leaves(params))


def _transfer(equation: Equation, operands: list[Tags], may_skip: bool) -> Tags:
    name = equation.primitive.name
    if name == "name" and equation.params["name"] == _NAME:
        return _KEPT | operands[0]  # A later optimizer may have made it from another.
    if name in _COPIES:
        return operands[0] | (_FLAG if equation.invars[0].aval.dtype == bool else NO_TAGS)  # type: ignore[attr-defined]
    if name == "select_n":
        return all_tags(equation, operands[1:]) - _FLAG
    tags = all_tags(equation, operands) - _FLAG
    factors = zip(equation.invars, operands, strict=True)
    if name == "mul" and any(
        (may_skip and own == _FLAG) or jaxprs.literal_value(x) in (0, 1) for x, own in factors
    ):
        return tags
    return _CHANGED if tags else NO_TAGS
