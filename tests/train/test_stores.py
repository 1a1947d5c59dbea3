"""Which store a trainer uses, custom stores, and compression."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv import RowSparse
from tests.train.plain_loop import (
    assert_close,
    bits,
    make_batches,
    make_params,
    make_trainer,
    mean_loss,
    plain_loop,
    run,
)

NAMES = ["['table']", "['w']"]


class Summing(jaxkv.KVStoreBase):
    """Sums on the host, as if `workers` workers had pushed the same values."""

    def __init__(self, workers=1):
        self.workers, self.calls = workers, []

    def broadcast(self, key, value):
        self.calls.append(("broadcast", key))
        return self, value

    def pushpull(self, key, value):
        self.calls.append(("pushpull", key, len(value)))
        dense = [part.todense() if isinstance(part, RowSparse) else part for part in value]
        return self, self.workers * sum(map(np.asarray, dense))


class SummingRows(Summing):
    supports_sparse = True


class Wrapping(jaxkv.KVStoreBase):
    """Never changes in place, so only the store that each call returns is up to date."""

    supports_sparse = supports_optimizer = True

    def __init__(self, inner=None):
        self.inner = jaxkv.create() if inner is None else inner

    def broadcast(self, key, value):
        inner, value = self.inner.broadcast(key, value)
        return Wrapping(inner), value

    def pushpull(self, key, value):
        inner, value = self.inner.pushpull(key, value)
        return Wrapping(inner), value

    def set_optimizer(self, optimizer):
        return Wrapping(self.inner.set_optimizer(optimizer))


@functools.cache
def sgd_reference():
    return plain_loop(mean_loss, optax.sgd(0.1), make_params(), make_batches())


@functools.cache
def lazy_adam_reference():
    return plain_loop(
        mean_loss, jaxkv.adam(0.1), make_params(), make_batches(), jaxkv.value_and_grad
    )


def linear_loss(params, batch):
    """Each device's gradient is the mean of its rows of the batch."""
    return jnp.mean(batch @ params)


class TestBuiltInStores:
    @pytest.mark.parametrize("num_devices, on_store", [(1, True), (2, True), (2, False)])
    def test_holds_the_weights_only_with_update_on_kvstore(self, num_devices, on_store):
        store = jaxkv.create("local") if num_devices == 1 else "local"
        trainer = make_trainer(
            linear_loss, jaxkv.sgd(1.0), num_devices, kvstore=store, update_on_kvstore=on_store
        )
        state, _ = trainer.step(trainer.init(np.zeros(1, np.float32)), np.float32([[1], [3]]))
        assert (trainer.kvstore.type, trainer.update_on_kvstore) == ("local", on_store)
        assert trainer.params(state).tolist() == [-2]
        if on_store:
            assert state.kvstore.pull("params").tolist() == [-2]
        else:
            assert state.kvstore is None

    def test_a_store_in_use_is_refused(self):
        for store in (jaxkv.create().init("w", np.ones(1)), jaxkv.create(optimizer=jaxkv.sgd(1))):
            with pytest.raises(jaxkv.KVStoreError, match="no keys, optimizer or updater"):
                make_trainer(mean_loss, jaxkv.sgd(0.1), kvstore=store)


class TestCustomStores:
    @pytest.mark.parametrize("num_devices", [1, 3])
    def test_its_answers_are_the_gradients(self, num_devices):
        store = Summing(workers=2)
        trainer = make_trainer(mean_loss, jaxkv.sgd(0.05), num_devices, kvstore=store, sparse=False)
        assert_close(run(trainer, make_params(), make_batches()), sgd_reference())
        assert (trainer.kvstore, trainer.update_on_kvstore) == (store, False)
        pushes = [("pushpull", name, num_devices) for name in NAMES]
        assert store.calls == [("broadcast", name) for name in NAMES] + 3 * pushes

    @pytest.mark.parametrize("num_devices, on_store", [(1, True), (2, False)])
    def test_sparse_gradients_stay_lazy(self, num_devices, on_store):
        trainer = make_trainer(
            mean_loss, jaxkv.adam(0.1), num_devices, kvstore=Wrapping(), update_on_kvstore=on_store
        )
        state, history = trainer.fit(trainer.init(make_params()), make_batches(), progress=False)
        params, losses = lazy_adam_reference()
        assert_close((trainer.params(state), history["loss"].tolist()), (params, losses))
        assert np.allclose(state.kvstore.inner.pull("['w']"), params["w"]) == on_store

    def test_a_subclass_of_the_built_in_store_is_refused(self):
        class Subclass(jaxkv.KVStore):
            pass

        with pytest.raises(jaxkv.KVStoreError, match="Subclass KVStoreBase"):
            make_trainer(mean_loss, jaxkv.sgd(0.1), kvstore=Subclass())

    def test_training_starts_from_what_it_broadcasts(self):
        class Seeded(Summing):
            def broadcast(self, key, value):
                return self, np.full(value.shape, 7.0)

        trainer = make_trainer(linear_loss, jaxkv.sgd(1.0), kvstore=Seeded())
        assert trainer.params(trainer.init(np.zeros(2, np.float32))).tolist() == [7, 7]

    def test_rows_from_other_workers_count_and_all_else_stays(self):
        class WithPeer(SummingRows):
            def pushpull(self, key, value):
                return self, super().pushpull(key, value)[1] + np.float32([0, 0, 0, 2])

        trainer = make_trainer(None, jaxkv.sgd(1.0, weight_decay=0.5), kvstore=WithPeer())
        grad = RowSparse(np.array([0, 1]), np.float32([1, 0]), (4,))
        state = trainer.apply_gradients(trainer.init(np.ones(4, np.float32)), grad)
        assert trainer.params(state).tolist() == [-0.5, 0.5, 1, -1.5]

    def test_sparse_gradients_need_support(self):
        store, ids = Summing(), np.arange(10)
        trainer = make_trainer(lambda x, i: x[i].sum(), jaxkv.sgd(1.0), kvstore=store)
        state = trainer.init(np.zeros(10, np.float32))
        with pytest.raises(ValueError, match="Summing does not support sparse"):
            trainer.step(state, ids)
        with pytest.raises(ValueError, match="Summing does not support sparse"):
            trainer.apply_gradients(state, RowSparse(ids, np.ones(10, np.float32), (10,)))
        assert store.calls == [("broadcast", "")]
        assert not np.any(trainer.params(state))

    def test_apply_gradients_sums_and_a_bad_step_never_reaches_the_store(self):
        store = Summing()
        trainer = make_trainer(linear_loss, jaxkv.sgd(1.0), 2, kvstore=store)
        state = trainer.init(np.zeros(1, np.float32))
        state = trainer.apply_gradients(state, [np.float32([1]), np.float32([3])], batch_size=8)
        state = trainer.apply_gradients(state, [np.float32([1]), np.float32([np.inf])])
        state, metrics = trainer.step(state, np.float32([[1], [np.nan]]))
        assert metrics["skipped"]
        assert (trainer.params(state).tolist(), state.step) == ([-0.5], 1)
        assert len(store.calls) == 2

    def test_a_sum_that_is_not_finite_is_skipped(self):
        trainer = make_trainer(linear_loss, jaxkv.sgd(1.0), kvstore=Summing(workers=np.inf))
        state, metrics = trainer.step(trainer.init(np.zeros(1, np.float32)), np.float32([[1]]))
        assert metrics["skipped"]
        assert (trainer.params(state).tolist(), state.step) == ([0], 0)

    def test_weights_that_are_spoiled_in_place_are_not_passed_off_as_a_skipped_step(self):
        class InPlace(Wrapping):
            def set_optimizer(self, optimizer):
                return InPlace(self.inner.set_optimizer(optimizer))

            def broadcast(self, key, value):
                self.inner, value = self.inner.broadcast(key, value)
                return self, value

            def pushpull(self, key, value):
                self.inner, value = self.inner.pushpull(key, value)
                return self, value

        trainer = make_trainer(None, jaxkv.sgd(4.0), kvstore=InPlace(), update_on_kvstore=True)
        with pytest.raises(jaxkv.KVStoreError, match="cannot be taken back"):
            trainer.apply_gradients(trainer.init(np.ones(1, np.float32)), np.float32([1e38]))

    @pytest.mark.parametrize("on_store", [True, False])
    def test_an_answer_of_another_shape_is_refused(self, on_store):
        class Stacking(Wrapping):
            def set_optimizer(self, optimizer):
                return self

            def broadcast(self, key, value):
                return self, value

            def pushpull(self, key, value):
                return self, np.stack(value)

        trainer = make_trainer(None, jaxkv.sgd(1.0), kvstore=Stacking(), update_on_kvstore=on_store)
        with pytest.raises(jaxkv.KVStoreError, match=r"Stacking.pushpull .* shape \(2,\)"):
            trainer.apply_gradients(trainer.init(np.ones(2, np.float32)), np.ones(2, np.float32))

    def test_an_optimizer_that_couples_parameters_cannot_run_key_by_key(self):
        optimizer = optax.chain(jaxkv.clip_by_global_norm(1.0), jaxkv.sgd(1.0))
        params, grads = {"a": 0.0, "b": 0.0}, {"a": 3.0, "b": 4.0}
        trainer = make_trainer(None, optimizer, kvstore=Wrapping(), update_on_kvstore=True)
        with pytest.raises(jaxkv.KVStoreError, match="update_on_kvstore=False"):
            trainer.init(params)
        trainer = make_trainer(None, optimizer, kvstore=Wrapping())
        state = trainer.apply_gradients(trainer.init(params), grads)
        assert_close(trainer.params(state), {"a": -0.6, "b": -0.8})

    def test_what_it_cannot_do_is_refused(self):
        optimizer = optax.inject_hyperparams(jaxkv.sgd)(0.1)
        with pytest.raises(jaxkv.KVStoreError, match="Summing does not"):
            make_trainer(mean_loss, optimizer, kvstore=Summing(), update_on_kvstore=True)
        with pytest.raises(jaxkv.KVStoreError, match="shard=False"):
            make_trainer(mean_loss, optimizer, kvstore=Summing(), shard=True)
        trainer = make_trainer(mean_loss, optimizer, kvstore=Wrapping(), update_on_kvstore=True)
        state = trainer.init(make_params())
        with pytest.raises(jaxkv.KVStoreError, match="set_params cannot reach"):
            trainer.set_params(state, make_params())
        with pytest.raises(jaxkv.KVStoreError, match="set_learning_rate cannot reach"):
            trainer.set_learning_rate(state, 0.01)

    def test_each_device_has_its_own_key_and_metrics_are_averaged(self):
        def loss_fn(w, batch, key):
            return w * jax.random.uniform(key), {"hits": jnp.sum(batch > 0)}

        pushed = []

        class Keeping(Summing):
            def pushpull(self, key, value):
                pushed.extend(map(float, value))
                return super().pushpull(key, value)

        trainer = make_trainer(loss_fn, jaxkv.sgd(1.0), 2, kvstore=Keeping(), has_aux=True)
        _, metrics = trainer.step(trainer.init(1.0, key=jax.random.key(0)), np.array([0, 1, 1, 1]))
        assert len(set(pushed)) == 2
        assert_close(metrics["loss"], sum(pushed))
        assert metrics["hits"] == 1.5


def compressing(kind="2bit", **options):
    return jaxkv.create("device").set_gradient_compression(kind, 0.5, **options)


def quantize(kind, error):
    if kind == "1bit":
        return np.where(error > 0.5, 1.0, -1.0)
    return 0.5 * np.sign(error) * (abs(error) >= 0.5)


class TestCompression:
    @pytest.mark.parametrize(
        "kind, num_devices, on_store",
        [("2bit", 3, True), ("1bit", 2, False)],
    )
    def test_matches_a_numpy_twin_and_a_skipped_step_keeps_the_residuals(
        self, kind, num_devices, on_store
    ):
        store, optimizer = compressing(kind), jaxkv.sgd(0.1, momentum=0.5)
        trainer = make_trainer(
            linear_loss, optimizer, num_devices, kvstore=store, update_on_kvstore=on_store
        )
        batches = np.random.default_rng(0).normal(size=(6, 12, 19)).astype(np.float32)
        state = trainer.init(np.zeros(19, np.float32))
        weight = velocity = residuals = 0.0
        for batch in batches:
            state, _ = trainer.step(state, batch)
            error = residuals + batch.reshape(num_devices, -1, 19).mean(axis=1)
            residuals = error - quantize(kind, error)
            velocity = 0.5 * velocity + quantize(kind, error).mean(axis=0)
            weight = weight - 0.1 * velocity
            assert_close(trainer.params(state), weight)
        before, batches[0, -1, 0] = bits(state), np.nan
        state, metrics = trainer.step(state, batches[0])
        assert metrics["skipped"]
        assert bits(state) == before

    def test_rows_and_excluded_parameters_travel_exactly(self):
        trainer = make_trainer(mean_loss, jaxkv.sgd(0.1), 2, kvstore=compressing(exclude="['w']"))
        assert_close(run(trainer, make_params(), make_batches()), sgd_reference())

    def test_excluding_an_unknown_parameter_is_refused(self):
        trainer = make_trainer(mean_loss, jaxkv.sgd(0.1), kvstore=compressing(exclude="w"))
        with pytest.raises(jaxkv.KVStoreError, match=r"\['table'\]"):
            trainer.init(make_params())

    def test_the_threshold_is_for_gradients_without_the_loss_scale(self):
        scale = jaxkv.DynamicLossScale(1024.0)
        trainer = make_trainer(linear_loss, jaxkv.sgd(1.0), kvstore=compressing(), loss_scale=scale)
        state, _ = trainer.step(trainer.init(np.zeros(2, np.float32)), np.float32([[0.3, 0.7]]))
        assert trainer.params(state).tolist() == [0, -0.5]

    def test_a_batch_that_does_not_divide_is_refused(self):
        trainer = make_trainer(linear_loss, jaxkv.sgd(1.0), 2, kvstore=compressing())
        with pytest.raises(ValueError, match="a multiple of 2"):
            trainer.step(trainer.init(np.zeros(2, np.float32)), np.ones((3, 2), np.float32))
