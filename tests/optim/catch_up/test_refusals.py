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
RUN_TIME_ERRORS = ValueError, jax.errors.JaxRuntimeError  # By how JAX dispatched the call.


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


def test_a_traced_inexact_setting_fails_the_step():
    @jax.jit
    def update(decay):
        optimizer = jaxkv.adagrad(0.1, weight_decay=decay, sparse_mode="catch_up")
        return optimizer.update(GRAD, optimizer.init(TABLE), TABLE)[0].todense()[0]

    assert update(0.0) < 0
    with pytest.raises(RUN_TIME_ERRORS, match=r"no exact form.*Use adamw"):
        update(0.1).block_until_ready()


@pytest.mark.parametrize(
    "placement",
    [{}, *(pytest.param({name: True}, marks=pytest.mark.slow) for name in ("shard", "offload"))],
)
def test_a_schedule_that_turns_inexact_spoils_no_checkpoint(placement, tmp_path):
    b1 = lambda count: jnp.where(count < 2, 0.9, 0.9999)  # noqa: E731
    optimizer = optax.inject_hyperparams(jaxkv.adam)(0.1, b1=b1, sparse_mode="catch_up")
    trainer, reader = (jaxkv.Trainer(lambda t, i: t[i].sum(), optimizer, **placement) for _ in "ab")
    table, batches = np.ones((8, 1), np.float32), [np.arange(4)] * 2
    state, _ = trainer.fit(trainer.init(table), batches, checkpoint=tmp_path, progress=False)

    with pytest.raises(RUN_TIME_ERRORS, match="b1 above b2"):
        trainer.fit(state, batches, checkpoint=tmp_path, progress=False)

    saved = reader.params(jaxkv.restore(tmp_path, like=reader.init(table)))
    np.testing.assert_allclose(saved[:, 0], [0.8] * 4 + [1] * 4, atol=1e-5)


def test_decay_that_goes_through_momentum_cannot_start_in_mid_run():
    plain, decayed = (jaxkv.sgd(0.1, 0.9, weight_decay=x, sparse_mode="catch_up") for x in (0, 0.1))

    with pytest.raises(ValueError, match="as a schedule from the start"):
        jax.eval_shape(decayed.update, GRAD, plain.init(TABLE), TABLE)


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
