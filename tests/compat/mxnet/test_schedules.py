"""MXNet's schedules, alone and inside an optimizer."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkv.compat.mxnet import create_optimizer, create_schedule
from tests.compat.replay import SCHEDULES, find, select, train, with_quirk

UPDATES = np.arange(25)


def parametrize(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def schedule_of(case):
    return create_schedule(case["name"], **case["params"])


def rates_used(name, steps, **options):
    """How far each step of a gradient of 1 moves a weight, which for these rules is the rate."""
    weights = train(create_optimizer(name, **options), jnp.zeros(()), [jnp.ones(())] * steps)
    return -np.diff([0.0, *map(float, weights)])


@parametrize(select(SCHEDULES, lambda case: "quirk" not in case and "lr" in case))
def test_recorded_rates(case):
    schedule = schedule_of(case)
    np.testing.assert_allclose(schedule(UPDATES), case["lr"], rtol=1e-6, atol=1e-9)
    if "optimizer" in case:
        seen = []
        options = case["optimizer"]["params"]
        options = options | {"lr_scheduler": lambda n: seen.append(int(n)) or schedule(n)}
        used = rates_used(case["optimizer"]["name"], 3, **options)
        assert seen == case["num_update_seen"]
        np.testing.assert_allclose(used, [case["lr"][n] for n in seen], rtol=1e-6, atol=1e-6)


@parametrize(select(SCHEDULES, lambda case: "quirk" not in case and "error" in case))
def test_recorded_refusals(case):
    with pytest.raises((ValueError, TypeError), match=rf"^({'|'.join(case['params'])})\S* must"):
        schedule_of(case)


@parametrize(with_quirk(SCHEDULES, "base_lr_override"))
def test_no_rate_silently_overrides_another(case):
    name, options = case["optimizer"]["name"], case["optimizer"]["params"]
    schedule = schedule_of(case)
    if "learning_rate" in options:
        with pytest.raises(ValueError, match=r"learning_rate is 0.1.*base_lr is 0.5"):
            create_optimizer(name, lr_scheduler=schedule, **options)
    else:
        # Under a steady gradient, Adam steps by its rate, to within its bias correction's rounding.
        used = rates_used(name, 5, lr_scheduler=schedule, **options)
        np.testing.assert_allclose(used, schedule(UPDATES)[1:6], rtol=1e-4)


def test_a_rate_beside_a_plain_function_is_refused():
    with pytest.raises(ValueError, match="leave learning_rate out"):
        create_optimizer("sgd", learning_rate=0.1, lr_scheduler=lambda num_update: 0.5)


@parametrize(with_quirk(SCHEDULES, "lbsgd_count"))
def test_lbsgd_reads_the_schedule_in_step_with_the_others(case):
    used = rates_used("lbsgd", 5, lr_scheduler=schedule_of(case))
    np.testing.assert_allclose(used, case["lr"][1:6], rtol=1e-6)


@parametrize(with_quirk(SCHEDULES, "warmup_too_long"))
def test_a_warmup_that_leaves_no_time_to_decay_is_refused(case):
    with pytest.raises(ValueError, match="warmup_steps must be below max_update"):
        schedule_of(case)


@pytest.mark.parametrize(
    "case_id",
    ["FactorScheduler/7", "MultiFactorScheduler/15", "PolyScheduler/27", "CosineScheduler/39"],
)
def test_numbers_may_be_traced_and_updates_come_in_any_order(case_id):
    case = find(SCHEDULES, case_id)
    numbers = {name: value for name, value in case["params"].items() if isinstance(value, float)}

    @jax.jit
    def rate(numbers, num_update):
        return create_schedule(case["name"].upper(), **case["params"] | numbers)(num_update)

    backwards = [rate(numbers, n) for n in range(24, -1, -1)]
    np.testing.assert_allclose(backwards[::-1], case["lr"], rtol=1e-6, atol=1e-9)


def test_equal_calls_give_equal_schedules():
    first, second = (create_schedule("MultiFactorScheduler", step=[2, 4]) for _ in range(2))
    assert first == second == pickle.loads(pickle.dumps(first))
    assert hash(first) == hash(second)
    assert first != create_schedule("MultiFactorScheduler", step=np.array([2, 5]))


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("Cosine", {}, ValueError, "Choose from: FactorScheduler, .*CosineScheduler"),
        ("PolyScheduler", {"max_updates": 3}, TypeError, "Did you mean 'max_update'"),
        ("CosineScheduler", {"max_update": 3, "pwr": 2}, TypeError, "no option 'pwr'"),
        ("FactorScheduler", {}, TypeError, "required.*'step'"),
        ("FactorScheduler", {"step": 1, "base_lr": -1}, ValueError, "base_lr must be"),
    ],
)
def test_bad_calls_are_refused(name, options, error, message):
    with pytest.raises(error, match=message):
        create_schedule(name, **options)
