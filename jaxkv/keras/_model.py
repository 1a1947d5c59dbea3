"""Making a Keras model train sparsely, and leaving all else about it as it is."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import keras

from jaxkv.core import is_table_like, warn

from ._carrier import Carrier
from ._private import after_each_sync, build_for
from ._step import train_step

_Model = TypeVar("_Model", bound=keras.Model)


def sparse(model: _Model, sparse: Mapping[str, bool] | None = None) -> _Model:
    """Makes each step of a Keras model's `fit` cost only the rows of its tables that it touches.

    The model is changed in place, before or after `compile`, and returned. Its class and what it
    saves stay Keras's, so call this again on a model that was loaded or cloned.

    Args:
        model: A sequential, functional or subclassed model, on Keras's JAX backend.
        sparse: By the `path` of a weight, True to raise an error if its step would cost the whole
            table, or False to give it Keras's dense step without a warning.
    """
    _check_model(model)
    if not isinstance(sparse, Mapping | None) or not all(
        isinstance(x, bool) for x in (sparse or {}).values()
    ):
        raise TypeError(
            "sparse must map the paths of weights to True or False, as in "
            f"{{'items/embeddings': False}}, but got {sparse!r}."
        )
    if not isinstance(vars(model).get("train_step"), _Training):
        model.train_step = _Training(model)
    if sparse is not None:
        model.train_step.choices = dict(sparse)
    model.train_function = None  # The next `fit` makes it anew.
    return model


def training_step(
    model: keras.Model, x: Any, y: Any = None, sample_weight: Any = None
) -> tuple[Any, Any, Any]:
    """A compiled model's step on one batch, for `jaxkv.audit` and `jaxkv.explain_kernels`.

    Returns:
        The function as `fit` compiles it, and the types of its two arguments.
    """
    data = jax.tree.map(_placed, (x, y, sample_weight))
    build_for(model, data)
    lists = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    state = tuple([variable.value for variable in own] for own in lists)
    if isinstance(model.train_step, _Training):
        state = Carrier(model, model.train_step).with_backlog(state)
    types = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state
    )
    return jax.jit(lambda state, data: model.train_step(state, data), donate_argnums=0), types, data


def _placed(column: Any) -> jax.Array:
    """A column of a batch on the devices, as `fit` places it."""
    array, distribution = keras.ops.convert_to_tensor(column), keras.distribution.distribution()
    if distribution is None:
        return array
    return keras.distribution.distribute_tensor(array, distribution.get_data_layout(array.shape))


def _check_model(model: keras.Model) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"jaxkv.keras.sparse takes a keras.Model, but got {type(model).__name__}.")
    if (backend := keras.backend.backend()) != "jax":
        raise ValueError(
            f"jaxkv.keras needs Keras's JAX backend, but this one is {backend!r}. Set the "
            "environment variable KERAS_BACKEND=jax before Keras is imported."
        )
    if keras.config.is_nnx_enabled():
        raise ValueError(
            "jaxkv.keras does not work in Keras's NNX mode. Leave KERAS_NNX_ENABLED unset, or "
            "train the model in a loop of your own with jaxkv.nnx.grad."
        )
    step = model.train_step
    if getattr(step, "__func__", None) is not keras.Model.train_step and not isinstance(
        step, _Training
    ):
        raise ValueError(
            f"{type(model).__name__} has its own train_step, which jaxkv.keras.sparse would "
            "replace. Move its work into `call` and `compute_loss`. Or keep it, with "
            "jaxkv.value_and_grad in place of JAX's and a jaxkv.keras.Optimizer."
        )


class _Training:
    """A sparse model's `train_step`. It also has `fit`'s function carry the backlog."""

    def __init__(self, model: keras.Model) -> None:
        self.choices: Mapping[str, bool] = {}
        self._model = model
        make = functools.partial(self._make_function, model.make_train_function)
        model.make_train_function = make
        after_each_sync(model, self._settle)

    def __call__(self, state: Any, data: Any) -> Any:
        paths = [variable.path for variable in self._model.weights]
        if unknown := [path for path in self.choices if path not in paths]:
            raise ValueError(f"sparse names {unknown}, but the model's weights are {paths}.")
        return train_step(self._model, self.choices, state, data)

    def _make_function(self, make: Callable[..., None], force: bool = False) -> None:
        model = self._model
        if model.train_function is not None and not force:
            return
        make(force=True)
        model.train_function = Carrier(model, model.train_function)
        if not model.jit_compile and any(is_table_like(x.shape) for x in model.trainable_variables):
            warn("Without jit_compile, or with run_eagerly, each step copies every table.")

    def _settle(self) -> None:
        if isinstance(self._model.train_function, Carrier):
            self._model.train_function.settle()
