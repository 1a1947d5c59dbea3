"""Running a planned program so that its lookups can be differentiated one by one.

A zero, the *tap*, is added to the result of each lookup. The gradient with respect to a tap is
the gradient of the rows read, and the table itself is never differentiated. Rows that are only
summed in bags are tapped after the sum.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv import kernels, sparse
from jaxkv.sparse import Request, TableView
from jaxkv.tracing import Equation, Var, jaxprs

from . import _lookups
from ._lookups import Listing
from ._plan import Cast, Copies, Gate, Identity, Lookup, Nested, Plan, Pool, Site, Skip, make_plan
from ._row_reads import RowRead
from ._trace import trace_call
from ._waves import Task, finish, in_waves

BySite = dict[int, jax.Array]
Results = tuple[list[Any], dict[int, Any]]
"""A program's outputs, and each site's `Listing`."""


class _Unpooled(NamedTuple):
    """A site's listing until its bags are summed, with a function of the factors that sums them."""

    ids: jax.Array
    pool: Callable[[Any], jax.Array] | None


class _Table(NamedTuple):
    """A table whose casts and copies are put off, so that a lookup pays only for its rows.

    Attributes:
        array: The table as it came.
        mesh: The mesh that it came on.
        casts: The functions to apply to whatever is read from it.
        trained: If it stands for a stack of copies, whether a gradient flows through each.
    """

    array: jax.Array | TableView
    mesh: jax.sharding.AbstractMesh
    casts: tuple[Callable[[jax.Array], jax.Array], ...] = ()
    trained: jax.Array | None = None

    @property
    def is_plain(self) -> bool:
        """Whether `array` has the form that the program's equations expect."""
        return self.trained is None and not isinstance(self.array, TableView)

    def then(self, cast: Callable[[jax.Array], jax.Array]) -> "_Table":
        return self._replace(casts=(*self.casts, cast))

    def cast(self, values: jax.Array) -> jax.Array:
        for cast in self.casts:
            values = cast(values)
        return values

    def whole(self) -> jax.Array:
        values = self.cast(sparse.as_array(self.array))
        if self.trained is None:
            return values
        copies = lax.broadcast(values, self.trained.shape)
        return jnp.where(sparse.per_row(self.trained, copies), copies, lax.stop_gradient(copies))


def run(plan: Plan, inputs: Sequence[Any], taps: BySite) -> Results:
    """Returns the program's outputs, and the rows that each site has read."""
    outputs, listings = finish(_run(plan, inputs, taps))
    return _as_arrays(outputs), listings


def _run(plan: Plan, inputs: Sequence[Any], taps: BySite) -> Task[Results]:
    jaxpr, constants = jaxprs.open_program(plan.program)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
    listings: dict[int, Any] = {}

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [values[atom] if isinstance(atom, Var) else atom.val for atom in atoms]

    def run_equation(index: int) -> Task[None]:
        equation = jaxpr.eqns[index]
        operands = read(equation.invars)
        found: dict[int, Any] = {}
        match plan.steps.get(index):
            case Identity():
                results: list[Any] = [_pass_on(equation, _as_table(operands[0]))]
            case Cast(dtype):
                results = [_as_table(operands[0]).then(operator.methodcaller("astype", dtype))]
            case Copies(shape, old_axes):
                table = _as_table(operands[0])
                trained = True if table.trained is None else table.trained
                results = [table._replace(trained=lax.broadcast_in_dim(trained, shape, old_axes))]
            case Gate(spread):
                results = [_gated(_as_table(operands[2]), spread, *read(spread.invars))]
            case Skip():
                results = [None]
            case Lookup() as step:
                results, found = yield from _run_lookup(equation, step, operands, taps)
            case Pool(site):
                factors = None if site.pooling is None else values.get(site.pooling.factors)
                results, found = _run_pool(
                    equation, site, operands, listings[site.key], factors, taps
                )
            case Nested(bodies) if run_nested := _CONTROL_FLOW.get(equation.primitive.name):
                results, found = run_nested(equation, bodies, operands, taps)
            case Nested(bodies):
                results, found = yield from _run(bodies[0], operands, taps)
            case _:
                with equation.ctx.manager:
                    results = jaxprs.bind(equation, _as_arrays(operands))
        values.update(zip(equation.outvars, results, strict=True))
        listings.update(found)

    yield from in_waves(jaxpr.eqns, run_equation, values)
    return read(jaxpr.outvars), listings


def _pass_on(equation: Equation, table: _Table) -> _Table:
    if table.is_plain:
        return table._replace(array=jaxprs.bind(equation, [table.array])[0])
    # The other operations name or place an array that is never made.
    return table.then(lax.stop_gradient) if equation.primitive.name == "stop_gradient" else table


def _gated(table: _Table, spread: Equation, flags: Any) -> _Table:
    trained = jnp.asarray(True if table.trained is None else table.trained)
    taken = lax.broadcast_in_dim(flags, trained.shape, spread.params["broadcast_dimensions"])
    return table._replace(trained=trained & taken.astype(bool))


def _run_lookup(
    equation: Equation, step: Lookup, operands: list[Any], taps: BySite
) -> Task[Results]:
    table, read, site = _as_table(operands[0]), step.read, step.site
    fetched = None
    if isinstance(table.array, TableView) and table.array.is_remote:
        [fetched] = yield [Request(table.array, read.clamped_ids(operands[1:]))]
    is_pooled = site is not None and site.pooling is not None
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
    may_pool = table.is_plain and kernels.may_apply(_lookups.POOLING, table.array, operands[1:])
    pool = functools.partial(_lookups.pool, equation, read, table.array, operands[1:])
    return [rows], {site.key: _Unpooled(listed, pool if may_pool else None)}


def _run_pool(
    equation: Equation, site: Site, operands: list[Any], bags: _Unpooled, factors: Any, taps: BySite
) -> Results:
    """Where a kernel pools, the rows that were worked out for `operands` are never used."""
    if factors is not None:
        shape, factors = site.read.ids_shape, _as_table(factors).whole()
        factors = jnp.broadcast_to(jnp.reshape(factors, jnp.shape(factors)[: len(shape)]), shape)
    sums = jaxprs.bind(equation, operands)[0] if bags.pool is None else bags.pool(factors)
    sums = sums + sparse.moved_to(sparse.mesh_of(sums), taps[site.key])
    factors = None if factors is None else jaxprs.as_varying(sparse.unsplit(factors))
    return [sums], {site.key: Listing(bags.ids, factors)}


def _read_rows(
    equation: Equation, read: RowRead, table: _Table, operands: list[Any], fetched: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the rows before any cast, their ids, and the ids that a gradient flows to."""
    indices, padding = [sparse.unsplit(index) for index in operands], read.table_shape[0]
    if table.is_plain:
        rows = _lookups.gather(equation, read, sparse.as_array(table.array), operands)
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
    equation: Equation, bodies: list[Plan], operands: list[Any], taps: BySite
) -> Results:
    prevent_cse = equation.params["prevent_cse"]
    return jax.checkpoint(
        lambda: run(bodies[0], operands, taps),
        policy=equation.params["policy"],
        prevent_cse=any(prevent_cse) if isinstance(prevent_cse, tuple) else prevent_cse,
    )()


def _run_scan(equation: Equation, bodies: list[Plan], operands: list[Any], taps: BySite) -> Results:
    (body,) = bodies
    num_constants, num_carried = jaxprs.scan_layout(equation)
    constants, rest = operands[:num_constants], _as_arrays(operands[num_constants:])

    def step(carry: list[Any], slices: Results) -> tuple[list[Any], Results]:
        inputs, step_taps = slices
        outputs, ids = run(body, [*constants, *carry, *inputs], step_taps)
        return outputs[:num_carried], (outputs[num_carried:], ids)

    scanned: tuple[list[Any], Results] = lax.scan(
        step,
        rest[:num_carried],
        (rest[num_carried:], {site.key: taps[site.key] for site in body.sites}),
        **{name: equation.params[name] for name in ("length", "reverse", "unroll")},
    )
    carry, (stacked, ids) = scanned
    return [*carry, *stacked], ids


def _run_cond(equation: Equation, bodies: list[Plan], operands: list[Any], taps: BySite) -> Results:
    choice, *inputs = operands
    padding = {site.key: _lookups.nothing_listed(site) for body in bodies for site in body.sites}

    def branch(body: Plan) -> Callable[[], Results]:
        def run_branch() -> Results:
            outputs, ids = run(body, inputs, taps)
            return outputs, padding | ids

        return run_branch

    branches = [branch(body) for body in bodies]
    platforms = equation.params.get("branches_platforms")
    if platforms is None:
        return lax.switch(choice, branches)
    # A plain switch would compile the branches of other platforms too.
    by_platform = {
        name: function
        for names, function in zip(platforms, branches, strict=True)
        for name in names or ["default"]
    }
    return lax.platform_dependent(**by_platform)


_CONTROL_FLOW = {"remat2": _run_remat, "scan": _run_scan, "cond": _run_cond}


def _as_table(value: Any) -> _Table:
    return value if isinstance(value, _Table) else _Table(value, sparse.mesh_of(value))


def _as_arrays(values: Sequence[Any]) -> list[Any]:
    return [_as_table(value).whole() for value in values]


def call_on_views(fun: Callable[..., Any], params: Any, *args: Any, **kwargs: Any) -> Any:
    """`fun(params, ...)`, in which a lookup of a `TableView` reads only its rows."""
    trace = trace_call(lambda *a, **k: (None, fun(*a, **k)), 0, True, (params, *args), kwargs)
    views = [isinstance(leaf, TableView) for leaf in trace.inputs]
    plan, _ = make_plan(trace.program, views, [False] * len(trace.program.out_avals))
    outputs, _ = run(plan, trace.inputs, taps={})
    return trace.result.fill(outputs)[1]
