"""Differentiating a trainer's loss, over the whole batch or over each device's part."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxkv.autodiff import SparseOption, refusing_lost_changes, value_and_grad
from jaxkv.core import PyTree, ordering, shapes_by_name, types_of, widen
from jaxkv.optim.wrappers import all_finite
from jaxkv.sparse import has_gradient, is_gradient_leaf
from jaxkv.train.state import Progress

from ._placement import cut_into_parts, spread

_RESERVED_METRICS = ("loss", "skipped", "loss_scale", "evaluation")


class Outcome(NamedTuple):
    """What the loss function gave, besides its gradient."""

    metrics: dict[str, PyTree]
    model_state: PyTree
    finite: jax.Array


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss function with the way to call it. The methods are for use inside `jit`."""

    loss_fn: Callable[..., Any] | None
    has_aux: bool
    sparse: SparseOption
    mesh: Mesh
    part: int | None  # This worker's rank, if its batches are steps of their own beside others'.

    def of_whole_batch(
        self, table: Any, progress: Progress, batch: PyTree
    ) -> tuple[PyTree, Outcome]:
        """One gradient for all devices, which XLA computes with the batch split among them."""
        return self._differentiate(table, progress, spread(batch, self.mesh), self.part)

    def of_each_part(self, table: Any, progress: Progress, batch: PyTree) -> tuple[PyTree, Outcome]:
        """A gradient for each device, stacked; and the mean of their outcomes."""
        parts, axes = cut_into_parts(batch, self.mesh)

        def differentiate(own: Any, part: jax.Array) -> tuple[PyTree, Outcome]:
            return self._differentiate(table, progress, own, part if self.mesh.size > 1 else None)

        grads, outcomes = jax.vmap(differentiate, (axes, 0))(parts, jnp.arange(self.mesh.size))
        shapes = shapes_by_name(outcomes.metrics)
        if self.mesh.size > 1 and (arrays := [name for name in shapes if len(shapes[name]) > 1]):
            raise ValueError(
                f"The metrics {arrays} are not scalars. With compression or a custom store, "
                "metrics are averaged over the devices' parts; get arrays from `Trainer.apply`."
            )
        metrics = jax.tree.map(_mean, outcomes.metrics)
        model_state = jax.tree.map(_shared, outcomes.model_state)
        return spread(grads, self.mesh), Outcome(metrics, model_state, jnp.all(outcomes.finite))

    def unbound(self, progress: Progress, batch: PyTree, in_parts: bool) -> tuple[Any, ...]:
        """The loss as `checked_function` takes it, and the types of its last three arguments."""

        def function(
            params: PyTree, model_state: PyTree, others: PyTree, batch: PyTree
        ) -> tuple[Any, Any]:
            own = progress._replace(model_state=model_state, step=others[0], key=others[1])
            loss, aux = self._checked(self._bound(own, None)(params, batch))
            metrics = dict(aux)
            return (loss, metrics), metrics.pop("model_state", None)

        def first_part(batch: PyTree) -> PyTree:
            return jax.tree.map(
                lambda x: x[0] if x.ndim else x, cut_into_parts(batch, self.mesh)[0]
            )

        batch = jax.eval_shape(first_part, batch) if in_parts else batch
        return function, *types_of((progress.model_state, (progress.step, progress.key), batch))

    def _differentiate(
        self, table: Any, progress: Progress, batch: PyTree, part: jax.Array | int | None
    ) -> tuple[PyTree, Outcome]:
        """The loss's gradient and outcome. Each `part` of a batch gets its own random key."""
        loss_fn = self._bound(progress, part)

        def scaled_loss(params: PyTree) -> tuple[jax.Array, dict[str, PyTree]]:
            loss, aux = self._checked(loss_fn(params, batch))
            scaled = loss if progress.loss_scale is None else progress.loss_scale.scale(loss)
            return scaled, {**aux, "loss": loss}

        both = value_and_grad(scaled_loss, has_aux=True, allow_int=True, sparse=self.sparse)
        (_, metrics), grads = both(progress.skeleton.flat.as_stacks(table.views()))
        progress.skeleton.check_stacks(grads)
        grads = without_trivial(grads)
        if progress.loss_scale is not None:
            grads = progress.loss_scale.unscale(grads)
            metrics["loss_scale"] = progress.loss_scale.loss_scale
        model_state = _next_model_state(progress.model_state, metrics)
        # The tables are written only after this flag, and so after all that the metrics read.
        read = jax.tree.leaves((metrics, model_state)) * self.has_aux
        is_read = ordering.after_whole(jnp.int32(0), read) == 0
        return grads, Outcome(metrics, model_state, all_finite([metrics["loss"], grads]) & is_read)

    def _bound(
        self, progress: Progress, part: jax.Array | int | None
    ) -> Callable[[PyTree, PyTree], PyTree]:
        """The loss as a function of the parameters' arrays and a batch."""
        if self.loss_fn is None:
            raise TypeError("This trainer has no loss_fn. Give it one, or call `apply_gradients`.")
        inputs, watched = {}, refusing_lost_changes(self.loss_fn)
        if progress.key is not None:
            key = jax.random.fold_in(progress.key, progress.step)
            inputs["key"] = key if part is None else jax.random.fold_in(key, part)
        if progress.model_state is not None:
            inputs["model_state"] = progress.model_state
        return lambda params, batch: watched(progress.skeleton.fill(params), batch, **inputs)

    def _checked(self, result: Any) -> tuple[jax.Array, Mapping[str, PyTree]]:
        is_pair = isinstance(result, tuple) and len(result) == 2
        if is_pair != self.has_aux or (is_pair and not isinstance(result[1], Mapping)):
            raise TypeError(
                "loss_fn must return the loss, or with has_aux=True a pair of it and a dict. "
                f"has_aux is {self.has_aux}, and it returned {jax.tree.structure(result)}."
            )
        loss, aux = result if is_pair else (result, {})
        if taken := [name for name in _RESERVED_METRICS if name in aux]:
            raise ValueError(f"loss_fn's dict holds {taken}, which the trainer sets. Rename them.")
        return loss, aux


def without_trivial(grads: PyTree) -> PyTree:
    """Replaces the `float0` gradients of integer leaves with None."""
    return jax.tree.map(lambda g: g if has_gradient(g) else None, grads, is_leaf=is_gradient_leaf)


def _next_model_state(old: PyTree, metrics: dict[str, PyTree]) -> PyTree:
    new = metrics.pop("model_state", None)
    old_shapes, new_shapes = shapes_by_name(old), shapes_by_name(new)
    if old_shapes != new_shapes:
        raise ValueError(
            f"The model state has the shapes {old_shapes}, but loss_fn returned {new_shapes}. Pass "
            "the first one to `init(params, model_state=...)`, set has_aux=True, and return the "
            "next one in the dict, under 'model_state'."
        )
    return jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), old, new)


def _mean(stacked: jax.Array) -> jax.Array:
    """Averages over the devices. Integers and booleans become floats."""
    if not jnp.issubdtype(stacked.dtype, jnp.inexact):
        return jnp.mean(stacked, axis=0)
    return jnp.mean(widen(stacked), axis=0).astype(stacked.dtype)


def _shared(stacked: jax.Array) -> jax.Array:
    """Averages floats. Counts and keys must keep their types, and come from the first device."""
    return _mean(stacked) if jnp.issubdtype(stacked.dtype, jnp.inexact) else stacked[0]
