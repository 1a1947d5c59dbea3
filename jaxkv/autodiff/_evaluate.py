"""Calling a function on views of tables, without differentiating it."""

from collections.abc import Callable
from typing import Any

from jaxkv.sparse import TableView

from . import _interpreter
from ._plan import make_plan
from ._trace import trace_call


def call_on_views(fun: Callable[..., Any], params: Any, *args: Any, **kwargs: Any) -> Any:
    """`fun(params, ...)`, in which a lookup of a `TableView` reads only its rows."""
    trace = trace_call(lambda *a, **k: (None, fun(*a, **k)), 0, True, (params, *args), kwargs)
    views = [isinstance(leaf, TableView) for leaf in trace.inputs]
    plan, _ = make_plan(trace.program, views, [False] * len(trace.program.out_avals))
    outputs, _ = _interpreter.run(plan, trace.inputs, taps={})
    return trace.result.fill(outputs)[1]
