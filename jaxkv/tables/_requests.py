"""Splitting a traced program where it asks for rows, so that their ids are known before it runs.

The program is traced once. The part that computes the ids then runs first, and the whole program is
given the answers. So it reads the very rows that were fetched, however another device would round.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxkv.core.tracing import ClosedProgram, Equation, Program, Var, evaluate, jaxprs
from jaxkv.sparse import TableView

_request = core.Primitive("jaxkv_request")
_request.def_abstract_eval(lambda ids, *, name, like: jax.core.ShapedArray(like.shape, like.dtype))


class Unforeseeable(Exception):
    """The rows that a function needs cannot be listed beforehand, for the reason given."""


class Site(NamedTuple):
    """A request of a program: its table, and where its ids are among all those of that table."""

    name: str
    places: slice


def request(name: str, ids: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Stands for an answer of the type `like` about a vector of ids, until a `Split` gives it."""
    return _request.bind(ids, name=name, like=like)


def requested(program: Program) -> Iterator[str]:
    """The table of each request in a program, at any depth."""
    for equation in jaxprs.open_program(program)[0].eqns:
        if equation.primitive is _request:
            yield equation.params["name"]
        for inner in jaxprs.inner_programs(equation):
            yield from requested(inner)


class Split:
    """A program with requests. Raises `Unforeseeable` if their ids cannot be computed first.

    Attributes:
        reads: The numbers of the inputs from which the ids are computed.
    """

    def __init__(self, program: ClosedProgram) -> None:
        self.program = jaxprs.without_dead_code(program)
        jaxpr = jaxprs.open_program(self.program)[0]
        self._sites: dict[Equation, Site] = {}
        sizes: dict[str, int] = {}
        for equation in jaxpr.eqns:
            if equation.primitive is _request:
                start = sizes.get(name := equation.params["name"], 0)
                sizes[name] = start + jaxprs.shape_of(equation.invars[0])[0]
                self._sites[equation] = Site(name, slice(start, sizes[name]))
            for inner in jaxprs.inner_programs(equation):
                for name in requested(inner):
                    raise Unforeseeable(
                        f"params{name} is looked up inside {jaxprs.describe([equation])}. Look "
                        "its rows up first, and pass them in."
                    )
        self._needed, variables = self._sources(jaxpr.eqns)
        self.reads = [index for index, own in enumerate(jaxpr.invars) if own in variables]

    @property
    def sites(self) -> list[Site]:
        """The requests, in the program's order."""
        return list(self._sites.values())

    def ids(self, inputs: Sequence[Any]) -> dict[str, jax.Array]:
        """Each table's ids, request after request, from the inputs that are listed in `reads`."""
        found: dict[str, list[jax.Array]] = {}

        def apply(equation: Equation, operands: list[Any]) -> list[Any]:
            if equation in self._sites:
                found.setdefault(self._sites[equation].name, []).append(operands[0])
            if equation in self._needed:
                return jaxprs.bind(equation, operands)
            return [None] * len(equation.outvars)

        given = dict(zip(self.reads, inputs, strict=True))
        evaluate(self.program, list(map(given.get, range(len(self.program.in_avals)))), apply)
        return {name: jnp.concatenate(ids) for name, ids in found.items()}

    def answered(self, inputs: Sequence[Any], answer: Callable[[Site], jax.Array]) -> list[Any]:
        """The program's results."""

        def apply(equation: Equation, operands: list[Any]) -> list[Any]:
            if equation in self._sites:
                return [answer(self._sites[equation])]
            return jaxprs.bind(equation, operands)

        return evaluate(self.program, inputs, apply)

    def _sources(self, equations: Sequence[Equation]) -> tuple[set[Equation], set[Var]]:
        """The equations and the variables on which the ids depend."""
        needed, variables = set(), set()
        for equation in reversed(equations):
            if not variables.isdisjoint(equation.outvars):
                if equation in self._sites:
                    name = self._sites[equation].name
                    raise Unforeseeable(
                        f"the rows of params{name} choose which ids are looked up. Choose them "
                        "beforehand with `Trainer.apply`, and pass them in the batch."
                    )
                if equation.effects:  # It would show if this ran twice.
                    raise Unforeseeable(
                        f"the ids come from {jaxprs.describe([equation])}, which has a side "
                        "effect. Pass them in the batch."
                    )
                needed.add(equation)
            if equation in needed or equation in self._sites:
                variables.update(x for x in equation.invars if isinstance(x, Var))
        return needed, variables


class RequestingView(TableView):
    """A table whose lookups are requests. Nothing else can read it."""

    is_remote = True  # A gradient's ids then wait for no weight.

    def __init__(self, name: str, like: jax.ShapeDtypeStruct) -> None:
        self.name, self._like = name, like

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return self._like

    def rows(self, ids: jax.Array) -> jax.Array:
        like = jax.ShapeDtypeStruct((len(ids), *self._like.shape[1:]), self._like.dtype)
        return request(self.name, ids, like)

    def whole(self) -> jax.Array:
        raise Unforeseeable(
            f"params{self.name} is read in another way than by a lookup. Look up a part of its "
            "rows at a time."
        )
