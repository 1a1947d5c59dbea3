"""The operations that start the rows of new keys afresh, and put back what those rows held.

Most batches have few new keys, and how many is not known while tracing. A kernel is told the number
when it runs. The reference is a loop over short chunks, which has no turn if there are none.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv.core import PyTree, ordering
from jaxkv.core.tracing import ClosedProgram, jaxprs
from jaxkv.kernels.core import (
    Backend,
    Bags,
    Declined,
    Lines,
    Merged,
    Put,
    Visit,
    without_kernels,
    xla_only,
)

from ._directories import blanks
from ._lookups import take_rows
from ._primitive import Operation
from ._rows import put_rows

_LEAST_CHUNK, _MOST_CHUNKS = 128, 32
_PADDING = np.iinfo(np.int32).max


class NewRows(NamedTuple):
    """The rows that new keys get. Only the first `number` of `ids` and `positions` mean anything.

    Attributes:
        ids: The rows, as a vector of int32.
        positions: Where the key of each is among `keys`.
        keys: A batch's keys, which are as many as `ids`.
        number: How many keys are new.
    """

    ids: jax.Array
    positions: jax.Array
    keys: jax.Array
    number: jax.Array

    @classmethod
    def of(cls, keys: jax.Array, rows: jax.Array, fresh: jax.Array, number: Any) -> "NewRows":
        """Those of a batch's `rows` that are at the first `number` positions of `fresh`."""
        return cls(_taken(rows, fresh), fresh, keys, number)


class Start(NamedTuple):
    """The new rows of a table and of the arrays of its state, and what starts one of them.

    `function` takes a row's id, its new key, and a list of what each array holds there. It returns
    a list of what each will hold.
    """

    new: NewRows
    arrays: Sequence[jax.Array]
    function: Callable[[jax.Array, jax.Array, list[jax.Array]], Sequence[jax.Array]]


class Started(NamedTuple):
    """Arrays whose new rows have started. `backup` has what those held, in the order of the ids."""

    arrays: list[jax.Array]
    backup: list[jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Traced:
    """A `Start` whose function is a program of `constants`, an id, a key and the arrays' rows."""

    new: NewRows
    arrays: list[jax.Array]
    constants: list[jax.Array]
    program: ClosedProgram = dataclasses.field(metadata={"static": True})

    def started(self, ids: jax.Array, positions: jax.Array, old: list[jax.Array]) -> list[Any]:
        """What a block of rows will hold."""
        function = functools.partial(jaxprs.call, self.program, *self.constants)
        return jax.vmap(function)(ids, _taken(self.new.keys, positions), *old)


class Undo(NamedTuple):
    """A request to write a backup over the first `number` of the rows `ids`."""

    ids: jax.Array
    number: jax.Array
    started: Started


def start_rows(starts: Sequence[Start]) -> list[Started]:
    """Starts the new rows of several tables. A backup costs nothing unless it is used."""
    return _start(list(map(_trace, starts)))


def put_back(undos: Sequence[Undo]) -> list[list[jax.Array]]:
    """The arrays of each, with what their new rows held before."""
    return _put_back(undos)


def _taken(array: jax.Array, positions: jax.Array) -> jax.Array:
    return array.at[positions].get(mode="clip", wrap_negative_indices=False)


def _trace(start: Start) -> _Traced:
    def first_row(new: NewRows, arrays: list[jax.Array]) -> PyTree:
        return new.ids[0], new.keys[0], [take_rows(x, new.ids[:1])[0] for x in arrays]

    def flat(id: jax.Array, key: jax.Array, old: list[jax.Array]) -> list[jax.Array]:
        pairs = zip(start.function(id, key, old), old, strict=True)
        return [jnp.asarray(x, like.dtype) for x, like in pairs]

    with xla_only():
        types = jax.eval_shape(first_row, start.new, arrays := list(start.arrays))
        program, constants = jaxprs.program_without_constants(flat, *types)
    return _Traced(start.new, arrays, constants, jaxprs.without_dead_code(program))


def _types(arrays: Sequence[jax.Array], count: int | None = None) -> list[Any]:
    """The types of the arrays, or of `count` rows of each."""
    return [jax.ShapeDtypeStruct((count or len(x), *x.shape[1:]), x.dtype) for x in arrays]


def _in_chunks(ids: jax.Array, number: jax.Array, function: Callable[..., Any], carry: Any) -> Any:
    """Folds `function(places, ids, carry)` over chunks of the ids, the last of which is padded."""
    size = min(len(ids), max(_LEAST_CHUNK, len(ids) // _MOST_CHUNKS))

    def turn(chunk: jax.Array, carry: Any) -> Any:
        places = chunk * size + lax.iota(jnp.int32, size)
        return function(places, jnp.where(places < number, _taken(ids, places), _PADDING), carry)

    return lax.fori_loop(jnp.int32(0), -(-number // size), turn, carry)


def _started_in_chunks(own: _Traced) -> Started:
    def start(places: jax.Array, ids: jax.Array, carry: Started) -> Started:
        old = [take_rows(array, ids) for array in carry.arrays]
        rows = own.started(ids, _taken(new.positions, places), old)
        later = ordering.after(ids, *old)
        return Started(_put_all(carry.arrays, later, rows), _put_all(carry.backup, places, old))

    new = own.new
    first = Started(own.arrays, blanks(_types(own.arrays, len(new.ids)), new.ids))
    return _in_chunks(new.ids, new.number, start, first)


def _put_back_in_chunks(own: Undo) -> list[jax.Array]:
    def put(places: jax.Array, ids: jax.Array, arrays: list[jax.Array]) -> list[jax.Array]:
        return _put_all(arrays, ids, [take_rows(x, places) for x in own.started.backup])

    return _in_chunks(own.ids, own.number, put, own.started.arrays)


def _put_all(arrays: Sequence[jax.Array], ids: jax.Array, rows: Sequence[jax.Array]) -> list[Any]:
    return [put_rows(array, ids, own) for array, own in zip(arrays, rows, strict=True)]


def _visit(
    ids: jax.Array,
    number: jax.Array,
    arrays: Sequence[jax.Array],
    function: Callable[..., Sequence[jax.Array]],
    listed: Sequence[jax.Array] = (),
    lists: Sequence[int] = (),
) -> Visit:
    """The visit that writes `function(ids, old rows, *listed)` over the first `number` rows.

    Its further results are the old rows of the arrays whose positions are in `lists`.
    """

    def block(given: list[jax.Array], ids: jax.Array, _: jax.Array, old: list[Any]) -> list[Any]:
        return [*function(ids, old, *given), *old]

    rows, no_values = _types(arrays, len(ids)), np.zeros((1, *arrays[0].shape[1:]), np.float32)
    sums = jax.ShapeDtypeStruct(rows[0].shape, np.float32)
    with xla_only():
        program, constants = jaxprs.program_without_constants(block, list(listed), ids, sums, rows)
    uses: list[Put | Merged] = [Put(i, i) for i in range(len(arrays))]
    uses += [Merged(len(arrays) + i) for i in lists]
    given = len(arrays[0]), ids, Bags(jnp.asarray(no_values)), arrays, uses, program, constants
    return Visit(*given, is_distinct=True, listed=listed, number=number)


def _started_natively(
    backend: Backend, tasks: Sequence[_Traced], wanted: Sequence[Started]
) -> list[Started | Declined]:
    def visit(own: _Traced, wanted: Started, rows: Sequence[jax.Array] = ()) -> Visit:
        def function(ids: jax.Array, old: list[jax.Array], positions: jax.Array) -> Sequence[Any]:
            return rows or own.started(ids, positions, old)

        new, lists = own.new, np.flatnonzero(wanted.backup).tolist()
        return _visit(new.ids, new.number, own.arrays, function, [new.positions], lists)

    def result(own: _Traced, wanted: Started, made: Any) -> Started | Declined:
        is_packed = any(isinstance(array, Lines) for array in own.arrays)
        if isinstance(made, Declined) and backend.waits_for_loops and not is_packed:
            # XLA draws a row for every key of the batch, and the kernel writes the new ones.
            with without_kernels():
                old = [take_rows(array, own.new.ids) for array in own.arrays]
            rows = own.started(own.new.ids, own.new.positions, old)
            [made] = backend.visit([visit(own, wanted, rows)])
        if isinstance(made, Declined):
            return made
        arrays, rest = made[: len(own.arrays)], iter(made[len(own.arrays) :])
        return Started(arrays, [next(rest) if flag else None for flag in wanted.backup])  # type: ignore[misc]

    return list(map(result, tasks, wanted, backend.visit(list(map(visit, tasks, wanted)))))


def _put_back_natively(
    backend: Backend, tasks: Sequence[Undo], _: Any
) -> list[list[jax.Array] | Declined]:
    def visit(own: Undo) -> Visit:
        return _visit(own.ids, own.number, own.started.arrays, lambda *_: own.started.backup)

    return backend.visit(list(map(visit, tasks)))


_start: Operation[_Traced, Started] = Operation(
    name=lambda _: "starting new rows",
    types=lambda own: Started(_types(own.arrays), _types(own.arrays, len(own.new.ids))),
    reference=lambda tasks: list(map(_started_in_chunks, tasks)),
    native=_started_natively,
    table=lambda own: own.arrays[0],
    trial="keys",
)
_put_back: Operation[Undo, list[jax.Array]] = Operation(
    name=lambda _: "putting old rows back",
    types=lambda own: _types(own.started.arrays),
    reference=lambda tasks: list(map(_put_back_in_chunks, tasks)),
    native=_put_back_natively,
    table=lambda own: own.started.arrays[0],
    trial="keys",
)
