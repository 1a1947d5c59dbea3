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
from jaxkv.core import PyTree, is_float
from jaxkv.core.tracing import (
    Environment,
    Equation,
    Program,
    Var,
    control_flow,
    jaxprs,
    passes_gradient,
)
from jaxkv.sparse import Request, TableView

from . import _lookups
from ._lookups import Listing
from ._plan import (
    Cast,
    Copies,
    Gate,
    Identity,
    LookupPlan,
    Nested,
    Pool,
    ReadRows,
    Site,
    Skip,
    make_plan,
)
from ._rewriting import for_reading
from ._row_reads import RowRead
from ._trace import trace_call
from ._waves import Task, finish, in_waves
from .views import (
    Consumer,
    ConvertedView,
    StoredOrderView,
    apply_to_views,
    as_converted,
    in_stored_order,
    is_view,
    view_or_array,
)

BySite = dict[int, jax.Array]
Results = tuple[list[Any], dict[int, Any]]
"""A program's outputs, and each site's `Listing`."""


class _Unpooled(NamedTuple):
    """A site's listing until its bags are summed, with its lookup if a kernel may sum them."""

    ids: jax.Array
    lookup: kernels.Lookup | None


def run(
    plan: LookupPlan, inputs: Sequence[Any], taps: BySite, consumer: Consumer | None = None
) -> Results:
    """Returns the program's outputs, and the rows that each site has read."""
    consumer = consumer or Consumer()
    outputs, listings = finish(_run(plan, inputs, taps, consumer))
    return consumer.arrays(outputs), listings


def _run(plan: LookupPlan, inputs: Sequence[Any], taps: BySite, around: Consumer) -> Task[Results]:
    values = Environment(plan.program, inputs)
    listings: dict[int, Any] = {}

    def run_equation(equation: Equation, operands: list[Any]) -> Task[list[Any]]:
        consumer = around.within(equation)
        found: dict[int, Any] = {}
        match plan.steps.get(equation):
            case Identity():
                results: list[Any] = [_pass_on(equation, as_converted(operands[0]))]
            case Cast(dtype):
                results = [as_converted(operands[0]).then(operator.methodcaller("astype", dtype))]
            case Copies(shape, old_axes):
                table = as_converted(operands[0])
                trained = True if table.trained is None else table.trained
                results = [table.replace(trained=lax.broadcast_in_dim(trained, shape, old_axes))]
            case Gate(spread):
                flags = consumer.arrays(values.read(spread.invars))
                results = [_gated(as_converted(operands[2]), spread, *flags)]
            case Skip():
                results = [None]
            case ReadRows(site):
                operands[1:] = consumer.arrays(operands[1:])
                results, found = yield from _run_lookup(equation, site, operands, taps)
            case Pool(site):
                weights = site.pooling and site.pooling.factors
                factors = None if weights is None else consumer.array(*values.read([weights]))
                results, found = yield from _run_pool(
                    equation, site, operands, listings.pop(site.key), factors, taps
                )
            case Nested(bodies):
                results, found = yield from _run_nested(equation, bodies, operands, taps, consumer)
            case _ if _only_reads_views(equation, operands, plan.live):
                results = yield from _run_on_views(equation, operands, consumer)
            case _:
                with equation.ctx.manager:
                    results = jaxprs.bind(equation, consumer.arrays(operands))
        listings.update(found)
        return results

    return (yield from in_waves(values, run_equation)), listings


def _pass_on(equation: Equation, table: ConvertedView) -> ConvertedView:
    if table.is_plain:
        return table.replace(source=jaxprs.bind(equation, [table.source])[0])
    # The other operations name or place an array that is never made.
    return table.then(lax.stop_gradient) if equation.primitive.name == "stop_gradient" else table


def _gated(table: ConvertedView, spread: Equation, flags: jax.Array) -> ConvertedView:
    trained = jnp.asarray(True if table.trained is None else table.trained)
    taken = lax.broadcast_in_dim(flags, trained.shape, spread.params["broadcast_dimensions"])
    return table.replace(trained=trained & taken.astype(bool))


def _run_lookup(equation: Equation, site: Site, operands: list[Any], taps: BySite) -> Task[Results]:
    table, read = as_converted(operands[0]), site.read
    fetched = None
    if read.is_stacked and not table.is_plain:
        table = table.replace(source=sparse.flattened(table.source), is_flattened=True)
    if isinstance(table.source, TableView) and table.source.is_remote:
        [fetched] = yield [Request(table.source, read.clamped_ids(operands[1:]))]
    is_pooled, lookup = site.pooling is not None, None
    if equation.primitive.name == "gather" and _kernels_read(table, is_pooled):
        name = kernels.POOLING if is_pooled else kernels.LOOKING_UP
        if kernels.may_apply(name):
            lookup = _lookups.lookup_for(equation, read, table.source, operands[1:])
    if lookup and not is_pooled and _may_share_call(table):
        [fetched] = yield [lookup]
    # JAX 0.10 makes a lookup with an `out_sharding` on a twin of the mesh that has `Auto` axes.
    with equation.ctx.manager:
        rows, ids, trained_ids = _read_rows(equation, read, table, operands[1:], fetched)
        if site.is_trained and not is_pooled:
            rows = rows + sparse.moved_to(sparse.mesh_of(rows), taps[site.key])
        if table.casts or not table.is_plain:
            rows = read.restore_fill(table.cast(rows), ids)
    if not site.is_trained and not is_pooled:
        return [rows], {}
    listed = jaxprs.as_varying(sparse.moved_to(table.mesh, trained_ids))
    if not is_pooled:
        return [rows], {site.key: Listing(listed)}
    return [rows], {site.key: _Unpooled(listed, lookup)}


def _kernels_read(table: ConvertedView, is_pooled: bool) -> bool:
    """Whether a kernel can take the table as it is stored, and on the mesh that it came on."""
    if table.trained is not None or (is_pooled and table.casts):
        return False
    if isinstance(table.source, TableView):
        return is_pooled and table.source.pools
    return table.is_plain and sparse.mesh_of(table.source) == table.mesh


def _may_share_call(table: ConvertedView) -> bool:
    """Whether a lookup may join others. On `Explicit` axes, it needs its own equation's mesh."""
    return not table.mesh.explicit_axes


def _run_pool(
    equation: Equation,
    site: Site,
    operands: list[Any],
    bags: _Unpooled,
    factors: jax.Array | None,
    taps: BySite,
) -> Task[Results]:
    """Sums a site's bags. A kernel reads the table itself, which leaves `operands` dead code."""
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
        table = bags.lookup.table
        lookup = dataclasses.replace(bags.lookup, pools=True, factors=factors, offsets=offsets)
        [sums] = [table.pooled(lookup)] if isinstance(table, TableView) else (yield [lookup])
        sums = sums if start is None else start + sums
    if not site.is_trained:
        return [sums], {}
    sums = sums + sparse.moved_to(sparse.mesh_of(sums), taps[site.key])
    factors = None if factors is None else jaxprs.as_varying(sparse.unsplit(factors))
    return [sums], {site.key: Listing(bags.ids, factors, segments)}


def _read_rows(
    equation: Equation,
    read: RowRead,
    table: ConvertedView,
    operands: list[Any],
    fetched: jax.Array | None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the rows before any cast, their ids, and the ids that a gradient flows to."""
    indices, padding = [sparse.unsplit(index) for index in operands], read.table_shape[0]
    if table.is_plain:
        if fetched is None:
            rows = _lookups.gather(equation, read, sparse.as_array(table.source), operands)
        else:
            rows = read.from_entries(fetched)
        ids = read.ids(indices) if table.casts else read.listed_ids(indices)
        return rows, ids, ids
    trained_ids = ids = read.ids(indices)
    if table.trained is not None:
        trained_ids = jnp.where(read.per_id(sparse.unsplit(table.trained)), ids, padding)
    if fetched is None:
        fetched = sparse.rows_of(table.source, read.clamped_ids(indices).reshape(-1))
    rows = read.from_entries(fetched)
    # A second differentiation must not reach the rows that the first leaves out.
    return read.where(trained_ids < padding, rows, lax.stop_gradient(rows)), ids, trained_ids


def _run_remat(
    equation: Equation,
    bodies: list[LookupPlan],
    operands: list[Any],
    taps: BySite,
    consumer: Consumer,
) -> Results:
    return control_flow.remat(equation, lambda: run(bodies[0], operands, taps, consumer))


def _run_scan(
    equation: Equation,
    bodies: list[LookupPlan],
    operands: list[Any],
    taps: BySite,
    consumer: Consumer,
) -> Results:
    (body,) = bodies
    num_constants, num_carried = jaxprs.scan_layout(equation)
    constants, rest = operands[:num_constants], consumer.arrays(operands[num_constants:])

    def step(carry: list[Any], slices: Results) -> tuple[list[Any], Results]:
        inputs, step_taps = slices
        outputs, ids = run(body, [*constants, *carry, *inputs], step_taps, consumer)
        return outputs[:num_carried], (outputs[num_carried:], ids)

    slices = rest[num_carried:], {site.key: taps[site.key] for site in body.sites}
    carry, (stacked, ids) = control_flow.scan(equation, step, rest[:num_carried], slices)
    return [*carry, *stacked], ids


def _run_cond(
    equation: Equation,
    bodies: list[LookupPlan],
    operands: list[Any],
    taps: BySite,
    consumer: Consumer,
) -> Results:
    choice, *inputs = operands
    padding = {site.key: _lookups.nothing_listed(site) for body in bodies for site in body.sites}

    def branch(body: LookupPlan) -> Callable[[], Results]:
        def run_branch() -> Results:
            outputs, ids = run(body, inputs, taps, consumer)
            return outputs, padding | ids

        return run_branch

    return control_flow.cond(equation, choice, [branch(body) for body in bodies])


_CONTROL_FLOW = {"remat2": _run_remat, "scan": _run_scan, "cond": _run_cond}


def _run_nested(
    equation: Equation,
    bodies: list[LookupPlan],
    operands: list[Any],
    taps: BySite,
    consumer: Consumer,
) -> Task[Results]:
    if run_control_flow := _CONTROL_FLOW.get(equation.primitive.name):
        return run_control_flow(equation, bodies, operands, taps, consumer)
    return (yield from _run(bodies[0], operands, taps, consumer))


def _only_reads_views(equation: Equation, operands: Sequence[Any], live: set[Var]) -> bool:
    """Whether an equation reads a view, and passes no gradient to its other operands.

    The view itself gets none here, or it would have been given as an array.
    """
    if not any(map(is_view, operands)):
        return False
    pairs = zip(equation.invars, operands, strict=True)
    others = [x for x, operand in pairs if isinstance(x, Var) and not is_view(operand)]
    if not all(map(jaxprs.is_plain_array, [*others, *equation.outvars])):
        return False
    return not passes_gradient(equation, live) or live.isdisjoint(others)


def _run_on_views(equation: Equation, operands: list[Any], consumer: Consumer) -> Task[list[Any]]:
    """Runs an equation that reads a view, and that the plan has no step for."""
    name = equation.primitive.name
    if bodies := jaxprs.bodies_of(equation):
        inputs = operands[len(operands) - len(jaxprs.body_operands(equation)) :]
        inputs = inputs[: jaxprs.scan_layout(equation)[0]] if name == "scan" else inputs
        plans = [_plan_without_gradient(body, inputs) for body in bodies]
        return (yield from _run_nested(equation, plans, operands, {}, consumer))[0]
    if name == "while" or jaxprs.body_of_call(equation) is not None:
        operands = [x if _may_enter(x) else consumer.array(x) for x in operands]
        if not any(map(is_view, operands)):
            return jaxprs.bind(equation, operands)
        return (_run_while if name == "while" else _run_custom)(equation, operands, consumer)
    return apply_to_views(equation, [view_or_array(x, consumer) for x in operands], consumer)


def _may_enter(value: object) -> bool:
    """Whether a value may be taken as it is into a `while`, or a function with its own derivative.

    A view whose reads have effects is only noting ids, and reads zeros. Those effects would keep
    a loop in the program, and on zeros it might never end.
    """
    if isinstance(value, StoredOrderView):
        return True
    view, ids = as_converted(value).source, jax.ShapeDtypeStruct((1,), jnp.int32)
    if not isinstance(view, TableView) or view.type.shape[:1] in [(), (0,)]:
        return False
    return view.is_remote or not jax.make_jaxpr(lambda ids: view.rows(ids))(ids).effects


def _run_while(equation: Equation, operands: list[Any], consumer: Consumer) -> list[Any]:
    def function(program: Program, constants: list[Any]) -> Callable[[list[Any]], list[Any]]:
        plan = _plan_without_gradient(program, constants)
        return lambda carry: run(plan, [*constants, *carry], {}, consumer)[0]

    goes_on, body = (function(*part) for part in jaxprs.while_parts(equation, operands))
    first = consumer.arrays(operands[jaxprs.carried_operands(equation).start :])
    return control_flow.while_loop(equation, lambda carry: goes_on(carry)[0], body, first)


def _run_custom(equation: Equation, operands: list[Any], consumer: Consumer) -> list[jax.Array]:
    """Runs a function with its own derivative. Tables are made whole only if that is taken."""
    tables = [as_converted(x).source if _is_uncopied_view(x) else None for x in operands]
    plan = _plan_without_gradient(for_reading(jaxprs.body_of_call(equation), tables), operands)
    in_place: dict[int, StoredOrderView] = {}

    def from_rows() -> list[jax.Array]:
        outputs, _ = finish(_run(plan, operands, {}, consumer))
        outputs = [in_stored_order(view_or_array(x, consumer)) for x in outputs]
        in_place.update({i: x for i, x in enumerate(outputs) if isinstance(x, StoredOrderView)})
        return consumer.arrays([x.stored if i in in_place else x for i, x in enumerate(outputs)])

    def from_tables() -> list[jax.Array]:
        outputs = jaxprs.bind(equation, consumer.arrays(operands))
        for index, like in in_place.items():
            outputs[index] = like.aligned(outputs[index], like.axis, consumer)
        return outputs

    (quick, own), (exact, others) = map(jaxprs.without_constants, (from_rows, from_tables))
    both = jax.custom_jvp(lambda own, _: quick(*own))
    both.defjvp(lambda values, tangents: jax.jvp(exact, values[1], tangents[1]))
    results = both(own, others)
    for index, like in in_place.items():
        results[index] = dataclasses.replace(like, stored=results[index])
    return results


def _is_uncopied_view(value: object) -> bool:
    """Whether a value is a view with its rows along the first axis, as a plan's inputs have."""
    if isinstance(value, StoredOrderView):
        return False
    return is_view(value) and as_converted(value).trained is None


def _is_float_array(value: object) -> bool:
    """Whether a value is an array whose lookups may have a kernel."""
    source = value.source if isinstance(value, ConvertedView) and value.is_plain else value
    return isinstance(source, jax.Array) and is_float(source) and source.size > 1


def _plan_without_gradient(program: Program, first_inputs: Sequence[Any]) -> LookupPlan:
    jaxpr, _ = jaxprs.open_program(program)
    tables = [_is_uncopied_view(x) or _is_float_array(x) for x in first_inputs]
    tables += [False] * (len(jaxpr.invars) - len(tables))
    return make_plan(program, tables, [False] * len(jaxpr.outvars))[0]


def call_on_views(fun: Callable[..., Any], params: PyTree, *args: Any, **kwargs: Any) -> PyTree:
    """`fun(params, ...)`, in which a lookup of a `TableView` reads only its rows.

    Lookups and bags of plain arrays get kernels, so `fun` must not write to those arrays.
    """
    trace = trace_call(lambda *a, **k: (None, fun(*a, **k)), 0, True, (params, *args), kwargs)
    plan = _plan_without_gradient(for_reading(trace.program, trace.inputs), trace.inputs)
    outputs, _ = run(plan, trace.inputs, {})
    return trace.result.fill(outputs)[1]
