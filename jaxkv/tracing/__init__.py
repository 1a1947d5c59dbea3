"""Reading traced programs, and keeping compiled ones."""

from jaxkv.tracing._dataflow import NO_TAGS, Tags, all_tags, propagate
from jaxkv.tracing._jaxpr import (
    ACROSS_ROWS,
    CHECKED_ROWS,
    ROW_LISTS,
    Equation,
    Jaxpr,
    Var,
    as_varying,
    bind,
    bodies_of,
    body_operands,
    carried_operands,
    inner_programs,
    is_in_scope,
    is_plain_array,
    literal_value,
    open_program,
    scan_layout,
    shape_of,
    source_line,
    without_constants,
)
from jaxkv.tracing._liveness import live_body_outputs, live_variables, passes_gradient
from jaxkv.tracing._program_cache import ProgramCache, fresh_jit
from jaxkv.tracing._tracers import is_traced, is_tracing
