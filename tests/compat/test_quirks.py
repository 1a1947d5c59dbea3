"""The originals' optimizer defects, each shown to be absent. Schedules' are in test_schedules."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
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
    train,
    with_quirk,
)


def each_case(recording, quirk):
    cases = with_quirk(recording, quirk)
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def sound_twin(recording, case, *, differing):
    """A case with the same options and no quirk, whose setup differs as given."""

    def setup(case):
        params = {k: v for k, v in case["params"].items() if k != "multi_precision"}
        keys = ("optimizer", "input", "dtype", "grad", "lr_scheduler", "lr_mult", "weight_stype")
        return {key: case.get(key) for key in keys} | {"params": params}

    wanted = setup(case) | differing
    twins = select(recording, lambda other: "quirk" not in other and setup(other) == wanted)
    return next(iter(twins.values()))


def assert_follows(history, twin, case):
    """At the tolerance of `case`, whose type may be narrower than the twin's."""
    kept = {key: twin[key] for key in ("steps", "weights") if key in twin}
    assert_matches(history, case | kept)


def equations(case, rule):
    """The weights of `rule(w, clipped gradient, rate, wd, memory)`, in NumPy and float64."""
    options = case["params"]
    weight, grads = inputs(MXNET, case)
    weight, memory, history = np.asarray(weight, np.float64), {}, []
    bound, decay = options.get("clip_gradient", np.inf), options["wd"] * case.get("wd_mult", 1)
    for steps_taken, grad in enumerate(grads):
        grad = np.asarray(grad.todense() if case["grad"] == "row_sparse" else grad, np.float64)
        rate = options["learning_rate"] * case.get("lr_mult", 1)
        if "lr_scheduler" in case:  # These cases drop the rate after every step.
            rate *= case["lr_scheduler"]["params"]["factor"] ** steps_taken
        clipped = np.clip(options["rescale_grad"] * grad, -bound, bound)
        weight = rule(weight, clipped, rate, decay, memory)
        history.append(weight)
    return history


@each_case(MXNET, "nag_decay")
def test_nag_decays_the_old_weight(case):
    def nag(w, g, rate, wd, memory):
        momentum, change = case["params"]["momentum"], -rate * (g + wd * w)
        memory["m"] = momentum * memory.get("m", 0) + change
        return w + momentum * memory["m"] + change

    assert_close(replay(MXNET, case), equations(case, nag), case)


@each_case(MXNET, "dcasgd_momentum")
def test_dcasgd_has_momentum(case):
    def dcasgd(w, g, rate, wd, memory):
        direction = g + wd * w + 0.04 * g**2 * (w - memory.get("previous", w))
        memory.update(m=case["params"]["momentum"] * memory.get("m", 0) - rate * direction)
        memory.update(previous=w)
        return w + memory["m"]

    assert_close(replay(MXNET, case), equations(case, dcasgd), case)


@each_case(MXNET, "signum_wd_lh")
def test_signum_without_momentum_applies_both_decays(case):
    def signum(w, g, rate, wd, memory):
        return (1 - rate * (wd + case["params"]["wd_lh"])) * w - rate * np.sign(g)

    assert_close(replay(MXNET, case), equations(case, signum), case)


@each_case(MXNET, "ftrl_not_lazy")
def test_ftrl_keeps_the_rows_it_has_not_seen(case):
    history = replay(MXNET, case)
    assert_absent_rows_are_untouched(MXNET, case, history)
    assert_differs(history, case)


@each_case(MXNET, "mixed_not_lazy")
def test_mixed_precision_is_lazy(case):
    history = replay(MXNET, case)
    assert_absent_rows_are_untouched(MXNET, case, history)
    assert_follows(history, sound_twin(MXNET, case, differing={"dtype": "float32"}), case)


@each_case(MXNET, "float16_state")
def test_float16_needs_no_master(case):
    setup = {"dtype": "float32"}
    if case["optimizer"] == "ftrl" and case["grad"] == "row_sparse":
        setup["weight_stype"] = "row_sparse"
    assert_follows(replay(MXNET, case), sound_twin(MXNET, case, differing=setup), case)


@each_case(MXNET, "adamax_nan")
def test_adamax_stays_put_until_there_is_a_gradient(case):
    history, (weight, _) = replay(MXNET, case), inputs(MXNET, case)
    theirs = np.array(case["weights"], np.float32).reshape(-1, *weight.shape)
    ours, is_nan = history[np.array(case["steps"]) - 1], np.isnan(theirs)
    assert np.isfinite(history).all()
    assert is_nan[0].any()
    np.testing.assert_array_equal(ours[0][is_nan[0]], np.asarray(weight)[is_nan[0]])
    assert_close(ours[~is_nan], theirs[~is_nan], case)


@each_case(MXNET, "clip_zero")
def test_a_clip_of_zero_is_refused(case):
    with pytest.raises(ValueError, match="clip_gradient must be a number above 0, or None"):
        mxnet_optimizer(case)


@pytest.mark.parametrize("case_id", ["nadam/7", "lars/11"])
def test_scalar_state_does_not_depend_on_the_number_of_parameters(case_id):
    case = find(MXNET, case_id)
    weight, grads = inputs(MXNET, case)
    history = train(mxnet_optimizer(case), [weight] * 3, [[grad] * 3 for grad in grads])
    for one_parameter in zip(*history, strict=True):
        assert_matches(np.stack(one_parameter), case)


@each_case(MINDSPORE, "dense_ftrl_l1_sign")
def test_dense_ftrl_shrinks_weights_of_either_sign(case):
    weight, grads = inputs(MINDSPORE, case)
    history = replay(MINDSPORE, case)
    mirrored = train(mindspore_optimizer(case), -weight, [-grad for grad in grads])
    assert_close(-np.stack(mirrored), history, case)
    assert_close(history, replay(MINDSPORE, case | {"grad": "all_rows"}), case)
    assert_differs(history, case)


@each_case(MINDSPORE, "duplicates_not_summed")
def test_repeats_are_summed(case):
    history = replay(MINDSPORE, case)
    assert_follows(history, sound_twin(MINDSPORE, case, differing={}), case)
    assert_differs(history, case)


@each_case(MINDSPORE, "empty_gradient")
def test_an_empty_gradient_changes_nothing(case):
    weight, grads = inputs(MINDSPORE, case)
    failing = case["error"]["step"] - 1
    grads[failing] = jaxkv.RowSparse(np.int32([]), jnp.zeros((0, 3)), weight.shape)
    history = np.stack(train(mindspore_optimizer(case), weight, grads))
    assert_matches(history, case)
    assert_absent_rows_are_untouched(MINDSPORE, case, history)
