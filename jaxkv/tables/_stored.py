"""Running an optimizer on arrays that are stored in another form, while it sees plain ones.

The function is traced for the plain shapes, and each operation that reads or writes rows is then
left to the form. Any other makes its operands plain, which only a pass over the whole table does.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.core import flatten, holds, rowwise
from jaxkv.core.tracing import NO_TAGS, Equation, Tags, Var, all_tags, jaxprs, propagate
from jaxkv.kernels import without_kernels
from jaxkv.kernels.reference import SCATTER_ADD
from jaxkv.sparse import flat_shape

_CALLS = ("jit", "closed_call", "custom_jvp_call")
_Forms = Sequence["Stored | None"]


class Stored(abc.ABC):
    """A pytree that stands for an array in a program."""

    shape: tuple[int, ...]
    dtype: Any

    @abc.abstractmethod
    def plain(self) -> jax.Array:
        """The whole array."""

    @abc.abstractmethod
    def like(self, value: Any) -> Self:
        """Another array of this shape, plain or stored, in this one's form."""

    @abc.abstractmethod
    def reshaped(self, shape: tuple[int, ...]) -> "Stored | None":
        """The same in another shape, if that costs nothing."""

    @abc.abstractmethod
    def take(self, ids: jax.Array) -> jax.Array:
        """As `take_rows`."""

    @abc.abstractmethod
    def put(self, ids: jax.Array, rows: jax.Array) -> Self:
        """As `put_rows`."""

    @abc.abstractmethod
    def add(self, ids: jax.Array, rows: jax.Array) -> Self:
        """As `add_rows`."""

    @property
    def has_rows(self) -> bool:
        """Whether those three work along its first axis."""
        return True

    def mapped(self, equation: Equation, operands: Sequence[Any]) -> list[Any] | None:
        """The results of elementwise work on arrays of this shape, if the form can do that."""
        return None


def is_stored(node: Any) -> bool:
    return isinstance(node, Stored)


def call_on_stored(function: Callable[[Any], Any], tree: Any) -> Any:
    """`function(tree)`. Results that are a `Stored` of the tree with other contents stay so."""
    if not holds(tree, Stored):
        return function(tree)
    leaves, structure = flatten(tree, is_stored)
    types = jax.eval_shape(lambda: list(map(plain, leaves)))
    with without_kernels():
        trace = jax.make_jaxpr(lambda x: function(structure.unflatten(x)), return_shape=True)
        program, like = trace(types)
    return jax.tree.unflatten(jax.tree.structure(like), _run(program, leaves))


def plain(value: Any) -> Any:
    """An array as it is, or the whole of a `Stored`."""
    return value.plain() if is_stored(value) else value


def _run(program: Any, inputs: Sequence[Any]) -> list[Any]:
    jaxpr, constants = jaxprs.open_program(program)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [values[atom] if isinstance(atom, Var) else atom.val for atom in atoms]

    for equation in jaxpr.eqns:
        operands = read(equation.invars)
        results = _in_form(equation, operands) if any(map(is_stored, operands)) else None
        if results is None:
            results = jaxprs.bind(equation, list(map(plain, operands)))
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _in_form(equation: Equation, operands: list[Any]) -> list[Any] | None:
    """The results of an equation that has a stored operand, unless that must be made plain."""
    name, params, first = equation.primitive.name, equation.params, operands[0]
    if name in _CALLS:
        return _run(jaxprs.called_programs(equation)[0], operands)
    if name == "while":
        return _run_while(equation, operands)
    if name == "cond" and params.get("branches_platforms") is None:
        forms = _result_forms(equation, operands)
        branches = [functools.partial(_run_to, forms, x, operands[1:]) for x in params["branches"]]
        return lax.switch(first, branches)  # type: ignore[no-any-return]
    if name in rowwise.ELEMENTWISE:
        return _run_elementwise(equation, operands)
    if name == "reshape" and params["dimensions"] is None:
        reshaped = first.reshaped(jaxprs.shape_of(equation.outvars[0]))
        return None if reshaped is None else [reshaped]
    if name == "dynamic_slice" and is_stored(first) and first.has_rows:  # For a single id.
        is_one_row = tuple(params["slice_sizes"]) == (1, *first.shape[1:])
        return [first.take(jnp.reshape(operands[1], 1))] if is_one_row else None
    if not (is_stored(first) and first.has_rows and _is_by_whole_rows(equation)):
        return None
    ids = plain(operands[1]).reshape(-1)
    if name == "gather":
        return [first.take(ids).reshape(jaxprs.shape_of(equation.outvars[0]))]
    rows = jnp.reshape(plain(operands[2]), (len(ids), *first.shape[1:]))
    return [first.put(ids, rows) if name == "scatter" else first.add(ids, rows)]


def _is_by_whole_rows(equation: Equation) -> bool:
    """Whether an equation is one that `take_rows`, `put_rows` or `add_rows` makes."""
    name, params = equation.primitive.name, equation.params
    if name not in ("gather", "scatter", "scatter-add"):
        return name == SCATTER_ADD
    numbers, (table, ids) = params["dimension_numbers"], map(jaxprs.shape_of, equation.invars[:2])
    rows: Any
    if name == "gather":
        rows, mode = equation.outvars[0], lax.GatherScatterMode.CLIP
        within, *picked = numbers.offset_dims, numbers.collapsed_slice_dims, numbers.start_index_map
    else:
        rows, mode = equation.invars[2], lax.GatherScatterMode.FILL_OR_DROP
        within = numbers.update_window_dims
        picked = [numbers.inserted_window_dims, numbers.scatter_dims_to_operand_dims]
    shape = ids[:-1] + table[1:]
    return (
        params["mode"] == mode
        and all(tuple(axes) == (0,) for axes in picked)
        and not numbers.operand_batching_dims
        and jaxprs.shape_of(rows) == shape
        and tuple(within) == tuple(range(len(ids) - 1, len(shape)))
    )


def _run_elementwise(equation: Equation, operands: list[Any]) -> list[Any] | None:
    like = next(filter(is_stored, operands))
    shapes = {jaxprs.shape_of(atom) for atom in equation.invars}
    if not shapes <= {like.shape, ()} or equation.primitive.name == "sharding_constraint":
        return None
    return like.mapped(equation, operands)  # type: ignore[no-any-return]


def _run_to(forms: _Forms, program: Any, inputs: Sequence[Any]) -> list[Any]:
    pairs = zip(forms, _run(program, inputs), strict=True)
    return [plain(value) if form is None else form.like(value) for form, value in pairs]


def _run_while(equation: Equation, operands: list[Any]) -> list[Any]:
    params = equation.params
    start, stop = params["cond_nconsts"], jaxprs.carried_operands(equation).start
    forms = [x if is_stored(x) else None for x in operands[stop:]]
    return lax.while_loop(
        lambda carry: _run(params["cond_jaxpr"], [*operands[:start], *carry])[0],
        lambda carry: _run_to(forms, params["body_jaxpr"], [*operands[start:stop], *carry]),
        operands[stop:],
    )


def _result_forms(equation: Equation, operands: Sequence[Any]) -> _Forms:
    """A result of a `cond` has the form of a stored operand that leads to it, in its shape."""

    def transfer(inner: Equation, given: list[Tags]) -> Tags:
        shapes = set(map(jaxprs.shape_of, inner.outvars))
        own = ((index, operands[index].shape) for index in all_tags(inner, given))
        return frozenset(
            i for i, x in own if x in shapes or (len(x) > 2 and flat_shape(x) in shapes)
        )

    def form_of(result: Any, *reached: Tags) -> Any:
        forms = (operands[index] for index in sorted(NO_TAGS.union(*reached)))
        return next(
            (
                form
                for form in forms
                if (form.shape, form.dtype) == (result.aval.shape, result.aval.dtype)
            ),
            None,
        )

    tags = [frozenset([i]) if is_stored(x) else NO_TAGS for i, x in enumerate(operands)]
    by_branch = [propagate(branch, tags, transfer) for branch in equation.params["branches"]]
    return list(map(form_of, equation.outvars, *by_branch))
