"""Changing the learning rate that an optimizer's state holds."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxkv.common import NON_NEGATIVE, check_number


def with_learning_rate(opt_state: Any, learning_rate: float) -> Any:
    """Sets the one rate that `optax.inject_hyperparams` put in a state."""
    check_number("learning_rate", learning_rate, NON_NEGATIVE)
    holders = list(filter(_holds_rate, jax.tree.leaves(opt_state, _holds_rate)))
    if len(holders) != 1:
        raise ValueError(
            f"set_learning_rate needs one rate in the state, but it has {len(holders)}. "
            "Make the optimizer as in `optax.inject_hyperparams(jaxkv.adam)(learning_rate=1e-3)`; "
            "for several rates, inject one function of `learning_rate` that builds them all."
        )
    (holder,) = holders
    if "learning_rate" in holder.hyperparams_states:
        raise ValueError("The rate follows a schedule, which would overwrite it. Inject a number.")
    old = holder.hyperparams["learning_rate"]
    dtype = old.dtype if np.issubdtype(old.dtype, np.floating) else np.float32  # It may be `1`.
    rate = jnp.full_like(old, learning_rate, dtype)
    changed = holder._replace(hyperparams={**holder.hyperparams, "learning_rate": rate})
    return jax.tree.map(lambda x: changed if x is holder else x, opt_state, is_leaf=_holds_rate)


def _holds_rate(node: Any) -> bool:
    is_injected = isinstance(node, optax.InjectStatefulHyperparamsState)
    return is_injected and "learning_rate" in node.hyperparams
