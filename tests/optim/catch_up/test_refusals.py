"""What has no exact form is refused with a remedy, and misuse of the views is caught."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv

TABLE = jnp.ones(4)
GRAD = jaxkv.RowSparse([0], [1.0], TABLE.shape)
SGD = jaxkv.sgd(0.1, weight_decay=0.1, sparse_mode="catch_up")


@pytest.mark.parametrize(
    ("name", "options", "remedy"),
    [
        *[(name, {"weight_decay": 0.1}, "Use adamw") for name in ("adam", "adagrad", "rmsprop")],
        ("adam", {"weight_decay": optax.constant_schedule(0.1)}, "Use adamw"),
        ("adamw", {"eps_root": 1e-8}, "use eps"),
        ("adamw", {"eps": 0.0}, "1e-15 or more"),
        ("adamw", {"b1": 0.99, "b2": 0.9}, "b2 >= b1"),
        ("adamw", {"mu_dtype": jnp.bfloat16}, "Leave mu_dtype"),
        ("sgd", {"momentum": 0.9, "accumulator_dtype": jnp.float16}, "accumulator_dtype out"),
        ("sgd", {"clip_weights": 1.0}, "Leave it out"),
        ("sgd", {"multi_precision": "stochastic"}, "multi_precision=True"),
        *[
            (name, {}, "Use sgd, adam")
            for name in "adamax adabelief lamb lars lion ftrl ftml signum dcasgd sgld".split()  # noqa: SIM905
        ],
    ],
)
def test_inexact_settings_are_refused_at_construction(name, options, remedy):
    with pytest.raises(ValueError, match=f'no exact form.*{remedy}.*sparse_mode="dense"'):
        getattr(jaxkv, name)(0.1, **options, sparse_mode="catch_up")


def test_a_traced_inexact_setting_gives_nan():
    @jax.jit
    def update(decay):
        optimizer = jaxkv.adagrad(0.1, weight_decay=decay, sparse_mode="catch_up")
        return optimizer.update(GRAD, optimizer.init(TABLE), TABLE)[0].todense()[0]

    assert update(0.0) < 0
    assert np.isnan(update(0.1))


def test_eps_may_change_only_while_no_row_lags():
    @jax.jit
    def step(eps, table, state):
        optimizer = jaxkv.adam(0.1, eps=eps, sparse_mode="catch_up")
        updates, state = optimizer.update(GRAD, state, table)
        return optax.apply_updates(table, updates), state

    carry = step(1e-3, TABLE, jaxkv.adam(0.1, sparse_mode="catch_up").init(TABLE))
    settle = jax.jit(jaxkv.settle)

    assert np.isnan(settle(*step(1e-8, *carry))[0][1:]).all()
    assert np.isfinite(settle(*step(1e-3, *carry))[0]).all()
    assert np.isfinite(settle(*step(1e-8, *settle(*carry)))[0]).all()


def test_nnx_optimizer_is_refused_once_it_has_stored_a_step():
    nnx = pytest.importorskip("flax.nnx", exc_type=ModuleNotFoundError)
    model = nnx.Embed(4, 1, embedding_init=jax.nn.initializers.ones, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, SGD, wrt=nnx.Param)

    def two_steps(model, optimizer):
        for _ in range(2):
            optimizer.update(model, jaxkv.nnx.grad(lambda m: m(jnp.array([1])).sum())(model))

    with pytest.raises(TypeError, match=r"nnx\.Optimizer.*Use jaxkv\.Trainer"):
        nnx.jit(two_steps)(model, optimizer)


def test_narrow_weights_need_a_master():
    optimizer = jaxkv.adam(0.1, multi_precision=False, sparse_mode="catch_up")

    with pytest.raises(ValueError, match="multi_precision=True"):
        optimizer.init(TABLE.astype(jnp.float16))


@pytest.mark.parametrize("read", [jaxkv.current, jaxkv.settle])
def test_reads_refuse_a_later_link_and_other_parameters(read):
    with pytest.raises(ValueError, match="must come last"):
        read(TABLE, optax.chain(SGD, jaxkv.clip_by_global_norm(1.0)).init(TABLE))
    named = optax.named_chain(("sgd", SGD), ("clip", jaxkv.clip_by_global_norm(1.0)))
    with pytest.raises(ValueError, match="must come last"):
        read(TABLE, named.init(TABLE))
    with pytest.raises(ValueError, match="is for 4 rows"):
        read(jnp.ones(5), SGD.init(TABLE))
    with pytest.raises(TypeError, match="Swap them"):
        read(SGD.init(TABLE), TABLE)


def test_views_are_refused_in_place_of_the_stored_parameters():
    state = SGD.init(TABLE)
    view = jaxkv.current(TABLE, state)

    for misuse in (
        lambda: SGD.update(GRAD, state, view),
        lambda: jaxkv.apply_updates(view, GRAD),
        lambda: jaxkv.settle(view, state),
    ):
        with pytest.raises(TypeError, match="Pass the stored parameters"):
            misuse()


def test_an_update_needs_the_weights_and_a_state_of_its_own_mode():
    optimizer = jaxkv.adam(0.1, sparse_mode="catch_up")

    with pytest.raises(ValueError, match="reads the weights"):
        optimizer.update(GRAD, optimizer.init(TABLE))
    with pytest.raises(TypeError, match="Expected a CatchUpState"):
        optimizer.update(GRAD, jaxkv.adam(0.1).init(TABLE), TABLE)


@pytest.mark.parametrize("optimizer", [jaxkv.adam(0.1), jaxkv.sgd(0.1, sparse_mode="catch_up")])
def test_without_lagging_rows_reads_return_their_arguments(optimizer):
    state = optimizer.init(TABLE)

    assert jaxkv.current(TABLE, state) is TABLE
    assert jaxkv.settle(TABLE, state)[0] is TABLE
