"""`jax.jit` that keeps tables in place, and says when it cannot."""

import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from jaxkv.core import PyTree, warn
from jaxkv.core.tracing import ProgramCache, is_traced, is_tracing

from . import _pins
from ._arguments import CallArguments, Statics
from ._audit import UnreadableProgram, report_on
from ._report import describe
from ._stock_optax import explaining_stock_optax


def jit(fun: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`jax.jit` for a step that updates large tables.

    It differs in three ways:

    - A large table that is donated and returned is kept in row-major order. A TPU's compiler
      would otherwise store a narrow table by columns, and copy it several times in each step.
    - It warns, once, if the compiled step still copies a table. `audit` says more.
    - An error that stock optax raises on a sparse gradient gets a note with the remedy.

    Inside another transformation it only adds the note, since the outermost `jit` decides layouts
    and donation.

    Args:
        fun: The function. Without it, the result is a decorator.
        **options: Those of `jax.jit`, such as `donate_argnums`.

    Returns:
        A function that has `lower`, `trace`, `eval_shape` and `clear_cache`, as JAX's has.

    Examples:
        >>> @jit(donate_argnums=0)
        ... def clear(table, ids):
        ...     return table.at[ids].set(0.0)
        >>> float(clear(jax.numpy.ones((100_000, 16)), jax.numpy.arange(3)).sum())
        1599952.0
    """
    if not (fun is None or callable(fun)):
        raise TypeError(f"Expected a function to compile, but got {type(fun).__name__}.")
    return functools.partial(jit, **options) if fun is None else Jitted(fun, options)


class _CallPlan(NamedTuple):
    """How calls of one signature are made.

    Attributes:
        function: The jitted function to call.
        places: By a leaf's number, the format in which the function needs it.
        is_final: False if the results will be placed otherwise, so that the next call differs.
    """

    function: Any
    places: dict[int, Any]
    is_final: bool = True


class Jitted:
    """What `jit` returns.

    Looking at a call's arguments takes as long as a small step. So once all that was traced has
    been checked, and if nothing is pinned, a call goes directly to JAX.
    """

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        statics = Statics(function, options.get("static_argnums"), options.get("static_argnames"))
        unchecked: set[Hashable] = set()

        @functools.wraps(function, updated=())
        def watched(*args: Any, **kwargs: Any) -> Any:
            with explaining_stock_optax():
                results = function(*args, **kwargs)
            unchecked.add(statics.split(args, kwargs).shapes())
            return results

        self._function, self._watched, self._options = function, watched, options
        self._plain: Any = jax.jit(watched, **options)
        self._statics, self._unchecked = statics, unchecked
        self._plans: ProgramCache[_CallPlan] = ProgramCache()
        self._may_pin = self._has_warned = self._has_plans = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._may_pin or self._unchecked or not self._has_plans:
            return self._planned_call(args, kwargs)
        results = self._plain(*args, **kwargs)
        if self._unchecked:  # The call was traced anew. Donated arrays still have their types.
            call = self._statics.split(args, kwargs)
            if _can_be_planned(call):
                self._warn_of_copies(self._plain, call, args, kwargs)
                self._unchecked.discard(call.shapes())
        return results

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        call = self._statics.split(args, kwargs)
        return _traced(self._plan(call), call)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> PyTree:
        return self._plain.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        self._plans.clear()
        self._has_plans = False
        self._plain.clear_cache()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self._function, self._options)

    def __repr__(self) -> str:
        return f"jaxkv.jit({self._function!r})"

    def _planned_call(self, args: Any, kwargs: dict[str, Any]) -> Any:
        call = self._statics.split(args, kwargs)
        plan = None if is_traced(call.leaves) else self._plans.find(*call.signature())
        is_new = plan is None
        if plan is None:
            if not _can_be_planned(call):
                return self._plain(*args, **kwargs)
            self._plans.put(*call.signature(), plan := self._plan(call))
            self._has_plans = True
        if misplaced := _pins.misplaced(call.leaves, plan.places):
            if is_tracing():
                return self._plain(*args, **kwargs)
            args, kwargs = call.arguments(_pins.moved, misplaced)
        if is_new and plan.is_final:
            self._warn_of_copies(plan.function, call, args, kwargs)
        results = plan.function(*args, **kwargs)
        if self._unchecked:
            self._unchecked.discard(call.shapes())
        return results

    def _plan(self, call: CallArguments) -> _CallPlan:
        plain, leaves = _CallPlan(self._plain, {}), call.leaves
        # JAX does not trace anew for arrays that have only moved from the CPU to a TPU.
        self._may_pin |= _pins.reorders(jax.default_backend())
        if is_traced(leaves) or not _pins.may_need_pins(leaves):
            return plain
        self._may_pin = True
        traced = _traced(plain, call)
        if _pins.awaits_placement(traced, leaves, self._options.get("in_shardings")):
            return plain._replace(is_final=False)
        if not (pins := _pins.pins_for(traced, leaves, self._options.get("out_shardings"))):
            return plain
        options = self._options | {"out_shardings": pins.outputs}
        return _CallPlan(jax.jit(self._watched, **options), pins.inputs)

    def _warn_of_copies(self, function: Any, call: CallArguments, args: Any, kwargs: Any) -> None:
        if self._has_warned or not any(map(_pins.is_large, call.leaves)):
            return
        traced = function.trace(*args, **kwargs)
        if len(traced.jaxpr.in_avals) > len(call.leaves) or is_traced(traced.jaxpr.consts):
            return  # It closes over a value of an outer `vmap` or `grad`.
        compiled = traced.lower().compile()  # JAX's cache shares this with the call.
        name = getattr(self._function, "__name__", "this function")
        try:
            copies = [x for x in report_on(compiled).findings if x.kind != "pass"]
            problem = copies and f"Each call of `{name}` copies a whole table.\n{describe(copies)}"
        except UnreadableProgram as error:  # Which is no reason not to run it.
            problem = f"`{name}` was not checked for copies of tables. {error}"
        if problem:
            self._has_warned = True
            warn(f"{problem}\nTo do without this check, use `jax.jit`.")


def _can_be_planned(call: CallArguments) -> bool:
    """Whether a call runs as a compiled program of its own, and not as a part of another."""
    if jax.config.values["jax_disable_jit"] or is_traced(call.leaves):
        return False
    return not (any(map(_pins.is_large, call.leaves)) and is_tracing())


def _traced(plan: _CallPlan, call: CallArguments) -> jax.stages.Traced:
    args, kwargs = call.arguments(_pins.as_if_moved, plan.places)
    return plan.function.trace(*args, **kwargs)
