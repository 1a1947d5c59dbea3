"""Catching up gives what stock optax gives on dense gradients, over long runs of real training."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv.optim.catch_up._history import LONGEST_LAG
from tests.optim.catch_up import runs

STEPS = 2100
BATCHES = runs.draw_batches(STEPS)
RATE, SGD_RATE = runs.warm_cosine(0.01, STEPS), runs.warm_cosine(0.1, STEPS)


def namesakes(name, *args, **options):
    ours = getattr(jaxkv, name)(*args, **options, sparse_mode="catch_up")
    return ours, getattr(optax, name)(*args, **options)


def decayed_sgd(**options):
    ours = jaxkv.sgd(SGD_RATE, weight_decay=0.01, sparse_mode="catch_up", **options)
    return ours, optax.chain(optax.add_decayed_weights(0.01), optax.sgd(SGD_RATE, **options))


PAIRS = {
    "sgd, decay": decayed_sgd(),
    "sgd, nesterov and decay": decayed_sgd(momentum=0.95, nesterov=True),
    "adagrad": namesakes("adagrad", SGD_RATE),
    "rmsprop, centered": namesakes("rmsprop", RATE, 0.99, 1e-4, centered=True, momentum=0.5),
}


def test_the_batches_have_gaps_from_one_step_to_the_whole_run():
    steps_of = [np.flatnonzero((BATCHES["ids"] == row).any(axis=1)) for row in range(runs.ROWS)]
    gaps = np.concatenate([np.diff(steps) for steps in steps_of])

    assert set(range(1, 50)) <= set(gaps)
    assert gaps.max() > STEPS * 2 // 3
    assert not len(steps_of[runs.UNTOUCHED])


@pytest.mark.parametrize("name", PAIRS)
def test_rules_equal_optax(name):
    ours, stock = PAIRS[name]

    runs.assert_close(runs.train_ours(ours, BATCHES), runs.train_stock(stock, BATCHES))


def adamw(library, **options):
    """With its settings in the state, so that one compiled run serves many tests."""
    return optax.inject_hyperparams(library.adamw, static_args=("eps_root",))(
        learning_rate=0.01, weight_decay=0.1, **options
    )


def scheduled(step):
    """Sets the rate by hand, from the batch."""

    def with_rate(carry, batch):
        return step(with_settings(carry, learning_rate=batch["rate"]), batch)

    return runs.runner(with_rate)


def with_settings(carry, **settings):
    params, state = carry
    new = {name: jnp.asarray(value, jnp.float32) for name, value in settings.items()}
    return params, state._replace(hyperparams=state.hyperparams | new)


OURS, STOCK = adamw(jaxkv, sparse_mode="catch_up"), adamw(optax)
RUN_OURS, RUN_STOCK = scheduled(runs.our_step(OURS)), scheduled(runs.stock_step(STOCK))
THIRDS = [
    runs.part(BATCHES | {"rate": np.asarray(RATE(np.arange(STEPS)))}, slice(i, i + STEPS // 3))
    for i in range(0, STEPS, STEPS // 3)
]


def compare(parts=THIRDS, first=lambda carry: carry, between=lambda carry: carry):
    """Trains both, compares them after each part, and returns the weights."""
    ours, stock = first(runs.start(OURS)), first(runs.start(STOCK))
    for batches in parts:
        ours, stock = RUN_OURS(ours, batches), RUN_STOCK(stock, batches)
        runs.assert_close(runs.settled(ours), stock[0])
        ours, stock = between(ours), between(stock)
    return runs.settled(ours)


@pytest.mark.parametrize(
    "settings",
    [
        {"weight_decay": 0},
        {"b1": 0.99},
        {"b1": 0.95, "b2": 0.95, "eps": 1e-3},
        {"b1": 0, "eps": 1e-15},
    ],
    ids=str,
)
def test_adamw_equals_optax(settings):
    compare(first=lambda carry: with_settings(carry, **settings))


@pytest.fixture(scope="module")
def trained():
    return compare()


def test_lazy_rows_would_not_pass(trained):
    lazy = runs.train_ours(jaxkv.adamw(RATE, weight_decay=0.1), BATCHES)

    assert np.abs(lazy["table"] - trained["table"]).max() > 0.1


def test_a_row_that_is_never_touched_only_decays(trained):
    kept = np.prod([1 - 0.1 * part["rate"].astype(np.float64) for part in THIRDS])
    first = runs.initial_params()["table"][runs.UNTOUCHED :]

    np.testing.assert_allclose(trained["table"][runs.UNTOUCHED :], kept * first, rtol=1e-5)


def test_a_rate_changed_by_hand():
    rates = [np.full(STEPS // 3, rate, np.float32) for rate in (0.01, 0.0, 0.001)]

    compare([part | {"rate": rate} for part, rate in zip(THIRDS, rates, strict=True)])


def test_betas_and_decay_changed_by_hand():
    compare(between=lambda carry: with_settings(carry, b1=0.98, b2=0.99, weight_decay=0.01))


def at_step(carry, count):
    """The state of a long run in which all gradients were zero, without its decay."""

    def moved(path, leaf):
        name = getattr(path[-1], "name", None)
        is_clock = name in ("count", "now", "last_step")
        return (
            leaf + np.asarray(min(count, np.iinfo(leaf.dtype).max), leaf.dtype)
            if is_clock
            else leaf
        )

    return carry[0], jax.tree.map_with_path(moved, carry[1])


@pytest.mark.parametrize("count", [2**24 - 256, 2**32 - 512])
def test_large_step_counts(count):
    compare(THIRDS[:2], first=lambda carry: at_step(carry, count))


def test_settling_in_mid_run_changes_nothing():
    compare(THIRDS[:2], between=lambda carry: runs.settle(*carry))


def test_saving_and_restoring_in_mid_run_changes_no_bit(tmp_path, trained):
    jaxkv.save(tmp_path / "run", RUN_OURS(runs.start(OURS), THIRDS[0]))
    resumed = jaxkv.restore(tmp_path / "run", like=runs.start(OURS))
    for batches in THIRDS[1:]:
        resumed = RUN_OURS(resumed, batches)

    runs.assert_close(runs.settled(resumed), trained, atol=0)


def test_gaps_longer_than_the_history():
    batches = runs.draw_batches(LONGEST_LAG + 3000)
    batches["ids"][500:-500] %= 3
    rate = runs.warm_cosine(0.02, len(batches["ids"]))
    ours = jaxkv.sgd(rate, 0.9, weight_decay=2e-4, sparse_mode="catch_up")
    stock = optax.chain(optax.add_decayed_weights(2e-4), optax.sgd(rate, 0.9))

    runs.assert_close(runs.train_ours(ours, batches), runs.train_stock(stock, batches))
