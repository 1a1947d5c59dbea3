"""Work that moves an array's elements, and changes none."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxkv.core import rowwise
from jaxkv.core.tracing import EquationPath, jaxprs

from ._facts import (
    COLUMN,
    Axis,
    Case,
    Changed,
    Facts,
    Link,
    Mask,
    Row,
    Singled,
    Value,
    is_mapped,
    sources_of,
    unified,
)

Pairs = list[tuple[Case, Mask]]

# The results of these are made of their operands' elements.
MOVES = {"broadcast_in_dim", "concatenate", "pad", "reshape", "rev", "slice", "split", "squeeze"}
MOVES |= {"stack", "tile", "transpose", "unstack"}
_MOST_MASKED = 2**24  # Elements.


def lined_up(
    where: EquationPath, operands: Sequence[Value]
) -> tuple[list[Any], list[dict[int, int]]]:
    """Unifies the axes along which an equation works place by place.

    Returns:
        The results' axes, with `...` for those of any other kind, and for each operand a map from
        such axes of its own to those of the results.
    """
    equation = where[-1]
    axes: list[Any] = []
    places: list[dict[int, int]] = [{} for _ in operands]
    for axis in range(len(jaxprs.shape_of(equation.outvars[0]))):
        found = rowwise.operand_axes(equation, axis)
        own = [(i, x) for i, x in enumerate(found or ()) if x is not None]
        axes.append(... if found is None else unified(*(operands[i].axes[x] for i, x in own)))
        for i, x in own:
            places[i][x] = axis
    return axes, places


def linked(
    facts: Facts, where: EquationPath, operands: Sequence[Value]
) -> tuple[list[Any], list[Any]]:
    """As `lined_up`, with all other axes of the results made from all others of the operands."""
    axes, places = lined_up(where, operands)
    sources = [
        axis
        for operand, own in zip(operands, places, strict=True)
        for number, axis in enumerate(operand.axes)
        if axis and number not in own
    ]
    shape = jaxprs.shape_of(where[-1].outvars[0])
    is_varied = bool(sources) or len(operands) > 1
    new = {i: Axis() for i, x in enumerate(axes) if x is ... and shape[i] > 1 and is_varied}
    if new:
        facts.links.append(Link(sources, list(new.values()), where))
    return [new.get(i) if x is ... else x for i, x in enumerate(axes)], places


def moved(facts: Facts, where: EquationPath, operands: Sequence[Value]) -> list[Value]:
    name, params, first = where[-1].primitive.name, where[-1].params, operands[0]
    shape, result = (jaxprs.shape_of(x) for x in (where[-1].invars[0], where[-1].outvars[0]))
    if name == "slice":
        steps = params["strides"] or [1] * len(shape)
        spans = map(slice, params["start_indices"], params["limit_indices"], steps)
        return [_sliced(facts, where, first, shape, dict(enumerate(spans)))]
    if name == "split":
        ends = np.cumsum([0, *params["sizes"]]).tolist()
        spans = map(slice, ends, ends[1:])
        return [_sliced(facts, where, first, shape, {params["axis"]: x}) for x in spans]
    if name == "unstack":
        axis = params["axis"]
        parts = ({axis: slice(i, i + 1)} for i in range(shape[axis]))
        return [without_axis(_sliced(facts, where, first, shape, x), axis, where) for x in parts]
    if name in ("concatenate", "stack"):
        return [_joined(facts, where, operands)]
    if name == "pad":
        axes = [
            facts.made_from([axis], where, 0 if low or inner else min(size, size + high))
            if low or high or inner
            else axis
            for axis, size, (low, high, inner) in zip(
                first.axes, shape, params["padding_config"], strict=True
            )
        ]
        places = {i: i for i, own in enumerate(params["padding_config"]) if not any(own)}
        return [Value.of(axes, [*carried(first, places, len(axes), where), *operands[1].pairs])]
    axes, (places, *_) = linked(facts, where, operands)
    is_lost = any(x is not None and _varying(x) - places.keys() for x in first.masks)
    if (
        is_lost
        and name == "reshape"
        and not params["dimensions"]
        and math.prod(shape) < _MOST_MASKED
    ):
        masks = [x if x is None else np.broadcast_to(x, shape).reshape(result) for x in first.masks]
        return [Value.of(axes, zip(first.cases, masks, strict=True))]
    return [Value.of(axes, carried(first, places, len(axes), where))]


def cut(
    facts: Facts, where: EquationPath, axis: Axis | None, size: int, length: int, is_first: bool
) -> Axis | None:
    """The axis of a slice of `length` positions. `is_first` says that it starts at 0."""
    if length == size:
        return axis
    return facts.made_from([axis], where, length * is_first) if axis and length > 1 else None


def carried(value: Value, places: Mapping[int, int], ndim: int, where: EquationPath) -> Pairs:
    """A value's cases in an array of `ndim` axes. `places` maps its axes to that array's."""
    if any(mask is not None and _varying(mask) - places.keys() for mask in value.masks):
        return scattered(value, where)

    def placed(mask: np.ndarray) -> np.ndarray:
        sizes = {places[axis]: mask.shape[axis] for axis in _varying(mask)}
        order = sorted(range(mask.ndim), key=lambda axis: places.get(axis, -1))
        return mask.transpose(order).reshape([sizes.get(axis, 1) for axis in range(ndim)])

    return [(case, mask if mask is None else placed(mask)) for case, mask in value.pairs]


def scattered(value: Value, where: EquationPath) -> Pairs:
    """A value's cases without their masks, for work that may put any element anywhere.

    Rows that a mask had kept apart from other columns can no longer be told from them, so the
    mixture counts as computed from rows.
    """
    rows = [case for case in value.cases if isinstance(case, Row) and is_mapped(case)]
    if len({case.axis.root for case in rows}) > 1:
        return [(Changed(case.axis, True, where), None) for case in rows]
    return [
        (Changed(rows[0].axis, True, where), None)
        if rows and mask is not None and sources_of([case], COLUMN)
        else (case, None)
        for case, mask in value.pairs
    ]


def without_axis(value: Value, axis: int, where: EquationPath) -> Value:
    """What is known of any one slice of a value along an axis."""
    others = [own for own in range(len(value.axes)) if own != axis]
    pairs = carried(value, {own: i for i, own in enumerate(others)}, len(others), where)
    return Value.of([value.axes[own] for own in others], pairs)


def _sliced(
    facts: Facts,
    where: EquationPath,
    value: Value,
    shape: Sequence[int],
    spans: Mapping[int, slice],
) -> Value:
    axes = list(value.axes)
    for axis, span in spans.items():
        own = range(shape[axis])[span]
        is_first = not own.start and own.step == 1
        if (whole := axes[axis]) and 0 < len(own) < shape[axis]:
            stop = own.stop if own.step == 1 else own.start + 1
            whole.notes.append(Singled(where, own.start, stop, len(own) > 1))
        axes[axis] = cut(facts, where, axes[axis], shape[axis], len(own), is_first)

    def part(mask: np.ndarray) -> np.ndarray:
        whole = slice(None)
        return mask[*(spans.get(i, whole) if n > 1 else whole for i, n in enumerate(mask.shape))]

    return Value.of(axes, ((case, x if x is None else part(x)) for case, x in value.pairs))


def _joined(facts: Facts, where: EquationPath, operands: Sequence[Value]) -> Value:
    equation = where[-1]
    is_stack = equation.primitive.name == "stack"
    axis = equation.params["axis" if is_stack else "dimension"]
    shape = jaxprs.shape_of(equation.outvars[0])
    sizes = [1 if is_stack else jaxprs.shape_of(atom)[axis] for atom in equation.invars]
    axes, _ = lined_up(where, operands)
    sources = [None if is_stack else operand.axes[axis] for operand in operands]
    axes[axis] = facts.made_from(sources, where, sizes[0])
    owners = np.repeat(np.arange(len(sizes)), sizes)
    owners = owners.reshape(rowwise.with_size([1] * len(shape), axis, len(owners)))

    def placed(mask: Mask, number: int) -> np.ndarray:
        if mask is None:
            return owners == number
        mask = np.expand_dims(mask, axis) if is_stack else mask
        mask = np.broadcast_to(mask, rowwise.with_size(mask.shape, axis, sizes[number]))
        gaps = [(0, 0)] * len(shape)
        gaps[axis] = sum(sizes[:number]), sum(sizes[number + 1 :])
        return np.pad(mask, gaps)

    pairs = [(case, placed(x, i)) for i, own in enumerate(operands) for case, x in own.pairs]
    return Value.of([None if own is ... else own for own in axes], pairs)


def _varying(mask: np.ndarray) -> set[int]:
    return {axis for axis, size in enumerate(mask.shape) if size > 1}
