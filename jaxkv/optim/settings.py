"""What each optimizer setting may be. A name means the same in every optimizer."""

import difflib
import math
from collections.abc import Collection
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxkv.core import NON_NEGATIVE, POSITIVE, Range, check_choice, check_number

Number = Any  # A Python number or a scalar array, perhaps traced.
NumberOrSchedule: TypeAlias = optax.ScalarOrSchedule
Mask = Any  # A pytree prefix of booleans, or a function from the parameters to one.


class SharedOptions(TypedDict, total=False):
    """The keyword options of every optimizer, less `weight_decay`, which some take by position."""

    rescale_grad: Number
    loss_scale: Number
    clip_gradient: Number
    decay_per: Literal["row", "entry"]
    clip_weights: Number
    multi_precision: bool | Literal["stochastic"]
    sparse_mode: Literal["lazy", "dense", "catch_up"]
    update_scale: NumberOrSchedule | None
    max_norm: Number


class AllOptions(SharedOptions, total=False):
    """The keyword options of an optimizer with no `weight_decay` of its own."""

    weight_decay: NumberOrSchedule


class Options(NamedTuple):
    """The shared options with their defaults."""

    rescale_grad: Number = 1.0
    loss_scale: Number = 1.0
    clip_gradient: Number = None
    weight_decay: NumberOrSchedule = 0.0
    decay_per: str = "row"
    clip_weights: Number = None
    multi_precision: bool | str = True
    sparse_mode: str = "lazy"
    update_scale: NumberOrSchedule | None = None
    max_norm: Number = None

    @property
    def bounds_weights(self) -> bool:
        """Whether a step's result is bounded, for which it must read the weights."""
        return self.clip_weights is not None or self.max_norm is not None


FINITE = Range("a finite number", math.isfinite)
FRACTION = Range("a number in [0, 1)", lambda x: 0 <= x < 1)
NON_POSITIVE = Range("a finite number of 0 or less", lambda x: -math.inf < x <= 0)
BOUND = Range("a number above 0, or None for no bound", lambda x: x > 0)

_RANGES = {
    **dict.fromkeys(["b1", "b2", "decay", "momentum", "rho"], FRACTION),
    **dict.fromkeys(["learning_rate", "weight_decay", "decoupled_weight_decay"], NON_NEGATIVE),
    **dict.fromkeys(["eps", "eps_root", "initial_accumulator_value"], NON_NEGATIVE),
    **dict.fromkeys(["initial_scale", "trust_coefficient", "compensation"], NON_NEGATIVE),
    **dict.fromkeys(["l1", "l2", "beta"], NON_NEGATIVE),
    **dict.fromkeys(["clip_gradient", "clip_weights"], BOUND),
    "max_norm": Range("a number of 0 or more", lambda x: x >= 0),
    "learning_rate_power": NON_POSITIVE,
    "loss_scale": POSITIVE,
    **dict.fromkeys(["rescale_grad", "update_scale"], FINITE),
}
_CHOICES: dict[str, tuple[Any, ...]] = {
    "decay_per": ("row", "entry"),
    "multi_precision": (True, False, "stochastic"),
    "sparse_mode": ("lazy", "dense", "catch_up"),
    **dict.fromkeys(["nesterov", "centered", "eps_in_sqrt"], (True, False)),
    **dict.fromkeys(["bias_correction", "keep_warm_start"], (True, False)),
}
_MAY_BE_SCHEDULES = ("learning_rate", "weight_decay", "update_scale")
_MAY_BE_NONE = (
    "momentum",
    "weight_decay",
    "clip_gradient",
    "clip_weights",
    "update_scale",
    "max_norm",
)


def check_setting(name: str, value: Any) -> None:
    """Refuses a value that the setting `name` cannot have."""
    if name in _CHOICES:
        check_choice(name, value, _CHOICES[name])
    elif name in ("mu_dtype", "accumulator_dtype"):
        _check_slot_type(name, value)
    elif name == "seed":
        _check_seed(value)
    elif name in _RANGES and not (
        (callable(value) and name in _MAY_BE_SCHEDULES) or (value is None and name in _MAY_BE_NONE)
    ):
        check_number(name, value, _RANGES[name])


def _check_slot_type(name: str, value: Any) -> None:
    try:
        is_float = value is None or jnp.issubdtype(jnp.dtype(value), jnp.floating)
    except TypeError:
        is_float = False
    if not is_float:
        raise TypeError(f"{name} must be a float type such as jnp.bfloat16, but got {value!r}.")


def _check_seed(value: Any) -> None:
    is_scalar = isinstance(value, jax.core.Tracer | ArrayLike) and jnp.ndim(value) == 0
    if not is_scalar or not jnp.issubdtype(getattr(value, "dtype", type(value)), jnp.integer):
        raise TypeError(f"seed must be an integer, not a key or a float, but got {value!r}.")


def check_transformation(name: str, value: object) -> None:
    """Refuses anything without an `init` and an `update`, such as a factory not yet called."""
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise TypeError(
            f"{name} must be an optax transformation, but got {value!r}. "
            "Make one by calling an optimizer, as in `adam(1e-3)`."
        )


def check_keywords(owner: str, given: Collection[str], known: Collection[str]) -> None:
    """Refuses a keyword that is not known, and suggests the nearest."""
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise TypeError(f"{owner} has no option {name!r}.{hint} It takes: {', '.join(known)}.")
