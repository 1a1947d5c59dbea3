"""Checking a function of the parameters and a batch, for a trainer and for a loaded model alike."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkv.batches import column_name
from jaxkv.core import AnyArray, PyTree, by_name, flatten, labels_of
from jaxkv.core.tracing import jaxprs, live_variables
from jaxkv.kernels import xla_only

from ._columns import Vocabularies
from ._record import Record
from .uses import ProgramInput, Uses, VocabularyFacts, uses_of


class Checked(NamedTuple):
    """How a traced function uses its arrays and the vocabularies' rows.

    Attributes:
        frozen: The labels of the parameters that are read, but that the first result's gradient
            cannot reach, and those of the model state that is handed on as it is.
        unread: The labels of the arrays that are not used at all.
        is_recorded: Whether the vocabularies have all this in their records.
    """

    uses: Uses
    frozen: set[str]
    unread: set[str]
    is_recorded: bool = True


def labelled(params: PyTree, model_state: PyTree) -> dict[str, Any]:
    """The arrays of both trees by their labels."""
    trees = {"params": params, "model_state": model_state}
    return {
        label: array
        for root, tree in trees.items()
        for label, array in zip(labels_of(root, tree).values(), jax.tree.leaves(tree), strict=True)
    }


def rows_of(
    name: Hashable, num_rows: int, declared: Collection[str] | None, record: Record, **facts: Any
) -> VocabularyFacts:
    """What the analysis is told of a vocabulary. `facts` replace what the record says."""
    is_declared = declared is not None
    known = VocabularyFacts(
        name, num_rows, record.tables, is_declared, is_declared, record.is_pinned
    )
    known = known._replace(**facts)
    return known._replace(tables=[*dict.fromkeys([*(declared or ()), *known.tables])])


def checked_function(
    function: Callable[[PyTree, PyTree, PyTree, PyTree], tuple[PyTree, PyTree]],
    arguments: tuple[PyTree, PyTree, PyTree, PyTree],
    vocabularies: Vocabularies,
    rows: Sequence[VocabularyFacts],
    keyed: Collection[str],
) -> Checked:
    """Traces a function, and raises unless it uses the vocabularies' rows safely.

    Args:
        function: Returns its results, of which a loss is the first, and any next model state.
        arguments: The types of the parameters, the model state, anything else, and a batch of rows.
        vocabularies: Those of the batch's columns.
        rows: What is known of each.
        keyed: The names of parameters that are some vocabulary's tables.
    """
    params, model_state, others, batch = arguments
    counts: list[int] = []

    def flat(*given: Any) -> list[jax.Array]:
        own = function(*given)
        parts = [[x for x in jax.tree.leaves(part) if isinstance(x, jax.Array)] for part in own]
        counts.extend(map(len, parts))
        return [*parts[0], *parts[1]]

    with xla_only():
        program = jax.make_jaxpr(flat)(*arguments)
    arrays, numbers = labelled(params, model_state), vocabularies.numbers
    paths = (path for path, _ in jax.tree.leaves_with_path(batch))
    columns = zip(by_name(batch), map(numbers.get, map(column_name, paths)), strict=True)
    inputs = [*map(ProgramInput, arrays), *[ProgramInput(None)] * flatten(others)[1].num_leaves]
    inputs += [ProgramInput(name, True, number) for name, number in columns]
    labels = [label for name, label in labels_of("params", params).items() if name in keyed]
    uses = uses_of(program, inputs, rows, labels, range(counts[0], sum(counts)))
    jaxpr = jaxprs.open_program(program)[0]
    if not rows:
        return Checked(uses, set(), set())
    live = live_variables(jaxpr, [i == 0 for i in range(len(jaxpr.outvars))])
    read = {id(atom) for equation in jaxpr.eqns for atom in equation.invars}
    kept, num_params = set(map(id, jaxpr.outvars[counts[0] :])), len(jax.tree.leaves(params))
    frozen = {
        label
        for i, (label, var) in enumerate(zip(arrays, jaxpr.invars, strict=False))
        if id(var) in read and (var not in live if i < num_params else id(var) in kept)
    }
    pairs = zip(arrays, jaxpr.invars, strict=False)
    return Checked(uses, frozen, {label for label, var in pairs if id(var) not in read})


def check_limits(
    vocabularies: Vocabularies, limits: Sequence[int | None], rows: Mapping[str, AnyArray]
) -> None:
    """Raises if padding or an unknown id would be read from an array that has no row for it.

    `rows` holds each column's rows, and `limits` the length of each vocabulary's shortest array.
    """
    for name, own in rows.items():
        limit, own = limits[vocabularies.numbers[name]], np.asarray(own)
        if limit is not None and np.any((own < 0) | (own >= limit)):
            raise ValueError(
                f"The column {name!r} has padding or an id that `from_keys` was not given, and an "
                f"array of only {limit:,} rows is read at its rows. Give that array all "
                f"{vocabularies[name].num_rows:,} rows. The last is for unknown ids."
            )
