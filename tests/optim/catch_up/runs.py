"""A small regression on one table, trained by jaxkv and by stock optax on dense gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkv

ROWS, WIDTH, BATCH = 203, 3, 6
UNTOUCHED = 200  # Rows from here on are in no batch.


def initial_params(dtype=jnp.float32):
    rng = np.random.default_rng(0)
    return {
        "table": jnp.asarray(rng.normal(0, 0.5, (ROWS, WIDTH)), dtype),
        "head": jnp.asarray(rng.normal(1, 0.1, WIDTH), jnp.float32),
        "offset": jnp.float32(0.1),
    }


def draw_batches(steps, size=BATCH):
    """Skewed ids: the first row is in most batches, and the last ones in a handful."""
    rng = np.random.default_rng(1)
    chances = np.arange(1, UNTOUCHED + 1) ** -1.7
    ids = rng.choice(UNTOUCHED, (steps, size), p=chances / chances.sum()).astype(np.int32)
    targets = rng.normal(0, 0.5, (ROWS, WIDTH))[ids] + rng.normal(0, 0.3, (*ids.shape, WIDTH))
    return {"ids": ids, "targets": targets.astype(np.float32)}


def part(batches, index):
    return jax.tree.map(lambda x: x[index], batches)


def loss_fn(params, batch):
    rows = params["table"][batch["ids"]].astype(jnp.float32)
    errors = rows + 0.1 * params["head"][None] + params["offset"] - batch["targets"]
    return jnp.mean(errors**2)


def warm_cosine(peak, steps):
    return optax.warmup_cosine_decay_schedule(0.0, peak, steps // 10, steps, peak / 20)


def our_step(optimizer, loss=loss_fn):
    def step(carry, batch):
        params, state = carry
        grads = jaxkv.grad(loss)(jaxkv.current(params, state), batch)
        assert isinstance(grads["table"], jaxkv.RowSparse)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def stock_step(optimizer, loss=loss_fn):
    def step(carry, batch):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    return step


def runner(step):
    return jax.jit(lambda carry, xs: jax.lax.scan(lambda c, x: (step(c, x), None), carry, xs)[0])


def start(optimizer, params=None):
    params = initial_params() if params is None else params
    return params, optimizer.init(params)


settle = jax.jit(jaxkv.settle)


def settled(carry):
    return settle(*carry)[0]


def train_ours(optimizer, batches, loss=loss_fn):
    return settled(runner(our_step(optimizer, loss))(start(optimizer), batches))


def train_stock(optimizer, batches, loss=loss_fn):
    return runner(stock_step(optimizer, loss))(start(optimizer), batches)[0]


def assert_close(found, expected, atol=1e-4):
    def check(a, b):
        np.testing.assert_allclose(a, b, rtol=0, atol=atol, equal_nan=False)

    jax.tree.map(check, found, expected)
