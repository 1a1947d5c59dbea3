"""Finding the operations that read or write all of a table."""

from collections.abc import Iterator
from typing import NamedTuple

from ._hlo import ArrayType, Computation, Instruction
from ._operations import CONTROL_FLOW, FREE, touched_in_part, written_in_place
from ._origins import Tables


class Work(NamedTuple):
    """An operation that costs a whole table. `steps` are its parts that do, if it is a fusion."""

    instruction: Instruction
    table: int
    array: ArrayType
    steps: list[Instruction]


def whole_work(computation: Computation, tables: Tables) -> Iterator[Work]:
    for instruction in computation.instructions:
        if instruction.opcode in CONTROL_FLOW:
            for callee in instruction.called:
                yield from whole_work(callee, tables)
        elif instruction.opcode not in FREE:
            yield from _work_of(instruction, tables)


def _work_of(instruction: Instruction, tables: Tables) -> Iterator[Work]:
    parts = _parts_that_run_whole(instruction)
    steps: dict[int, list[Instruction]] = {}
    arrays: dict[int, ArrayType] = {}
    for part in parts:
        partial = touched_in_part(part)
        read = [x for i, x in enumerate(part.operands) if i not in partial]
        # Rows that are written into zeros stand for the work of making those.
        targets = [part.operands[i] for i in written_in_place(part).values()]
        written = {} if _tables_in(targets, tables) else _tables_in([part], tables)
        found = written or _tables_in(read, tables)
        arrays |= found
        for table in found:
            steps.setdefault(table, []).append(part)
    # What goes into new weights is one pass over them, and not also one over each of their inputs.
    for table in sorted(steps.keys() & set(tables.of(instruction)) or steps):
        yield Work(instruction, table, arrays[table], steps[table])


def _tables_in(instructions: list[Instruction], tables: Tables) -> dict[int, ArrayType]:
    pairs = (pair for x in instructions for pair in zip(tables.of(x), x.arrays, strict=True))
    return {table: array for table, array in pairs if table is not None}


def _parts_that_run_whole(instruction: Instruction) -> list[Instruction]:
    """The steps of a fusion that cover a whole table. `(2 * table)[ids]` has none."""
    if instruction.opcode != "fusion":
        return [instruction]
    (body,) = instruction.called
    needed, parts = {body.root}, []
    for part in reversed(body.instructions):
        if part in needed:
            skipped = touched_in_part(part) - set(written_in_place(part).values())
            needed.update(x for i, x in enumerate(part.operands) if i not in skipped)
            parts += [] if part.opcode in FREE else _parts_that_run_whole(part)
    return parts
