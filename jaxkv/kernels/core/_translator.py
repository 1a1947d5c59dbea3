"""Turning the equations of a traced function on a block of rows into nodes for a single row.

What does not depend on the rows, such as a bias correction, is left to XLA and passed in.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv.core import Shape, ordering
from jaxkv.core.rowwise import BY_POSITION
from jaxkv.core.tracing import IDENTITIES, Equation, Program, evaluate, jaxprs

from ._calls import NARROW
from ._nodes import Loop, Node, Varies, checked_dtype, elementwise, number, operation
from ._switch import Declined

_MOST_FIELDS = 32  # Each takes a register.
_RESHAPES = "broadcast_in_dim", "reshape", "squeeze"
_ACROSS = "the rule works across rows, or on parts of one"


class _Record(NamedTuple):
    """A few numbers for each row, which are not its columns: an array of shape `(size, n)`."""

    fields: tuple[Node, ...]


class _AnyRow(NamedTuple):
    """Whether a flag holds for any row. Only a loop's condition may ask that."""

    flag: Node


def _is_translated(value: object) -> bool:
    return isinstance(value, Node | _Record | _AnyRow)


@dataclasses.dataclass(frozen=True)
class Translator:
    """Translates functions of a block of `size` rows, each of which has `row_shape`."""

    size: int
    row_shape: Shape

    def results(self, program: Program, inputs: Sequence[Any]) -> list[Any]:
        """Evaluates a program on nodes and arrays. A result that depends on no node is an array."""
        return evaluate(program, inputs, self._apply)

    def node(self, value: Any, aval: Any) -> Node:
        """Returns a node unchanged, and wraps an array that XLA computes in a leaf."""
        if isinstance(value, Node):
            return value
        if _is_translated(value):
            raise Declined(_ACROSS)
        dtype = checked_dtype(aval)
        if math.prod(aval.shape) == 1:
            wide = "float32" if dtype in NARROW else dtype if "32" in dtype else "int32"
            is_known = not isinstance(value, jax.Array)
            own = (np if is_known else jnp).asarray(value).astype(wide).reshape(())
            return Node("number" if is_known else "scalar", dtype, "never", source=own)
        if self._are_columns(aval):
            return Node("columns", dtype, "by column", source=_flat(value))
        if aval.shape[0] != self.size:
            raise Declined(f"the rule reads an array of shape {aval.shape} beside its rows")
        place = Node("place", "int32", "by row")
        return _taken(jnp.asarray(value), place, self.varies(aval.shape))

    def varies(self, shape: Shape) -> Varies:
        """How an array of this shape may vary."""
        width = math.prod(shape[1:])
        if shape[:1] != (self.size,) or width not in (1, math.prod(self.row_shape)):
            raise Declined(_ACROSS)
        return "by row" if width == 1 else "by column"

    def _apply(self, equation: Equation, values: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if jaxprs.is_in_scope(equation, ordering.ONLY_ORDERS):  # A kernel reads before it writes.
            result: Any = equation.outvars[0].aval
            return [jaxprs.varying_as(np.zeros((), result.dtype), result)]
        if (body := jaxprs.body_of_call(equation)) is not None:
            return self.results(body, values)
        if self._repeats_columns(equation, values):
            return [Node("columns", checked_dtype(values[0]), "by column", source=_flat(values[0]))]
        if not any(map(_is_translated, values)) and not self._fills_rows(equation):
            return jaxprs.bind(equation, values)
        if name in IDENTITIES or name == "optimization_barrier":
            return values
        if name in ("random_wrap", "random_unwrap"):  # A key is the record of its words.
            return values
        if name == "random_bits":
            return self._drawn(equation, values[0])
        if name == "concatenate":
            return [self._joined(equation, self._nodes(values, equation.invars))]
        if name == "while":
            return self._looped(equation, values)
        if name == "cond":
            return self._chosen(equation, values)
        if name == "gather":
            return [self._gathered(equation, *values)]
        if any(isinstance(x, _Record) for x in values):
            return [self._of_records(equation, values)]
        return [self._of_nodes(equation, self._nodes(values, equation.invars))]

    def _nodes(self, values: Sequence[Any], atoms: Sequence[Any]) -> tuple[Node, ...]:
        return tuple(self.node(x, atom.aval) for x, atom in zip(values, atoms, strict=True))

    def _of_nodes(self, equation: Equation, operands: Sequence[Node]) -> Node | _AnyRow:
        name, first = equation.primitive.name, operands[0]
        if name in _RESHAPES:
            return self._reshaped(equation, first)
        if name == "slice" and first.varies != "by column" and _shapes(equation)[1][0] == self.size:
            return first
        if name == "reduce_sum":
            return self._summed(equation, first)
        is_declared = jaxprs.is_in_scope(equation, ordering.KEEPS_ROWS_APART)
        if name == "reduce_or" and is_declared and _shapes(equation) == ((self.size,), ()):
            return _AnyRow(first)
        node = _elementwise(equation, operands)
        self._check_fits(node, jaxprs.shape_of(equation.outvars[0]))
        return node

    def _check_fits(self, node: Node, shape: Shape) -> None:
        """Refuses a shape in which the node's numbers are not those of their rows."""
        if node.varies == "by column":
            self.varies(shape)
        elif node.varies == "by row" and shape[:1] != (self.size,):
            raise Declined(_ACROSS)

    def _are_columns(self, aval: Any) -> bool:
        """Whether an array is one row of 32-bit numbers."""
        is_row = aval.shape[:1] == (1,) and math.prod(aval.shape) == math.prod(self.row_shape)
        return is_row and aval.dtype.itemsize == 4

    def _repeats_columns(self, equation: Equation, values: list[Any]) -> bool:
        """Whether the equation broadcasts one row of floats, in order, to all rows."""
        if equation.primitive.name != "broadcast_in_dim" or _is_translated(values[0]):
            return False
        (before, after), width = _shapes(equation), math.prod(self.row_shape)
        axes = [
            x for x, n in zip(equation.params["broadcast_dimensions"], before, strict=True) if n > 1
        ]
        is_row = 1 < width == math.prod(before) == math.prod(after[1:]) and after[0] == self.size
        return is_row and 0 not in axes and axes == sorted(axes) and values[0].dtype == np.float32

    def _fills_rows(self, equation: Equation) -> bool:
        """Whether the equation broadcasts one number to all rows, which a kernel need not store."""
        if equation.primitive.name != "broadcast_in_dim":
            return False
        before, after = _shapes(equation)
        return math.prod(before) == 1 and after[:1] == (self.size,)

    def _reshaped(self, equation: Equation, operand: Node) -> Node:
        """The same node, as long as the rows stay first and their numbers stay in order."""
        if operand.varies == "never":
            return operand
        (before, after), params = _shapes(equation), equation.params
        self._check_fits(operand, after)
        keeps_rows = params.get("broadcast_dimensions", [0])[0] == 0
        keeps_order = equation.primitive.name != "reshape" or params["dimensions"] is None
        if not keeps_order or not (self.size == 1 or (keeps_rows and before[:1] == after[:1])):
            raise Declined("the rule moves numbers between rows or columns")
        return operand

    def _summed(self, equation: Equation, operand: Node) -> Node:
        before, after = _shapes(equation)
        if 0 in equation.params["axes"] or operand.dtype != "float32":
            raise Declined("the rule works across rows, or sums what is not float32")
        if self.varies(before) == self.varies(after):
            return operand
        return Node("row_sum", "float32", "by row", (operand,))

    def _gathered(self, equation: Equation, array: Any, index: Any) -> Node | _Record:
        """For each row, an element or a short row of an array that all rows share."""
        shape, numbers = jaxprs.shape_of(equation.invars[0]), equation.params["dimension_numbers"]
        is_plain = (
            equation.params["mode"] == lax.GatherScatterMode.CLIP
            and (*numbers.collapsed_slice_dims, *numbers.start_index_map) == (0, 0)
            and jaxprs.shape_of(equation.invars[1]) == (self.size, 1)
            and jaxprs.shape_of(equation.outvars[0]) == (self.size, *shape[1:])
            and tuple(numbers.offset_dims) == tuple(range(1, len(shape)))
        )
        count = math.prod(shape[1:])
        is_small = len(shape) <= 2 and count <= _MOST_FIELDS and 0 < math.prod(shape) < 2**31
        index = self.node(index, equation.invars[1].aval)
        if _is_translated(array) or not is_plain or not is_small or index.dtype != "int32":
            raise Declined("the rule uses `gather` for more than a few numbers of a shared array")
        row = _integer("min", _integer("max", index, 0), shape[0] - 1)
        array, start = jnp.asarray(array), _integer("mul", row, count)
        if count == 1:
            return _taken(array, row, "by row")
        fields = (_taken(array, _integer("add", start, i), "by row") for i in range(count))
        return _Record(tuple(fields))

    def _joined(self, equation: Equation, operands: tuple[Node, ...]) -> _Record:
        """The record of some arrays that have one number for each row."""
        shapes, after = set(map(jaxprs.shape_of, equation.invars)), _shapes(equation)[1]
        if shapes != {(self.size, 1)} or after != (self.size, len(operands)):
            raise Declined(_ACROSS)
        return _Record(operands)

    def _drawn(self, equation: Equation, key: Any) -> list[Any]:
        """The random bits of a key for each row, if its generator hashes each position."""
        (keys, _), params = _shapes(equation), equation.params
        bits_at = BY_POSITION.get(str(equation.invars[0].aval.dtype))  # type: ignore[attr-defined]
        if bits_at is None or not isinstance(key, _Record) or keys != (self.size,):
            raise Declined("the rule uses `random_bits` of JAX's own generators")

        def bits(words: jax.Array) -> jax.Array:
            positions: Any = np.arange(math.prod(params["shape"]), dtype=np.uint32)
            return bits_at(words, params["bit_width"], positions.reshape(params["shape"]))

        words = jax.ShapeDtypeStruct((self.size, len(key.fields)), np.uint32)
        return self.results(jax.make_jaxpr(jax.vmap(bits))(words), [key])

    def _of_records(self, equation: Equation, values: list[Any]) -> Node | _Record:
        """Picks a field of a record, or does elementwise work field by field."""
        (before, after), params = _shapes(equation), equation.params
        if equation.primitive.name == "slice" and after == (self.size, 1):
            return values[0].fields[params["start_indices"][1]]
        if equation.primitive.name in _RESHAPES and before == after:
            return values[0]
        count = next(len(x.fields) for x in values if isinstance(x, _Record))
        operands = [
            x.fields if isinstance(x, _Record) else (self.node(x, atom.aval),) * count
            for x, atom in zip(values, equation.invars, strict=True)
        ]
        if after != (self.size, count) or any(own[0].varies == "by column" for own in operands):
            raise Declined(_ACROSS)
        return _Record(tuple(_elementwise(equation, own) for own in zip(*operands, strict=True)))

    def _chosen(self, equation: Equation, values: list[Any]) -> list[Node]:
        """The results of a `cond`, both of whose branches are computed."""
        branches = equation.params["branches"]
        if len(branches) != 2 or equation.params.get("branches_platforms") is not None:
            raise Declined("the rule has more than two branches, or one for each platform")
        index = self.node(values[0], equation.invars[0].aval)
        is_second = operation("gt", "bool", index, number(0))
        each = (self._nodes(self.results(x, values[1:]), equation.outvars) for x in branches)
        return [operation("select", x.dtype, is_second, x, y) for x, y in zip(*each, strict=True)]

    def _looped(self, equation: Equation, values: list[Any]) -> list[Node]:
        """The results of a loop that goes on until all rows are done.

        Its condition is declared to keep rows apart, so a further turn changes no row that is done.
        """
        (test, for_test), (body, for_body) = jaxprs.while_parts(equation, values)
        atoms = equation.outvars
        carried = tuple(
            Node("carried", checked_dtype(x.aval), self.varies(jaxprs.shape_of(x))) for x in atoms
        )
        [goes_on] = self.results(test, [*for_test, *carried])
        has_wide_integers = any(x.varies == "by column" and x.dtype != "float32" for x in carried)
        if not isinstance(goes_on, _AnyRow) or has_wide_integers:
            raise Declined("the rule has a loop that each row cannot run by itself")
        first = self._nodes(values[len(values) - len(atoms) :], atoms)
        following = self._nodes(self.results(body, [*for_body, *carried]), atoms)
        loop = Loop(carried, first, goes_on.flag, following)
        return [Node("looped", x.dtype, x.varies, source=(loop, x)) for x in carried]


def _flat(columns: Any) -> jax.Array:
    return jnp.reshape(columns, (1, -1))


def _shapes(equation: Equation) -> tuple[Shape, Shape]:
    """The shapes of its first operand and its first result."""
    return jaxprs.shape_of(equation.invars[0]), jaxprs.shape_of(equation.outvars[0])


def _elementwise(equation: Equation, operands: Sequence[Node]) -> Node:
    name, dtype = equation.primitive.name, checked_dtype(equation.outvars[0].aval)
    if (node := elementwise(name, equation.params, operands, dtype)) is None:
        raise Declined(f"the rule uses `{name}` on {operands[0].dtype}")
    return node


def _integer(name: str, node: Node, other: int) -> Node:
    return operation(name, "int32", node, number(other))


def _taken(array: jax.Array, index: Node, varies: Varies) -> Node:
    """An element of an array, or with `"by column"` a whole row."""
    dtype = checked_dtype(array)
    if dtype == "bool" or (varies == "by column" and "int" in dtype):
        raise Declined(f"the rule reads an array of {dtype} beside its rows")
    return Node("take", dtype, varies, (index,), array)
