"""Running a program in waves, so that lookups can share a kernel's call, or one fetch from afar.

A lookup waits for its rows, and the equations that do not depend on it go ahead. When none is left,
all the rows that were asked for are fetched together.
"""

import itertools
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import jax

from jaxkv import kernels
from jaxkv.core.tracing import Environment, Equation
from jaxkv.sparse import Request, serve

_Result = TypeVar("_Result")
Task = Generator[list[Request | kernels.Lookup], list[jax.Array], _Result]
"""Work that yields the lookups that it waits for, and is sent their rows."""


def finish(task: Task[_Result]) -> _Result:
    """Serves a task until it is done."""
    rows: Any = None
    while True:
        try:
            requests = task.send(rows)
        except StopIteration as done:
            return done.value
        fetched = iter(serve([x for x in requests if isinstance(x, Request)]))
        read = iter(kernels.look_up([x for x in requests if isinstance(x, kernels.Lookup)]))
        rows = [next(fetched if isinstance(x, Request) else read) for x in requests]


def in_waves(
    values: Environment[Any], start: Callable[[Equation, list[Any]], Task[Sequence[Any]]]
) -> Task[list[Any]]:
    """As `evaluate`, but an equation that waits for rows lets the later ones go ahead.

    `start` makes the task that gives an equation's results from its operands.
    """
    tasks: dict[Equation, Task[Sequence[Any]]] = {}
    answers: dict[Equation, list[jax.Array]] = {}
    left: Sequence[Equation] = values.jaxpr.eqns
    while True:
        asked, unfinished, effects_wait = {}, [], False
        for equation in left:
            may_start = values.is_ready(equation) and not (effects_wait and equation.effects)
            if equation not in tasks and may_start:
                tasks[equation] = start(equation, values.read(equation.invars))
            try:
                if task := tasks.get(equation):
                    is_new = equation not in answers
                    asked[equation] = next(task) if is_new else task.send(answers[equation])
            except StopIteration as done:
                values.write(equation, done.value)
                continue
            unfinished.append(equation)
            effects_wait |= bool(equation.effects)
        if not (left := unfinished):
            return values.read(values.jaxpr.outvars)
        rows = iter((yield [request for own in asked.values() for request in own]))
        answers = {waiter: list(itertools.islice(rows, len(own))) for waiter, own in asked.items()}
