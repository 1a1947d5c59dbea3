"""A table under a dense layer, and steps that train them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkv

ROWS, WIDTH = 50_000, 16
TABLE_BYTES = ROWS * WIDTH * 4
IDS = np.arange(64, dtype=np.int32) * 37
TABLE = "params['table']"


def make_params():
    # The dense layer is large too.
    return {"table": jnp.ones((ROWS, WIDTH)), "dense": jnp.full((WIDTH, 8192), 0.01, "float32")}


def fit(params, ids):
    return jnp.mean(jnp.tanh(params["table"][ids] @ params["dense"]) ** 2)


def make_step(optimizer, loss_fn=fit, metric=lambda params, ids: 0.0, sparse="auto"):
    def step(params, state, ids):
        def both(params):
            return loss_fn(params, ids), metric(params, ids)

        results, grads = jaxkv.value_and_grad(both, has_aux=True, sparse=sparse)(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, results

    return step


def read_after_writing(table, ids):
    """No order of operations can spare this a copy."""
    new = table.at[ids].add(1.0)
    return new, table[new[ids, 0].astype(int)]


def arguments(optimizer):
    params = make_params()
    return params, optimizer.init(params), IDS


def mesh():
    return jax.sharding.Mesh(jax.devices(), ("rows",))


def sharded(tree):
    """The types of a tree's arrays, with tables split over all devices by rows."""

    def placed(x):
        spec = jax.P("rows") if x.shape[:1] == (ROWS,) else jax.P()
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh(), spec))

    return jax.tree.map(placed, tree)
