"""What works in plain JAX under strict dtype promotion works here too."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from tests.optim.table import OPTIMIZERS

IDS = np.array([[0, 3], [3, -1]], np.int32)


@pytest.fixture(autouse=True)
def strict():
    with jax.numpy_dtype_promotion("strict"):
        yield


def branches(table, ids):
    return jax.vmap(lambda i: jax.lax.cond(i > 1, lambda: table[i], lambda: 2 * table[i + 1]))(
        ids[0]
    )


def switched(table, ids):
    return jax.vmap(lambda i: jax.lax.switch(i, [lambda k=k: table[i + k] for k in range(3)]))(
        ids[0]
    )


READS = {
    "cond": branches,
    "switch": switched,
    "lookup": lambda table, ids: jaxkv.lookup(table, ids, padding_id=0),
    "bag": lambda table, ids: jaxkv.embedding_bag(table, ids, jnp.ones(ids.shape), "sqrtn"),
    "unsigned": lambda table, ids: jnp.take(
        table.astype(jnp.float16), ids.astype(jnp.uint8), 0, mode="clip"
    ),
    "slice": lambda table, ids: jax.lax.dynamic_slice_in_dim(table, ids[0, 1], 2),
}


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_gradients(name, dtype):
    def loss_fn(table, ids):
        return jnp.sum(READS[name](table, ids).astype(jnp.float32))

    table = jnp.ones((6, 2), dtype)
    found = jax.jit(lambda *a: jaxkv.grad(loss_fn)(*a).todense())(table, IDS)
    np.testing.assert_array_equal(found, jax.jit(jax.grad(loss_fn))(table, IDS))


WRAPPED = {
    "catching up": jaxkv.adamw(0.1, sparse_mode="catch_up"),
    "entries": jaxkv.sgd(0.1, weight_decay=0.1, decay_per="entry", sparse_mode="dense"),
    "stochastic": jaxkv.adam(
        0.1, mu_dtype=jnp.bfloat16, multi_precision="stochastic", clip_weights=1.0
    ),
    "nested": jaxkv.apply_if_finite(
        jaxkv.accumulate(
            optax.chain(jaxkv.clip_by_global_norm(1.0), jaxkv.lazy(optax.sgd(0.1))), 2
        ),
        1,
    ),
}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_every_optimizer_traces_as_it_does_without(dtype):
    params = {"table": jnp.ones((5000, 2), dtype), "bias": jnp.ones(2, dtype)}

    def step(tx):
        grads = params | {"table": jaxkv.RowSparse(IDS[0], params["table"][:2], (5000, 2))}
        updates, state = tx.update(grads, tx.init(params), params)
        return jaxkv.settle(jaxkv.apply_updates(params, updates), state)

    for tx in [*(make() for make in OPTIMIZERS.values()), *WRAPPED.values()]:
        found = jax.eval_shape(lambda tx=tx: step(tx))
        assert found[0] == jax.eval_shape(lambda: params)


@pytest.mark.slow
@pytest.mark.parametrize("compresses", [False, True])
def test_a_trainer(compresses):
    def train():
        store = jaxkv.create("device")
        trainer = jaxkv.Trainer(
            lambda p, ids: jnp.sum(p["table"][ids].astype(jnp.float32)) * p["scale"],
            jaxkv.adam(0.1),
            store.set_gradient_compression("1bit") if compresses else store,
            devices=jax.devices()[:2],
            shard=True,
            loss_scale=jaxkv.DynamicLossScale(4.0),
        )
        params = {"table": np.ones((5, 2), np.float16), "scale": np.float32(1)}
        return trainer.params(trainer.fit(trainer.init(params), [IDS], progress=False)[0])["table"]

    found = train()
    with jax.numpy_dtype_promotion("standard"):
        np.testing.assert_array_equal(found, train())
