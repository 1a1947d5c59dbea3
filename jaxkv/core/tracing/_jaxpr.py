"""All that depends on how a JAX version lays out its traced programs."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend import core, source_info_util
from jax.interpreters import partial_eval

from jaxkv.core import PyTree

Jaxpr = core.Jaxpr
Equation = core.JaxprEqn
Var = core.Var
ClosedProgram = core.ClosedJaxpr
Program: TypeAlias = core.Jaxpr | core.ClosedJaxpr
Atom: TypeAlias = core.Var | core.Literal
EquationPath: TypeAlias = tuple[Equation, ...]
"""An equation, after the equations of the calls, branches and loops that it is in."""

# Names of scopes.
ROW_LISTS = "jaxkv_row_lists"  # Keeps a list of ids, which each shard of a table has for itself.
SCALING = "jaxkv_scaling"  # Multiplies or divides all the entries of a RowSparse by one number.
STACKED_ROWS = "jaxkv_stacked_rows"  # Reads single rows of tables that are stacked in one array.


def open_program(program: Any) -> tuple[Jaxpr, Sequence[Any]]:
    """Splits a program, closed or not, into a jaxpr and the values of its constants."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", ())


def bodies_of(equation: Equation) -> Sequence[Program]:
    """The programs inside a `jit`, `remat`, `scan` or `cond`; none for any other equation."""
    if equation.primitive.name == "cond":
        return equation.params["branches"]
    if equation.primitive.name in ("jit", "closed_call", "remat2", "scan"):
        return [equation.params.get("jaxpr") or equation.params["call_jaxpr"]]
    return []


def body_of_call(equation: Equation) -> Any:
    """The program that gives an equation's values from its operands in one run, or None."""
    calls = "jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call"
    return called_programs(equation)[0] if equation.primitive.name in calls else None


def called_programs(equation: Equation) -> Sequence[Program]:
    """The programs whose outputs may be an equation's results: its `bodies`, and the like."""
    for name in ("body_jaxpr", "call_jaxpr"):  # A `while`, and a function with its own derivative.
        if name in equation.params:
            return [equation.params[name]]
    is_mapped = equation.primitive.name == "shard_map"
    return [equation.params["jaxpr"]] if is_mapped else bodies_of(equation)


def inner_programs(equation: Equation) -> Sequence[Program]:
    """Its `called_programs`, and a loop's condition."""
    condition = [equation.params["cond_jaxpr"]] if "cond_jaxpr" in equation.params else []
    return [*called_programs(equation), *condition]


def carried_operands(equation: Equation) -> range:
    """The positions of the operands that a loop replaces with its first results, turn by turn."""
    if equation.primitive.name == "scan":
        num_constants, num_carried = scan_layout(equation)
        return range(num_constants, num_constants + num_carried)
    num_carried = len(equation.outvars) if equation.primitive.name == "while" else 0
    return range(len(equation.invars) - num_carried, len(equation.invars))


def while_parts(equation: Equation, operands: Sequence[Any]) -> list[tuple[Program, list[Any]]]:
    """The condition and the body of a `while`, each with the operands that are its constants."""
    start, stop = equation.params["cond_nconsts"], carried_operands(equation).start
    return [
        (equation.params["cond_jaxpr"], list(operands[:start])),
        (equation.params["body_jaxpr"], list(operands[start:stop])),
    ]


def body_operands(equation: Equation) -> Sequence[Atom]:
    """The operands that become the inputs of an equation's `bodies`."""
    return equation.invars[1:] if equation.primitive.name == "cond" else equation.invars


def scan_layout(equation: Equation) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after them are carried."""
    if "num_consts" in equation.params:
        return equation.params["num_consts"], equation.params["num_carry"]
    constants, carry, _ = equation.params["ft_in"].unpack()
    return len(constants), len(carry)


def bind(equation: Equation, operands: Sequence[Any]) -> list[Any]:
    """Applies an equation to new operands, under its own name and source line."""
    with equation.ctx.manager:
        return bind_changed(equation, operands, {})


def bind_changed(equation: Equation, operands: Sequence[Any], changes: dict[str, Any]) -> list[Any]:
    """The same with some other parameters, and on the present mesh instead of its own."""
    primitive = equation.primitive
    with at_line_of(equation):
        params = primitive.get_bind_params({**equation.params, **changes})
        results = primitive.bind(*operands, **params)
    return list(results) if primitive.multiple_results else [results]


def at_line_of(equation: Equation) -> contextlib.AbstractContextManager[None]:
    """A context in which new equations get this one's source line and scopes."""
    names = source_info_util.current_name_stack() + equation.source_info.name_stack
    return source_info_util.user_context(equation.source_info.traceback, name_stack=names)


def located(path: Sequence[Equation]) -> Equation:
    """The innermost of some nested equations, in all their scopes, and at a line of the user's."""
    if len(path) == 1:
        return path[0]
    outer, own = located(path[:-1]).source_info, path[-1].source_info
    lined = own if source_line(path[-1]) else outer
    return path[-1].replace(source_info=lined.replace(name_stack=outer.name_stack + own.name_stack))


def source_line(equation: Equation) -> str:
    """Where the user's code made an equation; empty inside JAX's own compiled functions.

    JAX guesses this from the stack, so it may only word a message.
    """
    return source_info_util.summarize(equation.source_info)


def describe(path: Sequence[Equation]) -> str:
    """Names the innermost of some nested equations that the user's code called, and its line."""
    for equation in reversed(path):
        if line := source_line(equation):
            name = equation.primitive.name
            return f"`{equation.params['name'] if name == 'jit' else name}` at {line}"
    return f"`{path[-1].primitive.name}` at an unknown line"


def is_partitionable(draw: Equation) -> bool:
    """Whether `jax_threefry_partitionable` is on, and was when an equation was made."""
    with draw.ctx.manager:
        was_on = jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
    return was_on and jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]


def is_in_scope(equation: Equation, name: str) -> bool:
    """Whether an equation was made under `jax.named_scope(name)`."""
    return name in str(equation.source_info.name_stack)


def is_plain_array(atom: Atom) -> bool:
    """Whether a variable is an ordinary array, unlike a mutable reference."""
    return isinstance(atom.aval, jax.core.ShapedArray)


def shape_of(atom: Atom) -> tuple[int, ...]:
    """The shape of a variable or a literal; empty for what has none, such as a token."""
    return tuple(getattr(atom.aval, "shape", ()))


def literal_value(atom: Any) -> Any:
    """The number that is written into a program at `atom`, or None."""
    is_number = not isinstance(atom, Var) and not shape_of(atom)
    return np.asarray(atom.val).item() if is_number else None


def without_constants(
    function: Callable[..., list[Any]], *arguments: Any
) -> tuple[Callable[..., list[Any]], list[Any]]:
    """Returns a function that holds no tracer, and the arrays to pass it before its arguments."""
    program, constants = program_without_constants(function, *arguments)
    return core.jaxpr_as_fun(program), constants


def program_without_constants(
    function: Callable[..., list[Any]], *arguments: Any
) -> tuple[ClosedProgram, list[jax.Array]]:
    """The same as a program, whose inputs are those arrays and the leaves of the arguments."""
    jaxpr, constants = open_program(jax.make_jaxpr(function)(*arguments))
    # In some versions of JAX a jaxpr holds its constants, so it is traced again without them.
    program = jax.make_jaxpr(lambda own, rest: jax.core.eval_jaxpr(jaxpr, own, *rest))
    return program(list(constants), jax.tree.leaves(arguments)), list(constants)


def without_dead_code(program: Program) -> ClosedProgram:
    """A program with the same inputs, without the work that no output depends on."""
    jaxpr, constants = open_program(program)
    kept, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return core.ClosedJaxpr(kept, constants)


def call_without_dead_code(function: Callable[..., Any], *arguments: Any) -> PyTree:
    """`function(*arguments)`, which adds to the present trace only the work that it returns."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    kept, inputs = pruned(program, range(len(program.out_avals)))
    leaves = jax.tree.leaves(arguments)
    return jax.tree.unflatten(jax.tree.structure(shapes), call(kept, *(leaves[i] for i in inputs)))


def pruned(program: ClosedProgram, outputs: Collection[int]) -> tuple[ClosedProgram, list[int]]:
    """The closed program of only some outputs, and the numbers of the inputs that it takes."""
    jaxpr, constants = open_program(program)
    kept, used = partial_eval.dce_jaxpr(jaxpr, [i in outputs for i in range(len(jaxpr.outvars))])
    return core.ClosedJaxpr(kept, constants), [index for index, flag in enumerate(used) if flag]


def call(program: ClosedProgram, *operands: Any) -> list[Any]:
    """Runs a closed program."""
    return core.jaxpr_as_fun(program)(*operands)


def as_varying(value: Any) -> Any:
    """Marks a value as each device's own inside `shard_map`.

    JAX sums the gradient of an unmarked value over the devices, which for rows of different ids
    is silently wrong.
    """
    return _varying_over(value, jax.sharding.get_abstract_mesh().manual_axes)


def varying_alike(values: Sequence[Any]) -> list[Any]:
    """Marks all values as each device's own where one is, as `shard_map` asks of operands."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    axes = [axis for axis in axes if any(axis in _varying_axes(value) for value in values)]
    return [_varying_over(value, axes) for value in values]


def varying_as(value: Any, aval: Any) -> Any:
    """Marks a value as each device's own where a type does."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return _varying_over(value, [axis for axis in axes if axis in aval.manual_axis_type.varying])


def _varying_over(value: Any, axes: Sequence[str]) -> Any:
    missing = tuple(axis for axis in axes if axis not in _varying_axes(value))
    return jax.lax.pcast(value, missing, to="varying") if missing else value


def _varying_axes(value: Any) -> frozenset[str]:
    return jax.typeof(value).manual_axis_type.varying
