"""Functions with a derivative of their own, which are row-wise if it is too.

Both were traced for whole arrays, so each is run equation by equation on the rows.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkv.core import is_trainable
from jaxkv.core.tracing import Atom, Equation, Program, Var, evaluate, jaxprs

Axes = list[int | None]
_RowAxes = dict[Var, int | None]


class CustomDerivatives(NamedTuple):
    """Extends `operand_axes` and `bind_rows`, which it is given, to `custom_jvp` functions."""

    axes: Callable[[Equation, int], Axes | None]
    bind: Callable[[Equation, Sequence[Any], Mapping[int, int]], list[Any]]

    def custom_axes(self, equation: Equation, axis: int) -> Axes | None:
        """The operands' row axes in a `custom_jvp` function, and in its derivative."""
        plain = self._input_axes(jaxprs.body_of_call(equation), axis)
        if plain is None or (derivative := _derivative(equation)) is None:
            return None
        found = self._input_axes(derivative, axis)
        if found is None:
            return None
        count, axes = len(plain), []
        tangents = dict(zip(_floats(equation), found[count:], strict=True))
        for i in range(count):
            uses = plain[i] | found[i] | tangents.get(i, set())
            if len(uses) > 1:
                return None
            axes.append(uses.pop() if uses else self._unused_axis(equation, i, axis))
        return axes

    def bind_custom(
        self, equation: Equation, operands: Sequence[ArrayLike], sizes: Mapping[int, int]
    ) -> list[Any]:
        """Calls such a function on some rows."""
        floats, count = _floats(equation), len(equation.outvars)

        @jax.custom_jvp
        def function(*operands: ArrayLike) -> list[Any]:
            return self._run(jaxprs.body_of_call(equation), operands, sizes)

        @function.defjvp
        def derivative(values: Any, tangents: Any) -> Any:
            inputs = [*values, *(tangents[i] for i in floats)]
            outputs = self._run(_derivative(equation), inputs, sizes)
            return outputs[:count], outputs[count:]

        return function(*jaxprs.varying_alike(list(map(jnp.asarray, operands))))

    def _unused_axis(self, equation: Equation, operand: int, axis: int) -> int | None:
        is_alike = jaxprs.shape_of(equation.invars[operand]) == jaxprs.shape_of(equation.outvars[0])
        return axis if is_alike else None

    def _input_axes(self, program: Program, axis: int) -> list[set[int | None]] | None:
        """For each input, its row axis as a set, which is empty if the input is not used."""
        jaxpr, found = jaxprs.open_program(program)[0], self._row_axes(program, axis)
        if found is None:
            return None
        return [{found[var]} if var in found else set() for var in jaxpr.invars]

    def _row_axes(self, program: Program, axis: int) -> _RowAxes | None:
        """The row axis of each variable that is used, if no variable needs two."""
        jaxpr, _ = jaxprs.open_program(program)
        found: _RowAxes = {}

        def agree(atoms: Sequence[Atom], axes: Sequence[int | None]) -> bool:
            pairs = zip(atoms, axes, strict=True)
            return all(
                found.setdefault(x, own) == own if isinstance(x, Var) else own is None
                for x, own in pairs
            )

        if not agree(jaxpr.outvars, [axis] * len(jaxpr.outvars)) or jaxpr.effects:
            return None
        for equation in reversed(jaxpr.eqns):
            if not (wanted := {found[var] for var in equation.outvars if var in found}):
                continue
            own = wanted.pop()
            axes = [None] * len(equation.invars) if own is None else self._axes(equation, own)
            if wanted or axes is None or not agree(equation.invars, axes):
                return None
        return None if any(found.get(var) is not None for var in jaxpr.constvars) else found

    def _axes(self, equation: Equation, axis: int) -> Axes | None:
        """A derivative often calls its own function, so inner calls are judged by values alone."""
        if equation.primitive.name not in ("jit", "custom_jvp_call"):
            return self.axes(equation, axis)
        if (found := self._input_axes(jaxprs.body_of_call(equation), axis)) is None:
            return None
        unused = (self._unused_axis(equation, i, axis) for i in range(len(found)))
        return [own.pop() if own else other for own, other in zip(found, unused, strict=True)]

    def _run(
        self, program: Program, inputs: Sequence[ArrayLike], sizes: Mapping[int, int]
    ) -> list[Any]:
        found = {axis: self._row_axes(program, axis) or {} for axis in sizes}

        def apply(equation: Equation, operands: list[ArrayLike]) -> list[Any]:
            used = [var for var in equation.outvars if var in found[next(iter(sizes))]]
            if not used:
                return [None] * len(equation.outvars)
            axes = {axis: own.get(used[0]) for axis, own in found.items()}
            own = {new: sizes[axis] for axis, new in axes.items() if new is not None}
            return self._bind(equation, operands, own)

        return evaluate(program, inputs, apply)

    def _bind(
        self, equation: Equation, operands: list[ArrayLike], sizes: Mapping[int, int]
    ) -> list[Any]:
        if not sizes:
            return jaxprs.bind(equation, operands)
        if equation.primitive.name == "jit":
            return self._run(jaxprs.body_of_call(equation), operands, sizes)
        if equation.primitive.name != "custom_jvp_call":
            return self.bind(equation, operands, sizes)
        if any(self.custom_axes(equation, x) != self._axes(equation, x) for x in sizes):
            raise ValueError(
                f"A lookup was moved ahead of {jaxprs.describe([equation])}, whose value goes row "
                "by row but whose derivative does not. Pass sparse=False for this table."
            )
        return self.bind_custom(equation, operands, sizes)


def _floats(equation: Equation) -> list[int]:
    return [i for i, atom in enumerate(equation.invars) if is_trainable(atom.aval)]


def _derivative(equation: Equation) -> Any:
    """The program from the operands and the floats' tangents to the results and theirs, or None."""
    floats, types = _floats(equation), [atom.aval for atom in equation.invars]

    def both(operands: list[ArrayLike], tangents: list[Any]) -> list[Any]:
        def call(*values: Any) -> list[Any]:
            given = dict(zip(floats, values, strict=True))
            return jaxprs.bind(equation, [given.get(i, x) for i, x in enumerate(operands)])

        results, changes = jax.jvp(call, [operands[i] for i in floats], tangents)
        return [*results, *changes]

    if not all(is_trainable(var.aval) for var in equation.outvars):
        return None
    try:
        return jax.make_jaxpr(both)(types, [types[i] for i in floats])
    except Exception:  # JAX never runs the rule if no gradient flows here, so it may be broken.
        return None
