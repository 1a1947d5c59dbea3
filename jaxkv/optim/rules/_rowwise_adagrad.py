"""Row-wise Adagrad.

It must stay out of `_adagrad`. Pickles that name it there mean a sum that starts at 0.1, so
`pickle.load` must fail on them, and `load_pickle` must be able to tell them from today's.
"""

from typing import Unpack

import optax

from jaxkv.optim.core import build, optimizer
from jaxkv.optim.settings import AllOptions, Number, NumberOrSchedule, Options

from ._adagrad import adagrad_rule


@optimizer
def rowwise_adagrad(
    learning_rate: NumberOrSchedule,
    initial_accumulator_value: Number = 0.0,
    eps: Number = 1e-7,
    **options: Unpack[AllOptions],
) -> optax.GradientTransformation:
    """Adagrad with one number of state a row. Epsilon is inside the root.

        h += mean of g^2 over the row
        w -= learning_rate * g / sqrt(h + eps)

    `h` starts at 0, as in FBGEMM and unlike in `adagrad`. So a row's first step is about as large
    as the rate, unless its gradient is below `sqrt(eps)`.

    Lerer et al., "PyTorch-BigGraph: a large-scale graph embedding system", 2019.
    """
    rule = adagrad_rule(initial_accumulator_value, eps, rowwise=True)
    return build(rule, learning_rate, Options(**options))
