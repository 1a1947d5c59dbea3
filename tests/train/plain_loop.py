"""A small model, and the plain loop that a trainer must agree with."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkv

ROWS, WIDTH = 11, 3


def make_trainer(loss_fn, optimizer, num_devices=1, **options):
    return jaxkv.Trainer(loss_fn, optimizer, devices=jax.devices()[:num_devices], **options)


def make_params():
    rng = np.random.default_rng(0)
    shapes = {"table": (ROWS, WIDTH), "w": (WIDTH,)}
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def make_batches(count=3, size=12):
    """Ids repeat, the last row is never read, and the mask thins out along the batch."""
    rng = np.random.default_rng(1)
    return [
        {
            "id": rng.integers(0, ROWS - 1, size).astype(np.int32),
            "y": rng.normal(size=size).astype(np.float32),
            "mask": (rng.random(size) < np.linspace(1, 0.2, size)).astype(np.float32),
        }
        for _ in range(count)
    ]


def predict(params, batch):
    return params["table"][batch["id"]] @ params["w"]


def mean_loss(params, batch):
    return jnp.mean((predict(params, batch) - batch["y"]) ** 2)


def plain_loop(loss_fn, optimizer, params, batches, grad=jax.value_and_grad):
    """The last parameters and each step's loss. By default, no part of jaxkv is used."""

    @jax.jit
    def step(params, state, batch):
        loss, grads = grad(loss_fn)(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    state, losses = jax.jit(optimizer.init)(params), []
    for batch in batches:
        params, state, loss = step(params, state, batch)
        losses.append(float(loss))
    return jax.device_get(params), losses


def run(trainer, params, batches):
    """The same two results, from a trainer."""
    state, losses = trainer.init(params), []
    for batch in batches:
        state, metrics = trainer.step(state, batch)
        losses.append(float(metrics["loss"]))
    return jax.device_get(trainer.params(state)), losses


def assert_close(ours, expected):
    chex.assert_trees_all_close(jax.device_get(ours), expected, rtol=1e-5, atol=1e-6)


def bits(state):
    """The contents of every array in a state."""
    arrays = [leaf for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)]
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)  # noqa: E731
    return [np.array(jax.random.key_data(x) if is_key(x) else x).tobytes() for x in arrays]


def step_program(trainer, state, batch):
    """The jitted step that a trainer would run, followed by its arguments."""
    arguments = state.table, state.progress, trainer._workers.place(batch, "", state.step)
    return trainer._step.usual(*arguments)
