"""Products of the shared options against the NumPy twins.

Numeric options are batched with `vmap`, where one that is unset has to stand as the number that
does nothing. The last product passes each as a Python number, or really leaves it out.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkv
from tests.optim import twins
from tests.optim.table import OPTIMIZERS
from tests.optim.training import every_row, normal, sgld_noise, sparse_steps, train_eagerly

UNSET = object()
NEUTRAL = {
    "clip_gradient": np.inf,
    "clip_weights": np.inf,
    "rescale_grad": 1.0,
    "loss_scale": 1.0,
    "weight_decay": 0.0,
}
SHAPE = (3, 4, 5)
IDS = np.int32([[2, 0, 2, 3], [1, -1, 2, 1], [0, 0, 0, 1]])
RATE = 0.01


def product(**choices):
    """Every combination of the choices, as keywords."""
    return [
        {name: value for name, value in zip(choices, values, strict=True) if value is not UNSET}
        for values in itertools.product(*choices.values())
    ]


def problem(dtype, sparse, steps=3):
    """Weights, gradients, and the same gradients for a twin."""
    start = normal(0, SHAPE, dtype)
    start[..., ::2] /= 100  # Within reach of the bounds on weights, while the rest are beyond it.
    if not sparse:
        values = normal(1, (steps, *SHAPE), dtype)
        return start, [{"w": value} for value in values], every_row(values)
    ids, values = IDS[:steps], normal(1, (steps, 4, *SHAPE[1:]), dtype)
    gradients = [{"w": rows} for rows in sparse_steps(ids, values, SHAPE)]
    return start, gradients, list(zip(ids, values, strict=True))


def assert_matches_twin(name, start, steps, options, weights, master):
    if name == "sgld":
        options = options | {"noise": sgld_noise("w", SHAPE, len(steps))}
    expected, _ = twins.train(name, start, steps, RATE, **options)
    message = f"{name} with {options}"
    assert weights.dtype == start.dtype
    assert (master is not None) == (
        start.dtype == np.float16 and options.get("multi_precision", True)
    )
    if master is not None:
        assert_array_equal(weights, master.astype(np.float16), err_msg=message)
    if master is not None or start.dtype == np.float32:
        exact = weights if master is None else master
        assert_allclose(exact, expected, rtol=1e-5, atol=2e-6, err_msg=message)
    else:  # A result within float32's error of a tie may round to either neighbour.
        assert_allclose(weights, expected, rtol=2**-10, atol=RATE * 2**-8, err_msg=message)
    return expected


def check_batch(name, numeric, static, dtype, sparse, steps=3):
    start, gradients, twin_steps = problem(dtype, sparse, steps)
    batch = {
        option: np.float32([case.get(option, NEUTRAL[option]) for case in numeric])
        for option in set().union(*numeric)
    }

    def run(traced):
        optimizer = OPTIMIZERS[name](RATE, **static, **traced)
        params, state = train_eagerly(optimizer, {"w": start}, gradients)
        return params["w"], state.master["w"]

    weights, masters = jax.device_get(jax.vmap(run)(batch))
    expected = []
    for i, case in enumerate(numeric):
        master = None if masters is None else masters[i]
        expected.append(
            assert_matches_twin(name, start, twin_steps, static | case, weights[i], master)
        )
    if masters is None:  # Ties are rare, so nearly all weights were rounded as the twin's were.
        assert np.mean(np.abs(weights - np.array(expected)) < 2e-6) > 0.95


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    "static", product(centered=[UNSET, False, True], multi_precision=[UNSET, False, True]), ids=str
)
@pytest.mark.exhaustive
def test_rmsprop_over_the_product_of_its_options(static, dtype, sparse):
    numeric = product(
        clip_gradient=[UNSET, 0.4, 0.5],
        clip_weights=[UNSET, 0.01],
        rescale_grad=[UNSET, 0.14, 0.8],
        weight_decay=[UNSET, 0.03, 0.05, 0.07],
    )
    check_batch("rmsprop", numeric, static, dtype, sparse)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.exhaustive
def test_the_product_of_the_shared_options(name):
    numeric = product(
        clip_gradient=[UNSET, 0.4],
        clip_weights=[UNSET, 0.01],
        rescale_grad=[UNSET, 0.8],
        loss_scale=[UNSET, 2.0],
        weight_decay=[0.0, 0.07],
    )
    # A dense gradient lists each row once, so these two options are only for sparse ones.
    layouts = [{}, *product(sparse_mode=["lazy", "dense"], decay_per=["row", "entry"])]
    precisions = [(np.float32, True), (np.float16, True), (np.float16, False)]
    # Rounding is the same code for every rule, so one takes each layout in every precision.
    cases = (
        itertools.product(layouts, precisions)
        if name == "adam"
        else zip(layouts, itertools.cycle(precisions))
    )
    for layout, (dtype, multi_precision) in cases:
        static = layout | {"multi_precision": multi_precision}
        check_batch(name, numeric, static, dtype, sparse=bool(layout), steps=2)


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("name", ["sgd", "rmsprop"])  # Plain SGD skips merging where it can.
def test_the_product_of_options_that_are_python_numbers_or_left_out(name, sparse):
    start, gradients, twin_steps = problem(np.float32, sparse)
    for options in product(
        clip_gradient=[UNSET, 0.4],
        clip_weights=[UNSET, 0.01],
        rescale_grad=[UNSET, 0.8],
        loss_scale=[UNSET, 2],
        weight_decay=[UNSET, 0.07],
    ):
        params, _ = train_eagerly(OPTIMIZERS[name](RATE, **options), {"w": start}, gradients)
        assert_matches_twin(name, start, twin_steps, options, np.asarray(params["w"]), None)


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16])
def test_no_weight_ends_beyond_its_bound(dtype, sparse):
    start, values, bound = normal(0, (500, 8), dtype), normal(1, (500, 8), dtype), 0.3
    grads = jaxkv.RowSparse(np.arange(500), values, start.shape) if sparse else values
    optimizer = jaxkv.sgd(1.0, clip_weights=bound)
    weights, _ = jax.jit(lambda w, g: train_eagerly(optimizer, w, [g]))(start, grads)
    assert bound * 0.99 < np.abs(np.float32(weights)).max() <= np.float32(bound)
