"""Different optimizers for different parameters."""

from collections.abc import Hashable, Mapping
from typing import Any

import optax

from jaxkv.optim._factory import factory
from jaxkv.optim._trees import is_function, like_params


@factory
def partition(
    transforms: Mapping[Hashable, optax.GradientTransformation],
    param_labels: Any,
    *,
    mask_compatible_extra_args: bool = False,
) -> optax.GradientTransformation:
    """Like `optax.partition`, with a RowSparse counted as one leaf.

    Args:
        transforms: The optimizer for each label. Stock optax ones suit dense gradients only.
        param_labels: A pytree prefix of labels, or a function from the parameters to one. The
            function should go by paths, shapes and types, not by values.
        mask_compatible_extra_args: As in optax.
    """

    def using(tree: Any) -> optax.GradientTransformationExtraArgs:
        labels = param_labels(tree) if is_function(param_labels) else param_labels
        return optax.partition(
            transforms, lambda _: labels, mask_compatible_extra_args=mask_compatible_extra_args
        )

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        labelled = like_params(grads) if params is None else params
        return using(labelled).update(grads, state, params, **extra)

    return optax.GradientTransformationExtraArgs(lambda params: using(params).init(params), update)
