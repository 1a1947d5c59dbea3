"""Finding the reads of a table that its gradient does not depend on.

The write to a table must follow all its reads (see `core/ordering`), and usually does, since it
takes the gradient. A metric on other rows, or a loss that is linear in its rows, leaves reads
unordered, and XLA up to JAX 0.12.1 then copies the table twice. A wrong verdict here changes no
value.
"""

import collections
import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

from jaxkv.core import is_float
from jaxkv.core.tracing import IDENTITIES, Equation, Program, Tags, all_tags, jaxprs, propagate

_CURVED = (
    *("abs", "cos", "erf", "erfc", "exp", "exp2", "expm1", "integer_pow", "log", "log1p"),
    *("logistic", "max", "min", "pow", "reduce_max", "rsqrt", "sin", "sqrt", "square", "tanh"),
)
GRADIENTS = -1
"""Stands for all gradients, for which `remat` reads a table again."""

_PRODUCTS = "dot_general", "mul"


class _Read(NamedTuple):
    """Tags what comes from one read of a leaf.

    Attributes:
        is_trained: Whether a gradient can flow back to the read from here.
        is_curved: Whether that gradient depends on what was read.
    """

    leaf: int
    number: int
    is_trained: bool = True
    is_curved: bool = False


def outputs_to_wait_for(program: Program, tables: Collection[int]) -> dict[int, set[int]]:
    """For each table, the outputs that must be made before it is written. The first is the loss."""
    numbers, awaited = itertools.count(), collections.defaultdict[int, set[int]](set)

    def follow(equation: Equation, operands: list[Tags]) -> Tags:
        name, tags = equation.primitive.name, all_tags(equation, operands)
        if not tags or not equation.outvars:
            return tags
        for leaf in (x for x in tags if name == "remat2" and not isinstance(x, _Read)):
            awaited[leaf].add(GRADIENTS)
        if name not in IDENTITIES or name == "stop_gradient":
            tags = frozenset(x if isinstance(x, _Read) else _Read(x, next(numbers)) for x in tags)
        if name == "stop_gradient" or not _is_float(equation.outvars[0]):
            return _changed(tags, tags, is_trained=False, is_curved=False)
        squared = operands[0] & operands[1] if name in _PRODUCTS else ()
        curved = [x for x in (tags if name in _CURVED else squared) if getattr(x, "is_trained", 0)]
        return _changed(tags, curved, is_curved=True)

    inputs = [frozenset([x] if x in tables else []) for x in range(len(program.in_avals))]
    tags = propagate(program, inputs, follow, opaque=("remat2", "scan", "while"))
    outputs = [[x for x in own if isinstance(x, _Read)] for own in tags]
    ordered = {read[:2] for read in outputs[0] if read.is_curved}
    for index, reads in enumerate(outputs):
        for read in (read for read in reads if read[:2] not in ordered):
            awaited[read.leaf].add(index)
    return awaited


def _is_float(var: Any) -> bool:
    return jaxprs.is_plain_array(var) and is_float(var.aval)


def _changed(tags: Tags, chosen: Collection[Any], **changes: bool) -> Tags:
    chosen = {tag for tag in chosen if isinstance(tag, _Read)}
    return (tags - chosen) | {tag._replace(**changes) for tag in chosen}
