"""What each of XLA's operations does with a large operand."""

import math
import re

from jaxkv.core import LARGE_TABLE

from ._hlo import Instruction


def _opcodes(text: str) -> frozenset[str]:
    return frozenset(text.split())


COLLECTIVES = _opcodes(
    "all-gather all-reduce all-to-all collective-broadcast collective-permute ragged-all-to-all "
    "reduce-scatter"
)
CONTROL_FLOW = _opcodes("call conditional while")
# These give a buffer another name, and touch none of it.
FREE = _opcodes("add-dependency bitcast constant get-tuple-element opt-barrier parameter tuple")
MOVES = _opcodes("concatenate copy dynamic-slice pad reshape reverse slice transpose")
CASTS = _opcodes("bitcast-convert convert reduce-precision")
# The result of these is a new array, and not an operand with each of its numbers changed.
MAKERS = _opcodes(
    "convolution custom-call dot gather ragged-dot reduce reduce-window rng rng-bit-generator "
    "scaled-dot sort topk"
)
_SLICES = _opcodes("dynamic-slice slice")


def is_kernel(instruction: Instruction) -> bool:
    """Whether this calls one of jaxkv's native kernels, which all work on listed rows."""
    return 'custom_call_target="jaxkv_' in instruction.attributes


def is_derivative(instruction: Instruction) -> bool:
    """Whether JAX made this for the backward pass."""
    return "transpose(" in instruction.source


def written_in_place(instruction: Instruction) -> dict[int, int]:
    """For each result that is an operand with some rows changed, the number of that operand."""
    if instruction.opcode in ("scatter", "dynamic-update-slice"):
        return {i: i for i in range(len(instruction.arrays))}
    return instruction.aliases() if is_kernel(instruction) else {}


def touched_in_part(instruction: Instruction) -> set[int]:
    """The operands of which only a small part is read or written."""
    if is_kernel(instruction):
        return set(range(len(instruction.operands)))
    if instruction.opcode in _SLICES:
        part, whole = instruction.arrays[0], instruction.operands[0].arrays[0]
        return set() if part.size >= LARGE_TABLE or part.rows == whole.rows else {0}
    return {0} if instruction.opcode == "gather" else set(written_in_place(instruction).values())


def indexed_by_ids(instruction: Instruction) -> set[int]:
    """The operands that have more rows than this looks up or changes, and so act as tables.

    Sorting a batch's rows, or picking one logit for each example, takes as many ids as rows.
    """
    opcode, count = instruction.opcode, len(instruction.arrays)
    if is_kernel(instruction):
        declared = re.search(r'jaxkv_tables = "([\d ]*)"', instruction.attributes)
        return set(map(int, declared[1].split())) if declared else set()
    if opcode in ("gather", "scatter"):
        ids, axis = instruction.operands[count].arrays[0], instruction.number("index_vector_dim")
        num_ids = math.prod(size for i, size in enumerate(ids.shape) if i != axis)
        return set(range(count)) if num_ids < instruction.operands[0].arrays[0].rows else set()
    # A compiler may turn a lookup into a loop of slices. A scan over layers has those too.
    was_lookup = instruction.source.rpartition("/")[2].startswith(("gather", "scatter"))
    return touched_in_part(instruction) if was_lookup and opcode.startswith("dynamic-") else set()
