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
    # The even and the odd terms each follow Chebyshev's recurrence in `2 x^2 - 1`. Two short chains
    # of operations take half as long as a long one.
    factor = twice_x * twice_x - 2
    columns = [per_row(terms[:, i], root) for i in range(TERMS)]
    (even, next_even), (odd, next_odd) = (_clenshaw(columns[i::2], factor) for i in (0, 1))
    value = even - factor / 2 * next_even + twice_x / 2 * (odd - next_odd)
    return value / (root + per_row(knee, root))


def _clenshaw(terms: list[jax.Array], factor: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The last two values of Clenshaw's recurrence, the last one first."""
    ahead, further = terms[-2] + factor * terms[-1], terms[-1]
    for term in reversed(terms[:-2]):
        ahead, further = term - further + factor * ahead, ahead
    return ahead, further
