"""Running an optimizer, and its twin, over a list of gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkv


def normal(seed, shape, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def step(optimizer, params, state, grads):
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def train(optimizer, params, inputs, gradient=lambda params, grads: grads):
    """Takes a step for each item along the first axis of `inputs`. Returns params and state."""

    def body(carry, item):
        return step(optimizer, *carry, gradient(carry[0], item)), None

    return jax.lax.scan(body, (params, optimizer.init(params)), inputs)[0]


def train_eagerly(optimizer, params, gradients):
    """As `train`, on a list. Single operations compile once, and every optimizer shares them."""
    params = jax.tree.map(jnp.asarray, params)
    state = optimizer.init(params)
    for grads in gradients:
        params, state = step(optimizer, params, state, grads)
    return params, state


def sparse_steps(ids, values, shape):
    """A RowSparse for each step."""
    return [jaxkv.RowSparse(*entries, shape) for entries in zip(ids, values, strict=True)]


def every_row(values):
    """Dense gradients as the steps of a twin."""
    return [(range(len(value)), value) for value in values]


@functools.cache
def sgld_noise(leaf, shape, steps):
    """The draws that `sgld` makes for `params[leaf]`: its updates at rate 1 with no gradient."""
    optimizer, zeros = jaxkv.sgld(1.0), {leaf: np.zeros(shape, np.float32)}

    def draw(count):
        return optimizer.update(zeros, optimizer.init(zeros)._replace(count=count))[0][leaf]

    return np.array([draw(jnp.int32(count)) for count in range(steps)])
