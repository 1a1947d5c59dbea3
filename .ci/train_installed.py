"""Trains with an installed jaxkv that has none of its extras. `check-install` runs it."""

import importlib.util
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jaxkv

package = Path(jaxkv.__file__).resolve().parent
assert package.is_relative_to(Path(sys.prefix).resolve()), f"jaxkv came from {package}."
assert (package / "py.typed").is_file()
assert jaxkv.explain_kernels().native, jaxkv.explain_kernels()
for extra in ["flax", "pandas", "ray", "tensorstore"]:
    assert importlib.util.find_spec(extra) is None, f"{extra} was installed."


def loss_fn(table, ids):
    return jnp.mean((table[ids].sum(axis=1) - ids % 3) ** 2)


start, ids = jnp.zeros((1000, 4)), np.arange(0, 1000, 50)
assert isinstance(jaxkv.grad(loss_fn)(start, ids), jaxkv.RowSparse)

trainer = jaxkv.Trainer(loss_fn, jaxkv.adam(0.02))
state, history = trainer.fit(trainer.init(start), [ids] * 200, progress=False)
table = np.asarray(trainer.params(state))
np.testing.assert_allclose(table[ids].sum(axis=1), ids % 3, atol=1e-2)
assert not np.delete(table, ids, axis=0).any()

needs_extra = {
    "checkpoint": lambda: jaxkv.save("checkpoint", state),
    "flax": lambda: importlib.import_module("jaxkv.nnx").grad(loss_fn),
}
for extra, call in needs_extra.items():
    try:
        call()
    except ImportError as error:
        assert f"[{extra}]" in str(error), error
    else:
        raise AssertionError(f"Nothing said that the extra {extra} is missing.")

print(f"The loss fell from {history['loss'][0]:.3f} to {history['loss'][-1]:.1e}.")
