"""One JAX primitive for operations that have both kernels and a reference in plain JAX.

Which of the two runs is decided when the program is lowered, where the platform, the devices and
an export are known. Derivatives and `vmap` transform the reference. An equation holds the *tasks*
of many tables, so that they can share a kernel's call, but each task takes its own path.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxkv.core import PyTree, Shaped, flatten, is_float
from jaxkv.core.tracing import NO_TAGS, ClosedProgram, Equation, propagate
from jaxkv.kernels.core import (
    ArraysInMemory,
    Backend,
    Declined,
    Lines,
    attempt,
    may_be_written,
    note,
    without_kernels,
)

from ._eligibility import may_apply

_COMPUTED = "the table, or one like it in a caller, is computed; XLA computes only the rows read"
_WRITTEN = "it is outside `jaxkv.grad`, in an inner function or a program that may step the table"
_Task = TypeVar("_Task")
_Result = TypeVar("_Result")
_Item = TypeVar("_Item")

_primitive = core.Primitive("jaxkv_kernel")
_primitive.multiple_results = True


@dataclasses.dataclass(frozen=True, eq=False)
class Operation(Generic[_Task, _Result]):
    """A kind of work on rows. Its tasks and their results are pytrees of arrays.

    Attributes:
        name: What `explain_kernels` calls a task.
        types: The shapes and dtypes of a task's result.
        reference: The results of some tasks, in plain JAX or by other operations.
        native: Computes the same results with a backend's kernels, and gives `Declined` for each
            task that they cannot do. Its last argument has a tree of flags for each result, which
            says which arrays the program uses. It may give None for the others.
        table: Picks the array of a task that a kernel needs whole in memory. If that array is
            computed, the task goes to the reference, where XLA computes only the rows it reads.
        only_reads: Whether no kernel writes to that array.
        is_unordered: Whether nothing makes a write to that array wait for the task. XLA may then
            copy the array, so the task is left to XLA in a program that may write it.
        unpruned: Takes the place of `native` if JAX has not removed the program's dead code, so
            that every result seems wanted. That is so under `keep_unused`, and in JAX 0.10's
            `while`.
        trial: Names the comparison with XLA, in `_trial`, that a GPU's kernels must pass for it.
    """

    name: Callable[[_Task], str]
    types: Callable[[_Task], PyTree]
    reference: Callable[[Sequence[_Task]], Sequence[_Result]]
    native: Callable[[Backend, Sequence[_Task], Sequence[PyTree]], Sequence[_Result | Declined]]
    table: Callable[[_Task], jax.Array | None] = lambda _: None
    only_reads: bool = False
    is_unordered: bool = False
    unpruned: (
        Callable[[Backend, Sequence[_Task], Sequence[PyTree]], Sequence[_Result | Declined]] | None
    ) = None
    trial: str = "rows"

    def __call__(self, tasks: Sequence[_Task]) -> list[_Result]:
        """The result of each task."""
        if any(isinstance(leaf, Lines) for leaf in jax.tree.leaves(tasks)):
            raise Declined("the table is packed, and the work takes several passes over its rows")
        if not tasks or not may_apply(*map(self.name, tasks)):
            return list(self.reference(tasks))
        members = tuple(_Member.of(self, task) for task in tasks)
        flat = _primitive.bind(*map(jnp.asarray, jax.tree.leaves(tasks)), work=Work(self, members))
        results = _cut(flat, (len(member.types) for member in members))
        return [x.result.unflatten(own) for x, own in zip(members, results, strict=True)]


class _Member(NamedTuple):
    """The static description of one task of an equation.

    Attributes:
        name: What `explain_kernels` calls the task.
        task: The task's tree structure.
        table: The position among the task's leaves of the array that `Operation.table` picks.
        result: The result's tree structure.
        types: The shape and dtype of each leaf of the result.
        wanted: Whether the program uses each leaf of the result.
    """

    name: str
    task: Any
    table: int | None
    result: Any
    types: Sequence[Shaped]
    wanted: tuple[bool, ...]

    @classmethod
    def of(cls, operation: Operation, task: PyTree) -> "_Member":
        (leaves, structure), table = flatten(task), operation.table(task)
        position = next((i for i, leaf in enumerate(leaves) if leaf is table), None)
        types, result = flatten(operation.types(task))
        return cls(operation.name(task), structure, position, result, types, (True,) * len(types))

    def narrowed(self, used: Iterable[bool]) -> "_Member":
        """The same task, given which of the results that were wanted still are."""
        rest = iter(used)
        return self._replace(wanted=tuple(was_wanted and next(rest) for was_wanted in self.wanted))

    def chosen(self, result: PyTree) -> list[jax.Array]:
        """The wanted arrays of a result."""
        return _chosen(self.result.flatten_up_to(result), self.wanted)


@dataclasses.dataclass(frozen=True, eq=False)
class Work:
    """The parameter of an equation: its operation, its tasks, and whether JAX has pruned it."""

    operation: Operation
    members: tuple[_Member, ...]
    is_pruned: bool = False

    def __repr__(self) -> str:
        return repr([member.name for member in self.members])

    def of(self, members: Iterable[_Member]) -> "Work":
        return Work(self.operation, tuple(members), self.is_pruned)

    def by_operands(self, flat: Iterable[_Item]) -> list[list[_Item]]:
        """Splits a list that has an item for each operand into one list for each member."""
        return _cut(flat, (member.task.num_leaves for member in self.members))

    def by_results(self, flat: Iterable[_Item]) -> list[list[_Item]]:
        return _cut(flat, (sum(member.wanted) for member in self.members))

    def tasks(self, operands: Sequence[jax.Array]) -> list[PyTree]:
        pairs = zip(self.members, self.by_operands(operands), strict=True)
        return [member.task.unflatten(own) for member, own in pairs]

    def flat(self, results: Sequence[PyTree]) -> list[jax.Array]:
        return _joined(map(_Member.chosen, self.members, results))

    def wanted(self) -> list[PyTree]:
        return [member.result.unflatten(member.wanted) for member in self.members]

    def reference(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        return self.flat(self.operation.reference(self.tasks(operands)))

    @property
    def native(self) -> Callable[[Backend, Sequence[Any], Sequence[PyTree]], Sequence[Any]]:
        return (not self.is_pruned and self.operation.unpruned) or self.operation.native


def is_operation(equation: Equation) -> bool:
    """Whether an equation is that of an `Operation`."""
    return equation.primitive is _primitive


def _cut(flat: Iterable[_Item], counts: Iterable[int]) -> list[list[_Item]]:
    rest = iter(flat)
    return [list(itertools.islice(rest, count)) for count in counts]


def _joined(lists: Iterable[Iterable[_Item]]) -> list[_Item]:
    return list(itertools.chain.from_iterable(lists))


def _chosen(items: Iterable[_Item], flags: Iterable[bool]) -> list[_Item]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def _plain(*operands: jax.Array, work: Work) -> list[jax.Array]:
    with without_kernels():
        return work.reference(operands)


def _traced(operands: Sequence[Any], work: Work) -> ClosedProgram:
    return jax.make_jaxpr(lambda *given: _plain(*given, work=work))(*operands)


def _result_types(*operands: jax.core.ShapedArray, work: Work) -> list[jax.core.ShapedArray]:
    meshes = [x.sharding.mesh for x in operands if not x.sharding.mesh.empty]
    if any(mesh.manual_axes or mesh.explicit_axes for mesh in meshes):  # Shardings must be traced.
        return _traced(operands, work).out_avals
    sharding = jax.sharding.NamedSharding(meshes[0], jax.P()) if meshes else None
    return [
        jax.core.ShapedArray(x.shape, x.dtype, getattr(x, "weak_type", False), sharding=sharding)
        for member in work.members
        for x in _chosen(member.types, member.wanted)
    ]


def _reached(types: Sequence[Any], marked: Sequence[bool], work: Work) -> list[bool]:
    """Which results depend on the marked operands."""
    tags = [frozenset([0]) if flag else NO_TAGS for flag in marked]
    return list(map(bool, propagate(_traced(types, work), tags, opaque=("cond", "while"))))


def _of_some(
    operands: Sequence[Any], marked: Sequence[bool], work: Work
) -> Callable[..., list[jax.Array]]:
    """The reference as a function of the marked operands alone."""

    def function(*given: jax.Array) -> list[jax.Array]:
        rest = iter(given)
        filled = (next(rest) if flag else x for x, flag in zip(operands, marked, strict=True))
        return _plain(*filled, work=work)

    return function


def _transformed(
    work: Work,
    operands: Sequence[jax.Array],
    marks: Sequence[Any],
    rule: Callable[..., tuple[list[jax.Array], list[Any]]],
    reason: str,
) -> tuple[list[jax.Array], list[Any]]:
    """Applies `jvp` or `vmap` task by task, and returns the results and their marks.

    A mark is a tangent or a batch axis, and None for an array that has none. `rule` transforms the
    reference of one task. Tasks with no marked operand are not transformed, and keep their kernels.
    """
    own_operands, own_marks = work.by_operands(operands), work.by_operands(marks)
    is_kept = [all(mark is None for mark in own) for own in own_marks]
    kept = work.of(_chosen(work.members, is_kept))
    given = _joined(_chosen(own_operands, is_kept))
    plain = iter(kept.by_results(_primitive.bind(*given, work=kept) if kept.members else []))
    results, result_marks = [], []
    for member, flag, *own in zip(work.members, is_kept, own_operands, own_marks, strict=True):
        if flag:
            values, found = next(plain), [None] * sum(member.wanted)
        else:
            note(member.name, reason)
            values, found = rule(work.of([member]), *own)
        results += values
        result_marks += found
    return results, result_marks


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array | ad.Zero], work: Work
) -> tuple[list[jax.Array], list[jax.Array | ad.Zero]]:
    """Zero tangents stay symbolic, or each would be a table of zeros."""

    def rule(work: Work, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        given = [tangent is not None for tangent in tangents]
        function = _of_some(primals, given, work)
        values, changes = jax.jvp(function, _chosen(primals, given), _chosen(tangents, given))
        found = zip(values, changes, _reached(primals, given, work), strict=True)
        return values, [change if flag and is_float(x) else None for x, change, flag in found]

    marks = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    values, changes = _transformed(work, primals, marks, rule, "it is differentiated")
    return values, [
        ad.Zero(jax.typeof(value).to_tangent_aval()) if change is None else change
        for value, change in zip(values, changes, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, work: Work) -> list[Any]:
    is_linear = [ad.is_undefined_primal(x) for x in operands]
    zeros = [ad.zeros_like_aval(x.aval) for x in _chosen(operands, is_linear)]
    _, pull_back = jax.vjp(_of_some(operands, is_linear, work), *zeros)
    rest = iter(pull_back([ad.instantiate_zeros(x) for x in cotangents]))
    return [next(rest) if flag else None for flag in is_linear]


def _batch(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], work: Work
) -> tuple[list[jax.Array], list[int | None]]:
    """A result that depends on no batched operand stays unbatched, as a shared table must."""

    def rule(work: Work, operands: Sequence[Any], dims: Sequence[Any]) -> Any:
        given = [dim is not None for dim in dims]
        types = [
            jax.typeof(x) if dim is None else core.mapped_aval(axis.size, dim, jax.typeof(x))
            for x, dim in zip(operands, dims, strict=True)
        ]
        out_dims = [0 if flag else None for flag in _reached(types, given, work)]
        mapped = jax.vmap(_of_some(operands, given, work), _chosen(dims, given), out_dims)
        return mapped(*_chosen(operands, given)), out_dims

    return _transformed(work, operands, dims, rule, "it is under `vmap`")


def _prune(used: Sequence[bool], *others: Any) -> tuple[list[bool], Equation | None]:
    """Drops the tasks that nothing needs, and tells the others which results are wanted."""
    equation = others[-1]  # JAX 0.12 passes one more argument before it.
    work, members, is_read = equation.params["work"], [], []
    for member, own in zip(work.members, work.by_results(used), strict=True):
        members += [member.narrowed(own)] * any(own)
        is_read += [any(own)] * member.task.num_leaves
    if not members:
        return is_read, None
    invars, outvars = _chosen(equation.invars, is_read), _chosen(equation.outvars, used)
    params = {"work": Work(work.operation, tuple(members), is_pruned=True)}
    return is_read, equation.replace(invars=invars, outvars=outvars, params=params)


def _obstacles(
    work: Work, operands: Sequence[ir.Value], module: ir.Module
) -> list[Declined | None]:
    """For each task, `Declined` if a kernel would cost its whole table, or None."""
    whole = ArraysInMemory(module, work.operation.only_reads)

    def obstacle(table: ir.Value) -> Declined | None:
        if work.operation.is_unordered and may_be_written(table, module):
            return Declined(_WRITTEN)
        return None if table in whole else Declined(_COMPUTED)

    pairs = zip(work.members, work.by_operands(operands), strict=True)
    return [None if x.table is None else obstacle(own[x.table]) for x, own in pairs]


def _lower(
    backend_for: Callable[[mlir.LoweringRuleContext, str], Backend],
    context: mlir.LoweringRuleContext,
    *operands: ir.Value,
    work: Work,
) -> Any:
    backend, operation = attempt(backend_for, context, work.operation.trial), work.operation
    if isinstance(backend, Declined):
        for member in work.members:
            note(member.name, str(backend))
        return mlir.lower_fun(_plain, multiple_results=True)(context, *operands, work=work)
    obstacles = _obstacles(work, operands, context.module_context.module)

    def lowered(*operands: jax.Array) -> list[jax.Array]:
        tasks, results = work.tasks(operands), list[Any](obstacles)

        def fill_in(is_chosen: Sequence[bool], make: Any, *lists: Any) -> None:
            if positions := _chosen(range(len(tasks)), is_chosen):
                made = make(*(_chosen(own, is_chosen) for own in (tasks, *lists)))
                for position, result in zip(positions, made, strict=True):
                    results[position] = result

        fill_in([x is None for x in obstacles], lambda *x: work.native(backend, *x), work.wanted())
        for member, result in zip(work.members, results, strict=True):
            is_declined = isinstance(result, Declined)
            note(member.name, *([str(result)] if is_declined else [None, backend.name]))
        with without_kernels():
            fill_in([x is not None for x in obstacles], operation.reference)
        # Parts of a task that was declined may yet have kernels.
        fill_in([isinstance(x, Declined) for x in results], operation.reference)
        return work.flat(results)

    return mlir.lower_fun(lowered, multiple_results=True)(context, *operands)


def lower_with(backend_for: Callable[[mlir.LoweringRuleContext, str], Backend]) -> None:
    """Registers the primitive's lowering, with the function that picks an equation's backend.

    This module cannot import that function, because it tries a backend out by running operations.
    """
    mlir.register_lowering(_primitive, functools.partial(_lower, backend_for), cacheable=False)


_primitive.def_impl(_plain)
_primitive.def_abstract_eval(_result_types)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
partial_eval.dce_rules[_primitive] = _prune
