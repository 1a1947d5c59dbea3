"""How far Adam's momentum carries a weight, as a function of the second moment.

The distance is a sum over steps of `rate * m / (a * sqrt(v) + eps)`, with another `a` in each. It
has no closed form in `v`, but times `sqrt(v) + knee` it is smooth and nearly constant, so a few
Chebyshev terms hold it for every `v` from zero to infinity. The knee is the `sqrt(v)` at which
epsilon starts to matter. The package's docstring gives the error.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.sparse import per_row

TERMS = 16

_ANGLES = np.pi * (np.arange(TERMS) + 0.5) / TERMS
_ROOTS_OVER_KNEE = np.tan(_ANGLES / 2) ** 4  # What `evaluate` maps to Chebyshev's nodes.
_VALUES_TO_TERMS = np.cos(np.outer(_ANGLES, np.arange(TERMS))) * 2 / TERMS
_VALUES_TO_TERMS[:, 0] /= 2


def sample_roots(knee: jax.Array) -> jax.Array:
    """For each of a vector of knees, the values of `sqrt(v)` at which `fit` needs the distance."""
    return knee[:, None] * jnp.asarray(_ROOTS_OVER_KNEE, knee.dtype)[None]


def fit(distances: jax.Array, knee: jax.Array) -> jax.Array:
    """The terms of the series through `distances`. Those of a sum are the sums of its parts'."""
    values = distances * (sample_roots(knee) + knee[:, None])
    return jnp.matmul(values, jnp.asarray(_VALUES_TO_TERMS, values.dtype), precision="highest")


def evaluate(terms: jax.Array, knee: jax.Array, second_moment: jax.Array) -> jax.Array:
    """The distance for each second moment. Each row has its own terms and knee."""
    root = jnp.sqrt(second_moment)
    twice_x = 4 / (1 + jnp.sqrt(root * per_row(1 / knee, root))) - 2
    ahead, further = per_row(terms[:, -1], root), jnp.zeros((), terms.dtype)
    for i in range(TERMS - 2, 0, -1):  # Clenshaw's recurrence.
        ahead, further = per_row(terms[:, i], root) - further + twice_x * ahead, ahead
    value = per_row(terms[:, 0], root) - further + twice_x / 2 * ahead
    return value / (root + per_row(knee, root))
