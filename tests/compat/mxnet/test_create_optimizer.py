"""What the recordings do not cover: trees, tracing, refusals, sgld and lbsgd's counters."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv.compat import mindspore, mxnet
from tests.compat.replay import (
    MINDSPORE,
    MXNET,
    assert_absent_rows_are_untouched,
    assert_matches,
    find,
    inputs,
    mindspore_optimizer,
    mxnet_optimizer,
    replay,
    train,
    train_in_scan,
)

ONE = np.ones((), np.float32)
TRACED_MXNET = [
    *("sgd/3", "nag/17", "signum/2", "signum/4", "ftml/2", "lars/11", "lamb/6", "dcasgd/2"),
    *("adam/2", "adagrad/8", "groupadagrad/2", "rmsprop/4", "adadelta/2", "ftrl/2", "adamax/2"),
    *("nadam/2", "lbsgd/2", "lbsgd/5"),
]


@pytest.mark.parametrize(
    ("recording", "make", "case_id"),
    [pytest.param(MXNET, mxnet_optimizer, name, id=name) for name in TRACED_MXNET]
    + [
        pytest.param(MINDSPORE, mindspore_optimizer, name, id=name)
        for name in ("FTRL/24", "LazyAdam/12", "ProximalAdagrad/9")
    ],
)
def test_numbers_may_be_traced_and_the_state_keeps_its_types(recording, make, case_id):
    case = find(recording, case_id)
    options = case["params"] | {name: case[name] for name in ("lr_mult", "wd_mult") if name in case}
    numbers = {name: value for name, value in options.items() if isinstance(value, float)}

    @jax.jit
    def run(numbers, weight, grads):
        return train_in_scan(make(case, **numbers), weight, grads)

    assert_matches(np.asarray(run(numbers, *inputs(recording, case))), case)


@pytest.mark.parametrize(
    "lr_mult",
    [
        {"net": 0.5, "table": 2},
        {"net": {"w": 0.5, "b": np.float32(0.5)}, "table": 2},
        lambda params: {name: 0.5 if name == "net" else 2 for name in params},
    ],
    ids=["prefix", "whole tree", "function"],
)
def test_multipliers_differ_between_leaves(lr_mult):
    params = {"net": {"w": ONE, "b": ONE}, "table": ONE}
    wd_mult = {"net": {"w": 3, "b": 0}, "table": None}
    optimizer = mxnet.create_optimizer(
        "sgd", learning_rate=0.25, wd=0.5, lr_mult=lr_mult, wd_mult=wd_mult
    )
    (result,) = train(optimizer, params, [params])
    assert result == {"net": {"w": 1 - 0.125 * 2.5, "b": 1 - 0.125}, "table": 1 - 0.5 * 1.5}


def test_sgld_takes_half_a_step_and_adds_noise_to_every_row():
    shape, rate = (100, 100), 0.04
    grad = jaxkv.RowSparse(np.arange(50), np.full((50, 100), 100, np.float32), shape)

    def change(seed):
        optimizer = mxnet.create_optimizer(
            "sgld", learning_rate=rate, wd=5, clip_gradient=20, seed=seed
        )
        step = jax.jit(lambda weight: train(optimizer, weight, [grad])[0] - weight)
        return np.asarray(step(np.ones(shape, np.float32)))

    first = change(seed=0)
    for rows, gradient in (first[:50], 20 + 5), (first[50:], 5):
        # Four standard errors of 5000 draws.
        assert rows.mean() == pytest.approx(-rate / 2 * gradient, abs=0.012)
        assert rows.std() == pytest.approx(rate**0.5, abs=0.008)
    assert abs(np.corrcoef(first[:50].ravel(), change(seed=1)[:50].ravel())[0, 1]) < 0.06


def test_lbsgd_counts_its_calls_from_begin_epoch():
    optimizer = mxnet.create_optimizer(
        "lbsgd",
        learning_rate=0.1,
        wd=0.5,
        batch_scale=2,
        begin_epoch=1,
        updates_per_epoch=3,
        warmup_epochs=2,
    )
    history = train_in_scan(optimizer, ONE, [ONE * call for call in range(1, 6)])
    from_mxnet = [0.8333334, 0.8333334, 0.25, 0.25, -0.6750001]
    np.testing.assert_allclose(history, from_mxnet, rtol=1e-5)


def test_lbsgd_schedules_count_calls_and_not_steps():
    optimizer = mxnet.create_optimizer(
        "lbsgd", batch_scale=2, warmup_epochs=0, begin_num_update=10, lr_scheduler=lambda n: n / 2
    )
    history = train_in_scan(optimizer, 0 * ONE, [ONE] * 4)
    np.testing.assert_array_equal(history, [0, -12, -12, -12 - 14])


def test_lbsgd_is_lazy():
    case = find(MXNET, "lbsgd/1") | {"grad": "row_sparse"}
    history = replay(MXNET, case)
    assert_matches(history, find(MXNET, "sgd/3"))
    assert_absent_rows_are_untouched(MXNET, case, history)


@pytest.mark.parametrize(
    "rates", [[0.5, 0.25], np.array([0.5, 0.25]), lambda n: 0.5 / (1 + (n > 0))]
)
def test_mindspore_rates_start_at_the_first_and_hold_the_last(rates):
    optimizer = mindspore.create_optimizer("ProximalAdagrad", learning_rate=rates, accum=0)
    steps = -np.diff([0, *train(optimizer, 0 * ONE, [ONE] * 3)])
    np.testing.assert_allclose(steps, [0.5, 0.25 / 2**0.5, 0.25 / 3**0.5], rtol=1e-5)


def test_the_rate_can_be_set_through_inject_hyperparams():
    optimizer = optax.inject_hyperparams(
        lambda learning_rate: mxnet.create_optimizer("sgd", learning_rate=learning_rate)
    )(learning_rate=0.5)
    state = optimizer.init(ONE)
    state.hyperparams["learning_rate"] = jnp.float32(0.25)
    assert jax.jit(optimizer.update)(ONE, state, ONE)[0] == -0.25


def test_equal_calls_give_equal_optimizers():
    def make(factor):
        schedule = mxnet.create_schedule("FactorScheduler", step=2, factor=factor)
        return mxnet.create_optimizer("Adam", lr_scheduler=schedule, wd_mult={"b": 0})

    assert make(0.5) == make(0.5) == pickle.loads(pickle.dumps(make(0.5)))
    assert hash(make(0.5)) == hash(make(0.5))
    assert make(0.5) != make(0.25)
    ftrl = mindspore.create_optimizer("ftrl", l1=0.5)
    assert pickle.loads(pickle.dumps(ftrl)) == ftrl != mindspore.create_optimizer("ftrl")
    assert mxnet.create_optimizer("ftrl") != mindspore.create_optimizer("ftrl")


@pytest.mark.parametrize(
    ("framework", "name", "options", "error", "message"),
    [
        (mxnet, "adamw", {}, ValueError, "no MXNet optimizer named 'adamw'.*adam, adamax"),
        (mxnet, None, {}, ValueError, "no MXNet optimizer named None"),
        (mxnet, "adam", {"b1": 0.9}, TypeError, "no option 'b1'.*beta1, beta2.*wd"),
        (mxnet, "adam", {"momentum": 0.9}, TypeError, "no option 'momentum'"),
        (mxnet, "adagrad", {"epsilon": 0.1}, TypeError, "Did you mean 'eps'"),
        (mxnet, "sgd", {"param_idx2name": {}}, TypeError, "no option.*wd_mult"),
        (mxnet, "adam", {"beta2": 1}, ValueError, r"beta2 must be a number in \[0, 1\)"),
        (mxnet, "RMSProp", {"gamma1": -0.1}, ValueError, "gamma1 must be"),
        (mxnet, "rmsprop", {"clip_weights": -1}, ValueError, "clip_weights must be"),
        (mxnet, "rmsprop", {"centered": "no"}, ValueError, r"centered .*\[True, False\]"),
        (mxnet, "sgd", {"wd": -1}, ValueError, "^wd must be"),
        (mxnet, "sgd", {"learning_rate": "0.1"}, TypeError, "learning_rate must be"),
        (mxnet, "sgd", {"learning_rate": np.nan}, ValueError, "learning_rate must be"),
        (mxnet, "sgd", {"lr_scheduler": "FactorScheduler"}, TypeError, "create_schedule"),
        (mxnet, "sgd", {"lr_mult": {"w": -1}}, ValueError, r"lr_mult\['w'\] must be"),
        (mxnet, "sgd", {"begin_num_update": -1}, ValueError, "begin_num_update must be"),
        (mxnet, "ftrl", {"lamda1": -1}, ValueError, "lamda1 must be"),
        (mxnet, "lbsgd", {"batch_scale": 0}, ValueError, "batch_scale must be"),
        (mxnet, "lbsgd", {"warmup_strategy": "cubic"}, ValueError, "'power2', 'sqrt', 'lars'"),
        (mindspore, "Adam", {}, ValueError, "Choose from: FTRL, LazyAdam, ProximalAdagrad"),
        (mindspore, "FTRL", {"accum": 1}, TypeError, "no option 'accum'.*initial_accum"),
        (mindspore, "LazyAdam", {"learning_rate": []}, ValueError, "learning_rate is empty"),
        (mindspore, "LazyAdam", {"learning_rate": [1, -1]}, ValueError, r"learning_rate\[1\]"),
    ],
)
def test_bad_calls_are_refused(framework, name, options, error, message):
    with pytest.raises(error, match=message):
        framework.create_optimizer(name, **options)
