"""Seeded sparse gradients, and compiled runs of a transformation over them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkv
from jaxkv import RowSparse

ROWS, WIDTH = 12, 3


def make_params(dtype=np.float32):
    rng = np.random.default_rng(0)
    shapes = {"table": (ROWS, WIDTH), "bias": (WIDTH,)}
    return {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}


def make_batches(steps=6, ids=None):
    """Stacked gradients. By default the ids repeat, include padding and miss the last rows."""
    rng = np.random.default_rng(1)
    if ids is None:
        ids = rng.integers(-1, ROWS - 3, (steps, 7))
    ids = np.broadcast_to(ids, (steps, np.shape(ids)[-1])).astype(np.int32)
    return {
        "ids": ids,
        "values": rng.normal(size=(*ids.shape, WIDTH)).astype(np.float32),
        "bias": rng.normal(size=(steps, WIDTH)).astype(np.float32),
    }


def sparse(batch):
    return {"table": RowSparse(batch["ids"], batch["values"], (ROWS, WIDTH)), "bias": batch["bias"]}


def dense(batch):
    """The same gradient as `sparse`, made without jaxkv."""
    table = jax.ops.segment_sum(batch["values"], batch["ids"], ROWS)
    return {"table": table, "bias": batch["bias"]}


def scan_steps(tx, params, batches, gradient=sparse, state=None):
    """Returns the last weights and state, and the weights after each step."""

    def step(carry, batch):
        updates, state = tx.update(gradient(batch), carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), params

    start = params, tx.init(params) if state is None else state
    (params, state), history = jax.lax.scan(step, start, batches)
    return params, state, history


def run(tx, params, batches, gradient=sparse):
    return jax.device_get(jax.jit(lambda p, b: scan_steps(tx, p, b, gradient))(params, batches))


def scratch_megabytes(tx, in_scan, dtype=jnp.float32):
    """The scratch memory of a donated step on a table of 2M x 64, which is never allocated."""
    shapes = {"table": (2_000_000, 64), "bias": (64,)}
    params = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}

    def step(carry, ids):
        params, state = carry
        grads = jaxkv.grad(lambda p: jnp.sum(jnp.sin(p["table"][ids] @ p["bias"])))(params)
        updates, state = tx.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    function = (lambda carry, ids: jax.lax.scan(step, carry, ids)) if in_scan else step
    ids = jax.ShapeDtypeStruct((3, 1024) if in_scan else (1024,), jnp.int32)
    lowered = jax.jit(function, donate_argnums=0).lower(
        (params, jax.eval_shape(tx.init, params)), ids
    )
    return lowered.compile().memory_analysis().temp_size_in_bytes / 2**20
