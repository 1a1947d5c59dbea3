"""The operation that steps the rows that gradients list: merge, read, call a rule, write back.

A kernel does all four in one pass. It can add the update to the weights in that pass too, though
the program asks for that only later, in `weights + update`. So that sum is one more result. The
kernel makes it only once JAX's removal of dead code has shown that the program uses it, since an
unused sum would overwrite a table that is still needed, and XLA would copy the table first.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

from jaxkv.core import PyTree, Shaped, flatten, sum_dtype, widen
from jaxkv.core.tracing import ClosedProgram, jaxprs
from jaxkv.kernels.core import Add, Backend, Declined, Merged, Put, Visit, is_stored, xla_only
from jaxkv.kernels.reference import as_table, per_row

from ._eligibility import may_apply
from ._lookups import take_rows
from ._merging import Entries, merge_and_sum
from ._primitive import Operation
from ._rows import add_entries, replace_rows

_NAME = "stepping rows"
_Use: TypeAlias = Merged | Put | Add
_Item = TypeVar("_Item")


class KernelStep(NamedTuple):
    """One table's step.

    Attributes:
        grad: Its gradient. For stacked tables, it is that of them all as one table.
        weight: The table, or None if the optimizer was given no parameters.
        state: A pytree of arrays with the same rows.
        function: Takes the merged ids, their sums in float32 or wider, and those rows of `weight`
            and of `state`. Returns the rows' update and their new state. An array of the state
            that it returns as it got it is only read. The function may also use arrays that have
            an item for each of its rows, and `take_rows` of small ones.
    """

    grad: Entries
    weight: jax.Array | None
    state: PyTree
    function: Callable[[jax.Array, jax.Array, Any, PyTree], tuple[jax.Array, PyTree]]


class StepResult(NamedTuple):
    """The result of a step.

    Attributes:
        ids: The merged ids.
        update: Their rows' update.
        state: The new state.
        added: The weight plus the update, or None if no kernel can make that.
    """

    ids: jax.Array
    update: jax.Array
    state: PyTree
    added: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Traced:
    """A `KernelStep` whose function has been traced to a program.

    The program takes `constants`, the merged ids, their sums and the rows of the weight and the
    state. It returns the ids, the update and the new rows of each array of the state that
    `is_written`. `is_addable` says whether a kernel can add the update to the weight.
    """

    grad: Entries
    weight: Any
    state: list[jax.Array]
    constants: list[jax.Array]
    program: ClosedProgram = dataclasses.field(metadata={"static": True})
    is_written: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    is_addable: bool = dataclasses.field(metadata={"static": True})

    def written(self, state: Sequence[_Item]) -> list[_Item]:
        """Those of some items, one for each array of the state, whose array is written."""
        return list(itertools.compress(state, self.is_written))

    def filled(self, state: Sequence[_Item], written: Iterable[_Item]) -> list[_Item]:
        """Those items, with others in place of the ones that `written` picks."""
        new = iter(written)
        return [next(new) if flag else x for x, flag in zip(state, self.is_written, strict=True)]


def step(steps: Sequence[KernelStep]) -> list[StepResult]:
    """Takes the steps in one equation, which a kernel may run in one pass."""
    if not steps or not may_apply([own[:3] for own in steps], _NAME):
        return step_unfused(steps)
    traced = list(map(_trace, steps))
    if any(own.program.effects for own in traced):  # A kernel cannot print or call back.
        return step_unfused(steps)
    stepped = []
    for given, own, result in zip(steps, traced, _step(traced), strict=True):
        state = jax.tree.structure(given.state).unflatten(own.filled(own.state, result.state))
        stepped.append(result._replace(state=state))
    return stepped


def step_unfused(steps: Sequence[KernelStep]) -> list[StepResult]:
    """Takes the steps by separate reads and writes, calling their functions in this trace."""

    def stepped(own: KernelStep, ids: jax.Array, sums: jax.Array) -> StepResult:
        def written(table: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
            if new is old:
                return table
            flat = as_table(table, own.grad.num_rows)
            return replace_rows(flat, ids, old, new).reshape(table.shape)

        weight, old = _rows_of((own.weight, own.state), ids, own.grad.num_rows)
        update, new = own.function(ids, sums, weight, old)
        return StepResult(ids, update, jax.tree.map(written, own.state, old, new))

    merged = _ids_and_sums([own.grad for own in steps])
    return [stepped(own, *rows) for own, rows in zip(steps, merged, strict=True)]


def _ids_and_sums(lists: Sequence[Entries]) -> list[tuple[jax.Array, jax.Array]]:
    """The rows that each step visits. Padding has the number of rows for its id, and zeros."""

    def as_listed(own: Entries) -> tuple[jax.Array, jax.Array]:
        is_listed, values = (own.ids >= 0) & (own.ids < own.num_rows), widen(own.values)
        sums = jnp.where(per_row(is_listed, values), values, jnp.zeros((), values.dtype))
        return jnp.where(is_listed, own.ids, own.num_rows), sums

    merged = ((x.ids, sums) for x, sums in merge_and_sum([x for x in lists if not x.is_distinct]))
    return [as_listed(own) if own.is_distinct else next(merged) for own in lists]


def _rows_of(tables: PyTree, ids: jax.Array, num_rows: int) -> PyTree:
    return jax.tree.map(lambda x: take_rows(as_table(x, num_rows), ids, vectorized=True), tables)


def _trace(own: KernelStep) -> _Traced:
    state, structure = flatten(own.state)
    is_written: list[bool] = []

    def flat(
        ids: jax.Array, sums: jax.Array, weight: jax.Array | None, state: list[jax.Array]
    ) -> list[jax.Array]:
        update, new = own.function(ids, sums, weight, structure.unflatten(state))
        new = structure.flatten_up_to(new)
        is_written[:] = [x is not old for x, old in zip(new, state, strict=True)]
        return [ids, update, *itertools.compress(new, is_written)]

    with xla_only():
        blocks = block_types(own.grad, (own.weight, state))
        program, constants = jaxprs.program_without_constants(flat, *blocks)
    is_addable = own.weight is not None and is_stored(own.weight.dtype)
    return _Traced(own.grad, own.weight, state, constants, program, tuple(is_written), is_addable)


def block_types(grad: Entries, tables: PyTree) -> PyTree:
    """The types of a step function's arguments. On a mesh, they are traced to get shardings."""

    def read(grad: Entries, tables: PyTree) -> PyTree:
        [(ids, sums)] = _ids_and_sums([grad])
        return ids, sums, *_rows_of(tables, ids, grad.num_rows)

    def block(x: Shaped, row_axes: int = 1) -> jax.ShapeDtypeStruct:
        size = len(grad.ids) if grad.is_distinct else min(len(grad.ids), grad.num_rows)
        return jax.ShapeDtypeStruct((size, *x.shape[row_axes:]), x.dtype)

    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves([grad, tables]))
    if any(mesh.manual_axes or mesh.explicit_axes for mesh in meshes):
        return jax.eval_shape(read, grad, tables)
    sums = jax.ShapeDtypeStruct(grad.values.shape, sum_dtype(grad.values.dtype))
    rows = jax.tree.map(lambda x: block(x, 1 if len(x) == grad.num_rows else 2), tables)
    return block(grad.ids), block(sums), *rows


def _weight_if_read(own: _Traced) -> jax.Array | None:
    jaxpr, _ = jaxprs.open_program(own.program)
    rows = jaxpr.invars[-1 - len(own.state)]
    atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    return own.weight if any(atom is rows for atom in atoms) else None


def _types(own: _Traced) -> StepResult:
    ids, update = own.program.out_avals[:2]
    like = StepResult(ids, update, own.written(own.state), own.weight if own.is_addable else None)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)


def _reference(traced: Sequence[_Traced]) -> list[StepResult]:
    def untraced(own: _Traced) -> KernelStep:
        def function(*blocks: PyTree) -> tuple[jax.Array, list[jax.Array]]:
            _, update, *new = jaxprs.call(own.program, *own.constants, *jax.tree.leaves(blocks))
            return update, own.filled(blocks[-1], new)

        return KernelStep(own.grad, own.weight, own.state, function)

    pairs = zip(traced, step_unfused(list(map(untraced, traced))), strict=True)
    results = [result._replace(state=own.written(result.state)) for own, result in pairs]
    return _with_sums(traced, results, [own.is_addable for own in traced])


def _with_sums(
    traced: Sequence[_Traced], results: Sequence[Any], flags: Sequence[bool]
) -> list[Any]:
    """Computes `added`, the weight plus the update, for the flagged results, in one call."""
    chosen = [(own, x) for own, x, flag in zip(traced, results, flags, strict=True) if flag]
    updates = [Entries(own.grad.num_rows, x.ids, x.update, is_distinct=True) for own, x in chosen]
    sums = iter(add_entries([(own.weight, x) for (own, _), x in zip(chosen, updates, strict=True)]))
    return [x._replace(added=next(sums)) if f else x for x, f in zip(results, flags, strict=True)]


def _natively(
    backend: Backend, traced: Sequence[_Traced], wanted: Sequence[StepResult]
) -> list[StepResult | Declined]:
    def result(
        own: _Traced, uses: list[Any], made: list[jax.Array] | Declined
    ) -> StepResult | Declined:
        if isinstance(made, Declined):
            return made
        rest = iter(made)
        ids, update, *state, added = (use and next(rest) for use in uses)
        return StepResult(ids, update, state, added)

    uses = list(map(_uses, traced, wanted))
    adds_later = [backend.reads_late and bool(update and added) for _, update, *_, added in uses]
    uses = [[Merged(0), *x[1:-1], None] if f else x for x, f in zip(uses, adds_later, strict=True)]
    visits = list(map(_visit, traced, uses))
    made = iter(backend.visit([visit for visit in visits if visit.uses]))
    results = list(map(result, traced, uses, (next(made) if x.uses else [] for x in visits)))
    flags = [f and not isinstance(x, Declined) for x, f in zip(results, adds_later, strict=True)]
    return _with_sums(traced, results, flags)


def _natively_unpruned(
    backend: Backend, traced: Sequence[_Traced], wanted: Sequence[StepResult]
) -> list[StepResult | Declined]:
    """Computes each `added` in a separate call, which XLA drops if the program does not use it."""
    results = _natively(backend, traced, [own._replace(added=None) for own in wanted])
    return [
        _with_sums([own], [result], [own.is_addable and not isinstance(result, Declined)])[0]
        for own, result in zip(traced, results, strict=True)
    ]


def _uses(own: _Traced, wanted: StepResult) -> list[Any]:
    """What a visit does for the ids, the update, each state and `added`. None means unwanted."""
    first_slot = int(own.weight is not None)
    uses: list[Any] = [Merged(0), Merged(1)]
    slots = own.written(range(first_slot, first_slot + len(own.state)))
    uses += [Put(output, table) for output, table in enumerate(slots, 2)] + [Add(1, 0)]
    flags = [wanted.ids, wanted.update, *wanted.state, wanted.added]
    return [use if flag else None for use, flag in zip(uses, flags, strict=True)]


def _visit(own: _Traced, uses: Sequence[_Use | None]) -> Visit:
    grad, tables = own.grad, jax.tree.leaves([own.weight, own.state])
    used = [use for use in uses if use is not None]
    given = grad.num_rows, grad.ids, grad.shortest, tables, used
    return Visit(*given, own.program, own.constants, grad.is_distinct)


_step: Operation[_Traced, StepResult] = Operation(
    lambda _: _NAME,
    _types,
    _reference,
    _natively,
    table=_weight_if_read,
    unpruned=_natively_unpruned,
)
