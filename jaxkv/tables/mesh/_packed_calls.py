"""Running an optimizer on packed arrays, while it sees plain ones.

The function is traced for the plain shapes, and each operation that reads or writes rows is then
done on lines. Any other unpacks its operands, which only a pass over the whole table does.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv import rowwise
from jaxkv.common import flatten, holds
from jaxkv.kernels import xla_only
from jaxkv.sparse import flat_shape
from jaxkv.tracing import NO_TAGS, Equation, Tags, Var, all_tags, jaxprs, propagate

from ._packing import Packed, Packing

_CALLS = ("jit", "closed_call", "custom_jvp_call")
_Forms = Sequence[Packing | None]


def is_packed(node: Any) -> bool:
    return isinstance(node, Packed)


def call_on_packed(function: Callable[[Any], Any], tree: Any) -> Any:
    """`function(tree)`. Results that are a `Packed` of the tree with other contents stay packed."""
    if not holds(tree, Packed):
        return function(tree)
    leaves, structure = flatten(tree, is_packed)
    types = jax.eval_shape(lambda: list(map(_plain, leaves)))
    with xla_only():
        trace = jax.make_jaxpr(lambda x: function(structure.unflatten(x)), return_shape=True)
        program, like = trace(types)
    return jax.tree.unflatten(jax.tree.structure(like), _run(program, leaves))


def in_form(packing: Packing | None, value: Any) -> Any:
    """An array or a `Packed`, with this packing or with none."""
    if packing is None:
        return _plain(value)
    if is_packed(value) and value.packing == packing:
        return value
    return Packed(packing.pack(jnp.asarray(_plain(value))), packing)


def _plain(value: Any) -> Any:
    return value.unpacked() if is_packed(value) else value


def _run(program: Any, inputs: Sequence[Any]) -> list[Any]:
    jaxpr, constants = jaxprs.open_program(program)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [values[atom] if isinstance(atom, Var) else atom.val for atom in atoms]

    for equation in jaxpr.eqns:
        operands = read(equation.invars)
        results = _on_lines(equation, operands) if any(map(is_packed, operands)) else None
        if results is None:
            results = jaxprs.bind(equation, list(map(_plain, operands)))
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _on_lines(equation: Equation, operands: list[Any]) -> list[Any] | None:
    """The results of an equation that has a packed operand, unless that must be unpacked."""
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
    if not (is_packed(first) and not first.packing.is_stack and _is_by_whole_rows(equation)):
        return None
    ids = _plain(operands[1]).reshape(-1)
    if name == "gather":
        return [first.take(ids).reshape(jaxprs.shape_of(equation.outvars[0]))]
    rows = jnp.reshape(_plain(operands[2]), (len(ids), *first.shape[1:]))
    return [first.put(ids, rows) if name == "scatter" else first.add(ids, rows)]


def _is_by_whole_rows(equation: Equation) -> bool:
    """Whether an equation is one that `take_rows`, `put_rows` or `add_rows` makes."""
    name, params = equation.primitive.name, equation.params
    if name not in ("gather", "scatter", "scatter-add"):
        return False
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
    like = next(filter(is_packed, operands))
    shapes = {jaxprs.shape_of(atom) for atom in equation.invars}
    if not shapes <= {like.shape, ()} or equation.primitive.name == "sharding_constraint":
        return None
    lines = [in_form(like.packing, x).lines if is_packed(x) or jnp.ndim(x) else x for x in operands]
    return [like.holding(result) for result in jaxprs.bind(equation, lines)]


def _run_to(forms: _Forms, program: Any, inputs: Sequence[Any]) -> list[Any]:
    return [in_form(*pair) for pair in zip(forms, _run(program, inputs), strict=True)]


def _run_while(equation: Equation, operands: list[Any]) -> list[Any]:
    params = equation.params
    start, stop = params["cond_nconsts"], jaxprs.carried_operands(equation).start
    forms = [x.packing if is_packed(x) else None for x in operands[stop:]]
    return lax.while_loop(
        lambda carry: _run(params["cond_jaxpr"], [*operands[:start], *carry])[0],
        lambda carry: _run_to(forms, params["body_jaxpr"], [*operands[start:stop], *carry]),
        operands[stop:],
    )


def _result_forms(equation: Equation, operands: Sequence[Any]) -> _Forms:
    """A result of a `cond` is packed if a packed operand leads to it, in its shape."""

    def kept(tags: Tags, results: Sequence[Any]) -> Tags:
        return frozenset(tag for tag in tags if tag[0] in map(jaxprs.shape_of, results))

    def transfer(inner: Equation, operands: list[Tags]) -> Tags:
        tags, shapes = all_tags(inner, operands), list(map(jaxprs.shape_of, inner.outvars))
        flat = {tag for tag in tags if tag[1].is_stack and flat_shape(tag[0]) in shapes}
        return kept(tags, inner.outvars) | flat

    tags = [frozenset([(x.shape, x.packing)]) if is_packed(x) else NO_TAGS for x in operands]
    by_branch = [propagate(branch, tags, transfer) for branch in equation.params["branches"]]
    reached = zip(equation.outvars, *by_branch, strict=True)
    found = (sorted(kept(NO_TAGS.union(*own), [result]), key=repr) for result, *own in reached)
    return [own[0][1] if own else None for own in found]
