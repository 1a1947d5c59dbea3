"""Work that takes an index: gathers, scatters and dynamic slices."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxkv.core.tracing import EquationPath, jaxprs

from ._facts import (
    CAST_NAN,
    COLUMN,
    CONSTANT,
    DRAWN,
    PADDING,
    ROUNDED,
    Axis,
    Case,
    Changed,
    Doubt,
    Facts,
    IndexUse,
    Link,
    Number,
    Other,
    Row,
    Singled,
    Value,
    doubt,
    is_mapped,
    sources_of,
    unified,
)
from ._moves import carried, cut, scattered

_Mode = lax.GatherScatterMode
_ONE_VECTOR = lax.ScatterDimensionNumbers((), (0,), (0,))


def read(
    facts: Facts,
    where: EquationPath,
    axis: Axis | None,
    size: int,
    index: Sequence[Case],
    mode: str,
) -> None:
    """Notes an index along an axis. Out of range, its `mode` is to `"clip"` or to `"drop"`."""
    facts.float_ids |= sources_of(index, CAST_NAN, ROUNDED)
    doubt([case for case in index if isinstance(case, Changed)], where)
    if axis is None:
        return
    for case in index:
        if isinstance(case, Row) and not is_mapped(case):
            kept = 0 if case.shift else min(size, case.count)
            facts.links.append(Link([axis], [case.axis], where, kept))
        elif isinstance(case, Row):
            axis.notes.append(IndexUse(where, size, "shifted" if case.shift else "rows"))
            doubt([case], where) if case.shift else unified(axis, case.axis)
        elif isinstance(case, Other):
            axis.notes.extend(_notes_on(case, where, size))
        elif isinstance(case, Number) and case.value is not None:
            row = min(max(case.value, 0), size - 1) if mode == "clip" else case.value
            if 0 <= row < size and (PADDING in case.sources or any(map(is_mapped, index))):
                axis.notes.append(
                    IndexUse(where, size, "clipped" if case.value < 0 else "sent", row)
                )
            elif 0 <= row < size:
                axis.notes.append(Singled(where, row, row + 1, False))


def _notes_on(index: Other, where: EquationPath, size: int) -> list[Any]:
    columns = sorted(sources_of([index], COLUMN))
    if DRAWN in index.sources:
        return [Doubt(where, f"reads rows at a mix of draws and batch{x.leaf}") for x in columns]
    if CONSTANT in index.sources and not columns:
        return [Singled(where, 0, 1, False)]
    return [IndexUse(where, size, "unmapped", source.leaf) for source in columns]


def gather(facts: Facts, where: EquationPath, operands: Sequence[Value]) -> Value:
    equation, (array, index) = where[-1], operands
    numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    shape, own = jaxprs.shape_of(equation.invars[0]), list(index.axes[:-1])
    mode = "drop" if equation.params["mode"] == _Mode.FILL_OR_DROP else "clip"
    for column, axis in enumerate(numbers.start_index_map):
        _window(facts, where, array.axes[axis], shape[axis], sizes[axis], _at(index, column), mode)
    batching = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    for axis, partner in zip(*batching, strict=True):
        own[partner] = unified(own[partner], array.axes[axis])
    dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    windows = [axis for axis in range(len(shape)) if axis not in dropped]
    places: dict[int, int] = {}
    for place, axis in zip(numbers.offset_dims, windows, strict=True):
        is_first = axis not in numbers.start_index_map
        own.insert(place, cut(facts, where, array.axes[axis], shape[axis], sizes[axis], is_first))
        places |= {axis: place} if sizes[axis] == shape[axis] else {}
    pairs = carried(array, places, len(own), where)
    # A constant may be a user's own map from raw ids to rows, or a table to draw negatives from.
    if jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.integer):  # type: ignore[attr-defined]
        columns = sources_of(index.cases, COLUMN, DRAWN.kind)
        pairs = [
            (Other(x.sources | columns) if type(x) is Other and DRAWN not in x.sources else x, mask)
            for x, mask in pairs
        ]
    return Value.of(own, pairs)


def scatter_axes(facts: Facts, where: EquationPath, operands: Sequence[Value]) -> list[Axis | None]:
    equation, (array, index, updates, *_) = where[-1], operands
    shape, update_shape = (jaxprs.shape_of(equation.invars[i]) for i in (0, 2))
    numbers = equation.params.get("dimension_numbers")
    if numbers is None:  # jaxkv's own scatter, of whole rows at a vector of ids.
        numbers = _ONE_VECTOR._replace(update_window_dims=tuple(range(1, len(shape))))
        index = Value.of((*index.axes, None), scattered(index, where))
    axes, windows = list(array.axes), numbers.update_window_dims
    entries = [x for i, x in enumerate(updates.axes) if i not in windows]
    listed = [unified(*both) for both in zip(index.axes[:-1], entries, strict=True)]
    batching = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    for axis, partner in zip(*batching, strict=True):
        axes[axis], entries[partner] = unified(axes[axis], listed[partner]), None
    dropped = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    sizes = [1] * len(shape)
    for place, axis in zip(
        windows, (x for x in range(len(shape)) if x not in dropped), strict=True
    ):
        sizes[axis] = update_shape[place]
        axes[axis] = _written(
            facts, where, axes[axis], updates.axes[place], shape[axis], sizes[axis]
        )
    mode = "clip" if equation.params.get("mode") == _Mode.CLIP else "drop"
    for column, axis in enumerate(numbers.scatter_dims_to_operand_dims):
        cases, own = _at(index, column), axes[axis] or Axis()
        axes[axis] = own
        _window(facts, where, own, shape[axis], sizes[axis], cases, mode)
        if not all(isinstance(x, Row | Number) for x in cases) and any(entries):
            facts.links.append(Link([x for x in entries if x], [own], where))
    return axes


def dynamic_slice(facts: Facts, where: EquationPath, operands: Sequence[Value]) -> Value:
    (array, *starts), equation = operands, where[-1]
    shape, sizes = jaxprs.shape_of(equation.invars[0]), equation.params["slice_sizes"]
    axes, places, masks = [], {}, array.masks
    for axis, (own, start, size) in enumerate(zip(array.axes, starts, sizes, strict=True)):
        _window(facts, where, own, shape[axis], size, start.cases, "clip")
        first = _known(start, shape[axis] - size)
        axes.append(cut(facts, where, own, shape[axis], size, first == 0))
        if first is not None or size == shape[axis]:
            places[axis] = axis
            span = (*[slice(None)] * axis, slice(first or 0, (first or 0) + size))
            masks = [x if x is None or x.shape[axis] == 1 else x[span] for x in masks]
    return Value.of(axes, carried(Value(array.axes, array.cases, masks), places, len(axes), where))


def dynamic_update_slice(facts: Facts, where: EquationPath, operands: Sequence[Value]) -> Value:
    array, update, *starts = operands
    shape, sizes = map(jaxprs.shape_of, where[-1].invars[:2])
    axes = []
    for axis, start in enumerate(starts):
        own = _written(facts, where, array.axes[axis], update.axes[axis], shape[axis], sizes[axis])
        _window(facts, where, own, shape[axis], sizes[axis], start.cases, "clip")
        axes.append(own)
    return Value.of(axes, [*scattered(array, where), *scattered(update, where)])


def _at(index: Value, column: int) -> list[Case]:
    """The cases of one coordinate of an index."""
    return [
        case
        for case, mask in index.pairs
        if mask is None or mask[..., min(column, mask.shape[-1] - 1)].any()
    ]


def _known(start: Value, most: int) -> Any:
    (case, *others) = start.cases
    return None if others or not isinstance(case, Number) else min(max(case.value, 0), most)


def _window(
    facts: Facts,
    where: EquationPath,
    axis: Any,
    size: int,
    length: int,
    start: Sequence[Case],
    mode: str,
) -> None:
    if length == 1:
        read(facts, where, axis, size, start, mode)
    elif length < size:
        doubt(start, where)
        read(facts, where, axis, size, [case for case in start if isinstance(case, Other)], mode)
        for case in (x for x in start if axis and isinstance(x, Number)):
            axis.notes.append(Singled(where, case.value, case.value + length, True))


def _written(
    facts: Facts,
    where: EquationPath,
    axis: Axis | None,
    update: Axis | None,
    size: int,
    length: int,
) -> Axis | None:
    """An array's axis, once `length` places along it have been replaced."""
    if length == size:
        return unified(axis, update)
    axis = axis or Axis()
    if update and length > 1:
        facts.links.append(Link([update], [axis], where))
    return axis
