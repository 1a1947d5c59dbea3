"""A sparse `fit` for Keras 3 on JAX. `import jaxkv` leaves this package for its first use."""

from jaxkv.core import KERAS

KERAS.load()  # Says what to do if the imports below would fail.

from ._model import sparse, step_of  # noqa: E402
from ._optimizer import Optimizer  # noqa: E402

__all__ = ["Optimizer", "sparse", "step_of"]
