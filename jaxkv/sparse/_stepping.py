"""Stepping the rows that gradients list: merge, read, call a function of the rows, write back.

A kernel does all four in one pass. It can add the update to the weights in that pass too, though
the program asks for that only later, in `weights + update`. So that sum is one more result, which
the update carries along and which is made only if the program turns out to use it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxkv import kernels
from jaxkv.common import flatten, sum_dtype
from jaxkv.tracing import jaxprs

from ._ids import pad_out_of_range
from ._merge import merge
from ._row_sparse import RowSparse, entries, listed, with_shortcuts
from ._rows import as_table, replace_rows, take_rows
from ._shortcuts import Offer, Shortcuts, Sum
from ._stacks import flat_shape, in_shape

_NAME = "stepping rows"


class RowStep(NamedTuple):
    """One table's step.

    Attributes:
        grad: Its gradient. For stacked tables, it is that of them all as one table.
        weight: The table, or None if it is not at hand.
        state: A pytree of arrays with the same rows.
        function: Takes the merged ids, their sums in float32 or wider, and those rows of `weight`
            and of `state`. Returns the rows' update and their new state.
    """

    grad: RowSparse
    weight: Any
    state: Any
    function: Callable[[jax.Array, jax.Array, Any, Any], tuple[jax.Array, Any]]


class _Operands(NamedTuple):
    ids: jax.Array
    values: jax.Array
    bags: kernels.Bags
    weight: Any
    state: list[jax.Array]
    constants: list[Any]


class _Traced(NamedTuple):
    """A step's function, of its constants and flat rows, with the merged ids as a first result."""

    program: Any
    shape: tuple[int, ...]
    addition: Offer | None


def step_rows(steps: Sequence[RowStep]) -> list[tuple[RowSparse, Any]]:
    """Each step's update and new state."""
    if not steps or not kernels.may_apply(_NAME, [step[:3] for step in steps]):
        return [step_unfused(step) for step in steps]
    traced, operands = zip(*map(_trace, steps), strict=True)
    if any(own.program.effects for own in traced):  # A kernel cannot print, for one.
        return [step_unfused(step) for step in steps]
    types = [_result_types(*pair) for pair in zip(traced, operands, strict=True)]
    counts = list(map(len, types))
    results = kernels.run_with_options(
        _NAME,
        lambda *given: _joined(map(_reference, traced, given)),
        lambda wanted, *given: _joined(_fused(traced, given, _split(wanted, counts))),
        operands,
        _joined(types),
        read_tables=[
            x.weight for own, x in zip(traced, operands, strict=True) if _reads_weight(own, x)
        ],
    )
    stepped = []
    for step, own, (ids, values, *rest) in zip(steps, traced, _split(results, counts), strict=True):
        added = own.addition and Sum.of(step.weight, rest.pop(), own.addition)
        update = with_shortcuts(RowSparse(ids, values, own.shape), Shortcuts(ids, added=added))
        stepped.append((update, jax.tree.unflatten(jax.tree.structure(step.state), rest)))
    return stepped


def step_unfused(step: RowStep) -> tuple[RowSparse, Any]:
    """The same for one step, whose function is called on the rows where they stand in the trace."""
    ids, values, state = _stepped(*entries(step.grad), step.grad.shape[0], *step[1:])
    return RowSparse(ids, values, step.grad.shape), state


def _read(ids: jax.Array, values: jax.Array, num_rows: int, tables: Any) -> tuple[Any, ...]:
    plan = merge(ids, num_rows)
    rows = jax.tree.map(lambda x: take_rows(as_table(x, num_rows), plan.ids, True), tables)
    return plan.ids, plan.sum(values), *rows


def _stepped(
    ids: jax.Array, values: jax.Array, num_rows: int, weight: Any, state: Any, function: Any
) -> tuple[jax.Array, jax.Array, Any]:
    ids, sums, weight_rows, old = _read(ids, values, num_rows, (weight, state))
    update, new = function(ids, sums, weight_rows, old)

    def written(table: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
        return replace_rows(as_table(table, num_rows), ids, old, new).reshape(table.shape)

    return ids, update, jax.tree.map(written, state, old, new)


def _trace(step: RowStep) -> tuple[_Traced, _Operands]:
    (ids, bags), (_, values) = listed(step.grad), entries(step.grad)
    (state, structure), shape = flatten(step.state), step.grad.shape

    def flat(ids: jax.Array, sums: jax.Array, weight: Any, state: list[Any]) -> list[Any]:
        update, new = step.function(ids, sums, weight, structure.unflatten(state))
        return [ids, update, *jax.tree.leaves(new)]

    with kernels.xla_only():
        blocks = _block_types(ids, values, shape[0], (step.weight, state))
        program, constants = jaxprs.program_without_constants(flat, *blocks)
    is_addable = step.weight is not None and kernels.is_stored(step.weight.dtype)
    traced = _Traced(program, shape, Offer() if is_addable else None)
    return traced, _Operands(ids, values, bags, step.weight, state, constants)


def _block_types(ids: jax.Array, values: jax.Array, num_rows: int, tables: Any) -> Any:
    """The types of what `_read` gives. Tracing it is slow, but a mesh's types say more."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves([ids, values, tables]))
    if any(mesh.manual_axes or mesh.explicit_axes for mesh in meshes):
        return jax.eval_shape(lambda *x: _read(x[0], x[1], num_rows, x[2]), ids, values, tables)
    size = min(len(ids), num_rows)
    sums = jax.ShapeDtypeStruct(values.shape, sum_dtype(values.dtype))
    block = lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype)  # noqa: E731
    tables = jax.tree.map(lambda x: x if len(x) == num_rows else _flat_type(x), tables)
    return jax.tree.map(block, (ids, sums, *tables))


def _flat_type(stack: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(flat_shape(stack.shape), stack.dtype)


def _reads_weight(traced: _Traced, given: _Operands) -> bool:
    jaxpr, _ = jaxprs.open_program(traced.program)
    rows = jaxpr.invars[-1 - len(given.state)]
    atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    return given.weight is not None and any(atom is rows for atom in atoms)


def _result_types(traced: _Traced, given: _Operands) -> list[jax.ShapeDtypeStruct]:
    like = [*traced.program.out_avals[:2], *given.state, *[given.weight] * bool(traced.addition)]
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like]


def _reference(traced: _Traced, given: _Operands) -> list[jax.Array]:
    def function(*blocks: Any) -> tuple[jax.Array, list[jax.Array]]:
        _, update, *new = jaxprs.call(traced.program, *given.constants, *jax.tree.leaves(blocks))
        return update, new

    num_rows = traced.shape[0]
    ids = pad_out_of_range(given.ids, num_rows)
    ids, update, state = _stepped(ids, given.values, num_rows, given.weight, given.state, function)
    rows = RowSparse(ids, update, traced.shape)
    added = [given.weight + in_shape(rows, given.weight.shape)] if traced.addition else []
    return [ids, update, *state, *added]


def _fused(
    traced: Sequence[_Traced], operands: Sequence[_Operands], wanted: Sequence[Sequence[bool]]
) -> list[list[Any]]:
    visits = list(map(_visit, traced, operands, wanted))
    results = kernels.visit_those_that_can(_NAME, visits)
    for own, given, result in zip(traced, operands, results, strict=True):
        if result is not None and own.addition and result[-1] is None:
            result[-1] = given.weight  # Nothing reads it, but not every dead result is pruned.
    references = (functools.partial(_reference, *x) for x in zip(traced, operands, strict=True))
    return [result or reference() for result, reference in zip(results, references, strict=True)]


def _visit(traced: _Traced, given: _Operands, wanted: Sequence[bool]) -> kernels.Visit:
    tables = jax.tree.leaves([given.weight, given.state])
    first_slot = len(tables) - len(given.state)
    uses: list[Any] = [kernels.Merged(0), kernels.Merged(1)]
    uses += [kernels.Put(2 + i, first_slot + i) for i in range(len(given.state))]
    if traced.addition:
        uses.append(kernels.Add(1, 0) if traced.addition.is_taken else None)
    uses = [use if is_wanted else None for use, is_wanted in zip(uses, wanted, strict=True)]
    program = traced.program, given.constants
    return kernels.Visit(traced.shape[0], given.ids, given.bags, tables, uses, *program)


def _joined(lists: Any) -> list[Any]:
    return [item for own in lists for item in own]


def _split(flat: Sequence[Any], counts: Sequence[int]) -> list[list[Any]]:
    rest = iter(flat)
    return [[next(rest) for _ in range(count)] for count in counts]
