"""Compiling a function, and reporting what costs a whole table."""

import math
from collections.abc import Callable
from typing import Any

import jax

from jaxkv.core import LARGE_TABLE

from . import _hlo
from ._causes import Argument, diagnose
from ._operations import COLLECTIVES
from ._origins import Tables
from ._report import Collective, Finding, Report
from ._whole_work import whole_work


class UnreadableProgram(RuntimeError):
    """Raised if a compiled program's text, which is no stable format, cannot be parsed."""


def audit(
    fn: Callable[..., Any] | jax.stages.Lowered | jax.stages.Compiled, /, *args: Any, **kwargs: Any
) -> Report:
    """Compiles a function, and prints each copy of a large table and each pass over one.

    A large table is an argument of at least 100,000 elements of which only some rows are looked up
    or changed. The weights of a dense layer are not tables. The function is not run.

    Args:
        fn: A jitted function, or a `jax.stages.Lowered` or `Compiled`, which takes no arguments.
        *args: The function's arguments. A `jax.ShapeDtypeStruct` may stand for any array.
        **kwargs: Its keyword arguments.

    Returns:
        The report that was printed. It has `ok`, which is true if nothing costs a whole table;
        `findings`, each with a `table`, `kind`, `cause`, `remedy`, `bytes` and `operation`; the
        `tables` that were checked; `scratch_bytes`; and `collectives`, each with its `kind`, the
        `bytes` that come into one device, and whether it is `in_loop`.

    Examples:
        >>> table = jax.ShapeDtypeStruct((100_000, 16), "float32")
        >>> clear = jax.jit(lambda table, ids: table.at[ids].set(0.0))
        >>> report = audit(clear, table, jax.numpy.arange(3))  # doctest: +ELLIPSIS
        Each call costs a whole table.
        Likely cause: no donation. ...
        >>> report.ok, report.findings[0].table
        (False, 'table')
    """
    report = report_on(_compiled(fn, args, kwargs))
    print(report)
    return report


def report_on(compiled: jax.stages.Compiled) -> Report:
    text, memory = compiled.as_text(), compiled.memory_analysis()
    try:
        if text is None or memory is None:
            raise ValueError("the compiler does not show it")
        module = _hlo.parse(text)
        return _report(module, _arguments(compiled, module), memory.temp_size_in_bytes)
    except (LookupError, ValueError) as error:
        raise UnreadableProgram(
            f"jaxkv cannot read the compiled program ({error!r}). Please report this, with your "
            "platform and the version of JAX."
        ) from error


def _report(module: _hlo.HloModule, arguments: list[Argument], scratch_bytes: int) -> Report:
    tables = Tables(module, {i for i, x in enumerate(arguments) if x.size >= LARGE_TABLE})
    findings = []
    for work in whole_work(module.entry, tables):
        argument, source = arguments[work.table], work.instruction.source
        if diagnosis := diagnose(work, argument, tables):
            # What the compiler added has no name, or that of its operand.
            operation = source.partition("/")[2] or work.steps[0].opcode
            findings.append(Finding(argument.name, *diagnosis, work.array.bytes, operation))
    names = tuple(arguments[number].name for number in sorted(tables.numbers))
    return Report(tuple(findings), names, scratch_bytes, _collectives(module))


def _compiled(
    fn: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> jax.stages.Compiled:
    if isinstance(fn, jax.stages.Lowered | jax.stages.Compiled):
        if args or kwargs:
            raise TypeError(
                f"A {type(fn).__name__} already has its arguments. Call `audit` with it alone."
            )
        return fn.compile() if isinstance(fn, jax.stages.Lowered) else fn
    if not (callable(fn) and hasattr(fn, "lower")):
        raise TypeError(
            f"`audit` needs a jitted function, but got {fn!r}. What a call costs depends on what "
            "is donated, so pass the function as you run it: `jax.jit(step, donate_argnums=...)`. "
            "For a Trainer, pass `trainer.lower(state, batch)`."
        )
    compiled = fn.lower(*args, **kwargs).compile()
    return getattr(compiled, "compiled", compiled)  # Flax and Equinox wrap JAX's own.


def _arguments(compiled: jax.stages.Compiled, module: _hlo.HloModule) -> list[Argument]:
    shardings = jax.tree.leaves(compiled.input_shardings, lambda x: x is None)
    infos = jax.tree.leaves(compiled.args_info, lambda x: x is None)
    # An unused argument has no sharding and no parameter. Tokens and constants come first.
    kept = [x for x, sharding in zip(infos, shardings, strict=True) if sharding is not None]
    parameters = module.entry.parameters
    return [
        Argument(
            (parameter.source or f"argument {number}") if info else "an array that is closed over",
            math.prod(info.shape) if info else parameter.arrays[0].size,
            bool(info and info.donated),
        )
        for number, (parameter, info) in enumerate(
            zip(parameters, [None] * (len(parameters) - len(kept)) + kept, strict=True)
        )
    ]


def _collectives(module: _hlo.HloModule) -> tuple[Collective, ...]:
    def received(instruction: _hlo.Instruction) -> int:
        # A reduce-scatter receives a part from every device, and keeps only their sum.
        sides = instruction.operands if instruction.opcode == "reduce-scatter" else [instruction]
        return sum(array.bytes for side in sides for array in side.arrays)

    return tuple(
        Collective(instruction.opcode, received(instruction), in_loop)
        for instruction, in_loop in _hlo.walk(module.entry)
        if instruction.opcode in COLLECTIVES
    )
