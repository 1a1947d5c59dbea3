"""Recognising lookups whose rows are only summed in bags, as in `table[ids].sum(axis=1)`.

All rows of such a bag have one gradient, so neither they nor their gradients need be written out.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxkv.core.tracing import Equation, Jaxpr, Var, jaxprs
from jaxkv.kernels.reference import SCATTER_ADD


class Pooling(NamedTuple):
    """A float32 sum over the last axis of a lookup's ids, or between offsets.

    Attributes:
        equation: The equation that sums.
        factors: The variable that first multiplies the rows, by one number each; or None.
        ragged_bags: With offsets, the number of bags.
    """

    equation: Equation
    factors: Var | None
    ragged_bags: int | None = None


def sole_uses(jaxpr: Jaxpr) -> dict[Var, int | None]:
    """For each variable, the index of its only user, or None if it has several.

    The users are the equations in order, followed by the program's outputs.
    """
    users = [equation.invars for equation in jaxpr.eqns] + [[atom] for atom in jaxpr.outvars]
    uses: dict[Var, int | None] = {}
    for index, atoms in enumerate(users):
        for atom in atoms:
            if isinstance(atom, Var):
                uses[atom] = None if atom in uses else index
    return uses


def find_pooling(
    jaxpr: Jaxpr, uses: Mapping[Var, int | None], rows: Any, num_id_axes: int
) -> Pooling | None:
    """Follows a lookup's result through a cast to float32 and a product to its sum."""
    shape = jaxprs.shape_of(rows)
    factors: Var | None = None
    while (index := uses.get(rows)) is not None and index < len(jaxpr.eqns) and all(shape):
        equation = jaxpr.eqns[index]
        name, result = equation.primitive.name, equation.outvars[:1]
        if not result or getattr(result[0].aval, "dtype", None) != jnp.float32:
            return None
        if name == "reduce_sum" and tuple(equation.params["axes"]) == (num_id_axes - 1,):
            return Pooling(equation, factors)
        # A fourth operand is the offsets of `embedding_bag`.
        if name == SCATTER_ADD and equation.invars[2] is rows and len(equation.invars) == 4:
            size = jaxprs.shape_of(result[0])[0]
            return Pooling(equation, factors, size) if num_id_axes == 1 else None
        if name == "mul" and factors is None and jaxprs.shape_of(result[0]) == shape:
            (other,) = (atom for atom in equation.invars if atom is not rows)
            own = jaxprs.shape_of(other)
            is_per_row = len(own) == len(shape) and set(own[num_id_axes:]) <= {1}
            if not is_per_row or not isinstance(other, Var):
                return None
            factors = other
        elif name != "convert_element_type" or rows.aval.dtype.itemsize > 4:
            return None
        rows = result[0]
    return None
