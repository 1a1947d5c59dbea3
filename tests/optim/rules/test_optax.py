"""Each namesake against optax, on dense gradients."""

import inspect
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from tests.optim.table import OPTIMIZERS
from tests.optim.training import normal, train_eagerly

DECAYS = [0.1, optax.linear_schedule(0.3, 0.05, 3)]
MASKS = [
    {"bias": False, "layer": {"kernel": True}},
    {"bias": True, "layer": False},
    lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params),
    False,
]
ADAM = {"b1": [0.7, 0.0], "b2": [0.8], "eps": [0.1], "eps_root": [0.2]}
NESTEROV = {"nesterov": [False, True]}
# Values for every argument but the rate and the types of slots, which have tests of their own.
ARGUMENTS = {
    "adabelief": ADAM | NESTEROV | {"weight_decay": DECAYS, "weight_decay_mask": MASKS},
    "adadelta": {"rho": [0.7], "eps": [0.1], "weight_decay": DECAYS, "weight_decay_mask": MASKS},
    "adagrad": {"initial_accumulator_value": [0.5, 0.0], "eps": [0.1]},
    "adam": ADAM | NESTEROV,
    "adamax": {"b1": [0.7], "b2": [0.8], "eps": [0.1]},
    "adamw": ADAM | NESTEROV | {"weight_decay": DECAYS, "mask": MASKS},
    "lamb": ADAM | {"weight_decay": DECAYS, "mask": MASKS},
    "lars": NESTEROV
    | {
        "weight_decay": DECAYS,
        "weight_decay_mask": MASKS,
        "trust_coefficient": [0.5],
        "eps": [0.1],
        "trust_ratio_mask": MASKS[::-1],
        "momentum": [0.7, 0.0],
    },
    "lion": {"b1": [0.7], "b2": [0.4], "weight_decay": DECAYS, "mask": MASKS},
    "nadam": ADAM | NESTEROV,
    "rmsprop": NESTEROV
    | {
        "decay": [0.7],
        "eps": [0.1],
        "initial_scale": [0.5],
        "eps_in_sqrt": [False, True],
        "centered": [False, True],
        "momentum": [0.6, None],
        "bias_correction": [False, True],
    },
    "sgd": NESTEROV | {"momentum": [0.7, 0.0, None]},
}
SLOT_TYPES = {
    "adam": ("mu_dtype", "mu"),
    "adamw": ("mu_dtype", "mu"),
    "lion": ("mu_dtype", "mu"),
    "nadam": ("mu_dtype", "mu"),
    "sgd": ("accumulator_dtype", "trace"),
}
SCHEDULE = optax.warmup_cosine_decay_schedule(0.01, 0.1, 2, 6)


def tree(seed):
    return {"bias": normal(seed, (3,)), "layer": {"kernel": normal(seed + 100, (9, 3))}}


GRADIENTS = jax.tree.map(jnp.asarray, [tree(seed) for seed in (1, 2, 3)])


def assert_agrees(name, *args, start=None, gradients=GRADIENTS, **kwargs):
    ours, theirs = (
        train_eagerly(getattr(library, name)(*args, **kwargs), start or tree(0), gradients)[0]
        for library in (jaxkv, optax)
    )
    for found, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(
            found, expected, rtol=2e-6, atol=1e-6, equal_nan=False, err_msg=str(kwargs)
        )


def test_every_namesake_is_compared():
    assert set(ARGUMENTS) == {name for name in OPTIMIZERS if hasattr(optax, name)} - {"signum"}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments_and_defaults_are_the_same(name):
    ours, theirs = (
        [
            (p.name, p.kind, p.default)
            for p in inspect.signature(getattr(library, name)).parameters.values()
        ]
        for library in (jaxkv, optax)
    )
    assert ours[: len(theirs)] == theirs
    assert {kind for _, kind, _ in ours[len(theirs) :]} == {inspect.Parameter.KEYWORD_ONLY}
    tested = {"learning_rate", *ARGUMENTS[name], *SLOT_TYPES.get(name, ())[:1]}
    assert tested == {argument for argument, _, _ in theirs}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_defaults_agree(name):
    assert_agrees(name, 0.1)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_zero_weights_and_zero_gradients_agree(name):
    zeros = jax.tree.map(jnp.zeros_like, GRADIENTS[0])
    start = tree(0) | {"bias": zeros["bias"]}
    assert_agrees(name, 0.1, start=start, gradients=[zeros, GRADIENTS[0], zeros])


def covering_cases(choices):
    """Cases in which every value of each argument meets every value of each other."""
    rng, cases, met = np.random.default_rng(0), [], set()
    sizes = [len(values) for values in choices.values()]
    while len(met) < sum(sizes) + sum(sizes) ** 2 - sum(size**2 for size in sizes):
        picks = [(name, rng.integers(len(values))) for name, values in choices.items()]
        pairs = {(first, second) for first in picks for second in picks}
        if not pairs <= met:
            met |= pairs
            cases.append({name: choices[name][i] for name, i in picks})
    return cases


@pytest.mark.parametrize("name", ARGUMENTS)
def test_every_pair_of_arguments_agrees(name):
    for case in covering_cases(ARGUMENTS[name]):
        assert_agrees(name, SCHEDULE, **case)


def test_adadelta_without_a_rate_agrees():
    assert_agrees("adadelta")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, "float16"])
@pytest.mark.parametrize("name", SLOT_TYPES)
def test_narrow_slots_agree(name, dtype):
    # Optax multiplies the slot by its decay in the narrow type, which is exact for a power of two.
    decays = {"sgd": {"momentum": 0.5}, "lion": {"b1": 0.25, "b2": 0.5}}.get(name, {"b1": 0.5})
    argument, slot = SLOT_TYPES[name]
    settings = decays | {argument: dtype}
    assert_agrees(name, 0.1, **settings)
    _, state = train_eagerly(getattr(jaxkv, name)(0.1, **settings), tree(0), GRADIENTS[:1])
    assert {leaf.dtype for leaf in jax.tree.leaves(state.slots[slot])} == {jnp.dtype(dtype)}


def test_a_mask_function_sees_the_weights_when_gradients_are_sparse():
    optimizer = jaxkv.adamw(0.1, weight_decay=0.5, mask=MASKS[2])
    dense = GRADIENTS[0]
    sparse = jax.tree.map(lambda g: jaxkv.RowSparse(np.arange(len(g)), g, g.shape), dense)
    found, expected = (train_eagerly(optimizer, tree(0), [g])[0] for g in (sparse, dense))
    chex.assert_trees_all_close(found, expected, atol=1e-6)


def test_weights_may_be_left_out_where_optax_allows_it():
    found, expected = (
        tx.update(GRADIENTS[0], tx.init(tree(0)))[0] for tx in (jaxkv.adam(0.1), optax.adam(0.1))
    )
    chex.assert_trees_all_close(found, expected, atol=1e-6)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_is_a_transformation_that_compares_and_pickles_by_its_settings(name):
    optimizer = OPTIMIZERS[name](0.1, clip_gradient=1.0)
    assert isinstance(optimizer, optax.GradientTransformation)
    assert pickle.loads(pickle.dumps(optimizer)) == optimizer
    assert optimizer != OPTIMIZERS[name](0.1, clip_gradient=2.0)
