"""Making an MXNet optimizer from its name and options."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxkv.compat.arguments import FLAG, checked, count, find, keywords_of, number, one_of, optional
from jaxkv.core import NON_NEGATIVE, PyTree, check_number, is_function
from jaxkv.optim.core import factory
from jaxkv.optim.settings import BOUND, FINITE, FRACTION, check_keywords

from . import _large_batch, _optimizers
from ._shared import Shared

_OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "adadelta": _optimizers.adadelta,
    "adagrad": _optimizers.adagrad,
    "adam": _optimizers.adam,
    "adamax": _optimizers.adamax,
    "ccsgd": _optimizers.sgd,
    "dcasgd": _optimizers.dcasgd,
    "ftml": _optimizers.ftml,
    "ftrl": _optimizers.ftrl,
    "groupadagrad": _optimizers.groupadagrad,
    "lamb": _optimizers.lamb,
    "lars": _large_batch.lars,
    "lbsgd": _large_batch.lbsgd,
    "nadam": _optimizers.nadam,
    "nag": _optimizers.nag,
    "rmsprop": _optimizers.rmsprop,
    "sgd": _optimizers.sgd,
    "sgld": _optimizers.sgld,
    "signum": _optimizers.signum,
}


@factory
def create_optimizer(name: str, **kwargs: Any) -> optax.GradientTransformation:
    """An MXNet 1.9 optimizer, as an optax transformation.

    Rows absent from a `RowSparse` gradient are skipped or taken as zeros, whichever MXNet does,
    except that `ftrl` is always lazy. No rule goes by a parameter's name: to spare biases from
    decay, use `wd_mult`.

    Args:
        name: adadelta, adagrad, adam, adamax, ccsgd, dcasgd, ftml, ftrl, groupadagrad, lamb, lars,
            lbsgd, nadam, nag, rmsprop, sgd, sgld or signum, in any case.
        **kwargs: The optimizer's own options in MXNet, and `learning_rate`, `wd`, `rescale_grad`,
            `clip_gradient`, `multi_precision` and `begin_num_update`. `lr_scheduler` is a function
            of `num_update`, such as `create_schedule` makes; a `learning_rate` beside it must
            equal its `base_lr`. `lr_mult` and `wd_mult` are each a number, a pytree prefix of the
            parameters, or a function from the parameters to one. `sgld` takes a `seed`. Numbers
            other than counts may be traced.

    Example:
        >>> import jax.numpy as jnp
        >>> optimizer = create_optimizer("sgd", learning_rate=0.5, lr_mult={"w": 1, "b": 0.5})
        >>> params = grads = {"w": jnp.ones(()), "b": jnp.ones(())}
        >>> updates, _ = optimizer.update(grads, optimizer.init(params), params)
        >>> print(updates["w"], updates["b"])
        -0.5 -0.25
    """
    make = find("MXNet optimizer", name, _OPTIMIZERS)
    shared_names = keywords_of(Shared)
    check_keywords(name, kwargs, keywords_of(make) + shared_names)
    own = checked(kwargs, _CHECKS)
    shared = Shared(**{option: own.pop(option) for option in shared_names if option in own})
    return make(shared, **own)


def _scheduler(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(
            f"{name} must be a function of num_update, but got {value!r}. "
            "Make one with create_schedule(name, ...)."
        )
    return value


def _multipliers(name: str, prefix: PyTree) -> PyTree:
    if not is_function(prefix):
        for path, value in jax.tree.leaves_with_path(prefix):
            check_number(name + jax.tree_util.keystr(path), value, NON_NEGATIVE)
    return prefix


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(["momentum", "beta1", "beta2", "gamma1", "gamma2", "rho"], number(FRACTION)),
    **dict.fromkeys(["wd", "wd_lh", "eps", "epsilon", "eta", "beta"], number(NON_NEGATIVE)),
    **dict.fromkeys(["lamda", "lamda1", "schedule_decay", "warmup_epochs"], number(NON_NEGATIVE)),
    **dict.fromkeys(["learning_rate", "lower_bound"], optional(number(NON_NEGATIVE))),
    **dict.fromkeys(["clip_gradient", "clip_weights", "upper_bound"], optional(number(BOUND))),
    **dict.fromkeys(["multi_precision", "lazy_update", "centered"], FLAG),
    **dict.fromkeys(["bias_correction", "momentum_correction"], FLAG),
    **dict.fromkeys(["begin_num_update", "begin_epoch", "num_epochs", "seed"], count(least=0)),
    **dict.fromkeys(["batch_scale", "updates_per_epoch"], count(least=1)),
    **dict.fromkeys(["lr_mult", "wd_mult"], _multipliers),
    "lr_scheduler": optional(_scheduler),
    "rescale_grad": number(FINITE),
    "warmup_strategy": one_of(*_large_batch.WARMUP_POWERS, "lars"),
}
