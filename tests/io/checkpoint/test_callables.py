"""Arrays that `save` or `export` would leave out are an error, and mere code is not."""

import array
import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxkv import Trainer, export, restore, save


class Model:
    def __init__(self, weights):
        self.layers = {0: weights, "last": None}  # JAX cannot sort these keys.

    def __call__(self, x):
        return x


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weights: np.ndarray
    setting: object = dataclasses.field(metadata={"static": True})


def closure_over(weights):
    return lambda x: x @ weights


each_writer = pytest.mark.parametrize("write", [save, export])
ONES = np.ones(2)
HIDING = {
    "plain": Model(ONES),
    "nested": Model([Model(jnp.ones(2))]),
    "method": Model(ONES).__call__,
    "partial": functools.partial(jnp.dot, b=ONES),
    "held": types.SimpleNamespace(model=Model(ONES)),
    "closure": closure_over(ONES),
    "default": lambda x, weights=ONES: x @ weights,
    "jitted": jax.jit(closure_over(ONES)),
    "an array's method": ONES.dot,
    "set": Model({Model(ONES)}),
    "iterator": Model(iter([ONES])),
    "random state": np.random.default_rng(0),
    "buffer": array.array("f", [1]),
}


@each_writer
@pytest.mark.parametrize("name", HIDING)
def test_a_leaf_that_holds_arrays_is_refused(tmp_path, write, name):
    with pytest.raises(TypeError, match=r"\['model'\] is a .*not be saved.*as a pytree"):
        write(tmp_path / "run", {"model": HIDING[name], "step": 3})
    assert not list(tmp_path.iterdir())


@each_writer
@pytest.mark.parametrize("setting", [ONES, Model(ONES)])
def test_arrays_in_a_static_field_are_refused(tmp_path, write, setting):
    with pytest.raises(TypeError, match="has a Layer with arrays in a static field"):
        write(tmp_path, [Layer(ONES, setting)])


def test_a_trainers_parameters_may_hide_none_either(tmp_path):
    trainer = Trainer(lambda params, _: params["table"].sum(), optax.sgd(1.0))
    state = trainer.init({"table": ONES, "head": Model(ONES)})
    with pytest.raises(TypeError, match=r"\['head'\]\S* is a Model"):
        trainer.fit(state, [0], checkpoint=tmp_path)
    assert state.step == 0


def test_what_was_saved_without_such_arrays_opens_with_the_templates(tmp_path):
    save(tmp_path, {"table": ONES, "head": abs})
    found = restore(tmp_path, {"table": 0 * ONES, "head": HIDING["closure"]})
    assert found["head"](found["table"]) == 2


def test_a_functions_arrays_are_saved_once_they_are_bound_as_a_pytree(tmp_path):
    save(tmp_path, jax.tree_util.Partial(np.dot, ONES))
    assert restore(tmp_path, jax.tree_util.Partial(np.dot, 0 * ONES))(ONES) == 2


@each_writer
def test_code_is_left_out(tmp_path, write):
    functions = [jax.nn.relu, jax.nn.gelu, jnp.add, np.tanh, len, jnp.float32, Model, lambda x: x]
    objects = [Model(1.0), Model(jnp.tanh), functools.partial(jnp.sum, axis=0), optax.adam(0.1)]
    settings = closure_over(np.float32(2)), closure_over(jax.make_mesh((1,), ("x",)))
    compiled = jax.jit(jnp.sum), jax.jit(abs).lower(1.0).compile()
    write(tmp_path, [functions, objects, settings, compiled, Layer(ONES, closure_over(ONES))])

    assert len(list(tmp_path.glob("*.safetensors")) + list(tmp_path.glob("*/*/c.0"))) == 1
