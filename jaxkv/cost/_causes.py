"""The likely cause of work on a whole table, and its remedy."""

import re
from typing import NamedTuple

from ._hlo import Instruction
from ._operations import CASTS, COLLECTIVES, MOVES, is_derivative
from ._origins import Tables
from ._whole_work import Work

REMEDIES = {
    "no donation": (
        "The caller keeps the old table, so the new one needs a buffer of its own. Pass "
        "the parameters and the optimizer's state as arguments, and list them in `donate_argnums`."
    ),
    "unused donation": (
        "The table is donated, but its new value does not get its buffer. Donate all tables and "
        "their state, and return them in the order, dtype and sharding that they came in."
    ),
    "layout": (
        "The table is stored in another order than its lookups need. Use `jaxkv.jit` and donate "
        "the table, or use `Trainer`, or make the width a multiple of 128."
    ),
    "old rows still read": (
        "The table is written while its old rows may still be read. Return a metric from the "
        "function that `jaxkv.grad` differentiates, with has_aux=True, or look its rows up in the "
        "updated table."
    ),
    "dense gradient": (
        "The gradient is as large as the table. Use `jaxkv.grad`, and read only whole rows of the "
        "table in the loss; `jaxkv.explain` says what prevents a sparse gradient."
    ),
    "dense mode": (
        'A sparse gradient is made dense, as by sparse_mode="dense" or `todense()`. Use '
        'sparse_mode="lazy", or "catch_up" for the dense result at the cost of the rows.'
    ),
    "conversion": (
        "The whole table changes its dtype. Cast the rows after the lookup. If the code casts "
        "nothing, the compiler cannot update this dtype in place: store the table as float32."
    ),
    "whole table used": (
        "The function computes with every row, as a norm, a penalty, scoring all items or a "
        "`jnp.where` over tables does. Work on the rows that were looked up, skip steps with "
        "`lax.cond`, or move this into a function that runs less often."
    ),
    "sharding": (
        "The devices send each other their whole shards. Read a sharded table only as "
        "`table[ids]`, and return it with the sharding that it came with."
    ),
}


class Argument(NamedTuple):
    """What JAX knows of a parameter. `size` counts the elements on all devices."""

    name: str
    size: int
    is_donated: bool


def diagnose(work: Work, argument: Argument, tables: Tables) -> tuple[str, str] | None:
    """The kind of the work and a key of `REMEDIES`, or None if it does no harm."""
    opcodes = {step.opcode for step in work.steps}
    writers = tables.densified[work.table]
    if opcodes <= {"copy", "slice"} and all(map(_is_prefetch, work.steps)):
        return None
    if writers:
        kind = "copy" if opcodes == {"copy"} else "pass"
        return kind, "dense gradient" if any(map(is_derivative, writers)) else "dense mode"
    if opcodes & COLLECTIVES:
        return "transfer", "sharding"
    if not opcodes <= MOVES:
        return "pass", "conversion" if opcodes <= MOVES | CASTS else "whole table used"
    if any(map(_reorders, work.steps)):
        return "copy", "layout"
    if opcodes != {"copy"}:
        return "copy", "whole table used"
    if tables.keeps_its_buffer(work.table) or not tables.is_returned(work.table):
        return "copy", "old rows still read"
    return "copy", "unused donation" if argument.is_donated else "no donation"


def _layouts(step: Instruction) -> list[str]:
    return [x.arrays[0].layout for x in (step.operands[0], step)]


def _reorders(step: Instruction) -> bool:
    before, after = (re.sub(r"S\(\d+\)", "", layout) for layout in _layouts(step))
    return step.opcode == "transpose" or (step.opcode == "copy" and before != after)


def _is_prefetch(step: Instruction) -> bool:
    """Whether this is a TPU's copy into its small, fast memory, which overlaps other work."""
    return not _reorders(step) and len({"S(1)" in layout for layout in _layouts(step)}) > 1
