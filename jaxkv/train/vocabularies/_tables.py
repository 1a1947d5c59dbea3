"""Finding, in a traced loss, the tables that are looked up with each vocabulary's rows."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkv import rowwise
from jaxkv.common import by_name, is_trainable
from jaxkv.keys import check_table
from jaxkv.tracing import NO_TAGS, Equation, Tags, all_tags, jaxprs, propagate

from ._columns import Vocabularies

_MOVE_ROWS = "concatenate", "dynamic_slice", "pad", "reshape", "rev", "slice", "split", "tile"
_ARITHMETIC = rowwise.ARITHMETIC - {"clamp", "max", "min", "select_n", "stop_gradient"}


class _Ids(NamedTuple):
    """Tags the rows that a vocabulary gave: as they are, after `"arithmetic"`, or `"one-hot"`."""

    vocabulary: int
    form: str = "plain"


class _Axis(NamedTuple):
    """Tags an array whose `axis` goes by a parameter's axis `own`, unless the rows `are_moved`."""

    name: str
    own: int
    axis: int
    are_moved: bool = False


def tables_looked_up(
    program: Any, types: Any, batch: Any, vocabularies: Vocabularies
) -> list[list[str]]:
    """The names of each vocabulary's tables. The program takes the parameters and the batch."""
    params = by_name(types)
    found: dict[str, int] = {}

    def transfer(equation: Equation, operands: list[Tags]) -> Tags:
        if not any(operands) or not equation.outvars:
            return NO_TAGS
        for ids, axes in _lookups(equation, operands):
            for number, name in _checked(equation, ids, axes, vocabularies):
                if found.setdefault(name, number) != number:
                    both = [vocabularies.names[x] for x in (found[name], number)]
                    raise ValueError(
                        f"params{name} is looked up with two vocabularies, which would give one "
                        f"row to two keys. Let the columns share one: {{{(*both,)}: vocabulary}}."
                    )
        return frozenset([*_ids_after(equation, operands), *_axes_after(equation, operands)])

    inputs = [
        frozenset(_Axis(name, axis, axis) for axis in range(min(x.ndim, 2)) if is_trainable(x))
        for name, x in params.items()
    ]
    marks = vocabularies.marked(batch, lambda x: NO_TAGS if x is None else frozenset([_Ids(x)]))
    propagate(program, [*inputs, *jax.tree.leaves(marks)], transfer)
    tables = [[x for x in params if found.get(x) == i] for i in range(len(vocabularies))]
    for column, vocabulary, names in zip(
        vocabularies.names, vocabularies.members, tables, strict=True
    ):
        if not names:
            raise ValueError(
                f"The loss looks up no parameter with the rows of the column {column!r}. Read a "
                f"table as `table[batch[{column!r}]]`, or leave that vocabulary out."
            )
        for name in names:
            check_table(f"the vocabulary {column!r}", vocabulary.num_rows, name, params[name].shape)
    return tables


def _of(kind: type, tags: Iterable[Any]) -> list[Any]:
    return [tag for tag in tags if isinstance(tag, kind)]


def _lookups(equation: Equation, operands: list[Tags]) -> Iterator[tuple[list[_Ids], list[_Axis]]]:
    """The ids with which an equation reads, and the axes along which it does."""
    name, params = equation.primitive.name, equation.params
    if name == "gather":
        indexed = params["dimension_numbers"].start_index_map
        yield _of(_Ids, operands[1]), [x for x in _of(_Axis, operands[0]) if x.axis in indexed]
    elif name == "dynamic_slice":
        for tag in _of(_Axis, operands[0]):
            yield _of(_Ids, operands[1 + tag.axis]), [tag]
    elif name == "dot_general":
        for side, summed in enumerate(params["dimension_numbers"][0]):
            ids = [_Ids(x.vocabulary) for x in _of(_Ids, operands[1 - side]) if x.form == "one-hot"]
            yield ids, [x for x in _of(_Axis, operands[side]) if x.axis in summed]


def _checked(
    equation: Equation, ids: list[_Ids], axes: list[_Axis], vocabularies: Vocabularies
) -> Iterator[tuple[int, str]]:
    """Each vocabulary's number with a table that this lookup reads by its rows."""
    for number in {tag.vocabulary for tag in ids if tag.form != "one-hot"}:
        for name in {tag.name for tag in axes}:
            is_direct = any(x.name == name and not (x.own or x.are_moved) for x in axes)
            if not is_direct or _Ids(number) not in ids:
                raise ValueError(
                    f"{jaxprs.describe([equation])} reads params{name} with the rows of the column "
                    f"{vocabularies.names[number]!r}, but a key's row there is not that row of the "
                    "parameter, so it could not start afresh. Give each table an array of its own, "
                    "and do no arithmetic on the rows: `jaxkv.lookup` reads zeros for -1."
                )
            yield number, name


def _ids_after(equation: Equation, operands: list[Tags]) -> list[_Ids]:
    name, result = equation.primitive.name, equation.outvars[0]
    is_read = name in ("gather", "dynamic_slice")
    ids = _of(_Ids, operands[0] if is_read else all_tags(equation, operands))
    if not ids or not jaxprs.is_plain_array(result):
        return []
    if jnp.issubdtype(result.aval.dtype, jnp.integer):  # type: ignore[attr-defined]
        return [x._replace(form="arithmetic") if name in _ARITHMETIC else x for x in ids]
    sizes = [getattr(atom.aval, "size", 1) for atom in (*equation.invars, result)]
    if (
        name == "eq"
        and min(sizes[:-1]) > 1
        and sizes[-1] > max(sizes[:-1])
        and sum(map(bool, operands)) == 1
    ):
        return [x._replace(form="one-hot") for x in ids if x.form == "plain"]
    return [x for x in ids if x.form == "one-hot" and name != "dot_general"]


def _axes_after(equation: Equation, operands: list[Tags]) -> Iterator[_Axis]:
    name, result = equation.primitive.name, jaxprs.shape_of(equation.outvars[0])
    for position, (atom, tags) in enumerate(zip(equation.invars, operands, strict=True)):
        for tag in _of(_Axis, tags):
            shape = jaxprs.shape_of(atom)
            if tag.axis >= len(shape):  # A scan hands its body one slice.
                continue
            if (axis := rowwise.result_axis(equation, position, tag.axis)) is not None:
                yield tag._replace(axis=axis)
            elif (
                name in _MOVE_ROWS
                and tag.axis < len(result)
                and 2 * result[tag.axis] > shape[tag.axis]
            ):
                yield tag._replace(are_moved=True)
            elif result == shape and name not in ("dot_general", "gather"):
                yield tag
