"""Summing over the devices of a mesh."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkv.core import PyTree, by_name
from jaxkv.distributed import constrained, meshes, on_each_device, replicated, split
from jaxkv.optim.wrappers import all_finite
from jaxkv.sparse import Gradient, RowSparse, as_flat, concatenate, in_shape, is_row_sparse

from ._reducer import AxisReducer, Messages, Parts, Residuals, Stacked, StepReducer, Values
from ._sums import sum_list


class MeshReducer(StepReducer):
    """Sums `Stacked` values with collectives. A list is on every device, and needs none."""

    def takes_parts(self) -> bool:
        return self.compression is not None and self.mesh.size > 1

    def reduce(self, values: Values, state: Any) -> tuple[Messages, Any]:
        if not any(isinstance(own, Stacked) for own in values.values()):
            return self._own_messages({key: [sum_list(own)] for key, own in values.items()}, state)

        def reduce_own(values: Values, residuals: Residuals) -> Any:
            own = {key: [first] for key, first in Parts(values).firsts().items()}
            return AxisReducer(self.compression, axis_name=meshes.AXIS).reduce(own, residuals)

        # Rows stay on their devices, since only the table knows where they must go.
        rows = {key: [_unstacked(x.value)] for key, x in values.items() if is_row_sparse(x.value)}
        dense = {key: own for key, own in values.items() if key not in rows}
        each, whole = split(self.mesh).spec, replicated(self.mesh).spec
        sums, state = on_each_device(reduce_own, self.mesh, each, (whole, each))(dense, state)
        return sums | self._own_messages(rows, {})[0], state

    def with_residuals(
        self, state: Residuals | None, grads: Mapping[str, Gradient | jax.ShapeDtypeStruct]
    ) -> Any:
        """`state` with a residual for each of the dense `grads` that is compressed."""
        if self.compression is None:
            return state
        state = state or {}
        new = {
            name: self.new_residual(name, grad, self.mesh.size, split(self.mesh))
            for name, grad in grads.items()
            if name not in state and not is_row_sparse(grad)
        }
        return state | {name: zeros for name, zeros in new.items() if zeros is not None}

    def of_devices(self, stacked: PyTree) -> Parts:
        return _stacked_parts(stacked, self.mesh.size)

    def given(
        self, trees: Sequence[PyTree], divisor: ArrayLike | None, capacities: list[int]
    ) -> Parts:
        mesh, devices = self.mesh, self.mesh.local_devices
        if mesh.size == 1 or (len(trees) == 1 and not mesh.is_multi_process):
            return Parts.of(jax.device_put(trees, replicated(mesh)), divisor)
        if len(trees) == 1:  # This worker's sum; its other devices have zeros.
            trees = [*trees, *[jax.tree.map(jnp.zeros_like, trees[0])] * (len(devices) - 1)]
        if len(trees) != len(devices):
            raise ValueError(
                f"Got a list of {len(trees)} gradients for {len(devices)} devices. Pass one for "
                "each device, or their sum as one tree."
            )
        sizes = iter(capacities)

        def stack(*grads: Any) -> Any:
            placed, size = map(jax.device_put, grads, devices), next(sizes)
            blocks = [_as_block(grad, size) for grad in placed]
            return jax.tree.map(lambda *own: meshes.joined_blocks(own, mesh), *blocks)

        return _stacked_parts(jax.tree.map(stack, *trees, is_leaf=is_row_sparse), divisor)

    def mean(self, parts: Parts, state: Any, finite: jax.Array | bool) -> tuple[Any, Any, Any]:
        if parts.divisor is None and self.compression is None:  # It is that of the whole batch.
            return parts.firsts(), state, finite
        before = self.with_residuals(state, parts.firsts())  # Only a `MeshTable` has them planned.
        sums, after = self.reduce(parts.values, before or {})
        sums = {name: message.replace(divisor=parts.divisor) for name, message in sums.items()}
        # What is not finite on one device stays so through compression.
        finite &= all_finite([message.total() for message in sums.values()])
        if self.compression is None:
            return sums, state, finite
        kept = jax.tree.map(functools.partial(jnp.where, finite), after, before)
        return sums, constrained(kept, split(self.mesh)), finite


def _stacked_parts(stacked: PyTree, divisor: ArrayLike | None) -> Parts:
    return Parts({name: Stacked(x) for name, x in by_name(stacked, is_row_sparse).items()}, divisor)


def _unstacked(stacked: RowSparse) -> RowSparse:
    return jax.tree.map(lambda x: x.reshape(len(x) * x.shape[1], *x.shape[2:]), stacked)


@functools.partial(jax.jit, static_argnames="size")
def _as_block(grad: Any, size: int) -> Gradient:
    if is_row_sparse(grad):
        missing = size - len(grad.values)
        zeros = jnp.zeros((missing, *grad.values.shape[1:]), grad.dtype)
        padding = RowSparse(jnp.full(missing, -1), zeros, as_flat(grad).shape)
        grad = concatenate([grad, in_shape(padding, grad.shape)])
    return jax.tree.map(lambda x: x[None], grad)
