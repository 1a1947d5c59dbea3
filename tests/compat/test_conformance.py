"""Every recorded optimizer case without a quirk, except where jaxkv differs on purpose."""

import collections
import functools

import jax
import numpy as np
import pytest

from jaxkv.compat import mxnet
from tests.compat.replay import (
    MINDSPORE,
    MXNET,
    assert_absent_rows_are_untouched,
    assert_close,
    assert_differs,
    assert_matches,
    find,
    inputs,
    mindspore_optimizer,
    mxnet_optimizer,
    replay,
    select,
    train_in_scan,
)


def spared_by_name(recording, case):
    """We decay it, and give the recorded weights once the decay is turned off."""
    if recording is MXNET:
        spared = mxnet_optimizer(case, wd_mult=0)
    else:
        spared = mindspore_optimizer(case, weight_decay=0)
    assert_differs(replay(recording, case), case)
    assert_matches(replay(recording, case, spared), case)


def plain_sgd_by_name(recording, case):
    options = {k: v for k, v in case["params"].items() if k not in ("eta", "eps", "wd")}
    assert_differs(replay(recording, case), case)
    assert_matches(replay(recording, case, mxnet.create_optimizer("sgd", **options)), case)


def decays_the_listed_rows(recording, case):
    history = replay(recording, case)
    weight, grads = inputs(recording, case)
    listed = recording["inputs"][case["input"]]["row_sparse"][0]["indices"]
    optimizer = mxnet_optimizer(case)
    update, _ = optimizer.update(grads[0].todense(), optimizer.init(weight), weight)
    assert_close(history[0][listed], np.asarray(weight + update)[listed], case)
    assert_absent_rows_are_untouched(recording, case, history)


def is_unknown(recording, case):
    with pytest.raises(ValueError, match="no MXNet optimizer named 'adamw_update'"):
        mxnet_optimizer(case)


Difference = collections.namedtuple("Difference", "recording ids reason check")

DIFFERENCES = [
    Difference(
        MXNET,
        ["sgd/21", "adam/17"],
        "MXNet decays only names that end in _weight or _gamma. No rule of ours goes by a name.",
        spared_by_name,
    ),
    Difference(
        MXNET,
        ["lars/19", "lars/20"],
        "MXNet's lars gives names that end in bias or gamma neither decay nor a trust ratio.",
        plain_sgd_by_name,
    ),
    Difference(
        MINDSPORE,
        ["LazyAdam/17", "ProximalAdagrad/14"],
        "MindSpore does not decay names that contain beta or gamma.",
        spared_by_name,
    ),
    Difference(
        MXNET,
        ["adagrad/3"],
        "MXNet refuses wd with a sparse gradient. We lift the refusal.",
        decays_the_listed_rows,
    ),
    Difference(
        MXNET,
        ["adamw_update/0", "adamw_update/1", "adamw_update/2", "adamw_update/3"],
        "It is a bare operator, which MXNet's own create() does not know either.",
        is_unknown,
    ),
]
DIFFERENT = {case_id: row for row in DIFFERENCES for case_id in row.ids}


def conforms(case):
    return "quirk" not in case and case["id"] not in DIFFERENT


def is_grid(case):
    return case["id"].startswith("grid/")


MXNET_CASES = select(MXNET, lambda case: conforms(case) and not is_grid(case))
MINDSPORE_CASES = select(MINDSPORE, conforms)


@pytest.mark.parametrize("case_id", DIFFERENT)
def test_deliberate_difference(case_id):
    row = DIFFERENT[case_id]
    row.check(row.recording, find(row.recording, case_id))


@pytest.mark.parametrize("case", MXNET_CASES.values(), ids=MXNET_CASES)
def test_mxnet(case):
    if "error" in case:
        with pytest.raises(ValueError, match="wd"):
            mxnet_optimizer(case)
        return
    history = replay(MXNET, case)
    assert_matches(history, case)
    if case.get("sparse") in ("lazy", "either"):
        assert_absent_rows_are_untouched(MXNET, case, history)


@pytest.mark.parametrize("case", MINDSPORE_CASES.values(), ids=MINDSPORE_CASES)
def test_mindspore(case):
    if "error" in case:
        (option,) = case["params"]
        with pytest.raises((ValueError, TypeError), match=f"^{option} must be"):
            mindspore_optimizer(case)
        return
    history = replay(MINDSPORE, case)
    assert_matches(history, case)
    if case["grad"] != "dense":
        assert_absent_rows_are_untouched(MINDSPORE, case, history)


# A traced option cannot be left out, so one that a case omits gets the value that does nothing.
NEUTRAL = {"clip_gradient": np.inf, "clip_weights": np.inf, "rescale_grad": 1.0, "wd": 0.0}


def grid_by_static_options():
    groups = collections.defaultdict(list)
    for case in select(MXNET, is_grid).values():
        flags = [f"{k}={v}" for k, v in sorted(case["params"].items()) if k not in NEUTRAL]
        groups["-".join([case["input"], case["dtype"], case["grad"], *flags])].append(case)
    return groups


GRID = grid_by_static_options()


@pytest.mark.parametrize("cases", GRID.values(), ids=GRID)
def test_mxnet_rmsprop_grid(cases):
    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, None, None))
    def histories(numbers, weight, grads):
        return train_in_scan(mxnet_optimizer(cases[0], **numbers), weight, grads)

    numbers = {
        name: np.float32([case["params"].get(name, neutral) for case in cases])
        for name, neutral in NEUTRAL.items()
    }
    results = np.asarray(histories(numbers, *inputs(MXNET, cases[0])))
    for history, case in zip(results, cases, strict=True):
        assert_matches(history, case)
