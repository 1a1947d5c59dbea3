"""Bad settings are refused at construction, and bad input while tracing."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv import RowSparse
from tests.optim.table import OPTIMIZERS

NOT_A_FRACTION = [1.0, -0.1, np.nan], ValueError, r"in \[0, 1\)"
NEGATIVE = [-0.1, np.inf, np.nan, np.float32(-1)], ValueError, "0 or more"
NOT_A_BOUND = [-1.0, 0.0, np.nan], ValueError, "above 0, or None"
NOT_A_FLAG = ["yes", 1, None], ValueError, r"\[True, False\]"
NOT_A_FLOAT_TYPE = [jnp.int8, "bf16", 16], TypeError, "float type"
BAD_VALUES = {
    **dict.fromkeys(["b1", "b2", "decay", "momentum", "rho"], NOT_A_FRACTION),
    **dict.fromkeys(["learning_rate", "weight_decay", "decoupled_weight_decay"], NEGATIVE),
    **dict.fromkeys(["eps", "eps_root", "initial_accumulator_value", "initial_scale"], NEGATIVE),
    **dict.fromkeys(["l1", "l2", "beta", "compensation", "trust_coefficient"], NEGATIVE),
    **dict.fromkeys(["clip_gradient", "clip_weights"], NOT_A_BOUND),
    "max_norm": ([-1.0, np.nan], ValueError, "0 or more"),
    **dict.fromkeys(["nesterov", "centered", "eps_in_sqrt", "bias_correction"], NOT_A_FLAG),
    **dict.fromkeys(["mu_dtype", "accumulator_dtype"], NOT_A_FLOAT_TYPE),
    "keep_warm_start": NOT_A_FLAG,
    "learning_rate_power": ([0.5], ValueError, "0 or less"),
    "loss_scale": ([0.0, -2.0, np.inf], ValueError, "above 0"),
    "update_scale": ([np.inf, np.nan], ValueError, "finite"),
    "rescale_grad": ([np.inf, np.nan], ValueError, "finite"),
    "decay_per": (["entries"], ValueError, "'row', 'entry'"),
    "multi_precision": (["float32", None], ValueError, "True, False, 'stochastic'"),
    "sparse_mode": (["eager", True], ValueError, "'lazy', 'dense'"),
    "seed": ([0.5, None, np.uint32([0, 1])], TypeError, "an integer"),
}
TABLE = np.ones((4, 2), np.float32)


def rows(shape=TABLE.shape):
    return RowSparse([1], np.ones((1, *shape[1:]), np.float32), shape)


def trace_update(optimizer, grads, params, initialised_with=None):
    state = jax.eval_shape(optimizer.init, params if initialised_with is None else initialised_with)
    return jax.eval_shape(optimizer.update, grads, state, params)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_setting_refuses_bad_values(name):
    for setting in inspect.signature(OPTIMIZERS[name]().factory).parameters:
        if setting.endswith("mask"):  # A mask means nothing until there are parameters.
            continue
        values, error, expected = BAD_VALUES[setting]
        for value in values:
            with pytest.raises(error, match=f"{setting} must be .*{expected}.*but got"):
                OPTIMIZERS[name](**{setting: value})


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_misspelt_option_gets_a_suggestion_and_the_choices(name):
    with pytest.raises(TypeError, match=r"'clip_grad'. Did you mean 'clip_gradient'.*sparse_mode"):
        OPTIMIZERS[name](clip_grad=1.0)


@pytest.mark.parametrize("rate", ["0.1", None, [0.1], np.ones(2), 1j])
def test_a_rate_must_be_a_real_scalar_or_a_schedule(rate):
    with pytest.raises(TypeError, match="learning_rate must be a finite number"):
        jaxkv.adam(rate)


def test_a_key_is_not_a_seed():
    with pytest.raises(TypeError, match="seed must be an integer, not a key"):
        jaxkv.sgld(0.1, jax.random.key(0))


def test_only_the_rate_and_the_decay_may_be_schedules():
    with pytest.raises(TypeError, match="b1 must be a number"):
        jaxkv.adam(0.1, b1=optax.constant_schedule(0.9))


def test_settings_that_were_cast_to_half_precision_are_refused():
    table = TABLE.astype(jnp.bfloat16)
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        trace_update(optax.inject_hyperparams(jaxkv.adam)(0.1), table, table)


@pytest.mark.parametrize("grad", [rows((5, 2)), rows((4, 1)), TABLE[:1], TABLE[0]], ids=repr)
@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_a_gradient_must_have_the_shape_of_its_weight(name, grad):
    with pytest.raises(ValueError, match=r"params\['w'\] has shape .* the weight has \(4, 2\)"):
        trace_update(OPTIMIZERS[name](), {"w": grad}, {"w": TABLE})


def test_gradients_must_have_the_structure_of_the_parameters():
    with pytest.raises(ValueError, match=r"structure .*'v'.* but the parameters have .*'w'"):
        trace_update(jaxkv.adam(0.1), {"v": rows()}, {"w": TABLE})


@pytest.mark.parametrize(
    "other", [TABLE[:3], TABLE[:, :1], TABLE.astype(np.float16)], ids=["rows", "width", "type"]
)
def test_the_state_must_be_for_these_weights(other):
    with pytest.raises(ValueError, match="Call `init` on weights of the same shapes and types"):
        trace_update(jaxkv.adam(0.1), rows(), TABLE, initialised_with=other)


@pytest.mark.parametrize("other", [optax.adam(0.1), jaxkv.adagrad(0.1)], ids=["optax", "adagrad"])
def test_the_state_must_be_this_optimizers(other):
    with pytest.raises(TypeError, match=r"slots \['mu', 'nu'\].*this optimizer's `init`"):
        jaxkv.adam(0.1).update(rows(), jax.eval_shape(other.init, TABLE), TABLE)


@pytest.mark.parametrize(
    "optimizer",
    [
        *(OPTIMIZERS[name]() for name in ["adamw", "dcasgd", "ftml", "ftrl", "lamb", "lars"]),
        jaxkv.proximal_adagrad(0.1),
        jaxkv.signum(0.1, decoupled_weight_decay=0.1),
        jaxkv.sgd(0.1, weight_decay=0.1),
        jaxkv.sgd(0.1, clip_weights=1.0),
        jaxkv.sgd(0.1, multi_precision="stochastic"),
    ],
    ids=repr,
)
def test_weights_must_be_passed_when_they_are_read(optimizer):
    with pytest.raises(ValueError, match=r"Pass them: `update\(grads, state, params\)`"):
        trace_update(optimizer, rows(), None, initialised_with=TABLE)


def test_an_integer_weight_cannot_have_a_gradient():
    with pytest.raises(TypeError, match="is int32 and not a float array"):
        trace_update(jaxkv.sgd(0.1), rows(), TABLE.astype(np.int32))


@pytest.mark.parametrize(
    ("weight", "message"), [(rows(), "todense"), (TABLE * 1j, "Complex")], ids=["sparse", "complex"]
)
def test_weights_must_be_real_and_dense(weight, message):
    with pytest.raises(TypeError, match=message):
        jaxkv.adam(0.1).init({"w": weight})


def test_a_mask_must_be_a_prefix_of_the_parameters():
    with pytest.raises(ValueError, match="not a prefix of the parameters"):
        trace_update(jaxkv.adamw(0.1, mask={"v": True}), {"w": rows()}, {"w": TABLE})


def test_a_mask_cannot_pick_rows():
    optimizer = jaxkv.adamw(0.1, mask={"w": np.array([[True], [False], [True], [True]])})
    with pytest.raises(ValueError, match=r"array of shape \(4, 1\).*each whole leaf"):
        trace_update(optimizer, {"w": RowSparse([1], TABLE[:1], (4, 2))}, {"w": TABLE})


def test_a_misspelt_argument_of_update_is_not_taken_for_the_weights():
    optimizer = jaxkv.adamw(0.1)
    with pytest.raises(ValueError, match="Pass them"):
        optimizer.update(rows(), optimizer.init(TABLE), parms=TABLE)


def test_a_mask_cannot_name_leaves():
    with pytest.raises(TypeError, match=r"string 'w'.*booleans"):
        trace_update(jaxkv.adamw(0.1, mask="w"), {"w": rows()}, {"w": TABLE})


@pytest.mark.parametrize("name", ["learning_rate", "weight_decay"])
def test_a_schedule_must_return_one_number(name):
    optimizer = jaxkv.sgd(**{"learning_rate": 0.1, name: lambda count: jnp.ones(2)})
    with pytest.raises(ValueError, match=rf"{name.replace('_', ' ')} returned .* shape \(2,\)"):
        trace_update(optimizer, {"w": rows()}, {"w": TABLE})


@pytest.mark.parametrize(
    "wrap",
    [
        jaxkv.lazy,
        lambda tx: jaxkv.accumulate(tx, 2),
        lambda tx: jaxkv.apply_if_finite(tx, 2),
        lambda tx: jaxkv.partition({"all": tx}, "all"),
    ],
)
def test_a_wrapper_refuses_an_optimizer_that_was_not_called(wrap):
    with pytest.raises(TypeError, match="must be an optax transformation"):
        wrap(optax.adam)


def test_lazy_says_that_our_optimizers_need_no_wrapping():
    with pytest.raises(ValueError, match="Wrap only the stock"):
        jaxkv.lazy(optax.chain(optax.clip(1.0), jaxkv.adam(0.1))).init(TABLE)
