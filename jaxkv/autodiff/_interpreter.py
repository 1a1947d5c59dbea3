"""Running a planned program so that its lookups can be differentiated one by one.

A zero, the *tap*, is added to the result of each lookup. The gradient with respect to a tap is
the gradient of the rows read, and the table itself is never differentiated. Rows that are only
summed in bags are tapped after the sum.

The plan covers whole rows that are looked up. Any other work on a view is taken equation by
equation, where no gradient flows through it, so that the view need not be read whole.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv import kernels, sparse
from jaxkv.core.tracing import Equation, Var, control_flow, jaxprs, passes_gradient
from jaxkv.sparse import Request, TableView

from . import _lookups
from ._lookups import Listing
from ._plan import Cast, Copies, Gate, Identity, Lookup, Nested, Plan, Pool, Site, Skip, make_plan
from ._rewriting import for_reading
from ._row_reads import RowRead
from ._trace import trace_call
from ._values import (
    LazyTable,
    as_arrays,
    as_deferred,
    as_table,
    is_put_off,
    is_uncopied_view,
    may_enter,
)
from .deferred import Cause, Deferred, Task, apply_deferred, finish, in_waves

BySite = dict[int, jax.Array]
Results = tuple[list[Any], dict[int, Any]]
"""A program's outputs, and each site's `Listing`."""


class _Unpooled(NamedTuple):
    """A site's listing until its bags are summed, with its lookup if a kernel may sum them."""

    ids: jax.Array
    lookup: kernels.Lookup | None


def run(plan: Plan, inputs: Sequence[Any], taps: BySite, cause: Cause) -> Results:
    """Returns the program's outputs, and the rows that each site has read."""
    outputs, listings = finish(_run(plan, inputs, taps, cause))
    return as_arrays(outputs, cause), listings


def _run(plan: Plan, inputs: Sequence[Any], taps: BySite, around: Cause) -> Task[Results]:
    jaxpr, constants = jaxprs.open_program(plan.program)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
    listings: dict[int, Any] = {}

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [values[atom] if isinstance(atom, Var) else atom.val for atom in atoms]

    def run_equation(index: int) -> Task[None]:
        equation = jaxpr.eqns[index]
        operands, cause = read(equation.invars), around.within(equation)
        found: dict[int, Any] = {}
        match plan.steps.get(index):
            case Identity():
                results: list[Any] = [_pass_on(equation, as_table(operands[0]))]
            case Cast(dtype):
                results = [as_table(operands[0]).then(operator.methodcaller("astype", dtype))]
            case Copies(shape, old_axes):
                table = as_table(operands[0])
                trained = True if table.trained is None else table.trained
                results = [table._replace(trained=lax.broadcast_in_dim(trained, shape, old_axes))]
            case Gate(spread):
                flags = as_arrays(read(spread.invars), cause)
                results = [_gated(as_table(operands[2]), spread, *flags)]
            case Skip():
                results = [None]
            case Lookup() as step:
                operands[1:] = as_arrays(operands[1:], cause)
                results, found = yield from _run_lookup(equation, step, operands, taps)
            case Pool(site):
                factors = None if site.pooling is None else values.get(site.pooling.factors)
                factors = None if factors is None else as_arrays([factors], cause)[0]
                results, found = yield from _run_pool(
                    equation, site, operands, listings[site.key], factors, taps
                )
            case Nested(bodies):
                results, found = yield from _run_nested(equation, bodies, operands, taps, cause)
            case _ if _may_put_off(equation, operands, plan.live):
                results = yield from _evaluate(equation, operands, cause)
            case _:
                with equation.ctx.manager:
                    results = jaxprs.bind(equation, as_arrays(operands, cause))
        values.update(zip(equation.outvars, results, strict=True))
        listings.update(found)

    yield from in_waves(jaxpr.eqns, run_equation, values)
    return read(jaxpr.outvars), listings


def _pass_on(equation: Equation, table: LazyTable) -> LazyTable:
    if table.is_plain:
        return table._replace(array=jaxprs.bind(equation, [table.array])[0])
    # The other operations name or place an array that is never made.
    return table.then(lax.stop_gradient) if equation.primitive.name == "stop_gradient" else table


def _gated(table: LazyTable, spread: Equation, flags: Any) -> LazyTable:
    trained = jnp.asarray(True if table.trained is None else table.trained)
    taken = lax.broadcast_in_dim(flags, trained.shape, spread.params["broadcast_dimensions"])
    return table._replace(trained=trained & taken.astype(bool))


def _run_lookup(
    equation: Equation, step: Lookup, operands: list[Any], taps: BySite
) -> Task[Results]:
    table, read, site = as_table(operands[0]), step.read, step.site
    fetched = None
    if read.is_stacked and not table.is_plain:
        table = table._replace(array=sparse.flattened(table.array), is_flattened=True)
    if isinstance(table.array, TableView) and table.array.is_remote:
        [fetched] = yield [Request(table.array, read.clamped_ids(operands[1:]))]
    is_pooled = site is not None and site.pooling is not None
    lookup = None
    if table.is_plain and equation.primitive.name == "gather":
        name = kernels.POOLING if is_pooled else kernels.LOOKING_UP
        if kernels.may_apply([table.array, operands[1:]], name):
            lookup = _lookups.lookup_for(equation, read, table.array, operands[1:])
    if lookup and not is_pooled and _may_share_call(table):
        [fetched] = yield [lookup]
    # JAX 0.10 makes a lookup with an `out_sharding` on a twin of the mesh that has `Auto` axes.
    with equation.ctx.manager:
        rows, ids, trained_ids = _read_rows(equation, read, table, operands[1:], fetched)
        if site and not is_pooled:
            rows = rows + sparse.moved_to(sparse.mesh_of(rows), taps[site.key])
        if table.casts or not table.is_plain:
            rows = read.restore_fill(table.cast(rows), ids)
    if site is None:
        return [rows], {}
    listed = jaxprs.as_varying(sparse.moved_to(table.mesh, trained_ids))
    if not is_pooled:
        return [rows], {site.key: Listing(listed)}
    return [rows], {site.key: _Unpooled(listed, lookup)}


def _may_share_call(table: LazyTable) -> bool:
    """On `Explicit` axes, a lookup must be made on the mesh of its own equation."""
    return not table.mesh.explicit_axes


def _run_pool(
    equation: Equation, site: Site, operands: list[Any], bags: _Unpooled, factors: Any, taps: BySite
) -> Task[Results]:
    """Where a kernel pools, the rows that were worked out for `operands` are never used."""
    if factors is not None:
        shape = site.read.ids_shape
        factors = jnp.broadcast_to(jnp.reshape(factors, jnp.shape(factors)[: len(shape)]), shape)
    start = segments = offsets = None
    if site.pooling and site.pooling.ragged_bags:
        start, segments, _, offsets = operands
        # Only padding is in no bag.
        segments = jaxprs.as_varying(jnp.clip(segments, 0, len(start) - 1))
    if bags.lookup is None:
        [sums] = jaxprs.bind(equation, operands)
    else:
        lookup = dataclasses.replace(bags.lookup, pools=True, factors=factors, offsets=offsets)
        [sums] = yield [lookup]
        sums = sums if start is None else start + sums
    sums = sums + sparse.moved_to(sparse.mesh_of(sums), taps[site.key])
    factors = None if factors is None else jaxprs.as_varying(sparse.unsplit(factors))
    return [sums], {site.key: Listing(bags.ids, factors, segments)}


def _read_rows(
    equation: Equation, read: RowRead, table: LazyTable, operands: list[Any], fetched: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the rows before any cast, their ids, and the ids that a gradient flows to."""
    indices, padding = [sparse.unsplit(index) for index in operands], read.table_shape[0]
    if table.is_plain:
        if fetched is None:
            rows = _lookups.gather(equation, read, sparse.as_array(table.array), operands)
        else:
            rows = read.from_entries(fetched)
        ids = read.ids(indices) if table.casts else read.listed_ids(indices)
        return rows, ids, ids
    trained_ids = ids = read.ids(indices)
    if table.trained is not None:
        trained_ids = jnp.where(read.per_id(sparse.unsplit(table.trained)), ids, padding)
    if fetched is None:
        fetched = sparse.rows_of(table.array, read.clamped_ids(indices).reshape(-1))
    rows = read.from_entries(fetched)
    # A second differentiation must not reach the rows that the first leaves out.
    return read.where(trained_ids < padding, rows, lax.stop_gradient(rows)), ids, trained_ids


def _run_remat(
    equation: Equation, bodies: list[Plan], operands: list[Any], taps: BySite, cause: Cause
) -> Results:
    return control_flow.remat(equation, lambda: run(bodies[0], operands, taps, cause))


def _run_scan(
    equation: Equation, bodies: list[Plan], operands: list[Any], taps: BySite, cause: Cause
) -> Results:
    (body,) = bodies
    num_constants, num_carried = jaxprs.scan_layout(equation)
    constants, rest = operands[:num_constants], as_arrays(operands[num_constants:], cause)

    def step(carry: list[Any], slices: Results) -> tuple[list[Any], Results]:
        inputs, step_taps = slices
        outputs, ids = run(body, [*constants, *carry, *inputs], step_taps, cause)
        return outputs[:num_carried], (outputs[num_carried:], ids)

    slices = rest[num_carried:], {site.key: taps[site.key] for site in body.sites}
    carry, (stacked, ids) = control_flow.scan(equation, step, rest[:num_carried], slices)
    return [*carry, *stacked], ids


def _run_cond(
    equation: Equation, bodies: list[Plan], operands: list[Any], taps: BySite, cause: Cause
) -> Results:
    choice, *inputs = operands
    padding = {site.key: _lookups.nothing_listed(site) for body in bodies for site in body.sites}

    def branch(body: Plan) -> Callable[[], Results]:
        def run_branch() -> Results:
            outputs, ids = run(body, inputs, taps, cause)
            return outputs, padding | ids

        return run_branch

    return control_flow.cond(equation, choice, [branch(body) for body in bodies])


_CONTROL_FLOW = {"remat2": _run_remat, "scan": _run_scan, "cond": _run_cond}


def _run_nested(
    equation: Equation, bodies: list[Plan], operands: list[Any], taps: BySite, cause: Cause
) -> Task[Results]:
    if run_control_flow := _CONTROL_FLOW.get(equation.primitive.name):
        return run_control_flow(equation, bodies, operands, taps, cause)
    return (yield from _run(bodies[0], operands, taps, cause))


def _may_put_off(equation: Equation, operands: Sequence[Any], live: set[Var]) -> bool:
    """Whether an equation reads a view, and passes no gradient to its other operands.

    The view itself gets none here, or it would have been given as an array.
    """
    if not any(map(is_put_off, operands)):
        return False
    pairs = zip(equation.invars, operands, strict=True)
    others = [x for x, operand in pairs if isinstance(x, Var) and not is_put_off(operand)]
    if not all(map(jaxprs.is_plain_array, [*others, *equation.outvars])):
        return False
    return not passes_gradient(equation, live) or live.isdisjoint(others)


def _evaluate(equation: Equation, operands: list[Any], cause: Cause) -> Task[list[Any]]:
    """Runs an equation that the plan has no step for."""
    name = equation.primitive.name
    if bodies := jaxprs.bodies_of(equation):
        inputs = operands[len(operands) - len(jaxprs.body_operands(equation)) :]
        inputs = inputs[: jaxprs.scan_layout(equation)[0]] if name == "scan" else inputs
        plans = [_plan_without_gradient(body, inputs) for body in bodies]
        return (yield from _run_nested(equation, plans, operands, {}, cause))[0]
    if name == "while" or jaxprs.body_of_call(equation) is not None:
        operands = [x if may_enter(x) else as_arrays([x], cause)[0] for x in operands]
        if not any(map(is_put_off, operands)):
            return jaxprs.bind(equation, operands)
        return (_run_while if name == "while" else _run_custom)(equation, operands, cause)
    operands = [as_deferred(operand, cause) for operand in operands]
    return (yield from apply_deferred(equation, operands, cause))


def _run_while(equation: Equation, operands: list[Any], cause: Cause) -> list[Any]:
    params, first_carried = equation.params, jaxprs.carried_operands(equation).start

    def function(program: Any, constants: list[Any]) -> Callable[[list[Any]], list[Any]]:
        plan = _plan_without_gradient(program, constants)
        return lambda carry: run(plan, [*constants, *carry], {}, cause)[0]

    goes_on = function(params["cond_jaxpr"], operands[: params["cond_nconsts"]])
    body = function(params["body_jaxpr"], operands[params["cond_nconsts"] : first_carried])

    def turn(carry: list[Any]) -> list[Any]:
        if not jaxprs.shape_of(jaxprs.open_program(params["cond_jaxpr"])[0].outvars[0]):
            return body(carry)
        # Under `vmap` each example has its own condition, and keeps its carry once that is false.
        (flags,), pairs = goes_on(carry), zip(body(carry), carry, strict=True)
        return [jnp.where(sparse.per_row(flags, old), new, old) for new, old in pairs]

    first = as_arrays(operands[first_carried:], cause)
    return lax.while_loop(lambda carry: jnp.any(goes_on(carry)[0]), turn, first)


def _run_custom(equation: Equation, operands: list[Any], cause: Cause) -> list[Any]:
    """A function with its own derivative. Whole tables are made only if that is ever taken."""
    plan = _plan_without_gradient(jaxprs.body_of_call(equation), operands)
    in_place: dict[int, Deferred] = {}

    def from_rows() -> list[Any]:
        outputs = [as_deferred(x, cause) for x in finish(_run(plan, operands, {}, cause))[0]]
        in_place.update({i: x for i, x in enumerate(outputs) if getattr(x, "order", None)})
        return as_arrays([x.stored if i in in_place else x for i, x in enumerate(outputs)], cause)

    def from_tables() -> list[Any]:
        outputs = jaxprs.bind(equation, as_arrays(operands, cause))
        for index, like in in_place.items():
            outputs[index] = like.aligned(outputs[index], like.axis, cause)
        return outputs

    (quick, own), (exact, others) = map(jaxprs.without_constants, (from_rows, from_tables))
    both = jax.custom_jvp(lambda own, _: quick(*own))
    both.defjvp(lambda values, tangents: jax.jvp(exact, values[1], tangents[1]))
    results = both(own, others)
    for index, like in in_place.items():
        results[index] = dataclasses.replace(like, recipe=None, stored=results[index])
    return results


def _plan_without_gradient(program: Any, first_inputs: Sequence[Any]) -> Plan:
    jaxpr, _ = jaxprs.open_program(program)
    tables = [is_uncopied_view(value) for value in first_inputs]
    tables += [False] * (len(jaxpr.invars) - len(tables))
    return make_plan(program, tables, [False] * len(jaxpr.outvars))[0]


def call_on_views(fun: Callable[..., Any], params: Any, *args: Any, **kwargs: Any) -> Any:
    """`fun(params, ...)`, in which a lookup of a `TableView` reads only its rows."""
    trace = trace_call(lambda *a, **k: (None, fun(*a, **k)), 0, True, (params, *args), kwargs)
    plan = _plan_without_gradient(for_reading(trace).program, trace.inputs)
    outputs, _ = run(plan, trace.inputs, {}, Cause((), set()))
    return trace.result.fill(outputs)[1]
