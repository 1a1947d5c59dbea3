"""Spotting arrays that are indexed like tables, in ways that give no sparse gradient.

This is a heuristic, and decides only whether to warn.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxkv.sparse import _jaxpr
from jaxkv.sparse._jaxpr import Equation, Var

_Leaves = frozenset[int]
_NONE: _Leaves = frozenset()
_MAKE_ACTIVATIONS = ("dot_general", "conv_general_dilated", "gather")


def indexed_inputs(program: Any) -> set[int]:
    """The inputs of which a small part is picked out, perhaps after scaling, reshaping or such."""
    indexed: set[int] = set()
    _follow(program, [frozenset([leaf]) for leaf in range(len(program.in_avals))], indexed)
    return indexed


def _follow(program: Any, inputs: Sequence[_Leaves], indexed: set[int]) -> list[_Leaves]:
    """Returns the leaves that each output is a changed form of, and adds to `indexed`."""
    jaxpr, _ = _jaxpr.open_program(program)
    # Where a body has fewer inputs than its equation has operands, it takes the last ones.
    forms = dict(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))

    def forms_of(atoms: Sequence[Any]) -> list[_Leaves]:
        return [forms.get(atom, _NONE) if isinstance(atom, Var) else _NONE for atom in atoms]

    for equation in jaxpr.eqns:
        operands = forms_of(equation.invars)
        if not any(operands):
            continue
        if _picks_small_part(equation):
            indexed.update(operands[0])
        elif programs := _jaxpr.inner_programs(equation):
            for inner in programs:
                outputs = _follow(inner, operands, indexed)
                for var, leaves in zip(equation.outvars, outputs, strict=False):
                    forms[var] = forms.get(var, _NONE) | leaves
        elif _changes_form(equation, operands):
            forms.update(dict.fromkeys(equation.outvars, _NONE.union(*operands)))
    return forms_of(jaxpr.outvars)


def _picks_small_part(equation: Equation) -> bool:
    if equation.primitive.name not in ("gather", "dynamic_slice"):
        return False
    return 2 * _floats(equation.outvars[0]) < _floats(equation.invars[0])


def _changes_form(equation: Equation, operands: Sequence[_Leaves]) -> bool:
    """Whether the result is still a table, unlike activations that a weight was added to."""
    if equation.primitive.name in ("slice", "split"):
        return True
    if equation.primitive.name in _MAKE_ACTIVATIONS or len(equation.outvars) != 1:
        return False
    sizes = [_floats(atom) for atom in equation.invars]
    largest = [leaves for leaves, size in zip(operands, sizes, strict=True) if size == max(sizes)]
    return all(largest) and _floats(equation.outvars[0]) >= max(sizes)


def _floats(atom: Any) -> int:
    is_float = _jaxpr.is_plain_array(atom) and jnp.issubdtype(atom.aval.dtype, jnp.inexact)
    return atom.aval.size if is_float else 0
