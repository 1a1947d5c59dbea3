"""Splitting a traced program where it asks for rows, so that their ids are known before it runs.

The program is traced once. The part that computes the ids then runs first, and the whole program is
given the answers. So it reads the very rows that were fetched, however another device would round.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxkv.core import flatten
from jaxkv.core.tracing import ClosedProgram, Equation, Program, Var, evaluate, jaxprs
from jaxkv.kernels import Lookup, look_up
from jaxkv.sparse import TableView, pad_out_of_range

_request = core.Primitive("jaxkv_request")
_request.def_abstract_eval(
    lambda *_, name, like, pooling: jax.core.ShapedArray(like.shape, like.dtype)
)


class Unforeseeable(Exception):
    """The rows that a function needs cannot be listed beforehand, for the reason given."""


Pooling = Callable[..., jax.Array]
"""Sums bags. It takes an array of rows, the place of each id there, and further operands."""


class Site(NamedTuple):
    """A request of a program: its table, and where its ids are among all those of that table."""

    name: str
    places: slice
    pooling: Pooling | None


def request(name: str, ids: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Stands for an answer of the type `like` about a vector of ids, until a `Split` gives it."""
    return _request.bind(ids, name=name, like=like, pooling=None)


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
                self._sites[equation] = Site(
                    name, slice(start, sizes[name]), equation.params["pooling"]
                )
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

    def answered(
        self, inputs: Sequence[Any], answer: Callable[[Site, list[Any]], jax.Array]
    ) -> list[Any]:
        """The program's results. `answer` is also given the further operands of a `pooling`."""

        def apply(equation: Equation, operands: list[Any]) -> list[Any]:
            if equation in self._sites:
                return [answer(self._sites[equation], operands[1:])]
            return jaxprs.bind(equation, operands)

        return evaluate(self.program, inputs, apply)

    def _sources(self, equations: Sequence[Equation]) -> tuple[set[Equation], set[Var]]:
        """The equations and the variables on which the ids depend."""
        needed: set[Equation] = set()
        variables: set[Var] = set()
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
            used = equation.invars if equation in needed else equation.invars[:1]
            if equation in needed or equation in self._sites:
                variables.update(x for x in used if isinstance(x, Var))
        return needed, variables


class RequestingView(TableView):
    """A table whose lookups are requests. Nothing else can read it."""

    is_remote = True  # A gradient's ids then wait for no weight.
    pools = True

    def __init__(self, name: str, like: jax.ShapeDtypeStruct) -> None:
        self.name, self._like = name, like

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return self._like

    def rows(self, ids: jax.Array) -> jax.Array:
        like = jax.ShapeDtypeStruct((len(ids), *self._like.shape[1:]), self._like.dtype)
        return request(self.name, ids, like)

    def pooled(self, lookup: Lookup) -> jax.Array:
        ids, pooling, operands = self._taken_apart(lookup)
        if lookup.factors is not None:  # They may be trained, and a request has no derivative.
            places = jnp.where(ids < self._like.shape[0], jnp.arange(len(ids), dtype=ids.dtype), -1)
            return pooling(self.rows(ids), places, *operands)
        like = dataclasses.replace(lookup, table=self._like, row_axes=1).type  # type: ignore[arg-type]
        return _request.bind(ids, *operands, name=self.name, like=like, pooling=pooling)

    def _taken_apart(self, lookup: Lookup) -> tuple[jax.Array, Pooling, list[jax.Array]]:
        """A vector of a lookup's ids, with padding for those that read `fill`, and the rest."""
        num_rows, shape, fill = self._like.shape[0], lookup.ids.shape, lookup.fill
        ids = pad_out_of_range(lookup.ids, num_rows)
        if fill is None:
            ids = jnp.where(lookup.ids < 0, 0, jnp.minimum(ids, num_rows - 1))
        operands, structure = flatten((lookup.factors, lookup.offsets))

        def pooling(rows: jax.Array, places: jax.Array, *operands: jax.Array) -> jax.Array:
            factors, offsets = structure.unflatten(operands)
            bags = places.reshape(shape), factors, offsets
            return look_up([Lookup(rows, *bags, pools=True, fill=fill, is_vectorized=True)])[0]

        return ids.reshape(-1), pooling, operands

    def whole(self) -> jax.Array:
        raise Unforeseeable(
            f"params{self.name} is read in another way than by a lookup. Look up a part of its "
            "rows at a time."
        )
