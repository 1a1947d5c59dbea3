"""Updates that are right only if they are applied as they are, and finding what changes them.

The update of a half-precision weight is the distance to the rounded result, and that of a row that
catches up includes the steps it missed. Scaling either does not scale the optimizer's step. The
update's type says so: a RowSparse has it in its provenance, and a dense update is a `FinalArray`.

A `FinalArray` is no array, which some harmless links need. So where jaxkv calls the whole
optimizer, as a table does, the update stays an array, and a name marks it in the traced program.
There a second name marks the optimizer's new state, since a step may be skipped only together with
that.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.ad_checkpoint import checkpoint_name

from jaxkv.core import PyTree, is_narrow, is_trainable
from jaxkv.core.tracing import (
    IDENTITIES,
    NO_TAGS,
    Equation,
    Tags,
    all_tags,
    jaxprs,
    propagate,
    untrusted,
)
from jaxkv.sparse import ChangedUpdateError, FinalArray, is_row_sparse, with_provenance

_REMEDY = (
    "Put other transformations before the optimizer, and give it any factor or schedule as its "
    "option `update_scale`. To skip steps, use `jaxkv.apply_if_finite`."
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

_REASONS = {"rounded": ROUNDED, "catches_up": CATCHES_UP, "averaged": AVERAGED}
_AS_ARRAYS = "jaxkv_updates_as_arrays"
_COPIES = IDENTITIES | {"broadcast_in_dim", "convert_element_type"}
_MOST_CHOICES = 8  # Ends the count in a loop.

Update = Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]]
"""An optimizer's `update(grads, state, params)`."""


class _Tag(NamedTuple):
    """What a variable of a traced optimizer may hold.

    Attributes:
        role: A leaf's final update, something computed from one, or the state that goes with it.
        reason: Why the update is final, as a key of `_REASONS`.
        leaf: The leaf's name.
        choices: How many times the program has chosen between it and another value.
    """

    role: Literal["update", "changed", "state"]
    reason: str
    leaf: str
    choices: int = 0


_FLAG = frozenset(["flag"])  # A boolean, or its cast to 0 or 1.


def as_final(
    update: Any, error: str, leaf: str, extra_args: Mapping[str, object] | None = None
) -> Any:
    """Marks a leaf's update, with the error for changing it. `extra_args` are those of `update`."""
    if is_row_sparse(update):
        return with_provenance(update, final=error)
    named = named_final(update, error, leaf)
    return named if _AS_ARRAYS in (extra_args or {}) else FinalArray(named, error)


def named_final(update: jax.Array, error: str, leaf: str) -> jax.Array:
    """A dense update that `refuse_changed_finals` follows."""
    return _named(update, "update", error, leaf)


def counting_finals(count: jax.Array, errors: Mapping[str, str]) -> jax.Array:
    """An optimizer's new count, marked as the state that goes with these leaves' dense updates."""
    for leaf, error in errors.items():
        count = _named(count, "state", error, leaf)
    return count


def update_as_arrays(
    optimizer: optax.GradientTransformation,
    grads: PyTree,
    state: PyTree,
    params: PyTree,
    **extra: Any,
) -> tuple[PyTree, PyTree]:
    """The optimizer's `update`, for a caller that puts it through `checked_update`, or drops it."""
    extra |= {_AS_ARRAYS: True} if _has_narrow(params) else {}
    return optax.with_extra_args_support(optimizer).update(grads, state, params, **extra)


def checked_update(
    update: Update, grads: PyTree, state: PyTree, params: PyTree
) -> tuple[PyTree, PyTree]:
    """`update(grads, state, params)`, unless it changes a dense final update of its own parts."""
    step = functools.partial(update, grads, state, params)
    with untrusted():
        updates, new_state = step()
    leaves = jax.tree.leaves(updates, lambda node: isinstance(node, FinalArray))
    if _has_narrow(params) or any(isinstance(x, FinalArray) and x.rewrites for x in leaves):
        refuse_changed_finals(step)
    return updates, new_state


def refuse_changed_finals(step: Callable[..., tuple[PyTree, PyTree]], *arguments: PyTree) -> None:
    """Traces a function that returns updates and a state, and refuses it if it changes a final one.

    Replacing an update with zeros at every step is no change. Doing so at some steps is one, unless
    the state that goes with the update passes through as many choices.
    """
    program, (updates, _) = jax.make_jaxpr(step, return_shape=True)(*arguments)
    outputs = propagate(program, [NO_TAGS] * len(program.in_avals), _transfer, into_branch=_chosen)
    num_updates = len(jax.tree.leaves(updates))
    states = _tags_in(outputs[num_updates:])
    for tag in _tags_in(outputs[:num_updates]):
        own = (x.choices for x in states if x[:3] == ("state", tag.reason, tag.leaf))
        if tag.role == "changed" or (tag.role == "update" and tag.choices > max(own, default=0)):
            raise ChangedUpdateError(_REASONS[tag.reason])


def _has_narrow(params: PyTree) -> bool:
    return any(is_trainable(w) and is_narrow(jnp.result_type(w)) for w in jax.tree.leaves(params))


def _named(value: jax.Array, role: str, error: str, leaf: str) -> jax.Array:
    reason = next(key for key, message in _REASONS.items() if message == error)
    return checkpoint_name(value, f"jaxkv_final {role} {reason} {leaf}")


def _tags_in(outputs: Iterable[Tags]) -> list[_Tag]:
    return sorted(NO_TAGS.union(*outputs) - _FLAG)


def _chosen(tags: Tags) -> Tags:
    """The tags of a value once the program has chosen between it and another."""
    counted = (x._replace(choices=min(x.choices + 1, _MOST_CHOICES)) for x in tags - _FLAG)
    return frozenset(counted) | (tags & _FLAG)


def _transfer(equation: Equation, operands: list[Tags]) -> Tags:
    name = equation.primitive.name
    if name == "name" and equation.params["name"].startswith("jaxkv_final "):
        # A later optimizer may have made this update from another.
        return operands[0] | {_Tag(*equation.params["name"].split(" ", 3)[1:])}
    if name in _COPIES:
        return operands[0] | (_FLAG if equation.invars[0].aval.dtype == bool else NO_TAGS)  # type: ignore[attr-defined]
    tags = all_tags(equation, operands[name == "select_n" :]) - _FLAG
    states = frozenset(tag for tag in tags if tag.role == "state")
    if name == "select_n":  # A link may mask the elements of an update, as `optax.zero_nans` does.
        return (tags - states) | _chosen(states)
    if name == "mul" and any(jaxprs.literal_value(x) in (0, 1) for x in equation.invars):
        return tags
    if name == "mul" and _FLAG in operands:
        return _chosen(tags)
    return frozenset(tag._replace(role="changed", choices=0) for tag in tags - states)
