"""Arrays inside a callable object are not saved, and `save` says so."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxkv import restore, save


class Model:
    def __init__(self, weights):
        self.layers = {0: weights, "last": None}  # JAX cannot sort these keys.

    def __call__(self, x):
        return x


@pytest.mark.parametrize(
    "leaf",
    [
        Model(np.ones(2)),
        Model([Model(jnp.ones(2))]),
        Model(np.ones(2)).__call__,
        functools.partial(jnp.dot, b=np.ones(2)),
        types.SimpleNamespace(model=Model(np.ones(2))),
    ],
    ids=["plain", "nested", "method", "partial", "held"],
)
def test_a_callable_object_that_holds_arrays_gets_a_warning(tmp_path, leaf):
    with pytest.warns(UserWarning, match=r"\['model'\] is a .*not saved.*Register it") as caught:
        save(tmp_path, {"model": leaf, "step": 3})
    assert [warning.filename for warning in caught] == [__file__]
    assert restore(tmp_path, like={"model": leaf, "step": 0}) == {"model": leaf, "step": 3}


def test_code_gets_no_warning(tmp_path):
    functions = [jax.nn.relu, jax.nn.gelu, jnp.add, np.tanh, len, jnp.float32, Model, lambda x: x]
    objects = [Model(1.0), Model(jnp.tanh), functools.partial(jnp.sum, axis=0), optax.adam(0.1)]
    save(tmp_path, [functions, objects, jax.jit(jnp.sum), jax.jit(abs).lower(1.0).compile()])
