"""Telling a user of work on a whole table, by the paths of Keras's weights."""

import math
from collections.abc import Mapping, Sequence

import keras

from jaxkv.autodiff import Decision
from jaxkv.core import LARGE_TABLE, warn

Choice = bool | str


class Costs:
    """Warns of a cost or refuses it, as `choices`, the argument of `sparse`, asks."""

    def __init__(self, model: keras.Model, choices: Mapping[str, Choice]) -> None:
        paths = [variable.path for variable in model.weights]
        if unknown := [path for path in choices if path not in paths]:
            raise ValueError(f"sparse names {unknown}, but the model's weights are {paths}.")
        self._weights = model.trainable_variables
        self.choices = [choices.get(weight.path, "auto") for weight in self._weights]

    def report(self, leaf: int, cause: str, when: str = "Each step") -> None:
        """Tells of the optimizer's work on one weight. `cause` ends with the remedy."""
        weight = self._weights[leaf]
        cost = f"{when} will cost the whole table {weight.path!r}, since {cause}"
        if self.choices[leaf] is True:
            raise ValueError(f"sparse=True cannot be met. {cost}.")
        if math.prod(weight.shape) >= LARGE_TABLE:
            warn(f"{cost}, or pass {self.accepting([leaf])} to accept the cost.")

    def reworded(self, leaf: int, decision: Decision) -> Decision:
        """What `jaxkv.grad` has decided for a weight, in the words of Keras."""
        weight, reason = self._weights[leaf], decision.reason
        if weight.regularizer is not None and not decision.sparse:
            reason = "its regularizer reads every row, unlike an activity_regularizer"
        return decision._replace(name=repr(weight.path), reason=reason)

    def accepting(self, leaves: Sequence[int]) -> str:
        """The argument that accepts the cost of some weights."""
        return f"{ {self._weights[leaf].path: False for leaf in leaves} } to jaxkv.keras.sparse"
