"""Running an optimizer on arrays that are stored in another form, while it sees plain ones.

The function is traced for the plain shapes, and each operation that reads or writes rows is then
left to the form, or to a kernel that takes it. Any other makes its operands plain, which only a
pass over the whole table does.
"""

import abc
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv import kernels
from jaxkv.core import PyTree, Shape, flatten, holds, rowwise
from jaxkv.core.tracing import (
    NO_TAGS,
    Equation,
    Program,
    Tags,
    all_tags,
    control_flow,
    evaluate,
    jaxprs,
    propagate,
)
from jaxkv.kernels.reference import SCATTER_ADD
from jaxkv.sparse import TableView, as_array, per_row

_Forms = Sequence["WritableView | None"]
_READING_MODES = [lax.GatherScatterMode.CLIP, lax.GatherScatterMode.FILL_OR_DROP]


class WritableView(TableView):
    """A view whose rows can also be written, so that an optimizer can run on it.

    It is a pytree, and each write gives a new one. Its `rows` clips ids that are out of range.
    """

    shape: Shape
    dtype: Any

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    @abc.abstractmethod
    def like(self, value: Any) -> Self:
        """A view in this one's form, with the contents of an array or a view of the same shape."""

    @abc.abstractmethod
    def put(self, ids: jax.Array, rows: jax.Array) -> Self:
        """Replaces rows, as `put_rows` does."""

    @abc.abstractmethod
    def add(self, ids: jax.Array, rows: jax.Array) -> Self:
        """Adds to rows, as `add_rows` does."""

    def in_lines(self) -> kernels.Lines | None:
        """The table as kernels take it, if they can. Its array must be this pytree's one leaf."""
        return None

    def mapped(self, equation: Equation, operands: Sequence[Any]) -> list[Any] | None:
        """The results of elementwise work on arrays of this shape, if the form can do that."""
        return None


def _is_writable(node: object) -> bool:
    return isinstance(node, WritableView)


def call_on_stored(function: Callable[[Any], Any], tree: PyTree) -> PyTree:
    """Calls `function(tree)`, in which it sees an array for each `WritableView`.

    A result that is such an array with some rows changed is returned as a view again.
    """
    if not holds(tree, WritableView):
        return function(tree)
    leaves, structure = flatten(tree, _is_writable)
    types = jax.eval_shape(lambda: list(map(as_array, leaves)))
    have_kernels = all(x.in_lines() is not None for x in leaves if _is_writable(x))
    with contextlib.nullcontext() if have_kernels else kernels.without_kernels():
        trace = jax.make_jaxpr(lambda x: function(structure.unflatten(x)), return_shape=True)
        program, like = trace(types)
    program = jaxprs.without_dead_code(program)  # A kernel must know which results are wanted.
    return jax.tree.unflatten(jax.tree.structure(like), _run(program, leaves))


def _run(program: Program, inputs: Sequence[Any]) -> list[Any]:
    def apply(equation: Equation, operands: list[Any]) -> list[Any]:
        results = _in_form(equation, operands) if any(map(_is_writable, operands)) else None
        return jaxprs.bind(equation, list(map(as_array, operands))) if results is None else results

    return evaluate(program, inputs, apply)


def _in_form(equation: Equation, operands: list[Any]) -> list[Any] | None:
    """The results of an equation that has a stored operand, unless that must be made plain."""
    name, params, first = equation.primitive.name, equation.params, operands[0]
    if (body := jaxprs.body_of_call(equation)) is not None:
        return _run(body, operands)
    if kernels.is_operation(equation):
        return kernels.run_on_packed(equation, operands, call_on_stored)
    if name == "while":
        return _run_while(equation, operands)
    if name == "cond" and params.get("branches_platforms") is None:
        forms = _result_forms(equation, operands)
        branches = [functools.partial(_run_to, forms, x, operands[1:]) for x in params["branches"]]
        return lax.switch(first, branches)
    if name in rowwise.ELEMENTWISE:
        return _run_elementwise(equation, operands)
    if name == "dynamic_slice" and _is_writable(first):  # For a single id.
        is_one_row = tuple(params["slice_sizes"]) == (1, *first.shape[1:])
        return [first.rows(jnp.reshape(operands[1], 1))] if is_one_row else None
    if not (_is_writable(first) and _is_by_whole_rows(equation)):
        return None
    ids = as_array(operands[1]).reshape(-1)
    if name == "gather":
        return [_gathered(first, ids, params).reshape(jaxprs.shape_of(equation.outvars[0]))]
    rows = jnp.reshape(as_array(operands[2]), (len(ids), *first.shape[1:]))
    return [first.put(ids, rows) if name == "scatter" else first.add(ids, rows)]


def _gathered(table: WritableView, ids: jax.Array, params: Mapping[str, Any]) -> jax.Array:
    rows = table.rows(ids)
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return rows
    is_row = per_row((ids >= 0) & (ids < table.shape[0]), rows)
    return jnp.where(is_row, rows, jnp.asarray(params["fill_value"], rows.dtype))


def _is_by_whole_rows(equation: Equation) -> bool:
    """Whether an equation is one that `take_rows`, `put_rows` or `add_rows` makes."""
    name, params = equation.primitive.name, equation.params
    if name not in ("gather", "scatter", "scatter-add"):
        return name == SCATTER_ADD
    numbers, (table, ids) = params["dimension_numbers"], map(jaxprs.shape_of, equation.invars[:2])
    rows: Any
    if name == "gather":
        rows, modes = equation.outvars[0], _READING_MODES
        within, *picked = numbers.offset_dims, numbers.collapsed_slice_dims, numbers.start_index_map
    else:
        rows, modes = equation.invars[2], [lax.GatherScatterMode.FILL_OR_DROP]
        within = numbers.update_window_dims
        picked = [numbers.inserted_window_dims, numbers.scatter_dims_to_operand_dims]
    shape = ids[:-1] + table[1:]
    return (
        params["mode"] in modes
        and all(tuple(axes) == (0,) for axes in picked)
        and not numbers.operand_batching_dims
        and jaxprs.shape_of(rows) == shape
        and tuple(within) == tuple(range(len(ids) - 1, len(shape)))
    )


def _run_elementwise(equation: Equation, operands: list[Any]) -> list[Any] | None:
    like = next(filter(_is_writable, operands))
    shapes = {jaxprs.shape_of(atom) for atom in equation.invars}
    if not shapes <= {like.shape, ()} or equation.primitive.name == "sharding_constraint":
        return None
    return like.mapped(equation, operands)


def _run_to(forms: _Forms, program: Program, inputs: Sequence[Any]) -> list[Any]:
    pairs = zip(forms, _run(program, inputs), strict=True)
    return [as_array(value) if form is None else form.like(value) for form, value in pairs]


def _run_while(equation: Equation, operands: list[Any]) -> list[Any]:
    (test, test_constants), (body, body_constants) = jaxprs.while_parts(equation, operands)
    first = operands[len(test_constants) + len(body_constants) :]
    forms = [x if _is_writable(x) else None for x in first]
    return control_flow.while_loop(
        equation,
        lambda carry: _run(test, [*test_constants, *carry])[0],
        lambda carry: _run_to(forms, body, [*body_constants, *carry]),
        first,
    )


def _result_forms(equation: Equation, operands: Sequence[Any]) -> _Forms:
    """For each result of a `cond`, the stored operand whose form it takes, or None.

    That is an operand of the same shape and dtype from which the result is computed.
    """

    def transfer(inner: Equation, given: list[Tags]) -> Tags:
        shapes = set(map(jaxprs.shape_of, inner.outvars))
        return frozenset(x for x in all_tags(inner, given) if operands[x].shape in shapes)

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

    tags = [frozenset([i]) if _is_writable(x) else NO_TAGS for i, x in enumerate(operands)]
    by_branch = [propagate(branch, tags, transfer) for branch in equation.params["branches"]]
    return list(map(form_of, equation.outvars, *by_branch))
