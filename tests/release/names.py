"""Describing the public names, and telling whether code written for a description still runs."""

import importlib
import inspect
import math
from inspect import Parameter

MODULES = [
    "jaxkv",
    *(f"jaxkv.{name}" for name in ("sparse", "optim", "store", "train", "nnx", "compat")),
    "jaxkv.compat.mindspore",
    "jaxkv.compat.mxnet",
]
# Only the trainer and the checkpoints call these.
INTERNAL = {
    f"jaxkv.TrainState.{name}" for name in ("opened", "moved_into", "to_portable", "from_portable")
}
_LITERAL = int | float | str | None
_BY_POSITION = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
_VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
_OPERATORS = {f"__{name}__" for name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv")}
_OPERATORS |= {"__neg__", "__array__"}


def describe(value):
    """A signature without annotations, or a word for what has none."""
    if inspect.ismodule(value):
        return "module"
    if inspect.isclass(value) and issubclass(value, Exception):
        return next(base.__name__ for base in value.__mro__ if base.__module__ == "builtins")
    if not callable(value):
        return "attribute"
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([_plain(parameter) for parameter in parameters]))


def _plain(parameter):
    """A default that could not be read back, such as a function, is shown as its type's name."""
    default = parameter.default
    if default is not parameter.empty and not isinstance(default, _LITERAL):
        default = f"<{type(default).__name__}>"
    return parameter.replace(annotation=parameter.empty, default=default)


def members(cls):
    found = {}
    for name in dir(cls):
        if name in _OPERATORS:
            found[name] = "operator"
        elif not name.startswith("_") and not hasattr(Exception, name):
            found[name] = describe(getattr(cls, name))
    # A dataclass's field is in `dir` only if it has a default.
    return found | dict.fromkeys(getattr(cls, "__dataclass_fields__", ()), "attribute")


def public_names():
    """The description of each name in an `__all__`, and of the members of `jaxkv`'s classes."""
    found = {}
    for path in MODULES:
        module = importlib.import_module(path)
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{path}.{name}"] = describe(value)
            if path == "jaxkv" and inspect.isclass(value):
                found |= {f"{path}.{name}.{key}": text for key, text in members(value).items()}
    return {name: text for name, text in found.items() if name not in INTERNAL}


def breaches(pinned, present):
    """The pinned names that are gone, or that no longer take the same calls."""
    return {
        name: f"was {before}, is {present.get(name, 'gone')}"
        for name, before in pinned.items()
        if not is_kept(before, present.get(name, "gone"))
    }


def is_kept(before, now):
    """Whether every call that fitted one description means the same under the other."""
    if before == now or not before[0] == now[0] == "(":
        return before == now
    old, new = _parameters(before), _parameters(now)
    added = [p for name, p in new.items() if name not in old]
    if any(p.default is p.empty and p.kind not in _VARIADIC for p in added):
        return False
    # Of `*args`, the position counts too: a parameter put before it would take its first item.
    ordered = [name for name, p in old.items() if p.kind in (*_BY_POSITION, p.VAR_POSITIONAL)]
    return list(new)[: len(ordered)] == ordered and all(
        name in new and _takes_the_same(p, new[name]) for name, p in old.items()
    )


def _takes_the_same(old, new):
    is_wider = new.kind == new.POSITIONAL_OR_KEYWORD and old.kind not in _VARIADIC
    keeps_default = old.default is old.empty or repr(old.default) == repr(new.default)
    return keeps_default and (new.kind == old.kind or is_wider)


def _parameters(signature):
    return inspect.signature(eval(f"lambda {signature[1:-1]}: None", {"inf": math.inf})).parameters
