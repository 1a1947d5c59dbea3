"""Seeded random programs that nest transformations around lookups, against `jax.grad`.

A program is a function `(tables, id, vector) -> vector`.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxkv
from tests.sparse.helpers import ROWS, WIDTH, checked_grad, densify, is_sparse, normal, score

READS = [
    lambda t, i: t[i],
    lambda t, i: t[i] * t[2],
    lambda t, i: t[jnp.stack([i, -i, i])].mean(0),
    lambda t, i: jnp.take(t, i, axis=0, fill_value=0.5),
    lambda t, i: jnp.take(t, i[None], axis=0, mode="clip")[0],
    lambda t, i: jnp.take(t, i[None], axis=0, mode="wrap")[0],
    lambda t, i: jaxkv.lookup(t, i % ROWS - 2),
    lambda t, i: t[jnp.argmax(t[i])],
    lambda t, i: lax.stop_gradient(t[i]),
]


def in_jit(first, second):
    return lambda p, i, x: second(p, i + 1, jax.jit(first)(p, i, x))


def in_remat(first, second):
    return lambda p, i, x: jax.checkpoint(lambda x: first(p, i, x) * second(p, -i, x))(x)


def in_vmap(first, second):
    return lambda p, i, x: second(p, i, jax.vmap(lambda j: first(p, j, x))(i + np.arange(2)).sum(0))


def in_scan(first, second):
    def program(p, i, x):
        def body(x, j):
            return first(p, j, x), second(p, j - 3, x)

        x, outputs = lax.scan(body, x, i * np.arange(3))
        return x * outputs.mean(0)

    return program


def in_cond(first, second):
    return lambda p, i, x: lax.cond(i % 2 == 0, first, second, p, i, x)


def generate(rng, nestings):
    if not nestings:
        name, read = rng.choice("ab"), rng.choice(READS)
        return lambda p, i, x: jnp.sin(read(p[name], i) + x * p["gain"])
    return nestings[0](generate(rng, nestings[1:]), generate(rng, []))


def check_program(seed, nestings):
    rng = random.Random(seed)
    program = generate(rng, nestings)
    params = {"a": normal(ROWS, WIDTH, seed=1), "b": normal(ROWS, WIDTH), "gain": normal(WIDTH)}
    first_id = np.int32(rng.randrange(-ROWS - 2, ROWS + 2))
    return checked_grad(lambda p, i: score(program(p, i, jnp.ones(WIDTH))), params, first_id)


@pytest.mark.parametrize("seed", range(4))
def test_nested_lookups_stay_sparse(seed):
    nestings = [in_jit, in_remat, in_scan, in_vmap if seed % 2 else in_cond]
    gradients = check_program(seed, random.Random(seed).sample(nestings, len(nestings)))
    assert is_sparse(gradients["a"]) and is_sparse(gradients["b"])


@pytest.mark.parametrize("nestings", [(in_vmap, in_cond, in_scan), (in_cond, in_vmap, in_remat)])
def test_branches_and_vmap_in_either_order(nestings):
    assert any(gradient.any() for gradient in densify(check_program(4, nestings)).values())
