"""What the program around a kernel does with a table, where a kernel would cost the whole of it.

JAX shows a lowering rule its own equation only, and has no public way to see the others. So this
module, alone, reads them from the calls that are lowering them. If it cannot, XLA does the work.
"""

import collections
import inspect
import weakref
from collections.abc import Iterator
from typing import Any

from jax.interpreters import mlir

from jaxkv.core.tracing import Equation, Jaxpr, Var, jaxprs
from jaxkv.kernels.reference import SCATTER_ADD

PRIMITIVE_NAME = "jaxkv_kernel"

_CONTROL_FLOW = ("cond", "scan", "while")  # XLA shares and fuses no work across these.
_MAKE_ARRAYS = (PRIMITIVE_NAME, "scatter", "scatter-add", SCATTER_ADD, *_CONTROL_FLOW)
_IDENTITIES = ("copy", "name", "pvary", "reshard", "sharding_constraint", "stop_gradient")

_COMPUTED = "the table is computed, and XLA computes only the rows that are read"
_READ_TWICE = "the table is also looked up in plain JAX, and XLA would copy it for two readers"
_UNKNOWN = "this version of JAX does not show where the table comes from"


class _Index:
    """The equation that makes each variable of a program, and those that use it."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.makers = {var: equation for equation in jaxpr.eqns for var in equation.outvars}
        self.users = collections.defaultdict(list)
        for equation in jaxpr.eqns:
            for var in (atom for atom in equation.invars if isinstance(atom, Var)):
                self.users[var].append(equation)

    def origin(self, atom: Any) -> tuple[Any, str | None]:
        """The first variable with this value, and the name of the operation that makes it."""
        maker = self.makers.get(atom) if isinstance(atom, Var) else None
        name = None if maker is None else maker.primitive.name
        return self.origin(maker.invars[0]) if maker and name in _IDENTITIES else (atom, name)


_indices: weakref.WeakKeyDictionary[Jaxpr, _Index] = weakref.WeakKeyDictionary()


def obstacle_for(position: int, is_lookup: bool) -> str | None:
    """Why the equation that is being lowered should leave the table at `position` to XLA."""
    obstacle: str | None = _UNKNOWN
    for jaxpr, equation in _levels():
        if equation.primitive.name in _CONTROL_FLOW:
            return None
        if -position > len(equation.invars):
            return _UNKNOWN
        index = _indices[jaxpr] = _indices.get(jaxpr) or _Index(jaxpr)
        table, maker = index.origin(equation.invars[position])
        if not isinstance(table, Var):
            return None
        # Two equal lookups become one in XLA, but a kernel's and XLA's would not.
        if is_lookup and any(_gathers(x, table) for x in index.users[table] if x is not equation):
            return _READ_TWICE
        if table not in jaxpr.invars:
            return None if maker is None or maker in _MAKE_ARRAYS else _COMPUTED
        # A call's inputs are its last operands. Those of the whole program are in memory.
        obstacle, position = None, jaxpr.invars.index(table) - len(jaxpr.invars)
    return obstacle


def _levels() -> Iterator[tuple[Jaxpr, Equation]]:
    """Each program that is being lowered, from the innermost, with the equation that it is at."""
    frame, lowering = inspect.currentframe(), inspect.unwrap(mlir.jaxpr_subcomp).__code__
    while frame := frame and frame.f_back:
        if frame.f_code is lowering and {"jaxpr", "eqn"} <= frame.f_locals.keys():
            yield jaxprs.open_program(frame.f_locals["jaxpr"])[0], frame.f_locals["eqn"]


def _gathers(equation: Equation, table: Any) -> bool:
    """Whether an equation looks a table up, itself or in a function that it calls."""
    if not any(atom is table for atom in equation.invars):
        return False
    if equation.primitive.name in _CONTROL_FLOW or equation.primitive.name == "gather":
        return equation.primitive.name == "gather"
    bodies = [jaxprs.open_program(program)[0] for program in jaxprs.called_programs(equation)]
    return any(
        _gathers(inner, var)
        for body in bodies
        for var, atom in zip(reversed(body.invars), reversed(equation.invars), strict=False)
        if atom is table
        for inner in body.eqns
    )
