"""Sparse gradients of Flax NNX modules. Flax is imported on first use."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxkv import autodiff
from jaxkv.autodiff import checked_positions, loss_and_aux, without_value
from jaxkv.core import FLAX, PyTree
from jaxkv.sparse import refuse_wide_host_arrays

__all__ = ["grad", "value_and_grad"]

_TAG = "jaxkv.nnx"  # Tells Flax which of its nested transformations a split or merge belongs to.


def value_and_grad(
    fun: Callable[..., Any],
    argnums: Any = 0,
    has_aux: bool = False,
    *,
    allow_int: bool = False,
    sparse: PyTree = "auto",
) -> Callable[..., tuple[PyTree, PyTree]]:
    """Like `flax.nnx.value_and_grad`, but a table that is only looked up gets a `RowSparse`.

    What `fun` changes in the modules among its arguments stays changed, so random streams and
    batch statistics advance. A module's gradient is an `nnx.State`, which `nnx.Optimizer` takes.

    Args:
        fun: A function with a scalar result. It must be traceable, as under `nnx.jit`.
        argnums: The positional argument or arguments to differentiate. A number picks every
            `nnx.Param` in it, and an `nnx.DiffState` the variables that match its filter.
        has_aux: Whether `fun` returns a pair of the scalar and anything else.
        allow_int: As in `jaxkv.value_and_grad`.
        sparse: As in `jaxkv.value_and_grad`. A prefix of a module's gradient is an `nnx.State`.

    Returns:
        A function with `fun`'s arguments that returns its result and the gradient.
    """
    nnx = FLAX.load()
    if not callable(fun):
        raise TypeError(f"Expected a function to differentiate, but got {type(fun).__name__}.")
    is_single = not isinstance(argnums, Sequence)
    wanted = [
        choice if isinstance(choice, nnx.DiffState) else nnx.DiffState(choice, nnx.Param)
        for choice in ([argnums] if is_single else argnums)
    ]

    @functools.wraps(fun)
    def value_and_grad_fun(*args: Any, **kwargs: Any) -> tuple[PyTree, PyTree]:
        refuse_wide_host_arrays(args, "args")
        refuse_wide_host_arrays(kwargs, "kwargs")
        positions = checked_positions([choice.argnum for choice in wanted], len(args))
        chosen: list[PyTree] = [None] * len(args)
        for position, choice in zip(positions, wanted, strict=True):
            chosen[position] = _variables_of(args[position], choice.filter)
        _refuse_shared(chosen)
        objects = _objects_in((args, kwargs))

        def pure_fun(*traced: PyTree) -> tuple[PyTree, PyTree]:
            with nnx.merge_context(_TAG, True) as context:
                copies = context.merge(*before)
            inner_args, inner_kwargs = _with_objects((args, kwargs), copies)
            inner_args = [
                _holding(arg, traced[i]) if i in positions else arg
                for i, arg in enumerate(inner_args)
            ]
            inputs = jax.tree.leaves(traced)
            loss, aux = loss_and_aux(fun(*inner_args, **inner_kwargs), has_aux)
            returned = _objects_in(aux)
            with nnx.split_context(_TAG) as context:
                after = context.split((copies, returned))
            placeholders = [_Placeholder(i) for i in range(len(returned))]
            return loss, (_without_inputs(after, inputs), _with_objects(aux, placeholders))

        numbers = positions[0] if is_single else positions
        differentiate = autodiff.value_and_grad(
            pure_fun, numbers, has_aux=True, allow_int=allow_int, sparse=sparse
        )
        with nnx.update_context(_TAG):  # Makes the last merge write into the caller's objects.
            with nnx.split_context(_TAG) as context:
                before = context.split(objects)
            (loss, (after, aux)), gradients = differentiate(*chosen)
            with nnx.merge_context(_TAG, False) as context:
                _, returned = context.merge(*_filled(after, jax.tree.leaves(chosen)))
        return ((loss, _filled(aux, returned)) if has_aux else loss), gradients

    return value_and_grad_fun


def grad(
    fun: Callable[..., Any],
    argnums: Any = 0,
    has_aux: bool = False,
    *,
    allow_int: bool = False,
    sparse: PyTree = "auto",
) -> Callable[..., Any]:
    """Like `flax.nnx.grad`, but a table that is only looked up gets a `RowSparse` gradient.

    The arguments are those of `value_and_grad`.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Embed(1000, 4, rngs=nnx.Rngs(0))
        >>> grads = grad(lambda model, ids: model(ids).sum())(model, jax.numpy.array([7, 3]))
        >>> grads["embedding"].get_value()
        RowSparse(shape=(1000, 4), dtype=float32, entries=2)
    """
    both = value_and_grad(fun, argnums, has_aux, allow_int=allow_int, sparse=sparse)
    return without_value(both, has_aux)


def _is_object(value: object) -> bool:
    """Whether `value` is one of NNX's mutable objects, such as a module or a variable."""
    nnx = FLAX.load()
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _objects_in(tree: PyTree) -> list[Any]:
    return list(filter(_is_object, jax.tree.leaves(tree, _is_object)))


def _with_objects(tree: PyTree, objects: Sequence[Any]) -> PyTree:
    """`tree` with others in place of `_objects_in(tree)`."""
    remaining = iter(objects)
    return jax.tree.map(lambda x: next(remaining) if _is_object(x) else x, tree, is_leaf=_is_object)


def _variables_of(argument: PyTree, wrt: Any) -> PyTree:
    """What to differentiate: `argument` with each module replaced by its variables in `wrt`."""
    nnx = FLAX.load()
    states = [
        x if isinstance(x, nnx.Variable) else nnx.state(x, wrt) for x in _objects_in(argument)
    ]
    return _with_objects(argument, states)


def _holding(argument: PyTree, values: PyTree) -> PyTree:
    """The inverse of `_variables_of`, which writes `values` into the modules of `argument`."""

    def hold(leaf: Any, value: Any) -> Any:
        if not _is_object(leaf):
            return value
        FLAX.load().update(leaf, value)
        return leaf

    return jax.tree.map(hold, argument, values, is_leaf=_is_object)


def _refuse_shared(chosen: Sequence[PyTree]) -> None:
    names: dict[int, str] = {}
    for path, leaf in jax.tree.leaves_with_path(chosen, _is_object):
        name = f"args{jax.tree_util.keystr(path)}"
        if _is_object(leaf) and names.setdefault(id(leaf), name) != name:
            raise ValueError(
                f"{names[id(leaf)]} and {name} are the same variable, so its gradient would have "
                "two places. Put the modules that share it into one, and differentiate that."
            )


@dataclasses.dataclass(frozen=True)
class _Placeholder:
    """Stands in a traced function's result for an item of a list that its caller has."""

    index: int


def _without_inputs(tree: PyTree, inputs: Sequence[Any]) -> PyTree:
    """Keeps unchanged weights out of the result, where `shard_map` would type them as varying."""
    placeholders = {id(leaf): _Placeholder(i) for i, leaf in enumerate(inputs)}
    return jax.tree.map(lambda leaf: placeholders.get(id(leaf), leaf), tree)


def _filled(tree: PyTree, items: Sequence[Any]) -> PyTree:
    return jax.tree.map(lambda x: items[x.index] if isinstance(x, _Placeholder) else x, tree)
