"""Running a planned program so that its lookups can be differentiated one by one.

A zero, the *tap*, is added to the result of each lookup. The gradient with respect to a tap is
the gradient of the rows read, and the table itself is never differentiated.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.sparse import _jaxpr
from jaxkv.sparse._jaxpr import Equation, Var
from jaxkv.sparse._plan import Cast, Identity, Lookup, Nested, Plan
from jaxkv.sparse._view import TableView, as_array

BySite = dict[int, jax.Array]
Results = tuple[list[Any], BySite]


class _CastTable(NamedTuple):
    """A table whose casts are put off, so that a lookup casts only the rows that it reads."""

    array: jax.Array | TableView
    casts: tuple[Equation, ...]

    def cast(self, values: jax.Array) -> jax.Array:
        for equation in self.casts:
            (values,) = _jaxpr.bind(equation, [values])
        return values


def run(plan: Plan, inputs: Sequence[Any], taps: BySite) -> Results:
    """Returns the program's outputs, and the ids that each site has read."""
    outputs, ids = _run(plan, inputs, taps)
    return _as_arrays(outputs), ids


def _run(plan: Plan, inputs: Sequence[Any], taps: BySite) -> Results:
    jaxpr, constants = _jaxpr.open_program(plan.program)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))
    ids: BySite = {}

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [values[atom] if isinstance(atom, Var) else atom.val for atom in atoms]

    for index, equation in enumerate(jaxpr.eqns):
        operands = read(equation.invars)
        new_ids: BySite = {}
        match plan.steps.get(index):
            case Identity():
                results: list[Any] = [_pass_on(equation, _as_table(operands[0]))]
            case Cast():
                array, casts = _as_table(operands[0])
                results = [_CastTable(array, (*casts, equation))]
            case Lookup() as step:
                results, new_ids = _run_lookup(equation, step, operands, taps)
            case Nested(bodies):
                run_nested = _CONTROL_FLOW.get(equation.primitive.name, _run_call)
                results, new_ids = run_nested(equation, bodies, operands, taps)
            case _:
                results = _jaxpr.bind(equation, _as_arrays(operands))
        values.update(zip(equation.outvars, results, strict=True))
        ids.update(new_ids)
    return read(jaxpr.outvars), ids


def _pass_on(equation: Equation, table: _CastTable) -> _CastTable:
    if not isinstance(table.array, TableView):
        return table._replace(array=_jaxpr.bind(equation, [table.array])[0])
    # A view has a placement of its own; of these operations only this one concerns its rows.
    stops = equation.primitive.name == "stop_gradient"
    return table._replace(casts=(*table.casts, equation)) if stops else table


def _run_lookup(equation: Equation, step: Lookup, operands: list[Any], taps: BySite) -> Results:
    table, indices = _as_table(operands[0]), operands[1:]
    if isinstance(table.array, TableView):
        rows = step.read.from_entries(table.array.rows(step.read.clamped_ids(indices).reshape(-1)))
    else:
        (rows,) = _jaxpr.bind(equation, [table.array, *indices])
    ids = _jaxpr.as_varying(step.read.ids(indices))
    if step.site:
        rows = rows + taps[step.site.key]
    if table.casts or isinstance(table.array, TableView):
        rows = step.read.restore_fill(table.cast(rows), ids)
    return [rows], {step.site.key: ids} if step.site else {}


def _run_call(equation: Equation, bodies: list[Plan], operands: list[Any], taps: BySite) -> Results:
    return _run(bodies[0], operands, taps)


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
    num_constants, num_carried = _jaxpr.scan_layout(equation)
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
    padding = {
        site.key: _jaxpr.as_varying(
            jnp.full(site.stack + site.read.ids_shape, site.read.table_shape[0], jnp.int32)
        )
        for body in bodies
        for site in body.sites
    }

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


def _as_table(value: Any) -> _CastTable:
    return value if isinstance(value, _CastTable) else _CastTable(value, ())


def _as_arrays(values: Sequence[Any]) -> list[Any]:
    return [table.cast(as_array(table.array)) for table in map(_as_table, values)]
