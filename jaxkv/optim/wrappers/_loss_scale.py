"""A loss scale that adapts, so that float16 gradients neither underflow nor overflow."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkv.core import POSITIVE, PyTree, Range, check_count, check_number, sum_dtype, widen
from jaxkv.core.tracing import is_traced
from jaxkv.optim.settings import Number
from jaxkv.sparse import map_gradients

_FLOAT32 = jnp.finfo(jnp.float32)
_SCALE = Range(
    "a number above 0 that float32 can hold",
    lambda x: float(_FLOAT32.tiny) <= x <= float(_FLOAT32.max),
)
_ABOVE_ONE = Range("a finite number above 1", lambda x: x > 1 and POSITIVE.contains(x))


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class DynamicLossScale:
    """A pytree that grows while gradients are finite, and shrinks when they are not.

    Differentiate `scale(loss)`, `unscale` the gradients, hand them to an optimizer inside
    `apply_if_finite`, and `adjust(all_finite(gradients))`.

    Attributes:
        loss_scale: The present scale.
        counter: The finite steps since the scale last changed.
        period: How many finite steps in a row make the scale grow.
        factor: What the scale is multiplied or divided by.
        min_loss_scale: The least that the scale can be.
        max_loss_scale: The most that the scale can be.

    Examples:
        >>> float(DynamicLossScale(1024.0).adjust(False).loss_scale)
        512.0
    """

    loss_scale: Number = 2.0**15
    counter: Number = 0
    period: Number = 2000
    factor: Number = 2.0
    min_loss_scale: Number = 1.0
    max_loss_scale: Number = 2.0**24

    def __post_init__(self) -> None:
        ordered = self.min_loss_scale, self.loss_scale, self.max_loss_scale
        for name, value in zip(
            ("min_loss_scale", "loss_scale", "max_loss_scale"), ordered, strict=True
        ):
            check_number(name, value, _SCALE)
        check_number("factor", self.factor, _ABOVE_ONE)
        if not is_traced(ordered) and not ordered[0] <= ordered[1] <= ordered[2]:
            raise ValueError(
                "min_loss_scale <= loss_scale <= max_loss_scale must hold, but they are "
                f"{ordered}. Widen the limits."
            )
        for name, value in vars(self).items():
            is_count = name in ("counter", "period")
            if is_count and not isinstance(value, jax.Array):
                check_count(name, value, least=int(name == "period"))
            vars(self)[name] = jnp.asarray(value, jnp.int32 if is_count else jnp.float32)

    def scale(self, loss: PyTree) -> PyTree:
        """Multiplies a loss, or a tree of them, by the scale, in float32 or wider."""
        return jax.tree.map(lambda x: widen(jnp.asarray(x)) * self.loss_scale, loss)

    def unscale(self, grads: PyTree) -> PyTree:
        """Divides gradients by the scale. Narrow ones become float32, or they would underflow."""
        return map_gradients(lambda g: g.astype(sum_dtype(g.dtype)) / self.loss_scale, grads)

    def adjust(self, grads_finite: ArrayLike) -> "DynamicLossScale":
        """Returns the scale for the next step, given whether this one's gradients were finite."""
        finite = jnp.asarray(grads_finite)
        if finite.shape or finite.dtype != bool:
            raise TypeError(
                f"adjust takes one boolean, but got {finite.dtype} of shape {finite.shape}. "
                "Pass `jaxkv.all_finite(grads)`."
            )
        grows = self.counter + 1 >= self.period
        kept = jnp.where(grows, self.loss_scale * self.factor, self.loss_scale)
        scale = jnp.where(finite, kept, self.loss_scale / self.factor)
        fields = vars(self) | {
            "loss_scale": jnp.clip(scale, self.min_loss_scale, self.max_loss_scale),
            "counter": jnp.where(finite & ~grows, self.counter + 1, 0),
        }
        return self.tree_unflatten(None, fields.values())

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        names = [field.name for field in dataclasses.fields(self)]
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in names], None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Any) -> "DynamicLossScale":
        self = object.__new__(cls)  # Leaves may be anything here, so the checks are passed by.
        names = [field.name for field in dataclasses.fields(cls)]
        vars(self).update(zip(names, leaves, strict=True))
        return self
