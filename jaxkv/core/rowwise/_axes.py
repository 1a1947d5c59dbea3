"""Which equations work row by row, and how to run one on another number of rows.

An equation is *row-wise* along an axis of its results if each place along that axis is the same
function of that place in some operands and of all of the others. Such an equation may be given any
rows in any order. What is not listed here counts as mixing rows.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax

from jaxkv.core import is_key
from jaxkv.core.tracing import IDENTITIES, Equation, jaxprs

from ._custom import CustomDerivatives

shape_of = jaxprs.shape_of

Axes = list[int | None]
"""For each operand, its row axis, or None if all rows share the whole of it."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ARITHMETIC = _names(
    "abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil "
    "clamp complex conj cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag "
    "integer_pow is_finite le lgamma log log1p log2 logistic lt max min mul ne neg nextafter not "
    "or pow real reduce_precision rem round rsqrt select_n shift_left shift_right_arithmetic "
    "shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor"
)
# These name or place a whole array, which says nothing about some of its rows.
_MARKS = IDENTITIES - {"stop_gradient"}
ELEMENTWISE = ARITHMETIC | _MARKS | {"convert_element_type"}
REDUCTIONS = _names(
    "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor"
)
_ALONG_AN_AXIS = _names("concatenate cumlogsumexp cummax cummin cumprod cumsum sort split top_k")
_SCATTERS = _names("scatter scatter-add scatter-max scatter-min scatter-mul")
_BY_KEY = _names("random_bits random_fold_in random_split random_unwrap random_wrap")
_SHARDINGS = ("sharding", "out_sharding")
# The parameter that has a size for each axis of the result.
_RESULT_SIZES = {
    "broadcast_in_dim": "shape",
    "dynamic_slice": "slice_sizes",
    "iota": "shape",
    "reshape": "new_sizes",
    "slice": "limit_indices",
}


def operand_axes(equation: Equation, axis: int) -> Axes | None:
    """The operands' row axes if `axis` is that of the results. None if rows are mixed."""
    shapes = [shape_of(var) for var in equation.outvars]
    if not shapes or axis >= min(map(len, shapes)) or is_explicitly_split(equation):
        return None
    axes = _matching_axes(equation, axis, shapes[0])
    if axes is None:
        return None
    axes += [None] * (len(equation.invars) - len(axes))
    # Slices and windows keep the rows only if they span them.
    pairs = zip(equation.invars, axes, strict=True)
    keeps_count = all(own is None or shape_of(x)[own] == shapes[0][axis] for x, own in pairs)
    return axes if keeps_count else None


def result_axis(equation: Equation, operand: int, axis: int) -> int | None:
    """The row axis of the results if `axis` is that of an operand. None if rows are mixed."""
    for candidate in range(len(shape_of(equation.outvars[0])) if equation.outvars else 0):
        axes = operand_axes(equation, candidate)
        if axes is not None and axes[operand] == axis:
            return candidate
    return None


def bind_rows(
    equation: Equation, operands: Sequence[Any], sizes: Mapping[int, int]
) -> list[jax.Array]:
    """Applies an equation that is row-wise along some axes to operands of other `sizes` there."""
    name, params = equation.primitive.name, equation.params
    changes: dict[str, Any] = {}
    if name == "custom_jvp_call":
        return _CALLS.bind_custom(equation, operands, sizes)
    if key := _RESULT_SIZES.get(name):
        changes[key] = tuple(sizes.get(axis, size) for axis, size in enumerate(params[key]))
    elif name == "gather":
        offsets = [axis for axis in sizes if axis in params["dimension_numbers"].offset_dims]
        own = {(operand_axes(equation, axis) or [None])[0]: sizes[axis] for axis in offsets}
        changes["slice_sizes"] = tuple(own.get(*pair) for pair in enumerate(params["slice_sizes"]))
        changes |= {"indices_are_sorted": False, "unique_indices": False}
    return bind_anywhere(equation, operands, **changes)


def bind_anywhere(equation: Equation, operands: Sequence[Any], **changes: Any) -> list[jax.Array]:
    """Applies an equation without regard to the mesh that it was traced on."""
    if equation.primitive.name in _MARKS:
        return list(operands)
    unplaced = {key: None for key in _SHARDINGS if key in equation.params}
    return jaxprs.bind_changed(equation, jaxprs.varying_alike(operands), unplaced | changes)


def with_size(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    """A shape with another size along one axis."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def _matching_axes(equation: Equation, axis: int, result: tuple[int, ...]) -> Axes | None:
    """The axes of the first operands that line up with `axis`, whatever their sizes."""
    name, params = equation.primitive.name, equation.params
    shapes = [shape_of(atom) for atom in equation.invars]
    first = shapes[0] if shapes else ()
    if name in ELEMENTWISE:  # Scalars and axes of size 1 are broadcast.
        return [axis if shape and shape[axis] == result[axis] else None for shape in shapes]
    if name in REDUCTIONS:
        return [_others(first, params["axes"])[axis]]
    if name in _ALONG_AN_AXIS:
        along = params.get("dimension", params.get("axis", -1)) % len(result)
        return None if axis == along else [axis] * len(shapes)
    if name in _SCATTERS:
        return _scatter_axes(params["dimension_numbers"], first, axis)
    if name in _BY_KEY:  # Other generators make all rows from the first row's key.
        keys: list[Any] = [x.aval for x in [*equation.invars, *equation.outvars] if is_key(x.aval)]
        key = keys[-1 if name == "random_fold_in" else 0]  # One key may be folded with many ids.
        has_own_keys = str(key.dtype) == "key<fry>" and axis < key.ndim
        is_shared = [not shape or shape[axis:][:1] != result[axis:][:1] for shape in shapes]
        return [None if flag else axis for flag in is_shared] if has_own_keys else None
    match name:
        case "custom_jvp_call":
            return _CALLS.custom_axes(equation, axis)
        case "iota" if axis != params["dimension"]:
            return []
        case "broadcast_in_dim" if len(shapes) == 1:
            kept = list(params["broadcast_dimensions"])
            has_rows = axis in kept and first[kept.index(axis)] == result[axis]
            return [kept.index(axis) if has_rows else None]
        case "transpose":
            return [params["permutation"][axis]]
        case "squeeze":
            return [_others(first, params["dimensions"])[axis]]
        case "reshape" if params["dimensions"] is None:
            own = [a for a in aligned_axes(first, result, axis) if first[a] == result[axis]]
            return [own[0]] if own else None
        case "stack" if axis != params["axis"]:
            return [axis - (axis > params["axis"])] * len(shapes)
        case "unstack":
            return [_others(first, [params["axis"]])[axis]]
        case "bitcast_convert_type" | "slice" | "dynamic_slice" if axis < len(first):
            return [axis]
        case "tile" if len(first) == len(result):
            return [axis]
        case "dynamic_update_slice":
            return [axis, axis]
        case "rev" if axis not in params["dimensions"]:
            return [axis]
        case "pad" if not any(params["padding_config"][axis]):
            return [axis]
        case "dot_general":
            return _product_axes(params["dimension_numbers"], shapes, axis)
        case "gather":
            return _gather_axes(params["dimension_numbers"], first, axis)
    return None


def aligned_axes(before: Sequence[int], after: Sequence[int], axis: int) -> list[int]:
    """The axes of a reshape's operand that start where `axis` of its result does."""
    return [a for a in range(len(before)) if math.prod(before[:a]) == math.prod(after[:axis])]


def _product_axes(numbers: Any, shapes: Sequence[tuple[int, ...]], axis: int) -> Axes:
    summed, batch = numbers
    left, right = (_others(shapes[i], [*summed[i], *batch[i]]) for i in (0, 1))
    pairs = [*zip(*batch, strict=True), *((a, None) for a in left), *((None, a) for a in right)]
    return list(pairs[axis])


def _gather_axes(numbers: Any, shape: tuple[int, ...], axis: int) -> Axes | None:
    if axis not in numbers.offset_dims:  # Each row has indices of its own.
        own = axis - sum(offset < axis for offset in numbers.offset_dims)
        paired = zip(
            numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True
        )
        return [dict(paired).get(own), own]
    window = _others(shape, [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims])
    return [window[numbers.offset_dims.index(axis)]]


def _scatter_axes(numbers: Any, shape: tuple[int, ...], axis: int) -> Axes | None:
    if axis in numbers.operand_batching_dims:
        own = numbers.scatter_indices_batching_dims[numbers.operand_batching_dims.index(axis)]
        rank = own + 1 + len(numbers.update_window_dims)
        return [axis, own, _others(range(rank), numbers.update_window_dims)[own]]
    window = _others(shape, [*numbers.inserted_window_dims, *numbers.operand_batching_dims])
    if axis not in window or axis in numbers.scatter_dims_to_operand_dims:
        return None
    return [axis, None, numbers.update_window_dims[window.index(axis)]]


def _others(shape: Sequence[int], axes: Collection[int]) -> list[int]:
    return [axis for axis in range(len(shape)) if axis not in axes]


def is_explicitly_split(equation: Equation) -> bool:
    """Whether an array is split on an `Explicit` axis, which may not divide fewer rows."""
    shardings = (getattr(x.aval, "sharding", None) for x in [*equation.invars, *equation.outvars])
    return any(any(getattr(sharding, "spec", ())) for sharding in shardings)


_CALLS = CustomDerivatives(operand_axes, bind_rows)
