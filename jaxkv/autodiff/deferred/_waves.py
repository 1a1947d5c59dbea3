"""Running a program in waves, so that lookups can share a kernel's call, or one fetch from afar.

A lookup waits for its rows, and the equations that do not depend on it go ahead. When none is left,
all the rows that were asked for are fetched together.
"""

import itertools
from collections.abc import Callable, Container, Generator, Sequence
from typing import Any, TypeVar

import jax

from jaxkv import kernels
from jaxkv.core.tracing import Equation, Var
from jaxkv.sparse import Request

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
            return done.value  # type: ignore[no-any-return]
        remote = [x for x in requests if isinstance(x, Request)]
        fetched = iter(type(remote[0].view).rows_of_each(remote) if remote else [])
        read = iter(kernels.look_up([x for x in requests if isinstance(x, kernels.Lookup)]))
        rows = [next(fetched if isinstance(x, Request) else read) for x in requests]


def in_waves(
    equations: Sequence[Equation], start: Callable[[int], Task[None]], known: Container[Var]
) -> Task[None]:
    """Runs `start` for the number of each equation, which must add its results to `known`."""
    tasks: dict[int, Task[None]] = {}
    left: Sequence[int] = range(len(equations))
    answers: dict[int, list[jax.Array]] = {}
    while True:
        asked, unfinished, effects_wait = {}, [], False
        for index in left:
            equation = equations[index]
            is_ready = all(atom in known for atom in equation.invars if isinstance(atom, Var))
            if index not in tasks and is_ready and not (effects_wait and equation.effects):
                tasks[index] = start(index)
            try:
                if index in tasks:
                    task = tasks[index]
                    asked[index] = task.send(answers[index]) if index in answers else next(task)
            except StopIteration:
                continue
            unfinished.append(index)
            effects_wait |= bool(equation.effects)
        if not (left := unfinished):
            return
        rows = iter((yield [request for own in asked.values() for request in own]))
        answers = {index: list(itertools.islice(rows, len(own))) for index, own in asked.items()}
