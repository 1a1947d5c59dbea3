"""The decorators on every function that makes a transformation."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec

import jax
import optax

from jaxkv.optim.settings import Options, check_keywords, check_setting

_P = ParamSpec("_P")

_SHARED_DOC = """

Rows absent from a `RowSparse` gradient keep their weights and state bit for bit, while schedules
and bias corrections follow the global step. `sparse_mode="dense"` treats them as zero gradients
instead, at the cost of the whole table.

Shared keyword options:
    rescale_grad, loss_scale, clip_gradient, weight_decay: With repeats summed first, `g` above is
        `clip(gradient * rescale_grad / loss_scale) + weight_decay * w`, unless the equation has
        a `weight_decay` of its own.
    decay_per: `"entry"` adds that coupled decay once for each time a row is listed.
    clip_weights: A bound on the size of the updated weights.
    max_norm: After a step, each touched row that is longer than this is scaled back to it. A dense
        gradient touches every row, and each number of a vector is a row.
    multi_precision: For float16 and bfloat16 weights, True keeps a float32 master copy,
        `"stochastic"` rounds stochastically, and False rounds to nearest.
    sparse_mode: `"lazy"`, `"dense"`, or `"catch_up"`, which gives the dense result at the cost of
        the rows touched and is refused where it would not be exact. Its stored table lags: it has
        each row as it was when last stepped, without the momentum and decay since.
        Differentiate at `jaxkv.current(params, state)`, and get whole tables from `jaxkv.settle`.
        `Trainer` and `KVStore` do both themselves.
    update_scale: A number or a schedule that multiplies each step. Scaling the updates afterwards
        is refused for half-precision weights and with `"catch_up"`.
"""


class Transformation(optax.GradientTransformationExtraArgs):
    """A transformation that knows the call that made it, and prints, compares and pickles as it.

    Two equal calls give equal transformations, so one held in a pytree's static part does not
    cause a second compilation.
    """

    factory: Any = None
    settings: dict[str, Any]

    def _identity(self) -> Hashable:
        if self.factory is None:  # Rebuilt from its two functions, as `jax.tree.map` does.
            return tuple(self)
        is_whole = lambda x: isinstance(x, optax.GradientTransformation)  # noqa: E731
        leaves, structure = jax.tree.flatten(self.settings, is_whole)
        by_value = bool | int | float | str | optax.GradientTransformation
        return (
            self.factory,
            structure,
            tuple(x if isinstance(x, by_value) else id(x) for x in leaves),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Transformation) and self._identity() == other._identity()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> tuple[Any, ...]:
        if self.factory is None:
            return Transformation, tuple(self)
        return functools.partial(self.factory, **self.settings), ()

    def __repr__(self) -> str:
        if self.factory is None:
            return super().__repr__()
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
        return f"{self.factory.__name__}({settings})"


def factory(make: Callable[_P, Any]) -> Callable[_P, optax.GradientTransformation]:
    """Checks `make`'s settings by their names, and makes its result a `Transformation`."""

    @functools.wraps(make)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> optax.GradientTransformation:
        signature = inspect.signature(checked)
        if not any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values()):
            check_keywords(make.__name__, kwargs, list(signature.parameters))
        settings = {}
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind == parameter.VAR_KEYWORD:
                settings.update(value)
                continue
            settings[name] = value
            if value is not parameter.default:
                check_setting(name, value)
        result = Transformation(*optax.with_extra_args_support(make(*args, **kwargs)))
        result.factory, result.settings = checked, settings
        return result

    return checked


def optimizer(make: Callable[_P, Any]) -> Callable[_P, optax.GradientTransformation]:
    """Decorates a function that makes an optimizer, and whose `**options` are the shared ones.

    Its settings are then checked, its optimizers print and pickle as the call that made them, and
    `optax.inject_hyperparams` finds the shared options in its signature.
    """
    signature = inspect.signature(make)
    own = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in Options._field_defaults.items()
        if name not in signature.parameters
    ]
    checked = factory(make)
    checked.__signature__ = signature.replace(parameters=own + shared)  # type: ignore[attr-defined]
    checked.__doc__ = inspect.cleandoc(make.__doc__ or "") + _SHARED_DOC
    return checked
