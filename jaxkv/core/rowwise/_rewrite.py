"""Moving lookups ahead of the row-wise work on a table, so that `f(t)[ids]` becomes `f(t[ids])`.

The program is run again under a trace. A chosen lookup makes its rows from those of the arrays
behind it, and the work on whole tables is then dropped unless something else uses it.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv.core import is_trainable
from jaxkv.core.tracing import (
    Atom,
    ClosedProgram,
    Equation,
    EquationPath,
    Program,
    Var,
    control_flow,
    evaluate,
    jaxprs,
)

from ._claims import Claim, Claims
from ._graph import ArrayNode, Places, gathered
from ._rows import RowMaker
from ._windows import Windows

_Values = MutableMapping[ArrayNode, Any]


class _PlacedEquation(NamedTuple):
    """An equation with its nodes. `claims` are its own as a lookup, or those inside its bodies."""

    path: EquationPath
    operands: list[ArrayNode]
    results: list[ArrayNode]
    bodies: list["_Body"]
    claims: set[Claim]


class _Body(NamedTuple):
    """A program as a graph. A scan's body has one more input, which is the number of the turn."""

    inputs: list[ArrayNode]
    steps: list[_PlacedEquation]
    outputs: list[ArrayNode]


class Rewriter:
    """Finds the lookups of a program that could be made in the inputs numbered in `tables`.

    `views` are those of them in which any read of a few rows is worth moving, as in `Claims`.
    """

    def __init__(self, program: Program, tables: Collection[int], views: Collection[int]) -> None:
        self._constants: dict[ArrayNode, Any] = {}
        inputs = [ArrayNode(var.aval) for var in jaxprs.open_program(program)[0].invars]
        self._nodes: list[ArrayNode] = []  # It grows when a lookup is followed into a scan's stack.
        self._main = self._body(program, inputs, ())
        claims = Claims({inputs[number]: number for number in tables}, views, self._nodes)
        _add_claims(self._main, claims)

    @property
    def claims(self) -> set[Claim]:
        return _claims_in([self._main])

    def rewritten(self, claims: Collection[Claim], for_gradient: bool) -> ClosedProgram:
        """The program in which the lookups with any of these claims are moved.

        A lookup in an array that is made whole anyway is moved only `for_gradient`.
        """
        inputs, wholes = self._main.inputs, set(self._main.outputs)
        tables = {inputs[claim.input]: claim.is_stack for claim in claims}
        _add_wholes(self._main, set(claims), wholes)

        def run(*arrays: jax.Array) -> list[jax.Array]:
            values = collections.ChainMap(dict(zip(inputs, arrays, strict=True)), self._constants)
            return _Replay(set(claims), tables, wholes, for_gradient, values).body(self._main)

        return jaxprs.without_dead_code(jax.make_jaxpr(run)(*(node.aval for node in inputs)))

    def _body(self, program: Program, inputs: list[ArrayNode], calls: EquationPath) -> _Body:
        steps = []

        def record(equation: Equation, operands: list[ArrayNode]) -> list[ArrayNode]:
            steps.append(self._step((*calls, equation), operands))
            return steps[-1].results

        taken = inputs[: len(jaxprs.open_program(program)[0].invars)]  # All but a scan's turn.
        return _Body(inputs, steps, evaluate(program, taken, record, self._constant))

    def _step(self, path: EquationPath, operands: list[ArrayNode]) -> _PlacedEquation:
        equation = path[-1]
        results = [ArrayNode(x.aval, path, operands, i) for i, x in enumerate(equation.outvars)]
        if equation.primitive.name == "while":
            bodies = self._while_bodies(path, operands)
        elif not (programs := jaxprs.bodies_of(equation)):
            bodies = []
        elif equation.primitive.name == "scan":
            bodies = [self._body(programs[0], self._scan_inputs(path, operands), path)]
        else:
            inputs = operands[len(operands) - len(jaxprs.body_operands(equation)) :]
            bodies = [self._body(program, inputs, path) for program in programs]
            for result in [] if equation.effects else results:
                result.inner = [body.outputs[result.index] for body in bodies].copy
        sources = [*operands, *(node for body in bodies for node in body.outputs)]
        is_constant = not equation.effects and all(node.is_constant for node in sources)
        for result in results:
            result.is_constant = is_constant
        self._nodes += results
        return _PlacedEquation(path, operands, results, bodies, set())

    def _while_bodies(self, path: EquationPath, operands: list[ArrayNode]) -> list[_Body]:
        """The condition and the body. A lookup is followed out of them only into a constant."""
        carry = [ArrayNode(var.aval) for var in path[-1].outvars]
        parts = jaxprs.while_parts(path[-1], operands)
        return [self._body(program, [*constants, *carry], path) for program, constants in parts]

    def _scan_inputs(self, path: EquationPath, operands: list[ArrayNode]) -> list[ArrayNode]:
        """A turn's slice of stacked tables can also be read where it lies in the stack."""
        num_constants, num_carried = jaxprs.scan_layout(path[-1])
        jaxpr, _ = jaxprs.open_program(jaxprs.bodies_of(path[-1])[0])
        own = [ArrayNode(var.aval) for var in jaxpr.invars[num_constants:]]
        turn = ArrayNode(jax.typeof(np.int32(0)), is_constant=True)

        def in_stack(stack: ArrayNode) -> list[ArrayNode]:
            pick = functools.partial(lax.dynamic_index_in_dim, keepdims=False)
            program = jax.make_jaxpr(pick)(stack.aval, turn.aval)
            return self._body(program, [stack, turn], path).outputs

        for node, stack in list(zip(own, operands[num_constants:], strict=True))[num_carried:]:
            node.is_constant = stack.is_constant
            node.inner = functools.cache(functools.partial(in_stack, stack))
        return [*operands[:num_constants], *own, turn]

    def _constant(self, atom: Atom, value: Any) -> ArrayNode:
        is_number = not isinstance(atom, Var) and not jaxprs.shape_of(atom)
        self._constants[node := ArrayNode(atom.aval, is_constant=is_number)] = value
        return node


def _add_claims(body: _Body, claims: Claims) -> None:
    for step in body.steps:
        for inner in step.bodies:
            _add_claims(inner, claims)
        is_single = step.results and not step.bodies
        step.claims.update(claims.of(step.results[0]) if is_single else _claims_in(step.bodies))


def _claims_in(bodies: Sequence[_Body]) -> set[Claim]:
    return {claim for body in bodies for step in body.steps for claim in step.claims}


def _add_wholes(body: _Body, claims: set[Claim], wholes: set[ArrayNode]) -> None:
    """Extends `wholes`, the arrays that must be made whole, with all that they depend on.

    A table that is read only by a moved lookup is not added.
    """
    for step in reversed(body.steps):
        if wholes.isdisjoint(step.results) and not step.path[-1].effects:
            continue
        if claims.isdisjoint(step.claims):
            wholes.update(step.operands)
        elif not step.bodies:
            wholes.update(step.operands[1:])
        for inner in step.bodies:
            wholes.update(inner.outputs)
            _add_wholes(inner, claims, wholes)


@dataclasses.dataclass(frozen=True)
class _Replay:
    """Runs bodies in the ambient trace, with the claimed lookups moved.

    Attributes:
        tables: For each claimed input, whether it is a stack.
        wholes: The arrays that are needed whole.
    """

    claims: set[Claim]
    tables: dict[ArrayNode, bool]
    wholes: set[ArrayNode]
    for_gradient: bool
    values: _Values

    def body(self, body: _Body) -> list[jax.Array]:
        for step in body.steps:
            self.values.update(zip(step.results, self._results(step), strict=True))
        return [self.values[node] for node in body.outputs]

    def _results(self, step: _PlacedEquation) -> list[jax.Array]:
        equation, operands = step.path[-1], [self.values[node] for node in step.operands]
        if self.claims.isdisjoint(step.claims):
            return jaxprs.bind(jaxprs.located(step.path), operands)
        match equation.primitive.name:
            case "remat2":
                return control_flow.remat(equation, self._nested(step.bodies[0]))
            case "cond":
                return control_flow.cond(equation, operands[0], [*map(self._nested, step.bodies)])
            case "scan":
                return self._scan(equation, step.bodies[0], operands)
            case "while":
                return self._while(equation, step.bodies, operands)
        if step.bodies:
            return self.body(step.bodies[0])
        with jaxprs.at_line_of(jaxprs.located(step.path)):
            return [self._looked_up(step, operands)]

    def _looked_up(self, step: _PlacedEquation, operands: list[jax.Array]) -> jax.Array:
        (source, *_), (result,) = step.operands, step.results
        windows = Windows.of(result)
        is_made = source in self.wholes and source.operation is not None
        assert windows
        if is_made and not self.for_gradient:
            return jaxprs.bind(result.equation, operands)[0]
        read = functools.partial(_TableRowMaker(self.values, self.tables).of, source)
        rows = jaxprs.varying_as(windows.whole(operands[1:], read), result.aval)
        if not is_made or not is_trainable(result.aval):
            return rows
        # A sum that is made again may round differently. A score that is looked up would then not
        # equal itself among all the scores, and its rank would be off by one.
        exact, fixed = lax.stop_gradient((jaxprs.bind(result.equation, operands)[0], rows))
        return jnp.where(jnp.isfinite(fixed), exact + (rows - fixed), rows)

    def _nested(self, body: _Body, given: Any = ()) -> Callable[[], list[jax.Array]]:
        """The body as a function, whose values stay in the trace that calls it."""

        def run() -> list[jax.Array]:
            values = collections.ChainMap(dict(given), self.values)
            return dataclasses.replace(self, values=values).body(body)

        return run

    def _scan(self, equation: Equation, body: _Body, operands: list[jax.Array]) -> list[jax.Array]:
        num_constants, num_carried = jaxprs.scan_layout(equation)
        rest = [*operands[num_constants:], lax.iota(np.int32, equation.params["length"])]

        def turn(
            carry: list[jax.Array], slices: list[jax.Array]
        ) -> tuple[list[jax.Array], list[jax.Array]]:
            given = zip(body.inputs[num_constants:], [*carry, *slices], strict=True)
            outputs = self._nested(body, given)()
            return outputs[:num_carried], outputs[num_carried:]

        carry, stacked = control_flow.scan(equation, turn, rest[:num_carried], rest[num_carried:])
        return [*carry, *stacked]

    def _while(
        self, equation: Equation, bodies: list[_Body], operands: list[jax.Array]
    ) -> list[jax.Array]:
        def run(body: _Body, carry: list[jax.Array]) -> list[jax.Array]:
            carried = body.inputs[len(body.inputs) - len(carry) :]
            return self._nested(body, zip(carried, carry, strict=True))()

        goes_on, body = (functools.partial(run, body) for body in bodies)
        first = operands[jaxprs.carried_operands(equation).start :]
        return control_flow.while_loop(equation, lambda carry: goes_on(carry)[0], body, first)


class _TableRowMaker(RowMaker):
    def __init__(self, values: _Values, tables: dict[ArrayNode, bool]) -> None:
        super().__init__()
        self._values, self._tables = values, tables

    def whole(self, node: ArrayNode) -> Any:
        """An array inside a call that ran unchanged has no value yet, and is computed again."""
        if node in self._values:
            return self._values[node]
        operands = [self.of(operand, None) for operand in node.operands]
        return jaxprs.bind(jaxprs.located(node.path), operands)[node.index]

    def looked_up(self, node: ArrayNode, places: Places) -> jax.Array:
        axis, whole = places.axis, self.of(node, None)
        if node not in self._tables or axis != self._tables[node] or max(places.ids) > axis:
            return gathered(whole, places)
        if axis == 0 or 0 in places.ids:
            return _listing_trained_rows(whole, places)
        count, fields = len(places), node.shape[0]
        ids, *flags = _tiled(fields, places.ids[1], places.needed, places.trained)
        each = Places({0: jnp.repeat(lax.iota(np.int32, fields), count), 1: ids}, 1, *flags)
        return _listing_trained_rows(whole, each).reshape(places.shape_in(node))


def _tiled(times: int, *vectors: Any) -> Iterator[Any]:
    return (None if vector is None else jnp.tile(vector, times) for vector in vectors)


def _listing_trained_rows(table: jax.Array, places: Places) -> jax.Array:
    """A lookup that touches no row for which there can be no gradient.

    An id out of range reads the nearest row, as in `table[ids]`, and is padding in the gradient.
    """
    ids, count = places.ids[places.axis], table.shape[places.axis]
    outside = jnp.where(ids == 0, -1, count)
    if places.trained is not None:
        ids = jnp.where(places.trained | ((ids > 0) & (ids < count - 1)), ids, outside)
    if places.needed is not None:
        ids = jnp.where(places.needed, ids, outside)
    with jax.named_scope(jaxprs.STACKED_ROWS) if places.axis else contextlib.nullcontext():
        return gathered(table, places.at(places.axis, ids), "promise_in_bounds")
