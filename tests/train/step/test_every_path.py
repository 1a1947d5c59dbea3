"""Every path through a step checks, compresses and reports alike."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from tests.train.plain_loop import make_batches, make_params, make_trainer, mean_loss
from tests.train.test_stores import Summing, Wrapping, compressing, linear_loss, quantize

GRADIENTS = np.random.default_rng(0).normal(size=(5, 7)).astype(np.float32)


@pytest.mark.parametrize("kind", ["2bit", "1bit"])
@pytest.mark.parametrize("num_devices", [1, 3])
def test_one_summed_tree_is_compressed_once_and_then_divided(kind, num_devices):
    trainer = make_trainer(None, jaxkv.sgd(1.0), num_devices, kvstore=compressing(kind))
    state, weight, residual = trainer.init(np.zeros(7, np.float32)), 0, 0
    for grad in GRADIENTS:
        state = trainer.apply_gradients(state, grad, batch_size=4)
        sent = quantize(kind, residual + grad)
        weight, residual = weight - sent / 4, residual + grad - sent
        np.testing.assert_array_equal(trainer.params(state), weight)


def test_weights_from_a_custom_store_that_are_not_finite_skip_the_step():
    trainer = make_trainer(linear_loss, jaxkv.sgd(1e30), kvstore=Wrapping(), update_on_kvstore=True)
    state, metrics = trainer.step(trainer.init(np.ones(1, np.float32)), np.float32([[1e30]]))
    assert (metrics["skipped"], state.step, trainer.params(state).tolist()) == (True, 0, [1])

    state, metrics = trainer.step(state, np.float32([[1e-30]]))
    assert (metrics["skipped"], state.step) == (False, 1)
    np.testing.assert_allclose(trainer.params(state), [0], atol=1e-6)


@pytest.mark.parametrize("on_store", [True, False])
def test_a_gradient_that_does_not_fit_never_reaches_a_custom_store(on_store):
    class Updating(Summing):
        supports_optimizer = True

        def set_optimizer(self, optimizer):
            return self

    trainer = make_trainer(None, jaxkv.sgd(1.0), kvstore=Updating(), update_on_kvstore=on_store)
    state = trainer.init({"w": np.ones(3, np.float32), "ids": np.arange(3)})
    with pytest.raises(ValueError, match=r"gradient of params\['w'\] has shape \(1,\)"):
        trainer.apply_gradients(state, {"w": np.ones(1, np.float32), "ids": None})
    with pytest.raises(TypeError, match="not a float array"):
        trainer.apply_gradients(state, {"w": None, "ids": np.ones(3, np.float32)})
    assert [call for call, *_ in trainer.kvstore.calls] == ["broadcast"] * 2


def through_a_trainer(**options):
    trainer = make_trainer(None, optax.adam(0.1), **options)
    return lambda rows: trainer.apply_gradients(trainer.init(np.ones(3, np.float32)), rows)


def through_a_store(rows):
    return jaxkv.create(optimizer=optax.adam(0.1)).init(0, np.ones(3, np.float32)).push(0, rows)


@pytest.mark.parametrize(
    "push",
    [
        through_a_trainer(),
        through_a_trainer(kvstore=Wrapping(), update_on_kvstore=True),
        through_a_store,
        jax.jit(through_a_store),
    ],
)
def test_stock_optax_on_rows_names_the_remedy(push):
    with pytest.raises((TypeError, ValueError), match="stock optax optimizers cannot take"):
        push(jaxkv.RowSparse([1], np.ones(1, np.float32), (3,)))


@pytest.mark.parametrize("shard", [False, True])
def test_init_gives_one_structure_whatever_the_trainer_has_done(shard):
    trainer = make_trainer(mean_loss, jaxkv.adam(0.1), 2, shard=shard)
    first = trainer.init(make_params())
    structure = jax.tree.structure(first)
    assert (first.kvstore.type, trainer.update_on_kvstore) == ("device", True)

    stepped, _ = trainer.step(first, make_batches()[0])
    assert (stepped.kvstore, trainer.update_on_kvstore) == (None, False)
    assert jax.tree.structure(trainer.init(make_params())) == structure


def test_a_compressing_trainer_compiles_its_step_once(caplog):
    trainer = make_trainer(linear_loss, jaxkv.sgd(0.1), 2, kvstore=compressing())
    state = trainer.init(np.zeros(7, np.float32))
    with jax.log_compiles():
        for _ in range(3):
            state, _ = trainer.step(state, GRADIENTS[:4])
    assert sum(line.startswith("Compiling jit(_step)") for line in caplog.messages) == 1


@pytest.mark.parametrize(("store", "waits"), [(None, False), (Summing(), True)])
def test_a_step_waits_only_for_what_must_pass_through_the_host(store, waits, monkeypatch):
    trainer = make_trainer(linear_loss, jaxkv.sgd(0.1), kvstore=store)
    state, _ = trainer.step(trainer.init(np.zeros(7, np.float32)), GRADIENTS)
    waited, array = [], type(jnp.zeros(()))
    for name in "block_until_ready", "__bool__", "__int__", "__float__", "__array__":
        call = getattr(array, name)
        monkeypatch.setattr(array, name, lambda *a, f=call, **k: waited.append(f) or f(*a, **k))
    trainer.step(state, GRADIENTS)
    assert bool(waited) == waits


def test_planning_shows_the_loss_only_one_devices_part():
    def loss(weight, batch):
        return (batch.reshape(2, 7) @ weight).sum()

    trainer = make_trainer(loss, jaxkv.sgd(1.0), 2, kvstore=compressing("2bit"))
    state, _ = trainer.step(trainer.init(np.zeros(7, np.float32)), GRADIENTS[:4])
    sent = quantize("2bit", GRADIENTS[:4].reshape(2, 2, 7).sum(1))
    np.testing.assert_array_equal(trainer.params(state), -sent.mean(0))


@pytest.mark.parametrize("sparse", ["auto", False])
def test_the_store_follows_the_gradients_wherever_the_state_came_from(sparse):
    state = make_trainer(mean_loss, jaxkv.sgd(0.1), 2, kvstore=None).init(make_params())
    trainer = make_trainer(mean_loss, jaxkv.sgd(0.1), 2, sparse=sparse)
    state, _ = trainer.step(state, make_batches()[0])
    assert trainer.update_on_kvstore == (state.kvstore is not None) == (not sparse)


@pytest.mark.parametrize("shard", [False, True])
def test_parameters_whose_keys_print_alike_get_their_own_gradients(shard):
    class Key(int):
        def __repr__(self):
            return "Key"

    def loss(params, ids):
        return params[Key(1)][ids].sum() + 5 * params[Key(2)][ids].sum()

    trainer = make_trainer(loss, jaxkv.sgd(1.0), 2, shard=shard)
    params = {Key(0): np.arange(3), Key(1): np.zeros(3, "f"), Key(2): np.zeros(3, "f")}
    state, _ = trainer.step(trainer.init(params), np.array([0, 2]))
    state = trainer.apply_gradients(state, {Key(0): None, Key(1): None, Key(2): np.ones(3, "f")})
    found = [leaf.tolist() for leaf in trainer.params(state).values()]
    assert found == [[0, 1, 2], [-1, 0, -1], [-6, -1, -6]]


def test_a_donated_store_takes_no_learning_rate():
    optimizer = optax.inject_hyperparams(jaxkv.sgd)(1.0)
    old = jaxkv.create(optimizer=optimizer, donate=True).init(0, np.ones(3, np.float32))
    old.push(0, np.ones(3, np.float32))
    with pytest.raises(jaxkv.KVStoreError, match="donated to a later store"):
        old.set_learning_rate(0.5)


@pytest.mark.parametrize("num_devices", [1, 2])
def test_compression_starts_on_a_state_that_was_made_without_it(num_devices):
    state = make_trainer(None, jaxkv.sgd(1.0), num_devices).init(np.zeros(7, np.float32))
    trainer = make_trainer(None, jaxkv.sgd(1.0), num_devices, kvstore=compressing("2bit"))
    state = trainer.apply_gradients(state, GRADIENTS[0])
    np.testing.assert_array_equal(trainer.params(state), -quantize("2bit", GRADIENTS[0]))
