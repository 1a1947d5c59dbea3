"""Describing the names that a manual shows, and telling whether calls to them still fit."""

import inspect
import math
import re
from inspect import Parameter
from pkgutil import resolve_name

# The reference hid these, or showed them though only the trainer could use them.
_INTERNAL = r"_.*|tree_.*|become|opened|with_keys|moved_into|saving_group|(to|from)_portable"
# Of these, only some members were promised, which the pages' own code uses.
_PARTLY_PROMISED = "jaxkv.extend.Rule", "jaxkv.extend.Step"
# Only jaxkv makes these.
_NOT_CONSTRUCTED = "jaxkv.TrainState", "jaxkv.ExportedModel"
# The changelog covers the first three. For a vocabulary that names no tables, the last means what
# it meant.
CHANGED_DEFAULTS = "initializer", "padding", "sparse", "tables"
_LITERAL = int | float | str | None
_BY_POSITION = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
_VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
_OPERATORS = {f"__{name}__" for name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv")}
_OPERATORS |= {"__neg__", "__array__"}


def describe(value):
    """A signature without annotations, or a word for what has none."""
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


def shown_members(cls):
    """The operators, the members with a docstring, and those that the class's docstring lists."""
    listed = re.findall(
        r"^ +(\w+): ", inspect.getdoc(cls).partition("Attributes:")[2], re.MULTILINE
    )
    own = {name: value for name, value in vars(cls).items() if not re.fullmatch(_INTERNAL, name)}
    routines = [name for name, x in own.items() if inspect.isroutine(x) or isinstance(x, property)]
    documented = [name for name in routines if getattr(cls, name).__doc__]
    return sorted({*listed, *documented, *_OPERATORS & vars(cls).keys()})


def shown_names(reference):
    """The dotted names in the text of an API reference, and the members of its classes."""
    found = []
    for name in re.findall(r"^::: (\S+)$", reference, re.MULTILINE):
        found += [name] * (name not in _NOT_CONSTRUCTED)
        if inspect.isclass(value := resolve_name(name)) and name not in _PARTLY_PROMISED:
            found += [f"{name}.{member}" for member in shown_members(value)]
    return found


def description_of(name):
    path, _, member = name.rpartition(".")
    owner = resolve_name(path)
    if hasattr(owner, member):
        return "operator" if member in _OPERATORS else describe(getattr(owner, member))
    # A field without a default is only annotated.
    return "attribute" if member in inspect.get_annotations(owner) else "gone"


def breaches(pinned):
    """The pinned names that are gone, or that no longer take the same calls."""
    return {
        name: f"was {before}, is {now}"
        for name, before in pinned.items()
        if not is_kept(before, now := description_of(name))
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
    return (keeps_default or old.name in CHANGED_DEFAULTS) and (new.kind == old.kind or is_wider)


def _parameters(signature):
    return inspect.signature(eval(f"lambda {signature[1:-1]}: None", {"inf": math.inf})).parameters
