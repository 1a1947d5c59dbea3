"""Following tables through a program, to find their lookups and their other uses."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxkv.core import tracing
from jaxkv.core.tracing import IDENTITIES, Equation, Jaxpr, Program, Var, jaxprs

from ._bags import Pooling, find_pooling, sole_uses
from ._row_reads import RowRead, match_row_read

_INLINED = ("jit", "closed_call")


class Origin(NamedTuple):
    """How a variable comes from a table.

    Attributes:
        leaf: The table.
        stopped: Whether its gradient was stopped on the way.
        casts: The types that it was cast to on the way.
        row_axis: The number of leading axes along which it was copied.
    """

    leaf: int
    stopped: bool = False
    casts: tuple[np.dtype, ...] = ()
    row_axis: int = 0


@dataclasses.dataclass
class Site:
    """A lookup.

    Attributes:
        key: Tells sites apart. One equation is several sites if its function is called twice.
        leaf: The leaf that is looked up.
        read: The operation.
        is_trained: Whether a gradient flows through it.
        stack: The lengths of the scans between it and the plan that lists it.
        pooling: How its rows are summed in bags, if that is all that becomes of them.
    """

    key: int
    leaf: int
    read: RowRead
    is_trained: bool
    stack: tuple[int, ...] = ()
    pooling: Pooling | None = None

    def stacked(self, lengths: tuple[int, ...]) -> "Site":
        """The site as an enclosing plan lists it, with the `lengths` of the scans around it.

        With no scan it is the same object, so that a caller can still pool its rows.
        """
        return dataclasses.replace(self, stack=lengths + self.stack) if lengths else self


class Identity(NamedTuple):
    """A step that hands a table on with the same values."""


class Cast(NamedTuple):
    """A step that changes a table's float type."""

    dtype: np.dtype


class Copies(NamedTuple):
    """A step that repeats a table along new leading axes, as `vmap` of a `cond` does.

    Attributes:
        shape: The sizes of all the leading axes.
        old_axes: Those of them that the operand already had.
    """

    shape: tuple[int, ...]
    old_axes: tuple[int, ...]


class Gate(NamedTuple):
    """A step that stops the gradient of the copies whose example does not take a branch.

    Attributes:
        spread: The equation that broadcasts the examples' flags to the shape of the copies.
    """

    spread: Equation


class Skip(NamedTuple):
    """A step whose result no other step needs."""


class ReadRows(NamedTuple):
    """A step that reads rows."""

    site: Site


class Pool(NamedTuple):
    """A step that sums the bags of a site's rows."""

    site: Site


class Nested(NamedTuple):
    """A step that takes a table into other programs."""

    bodies: list["LookupPlan"]


TableStep = Identity | Cast | Copies | Gate | Skip | ReadRows | Pool | Nested


@dataclasses.dataclass
class LookupPlan:
    """A program, with what each of its equations that use a table does with it.

    Attributes:
        live: The variables that a gradient can flow back to.
        steps: What to do in place of each equation that uses a table in a known way.
        sites: The lookups that a gradient flows through, with those of the programs inside.
        outputs: For each output that is still a table, how it comes from an input.
        returned_rows: Each site whose rows are only returned, by the number of their output.
    """

    program: Program
    live: set[Var]
    steps: dict[Equation, TableStep] = dataclasses.field(default_factory=dict)
    sites: list[Site] = dataclasses.field(default_factory=list)
    outputs: list[Origin | None] = dataclasses.field(default_factory=list)
    returned_rows: dict[int, Site] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Usage:
    """How one leaf is used, as descriptions of operations and their source lines."""

    lookups: list[str] = dataclasses.field(default_factory=list)
    dense_uses: list[str] = dataclasses.field(default_factory=list)
    looked_up_without_gradient: bool = False
    read_without_gradient: bool = False
    reads: list[RowRead] = dataclasses.field(default_factory=list)  # Those of `lookups`.


def make_plan(
    program: Program, tables: Sequence[bool], live_outputs: Sequence[bool]
) -> tuple[LookupPlan, dict[int, Usage]]:
    """Follows the inputs marked in `tables`; gradients start at the outputs in `live_outputs`."""
    planner = _LookupPlanner()
    origins = [Origin(leaf) if is_table else None for leaf, is_table in enumerate(tables)]
    plan = planner.plan(program, origins, live_outputs)
    for origin, is_live in zip(plan.outputs, live_outputs, strict=True):
        planner.note_whole_use(origin, is_live, "the function's result")
    return plan, planner.usage


class _LookupPlanner:
    def __init__(self) -> None:
        self.usage: dict[int, Usage] = collections.defaultdict(Usage)
        self._keys = itertools.count()
        self._enclosing: list[Equation] = []

    def plan(
        self, program: Program, inputs: Sequence[Origin | None], live_outputs: Sequence[bool]
    ) -> LookupPlan:
        jaxpr: Jaxpr = jaxprs.open_program(program)[0]
        live = tracing.live_variables(jaxpr, live_outputs)
        plan = LookupPlan(program, live)
        makers = {var: equation for equation in jaxpr.eqns for var in equation.outvars}
        looked_up: dict[Var, Site] = {}

        def follow(equation: Equation, operands: list[Origin | None]) -> Sequence[Origin | None]:
            no_tables = [None] * len(equation.outvars)
            if not any(operands):
                return no_tables
            first, name = operands[0], equation.primitive.name
            if handed_on := _hand_on(equation, first) or _gate(equation, operands, makers):
                plan.steps[equation], result = handed_on
                return [result]
            if first and (read := match_row_read(equation, first.row_axis)):
                site = self._site(equation, read, first, live)
                plan.steps[equation] = ReadRows(site)
                plan.sites += [site] * site.is_trained
                if read.is_simple and not first.casts:
                    looked_up[equation.outvars[0]] = site
            elif jaxprs.bodies_of(equation):
                taken = operands[len(operands) - len(jaxprs.body_operands(equation)) :]
                bodies = self._plan_bodies(equation, taken, live)
                plan.steps[equation] = Nested(bodies)
                stack = (equation.params["length"],) if name == "scan" else ()
                for body in bodies:
                    plan.sites += [site.stacked(stack) for site in body.sites]
                if name in _INLINED:
                    for output, returned in bodies[0].returned_rows.items():
                        looked_up[equation.outvars[output]] = returned
                    return bodies[0].outputs
            else:
                for origin in filter(None, operands):
                    self.note_whole_use(
                        origin, tracing.passes_gradient(equation, live), self._describe(equation)
                    )
            return no_tables

        plan.outputs = tracing.evaluate(program, inputs, follow, lambda atom, value: None)
        _skip_spread_flags(jaxpr, plan.steps)
        _plan_bags(jaxpr, plan, looked_up)
        return plan

    def note_whole_use(self, origin: Origin | None, is_live: bool, description: str) -> None:
        if origin and is_live and not origin.stopped:
            self.usage[origin.leaf].dense_uses.append(description)
        elif origin:
            self.usage[origin.leaf].read_without_gradient = True

    def _site(self, equation: Equation, read: RowRead, origin: Origin, live: set[Var]) -> Site:
        usage = self.usage[origin.leaf]
        if origin.stopped or not tracing.passes_gradient(equation, live):
            usage.looked_up_without_gradient = True
            return Site(next(self._keys), origin.leaf, read, is_trained=False)
        if usage.reads and usage.reads[0].is_stacked != read.is_stacked:  # A gradient has one form.
            usage.dense_uses.append(
                usage.lookups[0] if read.is_stacked else self._describe(equation)
            )
        usage.lookups.append(self._describe(equation))
        usage.reads.append(read)
        return Site(next(self._keys), origin.leaf, read, is_trained=True)

    def _plan_bodies(
        self, equation: Equation, inputs: list[Origin | None], live: set[Var]
    ) -> list[LookupPlan]:
        name = equation.primitive.name
        if name == "scan":  # Only a scan's constants stay the table that they were.
            num_constants, _ = jaxprs.scan_layout(equation)
            for position in range(num_constants, len(inputs)):
                if inputs[position]:
                    is_live = equation.invars[position] in live
                    self.note_whole_use(inputs[position], is_live, self._describe(equation))
                    inputs[position] = None
        live_outputs = tracing.live_body_outputs(equation, live)
        self._enclosing.append(equation)
        bodies = [self.plan(body, inputs, live_outputs) for body in jaxprs.bodies_of(equation)]
        self._enclosing.pop()
        if name not in _INLINED:
            for body in bodies:
                for origin, is_live in zip(body.outputs, live_outputs, strict=True):
                    if origin:
                        self.note_whole_use(origin, is_live, self._describe(equation))
        return bodies

    def _describe(self, equation: Equation) -> str:
        return jaxprs.describe([*self._enclosing, equation])


def _hand_on(equation: Equation, origin: Origin | None) -> tuple[TableStep, Origin] | None:
    """The step and its result, if `equation` makes a table of the table in its first operand."""
    name, params = equation.primitive.name, equation.params
    if origin is None:
        return None
    if name in IDENTITIES:
        return Identity(), origin._replace(stopped=origin.stopped or name == "stop_gradient")
    if _is_float_cast(equation):
        dtype = params["new_dtype"]
        return Cast(dtype), origin._replace(casts=(*origin.casts, dtype))
    if name == "broadcast_in_dim":
        old, new = equation.invars[0].aval.shape, tuple(params["shape"])  # type: ignore[attr-defined]
        axes, table_shape = tuple(params["broadcast_dimensions"]), old[origin.row_axis :]
        row_axis = len(new) - len(table_shape)
        comes_last = axes[origin.row_axis :] == tuple(range(row_axis, len(new)))
        if comes_last and new[row_axis:] == table_shape:
            step = Copies(new[:row_axis], axes[: origin.row_axis])
            return step, origin._replace(row_axis=row_axis)
    return None


def _gate(
    equation: Equation, operands: Sequence[Origin | None], makers: dict[Var, Equation]
) -> tuple[TableStep, Origin] | None:
    """The step and its result, if `equation` is `select_n(flags, stop_gradient(t), t)`."""
    if equation.primitive.name != "select_n" or len(operands) != 3:
        return None
    flags, (_, closed, opened) = equation.invars[0], operands
    spread = makers.get(flags) if isinstance(flags, Var) else None
    if not opened or closed != opened._replace(stopped=True) or spread is None:
        return None
    by_copy = spread.primitive.name == "broadcast_in_dim" and all(
        axis < opened.row_axis for axis in spread.params["broadcast_dimensions"]
    )
    return (Gate(spread), opened) if by_copy else None


def _skip_spread_flags(jaxpr: Jaxpr, steps: dict[Equation, TableStep]) -> None:
    """Skips the broadcast of each `Gate`'s flags, which outside `jit` is as large as the copies."""
    unneeded = {step.spread.outvars[0] for step in steps.values() if isinstance(step, Gate)}
    if not unneeded:
        return
    others = [equation for equation in jaxpr.eqns if not isinstance(steps.get(equation), Gate)]
    read = itertools.chain(jaxpr.outvars, *(equation.invars for equation in others))
    unneeded -= {atom for atom in read if isinstance(atom, Var)}
    for equation in jaxpr.eqns:
        if unneeded.intersection(equation.outvars):
            steps[equation] = Skip()


def _plan_bags(jaxpr: Jaxpr, plan: LookupPlan, looked_up: dict[Var, Site]) -> None:
    uses = sole_uses(jaxpr)
    for rows, site in looked_up.items():
        if (use := uses.get(rows)) is not None and use >= len(jaxpr.eqns):
            plan.returned_rows[use - len(jaxpr.eqns)] = site
        elif pooling := find_pooling(jaxpr, uses, rows, len(site.read.ids_shape)):
            if pooling.equation in plan.steps:  # The rows of one lookup weigh those of another.
                continue
            site.pooling, plan.steps[pooling.equation] = pooling, Pool(site)


def _is_float_cast(equation: Equation) -> bool:
    return (
        equation.primitive.name == "convert_element_type"
        and jnp.issubdtype(equation.params["new_dtype"], jnp.floating)
        and equation.params.get("sharding") is None
    )
