"""The operation that steps the rows that gradients list: merge, read, call a rule, write back.

A kernel does all four in one pass. It can add the update to the weights in that pass too, though
the program asks for that only later, in `weights + update`. So that sum is one more result. The
kernel makes it only once JAX's removal of dead code has shown that the program uses it, since an
unused sum would overwrite a table that is still needed, and XLA would copy the table first.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import jax

from jaxkv.core import PyTree, flatten
from jaxkv.core.tracing import ClosedProgram, jaxprs
from jaxkv.kernels.core import Add, Backend, Declined, Merged, Put, Visit, is_stored, xla_only

from ._blocks import (
    KernelStep,
    RowBlock,
    StepResult,
    block_types,
    read_blocks,
    step_unfused,
    write_block,
)
from ._eligibility import may_apply
from ._merging import Entries
from ._primitive import Operation
from ._rows import add_entries

STEPPING = "stepping rows"
_Use: TypeAlias = Merged | Put | Add
_Item = TypeVar("_Item")


JointFunction: TypeAlias = Callable[[list[RowBlock]], tuple[list[tuple[jax.Array, PyTree]], PyTree]]
"""Takes the blocks of many tables. Returns each one's update and new state, and other results."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Traced:
    """A `KernelStep` whose function has been traced to a program.

    The program takes `constants`, the merged ids, their sums and the rows of the weight and the
    state. It returns the ids, the `updates` and the new rows of each array of the state that
    `is_written`. `is_addable` says whether a kernel can add the update to the weight.
    """

    grad: Entries
    weight: Any
    state: list[jax.Array]
    constants: list[jax.Array]
    program: ClosedProgram = dataclasses.field(metadata={"static": True})
    updates: Any = dataclasses.field(metadata={"static": True})
    is_written: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    is_addable: bool = dataclasses.field(metadata={"static": True})
    name: str = dataclasses.field(metadata={"static": True})

    def written(self, state: Sequence[_Item]) -> list[_Item]:
        """Those of some items, one for each array of the state, whose array is written."""
        return list(itertools.compress(state, self.is_written))

    def filled(self, state: Sequence[_Item], written: Iterable[_Item]) -> list[_Item]:
        """Those items, with others in place of the ones that `written` picks."""
        new = iter(written)
        return [next(new) if flag else x for x, flag in zip(state, self.is_written, strict=True)]


def step(steps: Sequence[KernelStep], name: str = STEPPING) -> list[StepResult]:
    """Takes the steps in one equation, which a kernel may run in one pass.

    `name` is what `explain_kernels` calls the work.
    """
    if not steps or not may_apply(name):
        return step_unfused(steps)
    traced = [_trace(own, name) for own in steps]
    if any(own.program.effects for own in traced):  # A kernel cannot print or call back.
        return step_unfused(steps)
    stepped = []
    for given, own, result in zip(steps, traced, _step(traced), strict=True):
        state = flatten(given.state)[1].unflatten(own.filled(own.state, result.state))
        stepped.append(result._replace(update=own.updates.unflatten(result.update), state=state))
    return stepped


def step_jointly(
    steps: Sequence[KernelStep], function: JointFunction
) -> tuple[list[StepResult], PyTree]:
    """Takes steps that share one function. Returns their results, and the function's others.

    They go through `step` if the function's program falls apart into one for each table.
    """
    may_fuse = steps and may_apply(STEPPING)
    if may_fuse and (parts := _taken_apart(function, steps)):
        *each, others = parts
        return step([x._replace(function=f) for x, f in zip(steps, each, strict=True)]), others()
    blocks = read_blocks(steps)
    stepped, others = function(blocks)
    triples = zip(steps, blocks, stepped, strict=True)
    return [write_block(own, block, *new) for own, block, new in triples], others


def _taken_apart(function: JointFunction, steps: Sequence[KernelStep]) -> list[Any] | None:
    """A function of its own block for each table, and one of nothing for the other results."""
    with xla_only():
        blocks = list(map(block_types, steps))
        program, (stepped, others) = jax.make_jaxpr(function, return_shape=True)(blocks)
    if program.effects:  # Each part would have them all.
        return None

    def call(part: ClosedProgram, inputs: list[int], like: PyTree, *block: PyTree) -> PyTree:
        leaves = jax.tree.leaves(block)
        return flatten(like)[1].unflatten(jaxprs.call(part, *(leaves[i] for i in inputs)))

    parts, results = [], [*stepped, others]
    for given, made, like in zip(_ranges([*blocks, ()]), _ranges(results), results, strict=True):
        part, inputs = jaxprs.pruned(program, made)
        if any(index not in given for index in inputs):
            return None
        parts.append(functools.partial(call, part, [i - given.start for i in inputs], like))
    return parts


def _ranges(trees: Sequence[PyTree]) -> list[range]:
    """Where the leaves of each tree are among those of all."""
    ends = itertools.accumulate((len(jax.tree.leaves(tree)) for tree in trees), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def _trace(own: KernelStep, name: str) -> _Traced:
    state, structure = flatten(own.state)
    found: list[Any] = []

    def flat(
        ids: jax.Array, sums: PyTree, weight: jax.Array | None, state: list[jax.Array]
    ) -> list[jax.Array]:
        update, new = own.function(ids, sums, weight, structure.unflatten(state))
        new = structure.flatten_up_to(new)
        is_written = tuple(x is not old for x, old in zip(new, state, strict=True))
        found[:] = jax.tree.structure(update), is_written
        return [ids, *jax.tree.leaves(update), *itertools.compress(new, is_written)]

    with xla_only():
        blocks = block_types(own._replace(state=state))
        program, constants = jaxprs.program_without_constants(flat, *blocks)
    is_addable = own.weight is not None and is_stored(own.weight.dtype)
    return _Traced(
        own.grad, own.weight, state, constants, program, found[0], found[1], is_addable, name
    )


def _weight_if_read(own: _Traced) -> jax.Array | None:
    jaxpr, _ = jaxprs.open_program(own.program)
    rows = jaxpr.invars[-1 - len(own.state)]
    atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    return own.weight if any(atom is rows for atom in atoms) else None


def _types(own: _Traced) -> StepResult:
    ids, *update = own.program.out_avals[: 1 + own.updates.num_leaves]
    like = StepResult(ids, update, own.written(own.state), own.weight if own.is_addable else None)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)


def _reference(traced: Sequence[_Traced]) -> list[StepResult]:
    def untraced(own: _Traced) -> KernelStep:
        def function(*blocks: PyTree) -> tuple[list[jax.Array], list[jax.Array]]:
            _, *made = jaxprs.call(own.program, *own.constants, *jax.tree.leaves(blocks))
            count = own.updates.num_leaves
            return made[:count], own.filled(blocks[-1], made[count:])

        return KernelStep(own.grad, own.weight, own.state, function)

    pairs = zip(traced, step_unfused(list(map(untraced, traced))), strict=True)
    results = [result._replace(state=own.written(result.state)) for own, result in pairs]
    return _with_sums(traced, results, [own.is_addable for own in traced])


def _with_sums(
    traced: Sequence[_Traced], results: Sequence[Any], flags: Sequence[bool]
) -> list[Any]:
    """Computes `added`, the weight plus the update, for the flagged results, in one call."""
    chosen = [(own, x) for own, x, flag in zip(traced, results, flags, strict=True) if flag]
    updates = [
        Entries(own.grad.num_rows, x.ids, x.update[0], is_distinct=True) for own, x in chosen
    ]
    sums = iter(add_entries([(own.weight, x) for (own, _), x in zip(chosen, updates, strict=True)]))
    return [x._replace(added=next(sums)) if f else x for x, f in zip(results, flags, strict=True)]


def _natively(
    backend: Backend, traced: Sequence[_Traced], wanted: Sequence[PyTree]
) -> list[StepResult | Declined]:
    def result(uses: StepResult, made: list[jax.Array] | Declined) -> StepResult | Declined:
        return made if isinstance(made, Declined) else flatten(uses, _is_use)[1].unflatten(made)

    adds_later = [backend.reads_late and bool(x.added and x.update[0]) for x in wanted]
    wanted = [
        x._replace(ids=True, added=False) if f else x
        for x, f in zip(wanted, adds_later, strict=True)
    ]
    uses = list(map(_uses, traced, wanted))
    visits = list(map(_visit, traced, uses))
    made = iter(backend.visit([visit for visit in visits if visit.uses]))
    results = list(map(result, uses, (next(made) if x.uses else [] for x in visits)))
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


def _uses(own: _Traced, wanted: StepResult) -> StepResult:
    """What a visit does for each array of the result. None means that it is not wanted."""

    def kept(use: _Use, is_wanted: object) -> Any:
        return use if is_wanted else None

    first_slot, first_new = int(own.weight is not None), 1 + own.updates.num_leaves
    slots = own.written(range(first_slot, first_slot + len(own.state)))
    puts = itertools.starmap(Put, enumerate(slots, first_new))
    update = list(map(kept, map(Merged, range(1, first_new)), wanted.update))
    state = list(map(kept, puts, wanted.state))
    return StepResult(kept(Merged(0), wanted.ids), update, state, kept(Add(1, 0), wanted.added))


def _is_use(node: object) -> bool:
    return isinstance(node, _Use)


def _visit(own: _Traced, uses: StepResult) -> Visit:
    grad, tables = own.grad, jax.tree.leaves([own.weight, own.state])
    used = jax.tree.leaves(uses, _is_use)
    given = grad.num_rows, grad.ids, grad.shortest, tables, used
    return Visit(
        *given, own.program, own.constants, grad.is_distinct, counts_entries=grad.is_counted
    )


_step: Operation[_Traced, StepResult] = Operation(
    lambda own: own.name,
    _types,
    _reference,
    _natively,
    table=_weight_if_read,
    unpruned=_natively_unpruned,
)
