"""Proving what a traced function does with a vocabulary's rows.

Which row an id gets is chance, so nothing may depend on it but the tables' contents. The proof is a
type inference. Axes whose places must line up are unified, as in a product, and an index unifies
the axis that it reads with the one that it counts along. A parameter whose first axis ends up as a
vocabulary's is one of its tables. An operation with no rule here leaves a *doubt*.

- `_facts`: Axes, what is noted on them, and what an array's elements may be.
- `_elements`: Elementwise work, case by case. That follows -1 through wrapping, masks and clamps.
- `_moves`, `_reads`: Work that moves elements, and work that takes an index.
- `_flow`: Runs those rules over a program, with its calls, branches and loops.
- `_verdict`: Turns the facts into tables or refusals.
- `_floats`: The same flow shows whether a NaN, or a rounded number, could become an index.
"""

from ._verdict import ProgramInput, Uses, VocabularyFacts, check_table, uses_of
