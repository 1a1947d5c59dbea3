"""Finding, in a traced loss, the tables that are looked up with each vocabulary's rows."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jaxkv import rowwise
from jaxkv.common import by_name, is_trainable
from jaxkv.keys import Vocabularies, check_table
from jaxkv.tracing import NO_TAGS, Equation, Tags, jaxprs, propagate

from ._ids import Ids, ids_after, one_hot_in, rows_in

_MOVE_ROWS = "concatenate", "dynamic_slice", "pad", "rev", "slice", "split", "tile"


class _Axis(NamedTuple):
    """Tags an `axis`, from the end, that goes by a parameter's `own`, unless rows `are_moved`."""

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
        return frozenset([*ids_after(equation, operands), *_axes_after(equation, operands)])

    inputs = [
        frozenset(_Axis(name, axis, axis - x.ndim) for axis in range(x.ndim) if is_trainable(x))
        for name, x in params.items()
    ]
    marks = vocabularies.marked(batch, lambda x: frozenset([Ids(x)]))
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


def _axes(atom: Any, tags: Tags) -> list[_Axis]:
    """With axes counted from the start. A scan hands its body no first axis."""
    ndim = len(jaxprs.shape_of(atom))
    return [
        x._replace(axis=x.axis + ndim) for x in tags if isinstance(x, _Axis) and x.axis >= -ndim
    ]


def _lookups(equation: Equation, operands: list[Tags]) -> Iterator[tuple[list[Ids], list[_Axis]]]:
    """The ids with which an equation reads, and the axes along which it does."""
    name, params = equation.primitive.name, equation.params

    def along(position: int, axes: Any) -> list[_Axis]:
        return [x for x in _axes(equation.invars[position], operands[position]) if x.axis in axes]

    if name == "gather":
        indexed = params["dimension_numbers"].start_index_map
        for ids in rows_in(operands[1]):
            is_part = ids.span and ids.span[0] == -1
            yield [ids], along(0, indexed[slice(*(ids.span or ())[1:])] if is_part else indexed)
    elif name == "dynamic_slice":
        for axis, tags in enumerate(operands[1:]):
            yield rows_in(tags), along(0, [axis])
    elif name == "dot_general":
        for side, summed in enumerate(params["dimension_numbers"][0]):
            yield one_hot_in(operands[1 - side]), along(side, summed)
    elif name in ("mul", "select_n"):  # As a cross-entropy picks a class.
        last = [len(jaxprs.shape_of(equation.outvars[0])) - 1]
        for side, other in itertools.permutations(range(len(operands)), 2):
            if not one_hot_in(operands[side]):
                yield one_hot_in(operands[other]), along(side, last)


def _checked(
    equation: Equation, ids: list[Ids], axes: list[_Axis], vocabularies: Vocabularies
) -> Iterator[tuple[int, str]]:
    """Each vocabulary's number with a table that this lookup reads by its rows."""
    for tag, name in itertools.product(ids, {axis.name for axis in axes}):
        assert tag.vocabulary is not None
        is_direct = any(x.name == name and not (x.own or x.are_moved) for x in axes)
        if not is_direct or tag.form != "plain":
            remedy = (
                "Index with the column itself. Do no arithmetic on it (`jaxkv.lookup` reads zeros "
                "for -1), and do not join it with other columns first."
                if is_direct
                else "Give each table an array of its own, with the rows along its first axis."
            )
            raise ValueError(
                f"{jaxprs.describe([equation])} reads params{name} with the rows of the column "
                f"{vocabularies.names[tag.vocabulary]!r}, but a key's row there is not that row of "
                f"the parameter, so it could not start afresh. {remedy}"
            )
        yield tag.vocabulary, name


def _axes_after(equation: Equation, operands: list[Tags]) -> Iterator[_Axis]:
    name, result = equation.primitive.name, jaxprs.shape_of(equation.outvars[0])
    for position, (atom, tags) in enumerate(zip(equation.invars, operands, strict=True)):
        if not (own := _axes(atom, tags)):
            continue
        shape = jaxprs.shape_of(atom)
        kept = [rowwise.result_axis(equation, position, axis) for axis in range(len(shape))]
        for tag in own:
            if (axis := kept[tag.axis]) is not None:
                yield tag._replace(axis=axis - len(result))
            elif name == "reshape":
                new = (x for x in range(len(result)) if x not in kept)
                yield from (tag._replace(axis=x - len(result), are_moved=True) for x in new)
            elif name in _MOVE_ROWS and len(result) == len(shape):
                if 2 * result[tag.axis] > shape[tag.axis]:
                    yield tag._replace(axis=tag.axis - len(result), are_moved=True)
            elif result == shape and name not in ("dot_general", "gather"):
                yield tag._replace(axis=tag.axis - len(result))
