"""Checking names and options in the words of the framework that they come from."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from jaxkv.core import Range, check_choice, check_count, check_number
from jaxkv.core.tracing import is_traced
from jaxkv.optim.settings import Number

Check = Callable[[str, Any], Any]  # Takes an option's name and value; returns the value to use.

_T = TypeVar("_T")


def find(kind: str, name: str, known: Mapping[str, _T]) -> _T:
    """The entry of `known` that has this name, in any case."""
    for spelling, entry in known.items():
        if isinstance(name, str) and name.lower() == spelling.lower():
            return entry
    raise ValueError(f"There is no {kind} named {name!r}. Choose from: {', '.join(known)}.")


def keywords_of(function: Callable[..., Any]) -> list[str]:
    """The names of the keyword-only parameters of `function`."""
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind == p.KEYWORD_ONLY]


def checked(options: Mapping[str, Any], checks: Mapping[str, Check]) -> dict[str, Any]:
    """Each option's value, as the check of its name returns it."""
    return {name: checks[name](name, value) for name, value in options.items()}


def number(allowed: Range) -> Check:
    """A scalar in a range. A concrete one becomes a float, so that rules can tell if it is 0."""

    def check(name: str, value: Any) -> Number:
        check_number(name, value, allowed)
        return value if is_traced(value) else float(value)

    return check


def count(least: int) -> Check:
    """A concrete integer."""

    def check(name: str, value: Any) -> int:
        check_count(name, value, least)
        return int(value)

    return check


def one_of(*choices: Any) -> Check:
    """One of some strings or booleans."""

    def check(name: str, value: Any) -> Any:
        check_choice(name, value, choices)
        return value

    return check


def optional(check: Check) -> Check:
    """None, or what `check` allows."""
    return lambda name, value: None if value is None else check(name, value)


FLAG = one_of(True, False)
