"""Finding out, before a step on sharded tables, how large its all-to-all must be.

XLA's collectives have static sizes, and an optimizer takes all of a step's rows at once. So a small
program counts the ids first, and an unusual batch gets a step that is compiled with more room.
"""

from collections.abc import Callable
from typing import Any

import jax

from jaxkv.core import PyTree, flatten, is_trainable
from jaxkv.core.tracing import (
    NO_TAGS,
    Equation,
    Program,
    ProgramCache,
    Tags,
    all_tags,
    fresh_jit,
    jaxprs,
    propagate,
)
from jaxkv.tables import Run
from jaxkv.tables.mesh import MeshTable
from jaxkv.train.state import Progress

_UNSURE: Tags = frozenset(["unsure"])
Gradients = Callable[[MeshTable, Progress, Any], Any]


class RoomFinder:
    """Counts a step's ids with `gradients`, of which JAX drops all that the ids do not need."""

    def __init__(self, gradients: Gradients, run: Run) -> None:
        self._gradients, self._run = gradients, run
        self._programs: ProgramCache[list[Any]] = ProgramCache()

    def prepared(
        self, table: Any, progress: Progress, given: PyTree, is_usual: bool = False
    ) -> Any:
        """`table` with room for a step on a batch or on `Parts`, or for a usual one like it."""
        if not table.is_sharded:
            return table
        arguments = table, progress, given
        leaves, structure = flatten(arguments)
        types = tuple([(leaf.shape, leaf.dtype) for leaf in leaves])
        [count] = self._programs.get(structure, types, lambda: [self._counter(*arguments)], None)
        if count is None:
            return table.with_room(None)
        return table.with_room(0 if is_usual else int(self._run(count, *arguments)))

    def _counter(self, table: MeshTable, progress: Progress, given: PyTree) -> Any:
        """The program that counts, or None if the step should have room for any ids."""

        def count_ids(table: MeshTable, progress: Progress, given: PyTree) -> Any:
            return table.room_needed(self._gradients(table, progress, given))

        jitted = fresh_jit(count_ids)
        program = jitted.trace(table, progress, given).jaxpr
        # Ids that come from the weights would take much of the step, and may round otherwise in it.
        inputs = [_UNSURE if is_trainable(x) else NO_TAGS for x in jax.tree.leaves(table)]
        inputs += [NO_TAGS] * len(jax.tree.leaves((progress, given)))
        tags = propagate(program, inputs, _transfer, opaque=("cond", "while"))
        return jitted if tags == [NO_TAGS] and not _acts(program) else None


def _transfer(equation: Equation, operands: list[Tags]) -> Tags:
    """Marks a callback's results as unsure, since it need not answer the same twice."""
    return _UNSURE if equation.primitive.name.endswith("callback") else all_tags(equation, operands)


def _acts(program: Program) -> bool:
    """Whether a program has an effect, such as printing, that would show if it ran twice.

    A `check` does not count, since it does nothing outside `checkify`.
    """
    for equation in jaxprs.open_program(program)[0].eqns:
        if equation.effects and equation.primitive.name != "check":
            inner = jaxprs.inner_programs(equation)
            if not inner or any(map(_acts, inner)):
                return True
    return False
