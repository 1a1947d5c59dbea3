"""Following values through a traced program, and into its calls, branches and loops."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxkv.core import is_key, rowwise
from jaxkv.core.tracing import Atom, EquationPath, Program, evaluate_inlined, jaxprs
from jaxkv.kernels.reference import SCATTER_ADD

from . import _reads
from ._elements import SAME, elementwise, mixed
from ._facts import (
    CONSTANT,
    DRAWN,
    Axis,
    Changed,
    Constant,
    Doubt,
    Facts,
    Link,
    Number,
    Other,
    Row,
    Value,
    doubt,
    unified,
)
from ._moves import MOVES, carried, lined_up, linked, moved, scattered, without_axis

_SCATTERS = {"scatter", "scatter-max", "scatter-min"}
_SUMMING_SCATTERS = {"scatter-add", "scatter-mul", "scatter-sub", SCATTER_ADD}
_RUNNING = {"cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"}
_SPECIAL_FUNCTIONS = {"clz", "igamma", "igammac", "polygamma", "population_count", "zeta"}
_EXACT_TURNS = 3  # Of a loop, before what still changes counts as any number.


def run(
    facts: Facts, program: Program, inputs: Sequence[Value], calls: EquationPath = ()
) -> list[Value]:
    """The values of a program's outputs."""
    return evaluate_inlined(program, inputs, functools.partial(_applied, facts), _constant, calls)


def _constant(atom: Atom, value: Any) -> Value:
    shape = jaxprs.shape_of(atom)
    if not jaxprs.is_plain_array(atom) or is_key(atom.aval):
        return Value(tuple(Axis() for _ in shape))
    if not shape:
        number = np.asarray(value).item()
        return Value((), [Number(number if number == number else None)], is_generic=True)
    axes = tuple(Axis(Constant(value, i)) if size > 1 else None for i, size in enumerate(shape))
    return Value(axes, [Other(frozenset([CONSTANT]))], is_generic=True)


def _applied(facts: Facts, where: EquationPath, operands: list[Value]) -> list[Value]:
    is_generic, before = all(x.is_generic for x in operands), len(facts.links)
    results = _results(facts, where, [x.instance() if x.is_generic else x for x in operands])
    if not is_generic or not all(map(jaxprs.is_plain_array, where[-1].outvars)):
        return results
    has_places = any(isinstance(x, Row | Changed) for own in results for x in own.cases)
    # An instance gets the notes of its axes, and not their links.
    for link in facts.links[before:]:
        notes = [note for source in link.sources for note in source.notes]
        notes += [Doubt(where, "puts the numbers of rows in another order")] * has_places
        for axis in link.results:
            axis.notes.extend(notes)
    return [dataclasses.replace(result, is_generic=True) for result in results]


def _results(facts: Facts, where: EquationPath, operands: list[Value]) -> list[Value]:
    equation = where[-1]
    name, params = equation.primitive.name, equation.params
    is_same_size = name == "bitcast_convert_type" and len(operands[0].axes) == len(
        jaxprs.shape_of(equation.outvars[0])
    )
    if name in rowwise.ELEMENTWISE or name in SAME or name in _SPECIAL_FUNCTIONS or is_same_size:
        return [elementwise(facts, where, operands)]
    if name in MOVES:
        return moved(facts, where, operands)
    if name in ("gather", "dynamic_slice", "dynamic_update_slice"):
        return [getattr(_reads, name)(facts, where, operands)]
    if name in _SCATTERS or name in _SUMMING_SCATTERS:
        axes, data = _reads.scatter_axes(facts, where, operands), [operands[0], operands[2]]
        if name in _SCATTERS:
            return [Value.of(axes, (x for own in data for x in scattered(own, where)))]
        return [_mixed(axes, data, where)]
    if name in rowwise.REDUCTIONS or name in ("dot_general", "top_k"):
        return _reduced(where, operands)
    if name in _RUNNING:
        return [_mixed(linked(facts, where, operands)[0], operands, where)]
    if name.startswith("random_") or name == "threefry2x32":
        doubt((case for operand in operands for case in operand.cases), where)
        drawn, shapes = [Other(frozenset([DRAWN]))], map(jaxprs.shape_of, equation.outvars)
        return [Value(tuple(None for _ in shape), drawn) for shape in shapes]
    match name:
        case "iota":
            axis, own = Axis(), params["dimension"]
            axes = [axis if i == own else None for i in range(len(params["shape"]))]
            return [Value(tuple(axes), [Row(axis, params["shape"][own], "iota")])]
        case "sort":
            unified(*(x.axes[params["dimension"]] for x in operands))
            axes, places = linked(facts, where, operands)
            pairs = zip(operands, places, strict=True)
            return [Value.of(axes, carried(x, own, len(axes), where)) for x, own in pairs]
        case "optimization_barrier" | "device_put":
            return operands
        case "cond":
            doubt(operands[0].cases, where)
            branches = [run(facts, own, operands[1:], where) for own in params["branches"]]
            return [_either(own, where) for own in zip(*branches, strict=True)]
        case "scan":
            return _scanned(facts, where, operands)
        case "while":
            start, stop = params["cond_nconsts"], jaxprs.carried_operands(equation).start
            body = params["body_jaxpr"]
            carry = _looped(facts, where, body, operands[start:stop], operands[stop:], [])
            (goes_on,) = run(facts, params["cond_jaxpr"], [*operands[:start], *carry], where)
            doubt(goes_on.cases, where)
            return carry
    return _unknown(facts, where, operands)


def _mixed(
    axes: Sequence[Axis | None], operands: Sequence[Value], where: EquationPath, result: int = 0
) -> Value:
    return Value.of(axes, ((case, None) for case in mixed(operands, where, result)))


def _reduced(where: EquationPath, operands: list[Value]) -> list[Value]:
    """The results of a reduction, which do not depend on the order of the reduced places."""
    equation, first = where[-1], operands[0]
    name, params = equation.primitive.name, equation.params
    axes, places = lined_up(where, operands)
    axes = [Axis() if axis is ... else axis for axis in axes]
    if name == "dot_general":
        for left, right in zip(*params["dimension_numbers"][0], strict=True):
            unified(first.axes[left], operands[1].axes[right])
    if name not in ("argmax", "argmin", "top_k", "reduce_max", "reduce_min"):
        return [_mixed(axes, operands, where)]
    values = Value.of(axes, carried(first, places[0], len(axes), where))
    if name.startswith("reduce"):
        return [values]
    along = params.get("axis", -1) if name == "top_k" else params["axes"][0]
    doubt((case for case in first.cases if isinstance(case, Changed)), where)
    row = Row(first.axes[along] or Axis(), jaxprs.shape_of(equation.invars[0])[along], "found")
    return [values] * (name == "top_k") + [Value(tuple(axes), [row])]


def _unknown(facts: Facts, where: EquationPath, operands: list[Value]) -> list[Value]:
    """The results of an operation that has no rule.

    Any axis of one operand may meet any of another, and any element may be used as a number.
    """
    equation, hub = where[-1], Axis()
    pairs = zip(operands, equation.invars, strict=True)
    references = [x for x, atom in pairs if not jaxprs.is_plain_array(atom)]
    if references:
        doubt((case for operand in operands for case in operand.cases), where)
    elif not equation.outvars:  # Such as printing.
        return []
    results = [[Axis() for _ in jaxprs.shape_of(var)] for var in equation.outvars]
    written = [*results, *(reference.axes for reference in references)]
    facts.links += [Link([x for x in own.axes if x], [hub], where) for own in operands]
    facts.links.append(Link([hub], [axis for own in written for axis in own if axis], where))
    for program in jaxprs.inner_programs(equation):  # Its indices still count, as in `shard_map`.
        inner = jaxprs.open_program(program)[0].invars
        if [len(jaxprs.shape_of(x)) for x in inner] == [len(x.axes) for x in operands]:
            given = [Value.of(x.axes, scattered(x, where)) for x in operands]
            run(facts, program, given, where)
    return [_mixed(axes, operands, where, i) for i, axes in enumerate(results)]


def _either(values: Sequence[Value], where: EquationPath) -> Value:
    values = [x.instance() if x.is_generic else x for x in values]
    axes = [unified(*own) for own in zip(*(x.axes for x in values), strict=True)]
    return Value.of(axes, (pair for value in values for pair in value.pairs))


def _scanned(facts: Facts, where: EquationPath, operands: list[Value]) -> list[Value]:
    start, count = jaxprs.scan_layout(where[-1])
    carry, stacks = operands[start : start + count], operands[start + count :]
    turns = unified(*(x.axes[0] for x in stacks)) or Axis()
    parts = [without_axis(x, 0, where) for x in stacks]
    results = _looped(facts, where, where[-1].params["jaxpr"], operands[:start], carry, parts)

    def stacked(part: Value) -> Value:
        part = part.instance() if part.is_generic else part
        places = {axis: axis + 1 for axis in range(len(part.axes))}
        return Value.of((turns, *part.axes), carried(part, places, len(places) + 1, where))

    return [*results[:count], *map(stacked, results[count:])]


def _looped(
    facts: Facts,
    where: EquationPath,
    body: Program,
    shared: list[Value],
    carry: list[Value],
    parts: list[Value],
) -> list[Value]:
    """Analyses a loop's body until its carry settles. Returns that carry and the other results."""
    carry = [Value(tuple(x or Axis() for x in own.axes), own.cases, own.masks) for own in carry]
    turn = 0
    while True:
        results, turn = run(facts, body, [*shared, *carry, *parts], where), turn + 1
        following = [_either(both, where) for both in zip(carry, results, strict=False)]
        if turn >= _EXACT_TURNS:
            following = [
                new if _is_same(old, new) else _blurred(old, new, where, i)
                for i, (old, new) in enumerate(zip(carry, following, strict=True))
            ]
        if all(map(_is_same, carry, following)):
            return [*following, *results[len(carry) :]]
        carry = following


def _blurred(old: Value, new: Value, where: EquationPath, result: int) -> Value:
    """Makes a loop's carry less precise, so that the analysis of the loop must end.

    From here on the carry can only gain origins, and there are finitely many of those.
    """
    cases = [*(x for x in old.cases if isinstance(x, Other)), *mixed([new], where, result)]
    return Value.of(new.axes, ((case, None) for case in cases))


def _is_same(a: Value, b: Value) -> bool:
    masks: Any = zip(a.masks, b.masks, strict=True)
    return list(a.cases) == list(b.cases) and all(np.array_equal(*both) for both in masks)
