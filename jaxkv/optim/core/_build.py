"""Turning a rule into an optax transformation over a tree of dense and sparse gradients."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxkv import sparse
from jaxkv.core import (
    PyTree,
    by_name,
    flatten,
    is_function,
    is_narrow,
    is_off,
    is_trainable,
    sum_dtype,
    widen,
)
from jaxkv.core.tracing import trusted, untrusted
from jaxkv.optim import catch_up
from jaxkv.optim.analysis import (
    CATCHES_UP,
    ROUNDED,
    as_final,
    counting_finals,
    omitting_rows,
    takes_rows,
)
from jaxkv.optim.catch_up import CatchUpState
from jaxkv.optim.settings import Number, NumberOrSchedule, Options
from jaxkv.optim.step import Block, Context, Rule, Slots, rounds, rounds_weight, step_leaves
from jaxkv.sparse import is_row_sparse


class OptimizerState(NamedTuple):
    """The state of every jaxkv optimizer.

    Attributes:
        count: The number of steps taken, as int32.
        slots: For each name, such as Adam's `"mu"`, a tree like the parameters.
        master: A tree like the parameters: float32 copies of narrow weights, and otherwise None.
        scalars: State that is not per weight, by name. Most rules have none.
    """

    count: jax.Array  # type: ignore[assignment]  # Optax's name; it hides `tuple.count`.
    slots: dict[str, PyTree]
    master: PyTree
    scalars: Slots


def build(
    rule: Rule,
    learning_rate: NumberOrSchedule,
    options: Options,
    per_leaf: Mapping[str, PyTree] | None = None,
    first_count: int = 0,
) -> optax.GradientTransformation:
    """Makes the optimizer of a rule.

    Args:
        rule: The update rule.
        learning_rate: A number, or a function of the number of steps taken.
        options: The shared options.
        per_leaf: Settings that differ between leaves, each a pytree prefix, a function from the
            parameters to one, or None for unset. `rate_scale` and `decay_scale` multiply the rate
            and the weight decay; the rule finds any others in `Context.settings`.
        first_count: The number of steps that count as taken at the start.
    """
    prefixes = {name: prefix for name, prefix in (per_leaf or {}).items() if prefix is not None}
    if options.sparse_mode == "catch_up":
        catch_up.check_exact(rule, options)
    is_idle = rule.zero_gradient is not None and catch_up.leaves_rows_still(rule, options)
    catches_up = options.sparse_mode == "catch_up" and not is_idle
    state_type = CatchUpState if catches_up else OptimizerState

    @trusted
    def init(params: PyTree) -> OptimizerState | CatchUpState:
        def for_each_weight(make: Callable[..., Any]) -> PyTree:
            return jax.tree.map(
                lambda leaf: make(_as_weight(leaf)) if is_trainable(leaf) else None,
                params,
                is_leaf=_refuse_sparse_weight,
            )

        state = OptimizerState(
            count=jnp.asarray(first_count, jnp.int32),
            slots={
                name: for_each_weight(lambda weight, make=make: _first_slot(make, widen(weight)))
                for name, make in rule.slots.items()
            },
            master=for_each_weight(
                lambda weight: widen(weight) if _keeps_master(weight.dtype, options) else None
            ),
            scalars={name: jnp.float32(value) for name, value in rule.scalars.items()},
        )
        if not catches_up:
            return state
        settings = _settings_by_leaf(prefixes, params, params)
        return CatchUpState(*state, catch_up.new_backlogs(rule, options, params, settings))

    @takes_rows
    @trusted
    def update(
        grads: PyTree,
        state: PyTree,
        params: PyTree = None,
        *,
        row_ids: Mapping[str, Callable[[jax.Array], jax.Array]] | None = None,
        **for_others: Any,
    ) -> tuple[PyTree, PyTree]:
        """`row_ids` gives `Context.row_ids` by leaf name. Other keywords are for other links."""
        named = by_name(grads, sparse.is_gradient_leaf)
        _, structure = flatten(grads, sparse.is_gradient_leaf)
        _check_state(state, state_type, rule)
        leaves = _leaves_with_state(structure, state, params)
        settings = _settings_by_leaf(prefixes, grads, params)
        count = optax.safe_increment(state.count)
        rate = _at("learning rate", learning_rate, state.count)
        if catches_up:
            rate = catch_up.exact_rate(rate, rule, options)
        decay = _at("weight decay", options.weight_decay, state.count)
        scale = options.update_scale
        scale = None if scale is None else _at("update_scale", scale, state.count)
        with untrusted():
            scalars = rule.advance(state.scalars, count, rate)
        work = []
        for (name, grad), leaf, own in zip(named.items(), leaves, settings, strict=True):
            context = Context(
                rule=rule,
                options=options,
                count=count,
                rate=_scaled(rate, own.get("rate_scale")),
                decay=_scaled(decay, own.get("decay_scale")),
                scalars=scalars,
                settings=own,
                salt=zlib.crc32(name.encode()),
                row_ids=(row_ids or {}).get(name, lambda places: places),
                update_scale=scale,
            )
            if options.sparse_mode == "catch_up":
                catch_up.check_gradient_source(name, grad, catches_up)
            if sparse.has_gradient(grad):
                sparse.refuse_final(grad)
                grad = grad if is_row_sparse(grad) else jnp.asarray(grad)
                work.append((context, grad, _checked_leaf(name, grad, leaf, context)))
            else:
                work.append((context, None, leaf))
        if catches_up:
            stepped, backlogs = catch_up.step_leaves(structure, work, state.backlogs)
            state = state._replace(backlogs=backlogs)
        else:
            stepped = step_leaves(work)
        updates, rounded = [], {}
        for (name, grad), (change, leaf) in zip(named.items(), stepped, strict=True):
            updates.append(_marked(name, change, grad, leaf.weight, options, is_idle, for_others))
            if not sparse.is_gradient_leaf(change) and rounds_weight(options, leaf.weight):
                rounded[name] = ROUNDED
        return structure.unflatten(updates), state._replace(
            count=counting_finals(count, rounded),
            slots={
                name: structure.unflatten(leaf.slots[name] for _, leaf in stepped)
                for name in rule.slots
            },
            master=structure.unflatten(leaf.master for _, leaf in stepped),
            scalars={name: jnp.asarray(value, jnp.float32) for name, value in scalars.items()},
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _first_slot(make: Callable[[jax.Array], jax.Array], weight: jax.Array) -> jax.Array:
    with untrusted():
        return make(weight)


def _marked(
    name: str,
    change: Any,
    grad: Any,
    weight: Any,
    options: Options,
    is_idle: bool,
    extra: Mapping[str, Any],
) -> Any:
    """A leaf's update, with the provenance by which later links' wrong uses of it are caught."""
    promises_dense = options.sparse_mode == "catch_up"
    if change is None:
        change = sparse.idle_update(grad, weight)
    elif rounds_weight(options, weight):
        change = as_final(change, ROUNDED, name, extra)
    elif promises_dense and not is_idle and is_row_sparse(change):
        change = as_final(change, CATCHES_UP, name)
    elif is_row_sparse(change):
        change = as_final(change, "", name)
    change = omitting_rows(change, grad, not is_idle)
    if not rounds.is_pending(change):
        change = sparse.with_readers(change, sparse.derivation_of(grad).readers)
    return sparse.with_provenance(change, promises_dense=True) if promises_dense else change


def _at(name: str, setting: Number | optax.Schedule, count: jax.Array) -> Number:
    if not callable(setting):
        return 0.0 if setting is None else setting
    with untrusted():
        value = setting(count)
    if value is None or jnp.ndim(value):  # An array would broadcast against the touched rows.
        found = None if value is None else f"an array of shape {jnp.shape(value)}"
        raise ValueError(
            f"The schedule of the {name} returned {found}. It must return one number; to vary "
            "it between parameters, use jaxkv.partition."
        )
    return value


def _scaled(value: Number, scale: Any) -> Number:
    return value if scale is None else value * scale


def _keeps_master(dtype: np.dtype, options: Options) -> bool:
    return is_narrow(dtype) and options.multi_precision not in (False, "stochastic")


def _as_weight(leaf: Any) -> jax.Array:
    if jnp.iscomplexobj(leaf):
        raise TypeError("Complex weights are not supported. Store real and imaginary parts apart.")
    return jnp.asarray(leaf, jnp.result_type(leaf))  # Not weakly typed, or step 2 would recompile.


def _refuse_sparse_weight(leaf: object) -> bool:
    if is_row_sparse(leaf):
        raise TypeError("A weight cannot be a RowSparse; only gradients are. Call `.todense()`.")
    return False


def _check_state(
    state: PyTree, state_type: type[OptimizerState | CatchUpState], rule: Rule
) -> None:
    if not isinstance(state, state_type) or set(state.slots) != set(rule.slots):
        expected = "an OptimizerState" if state_type is OptimizerState else "a CatchUpState"
        found = list(state.slots) if isinstance(state, state_type) else type(state).__name__
        raise TypeError(
            f"Expected {expected} with the slots {list(rule.slots)}, but got {found}. "
            "Call `update(grads, state, params)` with the state from this optimizer's `init`."
        )


def _leaves_with_state(structure: Any, state: PyTree, params: PyTree) -> list[Block]:
    weights = [None] * structure.num_leaves
    if params is not None:
        weights = sparse.aligned_leaves(structure, params, "the parameters have")
        sparse.refuse_views(weights)
    masters, *slots = (
        sparse.aligned_leaves(structure, tree, "the optimizer's state is for")
        for tree in (state.master, *state.slots.values())
    )
    return [
        Block(weight, master, dict(zip(state.slots, own, strict=True)))
        for weight, master, *own in zip(weights, masters, *slots, strict=True)
    ]


def _settings_by_leaf(
    prefixes: Mapping[str, PyTree], grads: PyTree, params: PyTree
) -> list[dict[str, Any]]:
    structure: Any = jax.tree.structure(grads, sparse.is_gradient_leaf)
    settings: list[dict[str, Any]] = [{} for _ in range(structure.num_leaves)]
    numbered = structure.unflatten(range(structure.num_leaves))
    for name, prefix in prefixes.items():
        if is_function(prefix):
            with untrusted():
                prefix = prefix(sparse.like_params(grads) if params is None else params)
        values, prefix_structure = flatten(prefix, lambda value: value is None)
        try:
            subtrees = prefix_structure.flatten_up_to(numbered)
        except ValueError as error:
            raise ValueError(
                f"A mask or multiplier has the structure {prefix_structure}, which is not a "
                f"prefix of the parameters', {structure}. Give it the same keys and nesting."
            ) from error
        for value, subtree in zip(values, subtrees, strict=True):
            if getattr(value, "ndim", 0):  # It would broadcast against the touched rows.
                raise ValueError(
                    f"A mask or multiplier holds an array of shape {value.shape}. Give one "
                    "boolean or number for each whole leaf."
                )
            if isinstance(value, str):
                raise TypeError(
                    f"A mask or multiplier holds the string {value!r}. It does not go by names: "
                    "give a tree like the parameters, of booleans or numbers."
                )
            if value is not None:
                for i in jax.tree.leaves(subtree):
                    settings[i][name] = value
    return settings


def _checked_leaf(name: str, grad: Any, leaf: Block, context: Context) -> Block:
    """Checks that a gradient, a weight and their state belong together."""
    rule, options = context.rule, context.options
    if leaf.weight is not None:
        sparse.check_gradient(name, grad, leaf.weight)
        leaf = leaf._replace(weight=_as_weight(leaf.weight))
    elif (
        rule.uses_weight
        or options.bounds_weights
        or not is_off(context.decay)
        or leaf.master is not None
        or options.multi_precision == "stochastic"
    ):
        raise ValueError(
            "This optimizer reads the weights, for its rule, weight decay, clip_weights, max_norm "
            "or mixed precision. Pass them: `update(grads, state, params)`."
        )
    like = jax.ShapeDtypeStruct(grad.shape, sum_dtype(jnp.result_type(grad.dtype, float)))
    expected = {slot: jax.eval_shape(make, like).shape for slot, make in rule.slots.items()}
    found = {slot: getattr(value, "shape", None) for slot, value in leaf.slots.items()}
    if leaf.weight is not None:
        expected["master"] = grad.shape if _keeps_master(leaf.weight.dtype, options) else None
        found["master"] = getattr(leaf.master, "shape", None)
    if found != expected:
        raise ValueError(
            f"The gradient of params{name}, of shape {grad.shape}, needs state of the shapes "
            f"{expected}, but the state has {found}. Call `init` on weights of the same shapes "
            "and types as those being trained."
        )
    return leaf
