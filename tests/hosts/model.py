"""A small model, and what one process makes of it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkv

BATCH = 18


def make_params(seed=0, users=11):
    random = np.random.default_rng(seed)
    shapes = {"users": (users, 4), "items": (7, 4), "mix": (4, 4), "offset": ()}
    return {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def draw_params(seed=0):
    keys = jax.random.split(jax.random.key(seed), 4)
    return {k: jax.random.normal(key, x.shape) for key, (k, x) in zip(keys, make_params().items())}  # noqa: B905


def make_batches(count=6):
    random = np.random.default_rng(1)
    return [
        {
            "user": random.integers(0, 4 + step, BATCH),
            "item": random.integers(0, 7, BATCH),
            "target": random.normal(size=BATCH).astype(np.float32),
            "mask": random.random(BATCH) < np.linspace(0.3, 1, BATCH),
        }
        for step in range(count)
    ]


def part(batch, rank, workers):
    return {name: np.split(column, workers)[rank] for name, column in batch.items()}


def predict(params, batch):
    users, items = params["users"][batch["user"]], params["items"][batch["item"]]
    return jnp.sum(users @ params["mix"] * items, -1) + params["offset"]


def loss_fn(params, batch):
    """A masked mean, which the mean of the workers' own means would get wrong."""
    errors = (predict(params, batch) - batch["target"]) ** 2
    return jnp.sum(errors * batch["mask"]) / jnp.maximum(jnp.sum(batch["mask"]), 1)


SCHEDULE = optax.piecewise_constant_schedule(0.02, {4: 0.1})


def lazy_optimizer():
    return jaxkv.adam(SCHEDULE)


def with_momentum(mode="catch_up"):
    return jaxkv.sgd(SCHEDULE, momentum=0.9, weight_decay=0.1, sparse_mode=mode)


def with_optax(batches):
    """The weights that `with_momentum` must give, by stock JAX and optax."""
    optimizer = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(SCHEDULE, momentum=0.9))
    params = make_params()
    state, differentiate = optimizer.init(params), jax.jit(jax.grad(loss_fn))
    for batch in batches:
        updates, state = optimizer.update(differentiate(params, batch), state, params)
        params = optax.apply_updates(params, updates)
    return params


def alone(optimizer, kvstore=None, devices=1):
    return jaxkv.Trainer(loss_fn, optimizer, kvstore, devices=jax.devices()[:devices])


def trained(trainer, params, batches):
    return trainer.params(trainer.fit(trainer.init(params), batches, progress=False)[0])


def assert_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)


def failure_of(call, *arguments, **options):
    """The type and message of what a call raises."""
    try:
        call(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"
