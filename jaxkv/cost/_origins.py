"""Following the large arguments of a program through it, to learn which values are tables."""

import collections
from collections.abc import Collection, Sequence

from ._hlo import Computation, HloModule, Instruction, walk
from ._operations import (
    COLLECTIVES,
    MAKERS,
    indexed_by_ids,
    is_derivative,
    touched_in_part,
    written_in_place,
)

# An origin is a parameter's number, an instruction that writes rows into a new array, or `_MADE`.
Origins = frozenset[int | Instruction | None]
_MADE = None  # The result of a product, a lookup or the like.
_NOTHING: Origins = frozenset()
_TALL = 100  # Rows for each column. A dense layer has far fewer.


class Tables:
    """Which parameters of a program are tables, and which values stand for them.

    A table is a large parameter of which some rows are looked up or changed, or which is combined
    with the dense form of some rows. So a dense layer is none, and a table's optimizer state is.
    A very tall matrix that is updated in place is one too, however it is read.

    Attributes:
        numbers: The tables' numbers among the parameters.
        densified: For a table, the instructions that write its gradient's rows into a dense array.
    """

    def __init__(self, module: HloModule, large: Collection[int]) -> None:
        self._origins: dict[Instruction, list[Origins]] = {}
        self._types = [x.arrays[0] for x in module.entry.parameters]
        given = [[frozenset({i}) if i in large else _NOTHING] for i in range(len(self._types))]
        self._results, self._heirs = self._follow(module.entry, given), module.heirs
        self._indexed = {i for x, _ in walk(module.entry) for i in self._shown_by(x)}
        self._owners = self._owners_of_dense_rows()
        trained = {i for i in large if self._is_tall(i) and self.keeps_its_buffer(i)}
        self.numbers = self._indexed.union(trained, *self._owners.values())
        self.densified = collections.defaultdict(list)
        for writer, owners in self._owners.items():
            for number in owners:
                self.densified[number].append(writer)

    def of(self, instruction: Instruction) -> list[int | None]:
        """For each of an instruction's results, the table that it stands for, if any."""
        return [self._table_among(origins) for origins in self._origins[instruction]]

    def is_returned(self, number: int) -> bool:
        return any(number in origins for origins in self._results)

    def keeps_its_buffer(self, number: int) -> bool:
        """Whether the result that takes over a table's buffer is that table."""
        return number in self._heirs and number in self._results[self._heirs[number]]

    def _table_among(self, origins: Origins) -> int | None:
        tables = {x for x in origins if isinstance(x, int) and x in self.numbers}
        if not tables:
            tables = {i for x in origins if isinstance(x, Instruction) for i in self._owners[x]}
        # New weights come from their state too, but are named for the weights.
        return min(tables & self._indexed or tables, default=None)

    def _shown_by(self, instruction: Instruction) -> set[int]:
        """The parameters that an instruction treats as tables."""
        found: set[int] = set()
        for position in indexed_by_ids(instruction):
            origins = self._origins[instruction.operands[position]][0]
            if _MADE not in origins:  # Or else these are activations.
                found |= {x for x in origins if isinstance(x, int)}
        if instruction.opcode == "all-gather":  # Scoring all of a sharded table looks nothing up.
            sent = _NOTHING.union(*self._origins[instruction])
            found |= {x for x in sent if isinstance(x, int) and self._is_tall(x)}
        return found

    def _is_tall(self, number: int) -> bool:
        shape = self._types[number].shape
        return len(shape) == 2 and shape[0] >= _TALL * shape[1] and "f" in self._types[number].dtype

    def _owners_of_dense_rows(self) -> dict[Instruction, set[int]]:
        met: dict[Instruction, set[int]] = collections.defaultdict(set)
        for origins in {x for results in self._origins.values() for x in results}:
            for writer in (x for x in origins if isinstance(x, Instruction)):
                met[writer] |= {x for x in origins if isinstance(x, int)}

        def alike(writer: Instruction, numbers: set[int]) -> set[int]:
            sizes = [array.size for array in writer.arrays]  # Packing pads up to twice that.
            return {i for i in numbers if any(n <= self._types[i].size <= 2 * n for n in sizes)}

        def shaped(writer: Instruction) -> set[int]:
            shapes = {array.shape for array in writer.arrays}
            return {i for i in self._indexed if self._types[i].shape in shapes}

        # A gradient that is only returned meets no parameter, and is known by its shape.
        return {x: alike(x, met[x]) or met[x] & self._indexed or shaped(x) for x in met}

    def _follow(self, computation: Computation, given: Sequence[list[Origins]]) -> list[Origins]:
        self._origins.update(zip(computation.parameters, given, strict=True))
        for instruction in computation.instructions:
            if instruction.opcode != "parameter":
                self._origins[instruction] = self._results_of(instruction)
        return self._origins[computation.root]

    def _results_of(self, instruction: Instruction) -> list[Origins]:
        opcode, callees = instruction.opcode, instruction.called
        operands = [self._origins[operand] for operand in instruction.operands]
        flat = [origins for operand in operands for origins in operand]
        if opcode == "get-tuple-element":
            return operands[0][instruction.operands[0].element(instruction.number("index"))]
        if opcode in ("call", "fusion"):
            return self._follow(callees[0], operands)
        if opcode == "conditional":
            return _joined(*(self._follow(x, [operands[i + 1]]) for i, x in enumerate(callees)))
        if opcode == "while":
            (body,), (condition,) = (instruction.callees[role] for role in ("body", "condition"))
            while (after := _joined(flat, self._follow(body, [flat]))) != flat:
                flat = after
            self._follow(condition, [flat])
            return flat
        for callee in callees:  # Of an operation that is not known here.
            self._follow(callee, [[_NOTHING] * len(x.arrays) for x in callee.parameters])
        is_one_to_one = opcode in ("tuple", "opt-barrier", "copy") or opcode in COLLECTIVES
        if is_one_to_one and len(flat) == len(instruction.arrays):
            return flat
        return [self._result_of(instruction, i) for i in range(len(instruction.arrays))]

    def _result_of(self, instruction: Instruction, result: int) -> Origins:
        operands = [_NOTHING.union(*self._origins[x]) for x in instruction.operands]
        if (position := written_in_place(instruction).get(result)) is not None:
            origins = operands[position]
            is_new = not any(isinstance(x, int) for x in origins)
            if (is_new or is_derivative(instruction)) and position in indexed_by_ids(instruction):
                return origins | {instruction}
            # Shards may be put together by writing each into zeros.
            return origins | operands[1] if instruction.opcode.startswith("dynamic-") else origins
        if instruction.opcode in MAKERS or touched_in_part(instruction):
            return frozenset({_MADE})
        if instruction.opcode == "broadcast":
            is_reshape = instruction.arrays[0].size == instruction.operands[0].arrays[0].size
            return operands[0] if is_reshape else _NOTHING
        # A scalar, such as where a slice starts, is no part of the result.
        shaped = (any(array.shape for array in x.arrays) for x in instruction.operands)
        return _NOTHING.union(
            *(x for x, has_axes in zip(operands, shaped, strict=True) if has_axes)
        )


def _joined(*alternatives: list[Origins]) -> list[Origins]:
    return [_NOTHING.union(*origins) for origins in zip(*alternatives, strict=True)]
