"""What rules a kernel out once a program is being lowered."""

from typing import Any

from jax.interpreters import mlir
from jaxlib.mlir import ir

SEVERAL_DEVICES = "the program spans several devices outside `shard_map`"

_MAKE_ARRAYS = ("case", "constant", "custom_call", "scatter", "while")


def is_split(mesh: Any, manual_axes: Any) -> bool:
    """Whether XLA may split arrays over a mesh. It would gather them whole for a kernel."""
    return any(size > 1 and axis not in manual_axes for axis, size in mesh.shape.items())


def obstacle_in(module: Any, table: Any) -> str | None:
    """Why a module's context, or the value of a table that is only read, allows no kernel."""
    if tuple(module.platforms) != ("cpu",):
        return f"the program is for {' and '.join(module.platforms)}"
    if module.lowering_parameters.for_export:
        return "the program is exported"
    axes = module.axis_context
    is_mapped = isinstance(axes, mlir.SPMDAxisContext)
    if is_split(axes.mesh, axes.manual_axes) if is_mapped else axes.num_devices > 1:
        return SEVERAL_DEVICES
    if table is not None and not _is_in_memory(table):
        return "the table may be computed from another, and XLA then computes only the rows read"
    return None


def _is_in_memory(table: Any) -> bool:
    """Whether an array exists anyway. To hand a kernel a cast of a table, XLA casts all of it."""
    if not isinstance(table.owner, ir.Block):
        maker = table.owner.operation
        if maker.name == "sdy.sharding_constraint":
            return _is_in_memory(maker.operands[0])
        return maker.name.removeprefix("stablehlo.") in _MAKE_ARRAYS
    holder: Any = table.owner.owner.operation
    if holder.name != "func.func" or holder.attributes["sym_name"].value == "main":
        return True
    # The caller cannot be seen from here. But a function that returns the next table needs it all.
    return table.type in holder.attributes["function_type"].value.results
