"""Different optimizers for different parameters."""

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import optax

from jaxkv.core import PyTree, holds, is_function
from jaxkv.optim.analysis import is_cheap, with_arrays_if_needed
from jaxkv.optim.catch_up import CatchUpState
from jaxkv.optim.core import OptimizerState, factory
from jaxkv.optim.settings import check_transformation
from jaxkv.sparse import like_params


@factory
def partition(
    transforms: Mapping[Hashable, optax.GradientTransformation],
    param_labels: PyTree,
    *,
    mask_compatible_extra_args: bool = False,
) -> optax.GradientTransformation:
    """Like `optax.partition`, with a RowSparse counted as one leaf.

    Args:
        transforms: The optimizer for each label. A stock optax one is given dense gradients, with
            a warning if that costs the whole of a large table.
        param_labels: A pytree prefix of labels, or a function from the parameters to one. The
            function should go by paths, shapes and types, not by values.
        mask_compatible_extra_args: As in optax.
    """
    for label, tx in transforms.items():
        check_transformation(f"transforms[{label!r}]", tx)

    def labels_of(tree: PyTree) -> PyTree:
        return param_labels(tree) if is_function(param_labels) else param_labels

    def init(params: PyTree) -> PyTree:
        labels = labels_of(params)
        return optax.partition(transforms, lambda _: labels).init(params)

    def update(
        grads: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        like = like_params(grads)
        labels = labels_of(like if params is None else params)
        parts = {label: _taking_rows(tx) for label, tx in transforms.items()}
        if mask_compatible_extra_args:  # optax would compare them with the inside of a RowSparse.
            structure: Any = jax.tree.structure(like)
            names = [name for name in extra if jax.tree.structure(extra[name]) == structure]
            parts = {label: _masking(tx, names, labels, label) for label, tx in parts.items()}
        return optax.partition(parts, lambda _: labels).update(grads, state, params, **extra)

    return optax.GradientTransformationExtraArgs(init, update)


def _taking_rows(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """`tx`, which is given arrays if it fails on a RowSparse."""
    own = optax.with_extra_args_support(tx).update

    def update(
        grads: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        # An array would make a jaxkv optimizer behind a stock link move its absent rows.
        tries = [] if holds(state, (OptimizerState, CatchUpState)) else [is_cheap, lambda _: True]
        return with_arrays_if_needed(lambda x: own(x, state, params, **extra), grads, tries)

    return optax.GradientTransformationExtraArgs(tx.init, update)


def _masking(
    tx: optax.GradientTransformation, names: list[str], labels: PyTree, own_label: Hashable
) -> optax.GradientTransformation:
    """`tx`, seeing only its own leaves of the extra arguments in `names`."""

    def mask(label: Hashable, subtree: PyTree) -> PyTree:
        return subtree if label == own_label else optax.MaskedNode()

    def update(
        grads: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        extra |= {name: jax.tree.map(mask, labels, extra[name]) for name in names}
        return optax.with_extra_args_support(tx).update(grads, state, params, **extra)

    return optax.GradientTransformationExtraArgs(tx.init, update)
