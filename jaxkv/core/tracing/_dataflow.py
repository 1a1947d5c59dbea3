"""Following tags forward through a traced program, and into its calls, branches and loops."""

from collections.abc import Callable, Container, Sequence
from typing import Any

from . import _jaxpr
from ._evaluation import evaluate
from ._jaxpr import Equation, Program

Tags = frozenset[Any]
NO_TAGS: Tags = frozenset()
Transfer = Callable[[Equation, list[Tags]], Tags]
"""Gives the tags of an equation's results from those of its operands."""


def all_tags(_: Equation, operands: Sequence[Tags]) -> Tags:
    """The transfer under which an output has the tags of all the inputs that it depends on."""
    return NO_TAGS.union(*operands)


def propagate(
    program: Program,
    inputs: Sequence[Tags],
    transfer: Transfer = all_tags,
    opaque: Container[str] = (),
    into_branch: Callable[[Tags], Tags] = lambda tags: tags,
) -> list[Tags]:
    """The tags of a program's outputs. Those of a branch's predicate do not reach its results.

    `transfer` also stands for the calls whose primitives are named in `opaque`. `into_branch`
    gives the tags that an operand of a `cond` has inside it.
    """

    def follow(body: Program, operands: list[Tags]) -> list[Tags]:
        return propagate(body, operands, transfer, opaque, into_branch)

    def apply(equation: Equation, operands: list[Tags]) -> list[Tags]:
        if _jaxpr.called_programs(equation) and equation.primitive.name not in opaque:
            if equation.primitive.name == "cond":
                operands = list(map(into_branch, operands))
            return _through(equation, operands, follow)
        return [transfer(equation, operands)] * len(equation.outvars)

    # Where a body has fewer inputs than its equation has operands, it takes the last ones.
    unused = len(inputs) - len(_jaxpr.open_program(program)[0].invars)
    return evaluate(program, inputs[unused:], apply, lambda atom, value: NO_TAGS)


def _through(
    equation: Equation, operands: list[Tags], follow: Callable[[Program, list[Tags]], list[Tags]]
) -> list[Tags]:
    programs, carried = _jaxpr.called_programs(equation), _jaxpr.carried_operands(equation)
    while True:
        by_branch = [follow(program, operands) for program in programs]
        results = [NO_TAGS.union(*own) for own in zip(*by_branch, strict=True)]
        before = list(operands)
        for result, position in enumerate(carried):
            operands[position] = results[result] = operands[position] | results[result]
        if operands == before:
            return results
