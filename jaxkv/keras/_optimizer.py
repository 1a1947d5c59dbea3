"""A Keras optimizer that runs one of jaxkv's."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax

from jaxkv.core import flatten_with_path, is_table_like, warn
from jaxkv.cost import explaining_stock_optax
from jaxkv.optim import rules
from jaxkv.optim.catch_up import lags
from jaxkv.optim.core import OptimizerState, fused_apply
from jaxkv.sparse import is_row_sparse

from ._private import JointOptimizer

_Schedule = keras.optimizers.schedules.LearningRateSchedule
# Keras does the work of these options on a dense gradient, before or after the rule.
_DENSE_OPTIONS = ["clipnorm", "clipvalue", "global_clipnorm"]
_DENSE_OPTIONS += ["use_ema", "gradient_accumulation_steps"]
# Weight decay is left to the rule, which knows whether it belongs in the gradient.
_KERAS_OPTIONS = set(inspect.signature(keras.Optimizer).parameters) - {"weight_decay", "kwargs"}


@keras.saving.register_keras_serializable("jaxkv")
class Optimizer(JointOptimizer):
    """A Keras optimizer that runs one of jaxkv's, with a rate that callbacks can set.

    Args:
        rule: A function that makes an optimizer from a rate, such as `jaxkv.rowwise_adagrad`.
            To load a model with one of your own, register it with
            `keras.saving.register_keras_serializable`.
        learning_rate: A number, or one of `keras.optimizers.schedules`.
        **settings: The rule's other arguments, `weight_decay` among them, and the options that
            all Keras optimizers take, such as `global_clipnorm`.
    """

    def __init__(
        self, rule: Callable[..., optax.GradientTransformation], learning_rate: Any, **settings: Any
    ) -> None:
        options = {name: settings.pop(name) for name in _KERAS_OPTIONS & settings.keys()}
        rate = _storable("learning_rate", learning_rate)
        super().__init__(rate if isinstance(rate, _Schedule) else float(rate), **options)
        if not callable(rule):
            raise TypeError(
                "jaxkv.keras.Optimizer takes the function that makes an optimizer, as in "
                f"`Optimizer(jaxkv.adam, learning_rate=1e-3)`, but got {rule!r}."
            )
        settings = getattr(rule, "keywords", {}) | settings  # A `partial` has some.
        settings = {name: _storable(name, value) for name, value in settings.items()}
        self._made_with = functools.partial(rule, **settings)
        self._is_in_sparse_model = False
        if lags(jax.eval_shape(self._made_with(1.0).init, [jnp.zeros(())])):
            raise ValueError(
                'jaxkv.keras.Optimizer cannot take sparse_mode="catch_up", since Keras would read '
                "rows that have not caught up. Use the default lazy mode, or a jaxkv.Trainer."
            )

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        init = self._made_with(1.0).init
        # State that starts as the weights needs its own memory, since `fit` donates both.
        state = jax.jit(lambda x: jax.tree.map(jnp.copy, init(x)))([x.value for x in variables])
        named, self._structure = flatten_with_path(state)
        self._state = [self._added(path, value, variables) for path, value in named]

    def _added(self, path: Any, value: jax.Array, weights: Sequence[keras.Variable]) -> Any:
        """A variable for an array of the state. One that is like its weight is placed like it."""
        name = jax.tree_util.keystr(path, simple=True, separator="_")
        initializer = lambda shape, dtype=None: value  # noqa: E731
        index = getattr(path[-1], "idx", len(weights))
        for weight in weights[index : index + 1]:
            if (tuple(weight.shape), weight.dtype) == (value.shape, value.dtype.name):
                return self.add_variable_from_reference(weight, name, initializer)
        return self.add_variable(value.shape, initializer, value.dtype.name, name=name)

    def update_all(self, grads: list[Any], weights: list[keras.Variable], rate: Any) -> None:
        if self.weight_decay is not None:  # Keras would apply it too, and would not save it.
            raise ValueError("Pass weight_decay to jaxkv.keras.Optimizer, and do not set it later.")
        is_dense = not self._is_in_sparse_model and not any(map(is_row_sparse, grads))
        if is_dense and (tables := [x.path for x in weights if is_table_like(x.shape)]):
            warn(
                f"Each step will cost the whole of {tables}, since the gradients are dense. Call "
                "jaxkv.keras.sparse on the model, also after loading it."
            )
        optimizer = self._made_with(keras.ops.convert_to_tensor(rate))
        state = self._structure.unflatten(variable.value for variable in self._state)
        with explaining_stock_optax(grads):
            new = fused_apply(optimizer, [weight.value for weight in weights], state, grads)
        for variable, value in zip([*weights, *self._state], jax.tree.leaves(new), strict=True):
            variable.assign(value)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> NoReturn:
        """Is refused, since the decay is the rule's."""
        raise ValueError(
            "jaxkv.keras.Optimizer has no exclude_from_weight_decay, since the decay is its "
            "rule's. Give those weights another optimizer, with keras.optimizers.MultiOptimizer."
        )

    def get_config(self) -> dict[str, Any]:
        options = {k: x for k, x in super().get_config().items() if k in _KERAS_OPTIONS}
        call = {"rule": self._made_with.func, "settings": self._made_with.keywords}
        return options | keras.saving.serialize_keras_object(call)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = keras.saving.deserialize_keras_object(config, custom_objects)
        return cls(**config.pop("settings"), **config)


def mark_sparse(optimizer: keras.Optimizer) -> None:
    """Tells ours that dense gradients are no oversight, since a sparse model has warned of them."""
    if isinstance(optimizer, Optimizer):
        optimizer._is_in_sparse_model = True


def what_needs_arrays(optimizer: keras.Optimizer) -> str | None:
    """Names what keeps a RowSparse from reaching a rule of jaxkv's as it is, if anything does."""
    if not isinstance(optimizer, Optimizer):
        return f"a {type(optimizer).__name__} around it"
    return next((name for name in _DENSE_OPTIONS if getattr(optimizer, name)), None)


def refuse_if_it_needs_entries(optimizer: keras.Optimizer, obstacle: str) -> None:
    """Refuses a rule that does more with a RowSparse than with the same rows as an array."""
    if not isinstance(optimizer, Optimizer):
        return
    made = optimizer._made_with(1.0)
    settings = getattr(made, "settings", {})
    if not isinstance(jax.eval_shape(made.init, []), OptimizerState):
        found = "a rule that is a chain, a wrapper or optax's"
    elif settings.get("decay_per") == "entry":
        found = 'decay_per="entry"'
    elif settings.get("sparse_mode") == "dense":
        found = 'sparse_mode="dense"'
    else:
        return
    raise ValueError(
        f"A jaxkv.keras.Optimizer with {found} cannot have {obstacle}. Do that work in its rule, "
        "with a wrapper such as jaxkv.clip_by_global_norm, jaxkv.accumulate or jaxkv.partition. "
        "Under mixed_float16, pass auto_scale_loss=False to `compile`, and set loss_scale_factor."
    )


def _storable(name: str, value: Any) -> Any:
    """A setting in a form that Keras can save and load."""
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    is_foreign = callable(value) and not isinstance(value, _Schedule)
    if is_foreign and name in ("learning_rate", "weight_decay", "update_scale"):
        raise TypeError(
            f"The {name} of jaxkv.keras.Optimizer must be a number or one of "
            "keras.optimizers.schedules, which Keras can save. Rewrite optax's schedule as one."
        )
    return value


for _rule in vars(rules).values():
    if hasattr(_rule, "__signature__"):  # Made by `@optimizer`.
        keras.saving.register_keras_serializable("jaxkv")(_rule)
