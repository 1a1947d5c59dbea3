"""Finding out, from the StableHLO that has been emitted so far, whether a table is in memory.

A kernel takes whole arrays. Given `2 * table`, it would make XLA compute every row, where XLA's own
gather computes only those that it reads. So a kernel does not get a table that is computed.

JAX lowers a function before the call of it. An argument therefore counts as computed if a caller
has computed any array of its type. The body of a loop or a branch cannot be seen as a caller,
since JAX adds it to the module only when it is finished.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

from jax.extend.mlir import ir

from jaxkv.core import LARGE_TABLE

# XLA always writes the results of these to memory, and never fuses them into their readers.
_MAKE_ARRAYS = {
    f"stablehlo.{name}"
    for name in ("case", "constant", "custom_call", "optimization_barrier", "scatter", "while")
}
_SHARDINGS = "sdy.reshard", "sdy.sharding_constraint"


class ArraysInMemory:
    """Tells which operands of the equation being lowered XLA keeps whole in memory anyway.

    A reshaped array counts only if the kernel `only_reads`. XLA copies it for one that writes.
    """

    def __init__(self, module: ir.Module, only_reads: bool = False) -> None:
        self._keeping = (*_SHARDINGS, "stablehlo.reshape") if only_reads else _SHARDINGS
        self._module, self._block = module, ir.InsertionPoint.current.block
        self._is_computed_by_caller = functools.cache(self._search_callers)

    def __contains__(self, value: ir.Value) -> bool:
        origin = self._origin(value, self._block)
        return origin if isinstance(origin, bool) else not self._is_computed_by_caller(origin.type)

    @functools.cached_property
    def _functions(self) -> ir.SymbolTable:
        return ir.SymbolTable(self._module.operation)

    def _origin(self, value: ir.Value, block: ir.Block) -> bool | ir.BlockArgument:
        """Whether a value of `block` is in memory, or else the argument on which that depends."""
        maker = value.owner
        if (maker if isinstance(maker, ir.Block) else maker.operation.block) != block:
            return True  # It enters a branch or a loop.
        if isinstance(maker, ir.Block):
            parent = maker.owner.operation
            argument: ir.BlockArgument = ir.BlockArgument(value)
            if parent.name == "sdy.manual_computation":
                return self._origin(parent.operands[argument.arg_number], parent.block)
            return argument if parent.name == "func.func" else True
        operation = maker.operation
        if operation.name in self._keeping:
            return self._origin(operation.operands[0], block)
        if operation.name != "func.call":
            return operation.name in _MAKE_ARRAYS
        name = ir.FlatSymbolRefAttr(operation.attributes["callee"]).value
        body = self._functions[name].regions[0].blocks[0]
        origin = self._origin(_last(body).operands[ir.OpResult(value).result_number], body)
        if isinstance(origin, bool):
            return origin
        return self._origin(operation.operands[origin.arg_number], block)

    def _search_callers(self, table: ir.RankedTensorType) -> bool:
        return any(
            value.type == table and self._origin(value, caller) is False
            for caller in self._callers()
            for value in _made_from_arguments(caller, size_of(table))
        )

    def _callers(self) -> Iterator[ir.Block]:
        """The bodies of the other functions that are still being lowered, and so may be callers."""
        for function in self._module.body:
            for body in (block for region in function.regions for block in region):
                is_unfinished = len(body.operations) and _last(body).name != "func.return"
                if is_unfinished and body != self._block:
                    yield body


def _made_from_arguments(body: ir.Block, least_size: int) -> set[ir.Value]:
    """The large arguments of a function, and the large arrays that it computes from them.

    Arrays that are made from nothing large, such as initial weights and zeros, are left out.
    """
    found: set[ir.Value] = {x for x in body.arguments if size_of(x.type) >= least_size}
    for operation in body:
        if not found.isdisjoint(operation.operands):
            found |= {x for x in operation.results if size_of(x.type) >= least_size}
    return found


def may_be_written(table: ir.Value, module: ir.Module) -> bool:
    """Whether a table is large, and the program may have a next value for it.

    It may if it returns an array of that size. A loop may carry one that is never returned, and
    any inner function may be called from a loop.
    """
    size, main = size_of(table.type), entry_point(module)
    around = ir.InsertionPoint.current.block.owner.operation
    while around.name == "sdy.manual_computation" and around.parent is not None:
        around = around.parent
    is_inside = around != main.operation
    return size >= LARGE_TABLE and (is_inside or size in map(size_of, main.type.results))


def entry_point(module: ir.Module) -> Any:
    """The function of the whole program. Its signature is complete before its body is lowered."""
    functions: list[Any] = list(module.body)
    return next(function for function in functions if function.name.value == "main")


def size_of(kind: ir.Type) -> int:
    """How many numbers an array of this type has. A token has none."""
    return math.prod(kind.shape) if isinstance(kind, ir.RankedTensorType) else 0


def _last(block: ir.Block) -> ir.Operation:
    return block.operations[len(block.operations) - 1].operation
