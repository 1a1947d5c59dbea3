"""Seeded programs that work on a table before they look it up.

A piece of work is a function `(table, params) -> table`, whose result has at least `WIDTH` columns.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxkv
from tests.sparse.helpers import normal, score

WIDTH, FIELDS = 4, 3


@jax.custom_jvp
def straight_through(x):
    return jnp.round(4 * x) / 4


straight_through.defjvp(lambda x, t: (straight_through(*x), 0.5 * t[0]))


@jax.custom_jvp
def with_centred_tangent(x):
    return x


with_centred_tangent.defjvp(lambda x, t: (x[0], t[0] - t[0].mean(0, keepdims=True)))


@jax.custom_vjp
def with_clipped_gradient(x):
    return x


with_clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.3, 0.3),))


def normalize(t):
    return t * lax.rsqrt(jnp.sum(t * t, -1, keepdims=True) + 0.1)


def places(t):
    return jnp.arange(len(t), dtype=jnp.float32)[:, None]


def dropped_rows(t):
    return t * jax.random.bernoulli(jax.random.key(0), 0.7, (len(t), 1))


ROW_WISE = {
    "scale": lambda t, p: t * p["scale"],
    "normalize": lambda t, p: normalize(t),
    "frozen": lambda t, p: jnp.cos(places(t)) + t,
    "project": lambda t, p: t[:, :WIDTH] @ p["matrix"],
    "zeros first": lambda t, p: jnp.concatenate([jnp.zeros_like(t[0])[None], t]),
    "learnt first": lambda t, p: jnp.concatenate([p["matrix"][:, :WIDTH], t[:, :WIDTH]]),
    "pad": lambda t, p: jnp.pad(t, [(2, 1), (0, 0)], constant_values=0.5),
    "set": lambda t, p: t.at[0].set(0),
    "add": lambda t, p: t.at[np.array([1, 3, 1])].add(p["scale"]),
    "multiply": lambda t, p: t.at[-1].multiply(2),
    "set a column": lambda t, p: t.at[:, 1].set(p["scale"]),
    "update": lambda t, p: lax.dynamic_update_slice(t, jnp.ones((2, t.shape[1])), (1, 0)),
    "split": lambda t, p: jnp.split(jnp.tile(t, (1, 2)), 2, -1)[1],
    "relu": lambda t, p: jax.nn.relu(t),
    "softplus": lambda t, p: jax.nn.softplus(t * p["scale"]),
    "softmax": lambda t, p: jax.nn.softmax(t),
    "straight through": lambda t, p: straight_through(t),
    "sort": lambda t, p: jnp.sort(t + jnp.arange(t.shape[1])[None] / 7, -1),
    "heads": lambda t, p: normalize(t[:, :WIDTH].reshape(-1, 2, 2)).reshape(-1, WIDTH),
    "transposed": lambda t, p: jnp.cumsum(t.T, 0).T,
    "without the first": lambda t, p: t[1:],
    "reversed": lambda t, p: t[::-1],
    "dropout": lambda t, p: dropped_rows(t),
    "vmap": lambda t, p: jax.vmap(normalize)(t),
    "jit": lambda t, p: jax.jit(jnp.tanh)(t),
    "remat": lambda t, p: jax.checkpoint(jnp.sin)(t),
    "cond": lambda t, p: lax.cond(p["scale"] > 0, jnp.sin, jnp.cos, t),
}
MIXING = {
    "centre": lambda t, p: t - t.mean(0, keepdims=True),
    "whole norm": lambda t, p: t / jnp.linalg.norm(t),
    "running sum": lambda t, p: jnp.cumsum(t, 0) / len(t),
    "softmax of columns": lambda t, p: jax.nn.softmax(t, 0),
    "gram": lambda t, p: t @ (t.T @ t) / len(t),
    "mixing tangent": lambda t, p: with_centred_tangent(t),
    "clipped gradient": lambda t, p: with_clipped_gradient(t),
    "refolded": lambda t, p: t.T.reshape(t.shape),
}
READS = {
    "index": lambda t, ids: t[ids],
    "fill": lambda t, ids: jnp.take(t, ids, axis=0, fill_value=0.25),
    "clip": lambda t, ids: jnp.take(t, ids, axis=0, mode="clip"),
    "column": lambda t, ids: t[ids, ids % WIDTH],
    "columns": lambda t, ids: t[ids, 1:3],
    "bags": lambda t, ids: jaxkv.embedding_bag(t, ids % len(t) - 1, combiner="mean"),
    "one": lambda t, ids: t[ids[0, 1]],
    "runs": lambda t, ids: jax.vmap(lambda i: lax.dynamic_slice_in_dim(t, i, 2))(ids[0]),
}
NESTINGS = {
    "plain": lambda f, p, ids: f(p, ids),
    "jit": lambda f, p, ids: jax.jit(f)(p, ids),
    "remat": lambda f, p, ids: jax.checkpoint(f)(p, ids),
    "scan": lambda f, p, ids: lax.map(lambda own: f(p, own), jnp.stack([ids, ids + 1])),
    "cond": lambda f, p, ids: lax.cond(ids[0, 0] > 0, f, lambda p, ids: -f(p, -ids), p, ids),
    "vmap": lambda f, p, ids: jax.vmap(f, (None, 0))(p, jnp.stack([ids, 2 * ids])),
}
# Each takes a function of one table and its ids, and applies it to a stack.
STACKINGS = {
    "index": lambda f, stack, ids: jnp.stack([f(stack[k], ids + k) for k in (0, 2)]),
    "traced": lambda f, stack, ids: f(stack[ids[0, 0] % FIELDS], ids),
    "iterate": lambda f, stack, ids: jnp.stack([f(table, ids) for table in stack]),
    "vmap": lambda f, stack, ids: jax.vmap(f)(stack, jnp.stack([ids, ids + 1, -ids])),
    "vmap, same ids": lambda f, stack, ids: jax.vmap(f, (0, None))(stack, ids),
    "vmap of fields": lambda f, stack, ids: jax.vmap(lambda k: f(stack[k], ids))(ids[1] % FIELDS),
    "scan": lambda f, stack, ids: lax.map(lambda table: f(table, ids), stack),
    "after work": lambda f, stack, ids: f(normalize(stack)[1], ids),
    "flat": lambda f, stack, ids: f(stack.reshape(-1, WIDTH), ids * 2),
}


def loss_of(works, read="index", nesting="plain", stacking=None):
    def looked_up(p, table, ids):
        for work in works:
            table = (ROW_WISE | MIXING)[work](table, p)
        return READS[read](table, ids)

    def model(p, ids):
        if stacking is None:
            return looked_up(p, p["table"], ids)
        return STACKINGS[stacking](lambda *x: looked_up(p, *x), p["table"], ids)

    return lambda p, ids: score(jnp.sin(NESTINGS[nesting](model, p, ids)))


def drawn(seed):
    """The arguments of `loss_of`. One in four mixes rows, and one in three is of a stack."""
    rng = random.Random(seed)
    works = rng.sample(list(ROW_WISE), rng.randint(1, 3))
    if seed % 4 == 3:
        works.insert(rng.randrange(len(works) + 1), rng.choice(list(MIXING)))
    stacking = rng.choice(list(STACKINGS)) if seed % 3 == 2 else None
    return works, rng.choice(list(READS)), rng.choice(list(NESTINGS)), stacking


def params_of(rows, is_stack=False):
    table = normal(*[FIELDS] * is_stack, rows, WIDTH)
    return {"table": table, "scale": np.float32(0.7), "matrix": normal(WIDTH, 5, seed=1)}


def ids_of(rows):
    """Repeats, both ends, and some out of range."""
    return np.array([[1, 0, 5, 5, 2], [rows - 1, -1, rows + 9, 3, -rows - 9]], np.int32)
