"""Making a Keras model train sparsely, and leaving all else about it as it is."""

import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import keras

from jaxkv.core import is_table_like, warn

from ._carrier import Carrier
from ._costs import Choice
from ._private import (
    State,
    TrainFunction,
    after_each_sync,
    build_for,
    owners_of,
    variables_of,
    wrap_train_functions,
)
from ._step import train_step

_Model = TypeVar("_Model", bound=keras.Model)


def sparse(model: _Model, sparse: Mapping[str, Choice] | None = None) -> _Model:
    """Makes each step of a Keras model's `fit` cost only the rows of its tables that it touches.

    The model is changed in place, before or after `compile`, and returned. Its class and what it
    saves stay Keras's, so call this again on a model that was loaded or cloned.

    Args:
        model: The model that you will `fit`: sequential, functional or subclassed.
        sparse: By the `path` of a weight, True to raise an error if its step would cost the whole
            table, or False to give it Keras's dense step without a warning. The default is
            `"auto"`, which warns.
    """
    _check_model(model)
    choices = _checked_choices({} if sparse is None else sparse)
    if not _is_sparse(model):
        wrap_train_functions(model, functools.partial(_carrying, model))
        after_each_sync(model, functools.partial(_settle, model))
    model.train_step = functools.partial(train_step, model, choices)
    model.train_function = None  # The next `fit` makes it anew.
    return model


def step_of(
    model: keras.Model, x: Any, y: Any = None, sample_weight: Any = None
) -> tuple[Any, Any, Any]:
    """A compiled model's step on one batch, for `jaxkv.audit` and `jaxkv.explain_kernels`.

    Returns:
        The function as `fit` compiles it, the types of its state, and the batch.
    """
    data = jax.tree.map(_placed, keras.utils.pack_x_y_sample_weight(x, y, sample_weight))
    build_for(model, data)
    state = tuple([variable.value for variable in own] for own in variables_of(model))
    if _is_sparse(model):
        state = Carrier(model, model.train_step).with_backlog(State(*state))
    step = jax.jit(lambda state, data: model.train_step(state, data), donate_argnums=0)
    return step, jax.tree.map(_type_of, state), data


def _is_sparse(model: keras.Model) -> bool:
    return getattr(model.train_step, "func", None) is train_step


def _carrying(model: keras.Model, function: TrainFunction) -> Carrier:
    if not model.jit_compile and any(is_table_like(x.shape) for x in model.trainable_variables):
        warn("Without jit_compile, or with run_eagerly, each step copies every table.")
    if (optimizer := model.optimizer) is not None:
        optimizer.finalize_variable_values = functools.partial(_finalize, optimizer)
    return Carrier(model, function)


def _finalize(optimizer: keras.Optimizer, var_list: list[keras.Variable]) -> None:
    """Ends `fit` as Keras does, but gives a weight that became its average memory of its own.

    Otherwise the next `predict`, `evaluate` or `fit` donates the average too, and so deletes it.
    """
    type(optimizer).finalize_variable_values(optimizer, var_list)
    for weight, owner in zip(var_list, owners_of(optimizer), strict=False):
        if owner.average is not None:
            weight.assign(weight.value.copy())


def _settle(model: keras.Model) -> None:
    if isinstance(model.train_function, Carrier):
        model.train_function.settle()


def _type_of(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)


def _placed(column: Any) -> jax.Array:
    """A column of a batch on the devices, as `fit` places it."""
    array, distribution = keras.ops.convert_to_tensor(column), keras.distribution.distribution()
    if distribution is None:
        return array
    return keras.distribution.distribute_tensor(array, distribution.get_data_layout(array.shape))


def _checked_choices(choices: Any) -> dict[str, Choice]:
    values = choices.values() if isinstance(choices, Mapping) else [None]
    if not all(isinstance(value, bool) or value == "auto" for value in values):
        raise TypeError(
            "sparse must map the paths of weights to True, False or 'auto', as in "
            f"{{'items/embeddings': False}}, but got {choices!r}."
        )
    return dict(choices)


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
    is_stock = getattr(model.train_step, "__func__", None) is keras.Model.train_step
    if not is_stock and not _is_sparse(model):
        raise ValueError(
            f"{type(model).__name__} has its own train_step, which jaxkv.keras.sparse would "
            "replace. Move its work into `call` and `compute_loss`. Or drop this call, and give "
            "the step jaxkv.value_and_grad in place of JAX's and a jaxkv.keras.Optimizer."
        )
