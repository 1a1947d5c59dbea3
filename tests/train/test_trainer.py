"""A trainer's steps, with every parameter whole on each device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from jaxkv import RowSparse
from tests.train.plain_loop import (
    ROWS,
    WIDTH,
    assert_close,
    bits,
    make_batches,
    make_params,
    make_trainer,
    mean_loss,
    plain_loop,
    predict,
    run,
    step_program,
)


@functools.cache
def sgd_trainer(num_devices):
    return make_trainer(mean_loss, jaxkv.sgd(0.1), num_devices)


def coupled_loss(params, batch):
    """A masked mean and in-batch negatives: neither is a mean of losses over parts of a batch."""
    errors = (predict(params, batch) - batch["y"]) ** 2
    queries, items = params["table"][batch["id"]], params["table"][batch["id"] // 2]
    negatives = -jnp.mean(jnp.diag(jax.nn.log_softmax(queries @ items.T)))
    return jnp.sum(errors * batch["mask"]) / jnp.sum(batch["mask"]) + negatives


@functools.cache
def coupled_reference():
    return plain_loop(coupled_loss, optax.sgd(0.1), make_params(), make_batches(size=7))


def test_ten_zeros_become_minus_one_without_a_store():
    trainer = make_trainer(lambda x, ids: x[ids].sum(), jaxkv.sgd(1.0, momentum=0.5))
    state, _ = trainer.step(trainer.init(jnp.zeros(10)), np.arange(10))
    assert trainer.params(state).tolist() == [-1] * 10
    assert trainer.kvstore is None
    assert trainer.update_on_kvstore is None


@pytest.mark.parametrize("num_devices", [1, 2, 3, 4])
def test_a_step_on_many_devices_equals_the_step_on_one(num_devices):
    trainer = make_trainer(coupled_loss, jaxkv.sgd(0.1), num_devices)
    assert_close(run(trainer, make_params(), make_batches(size=7)), coupled_reference())


def test_all_local_devices_are_the_default():
    trainer = jaxkv.Trainer(mean_loss, jaxkv.sgd(0.1))
    assert trainer.params(trainer.init(make_params()))["w"].devices() == set(jax.local_devices())


def test_parameters_and_batches_may_come_from_any_device():
    first, second, third = jax.devices()[:3]
    trainer = jaxkv.Trainer(lambda w, x: w * x, jaxkv.sgd(1.0), devices=[third])
    state, _ = trainer.step(trainer.init(jax.device_put(1.0, first)), jax.device_put(3.0, second))
    assert (trainer.params(state), trainer.params(state).devices()) == (-2, {third})


def clipped(library):
    return optax.chain(library.clip_by_global_norm(0.1), library.sgd(0.5))


def partitioned(library):
    rules = {"rows": library.sgd(0.3), "rest": optax.adam(0.1)}
    return library.partition(rules, {"table": "rows", "w": "rest"})


@pytest.mark.parametrize("make_optimizer", [clipped, partitioned])
def test_an_optimizer_sees_the_whole_tree_wherever_it_runs(make_optimizer):
    expected = plain_loop(mean_loss, make_optimizer(optax), make_params(), make_batches())
    for on_store in (True, False):
        trainer = make_trainer(mean_loss, make_optimizer(jaxkv), 3, update_on_kvstore=on_store)
        assert_close(run(trainer, make_params(), make_batches()), expected)


def test_leaves_that_are_not_float_arrays_pass_through():
    def loss_fn(model, batch):
        return model["activation"](model["w"][model["row"]]) * batch

    trainer = make_trainer(loss_fn, jaxkv.sgd(0.5), 2)
    model = {"activation": jnp.square, "w": np.float32([1, 3]), "row": np.array(1)}
    trained = trainer.params(trainer.step(trainer.init(model), 2.0)[0])
    assert trained["activation"] is jnp.square
    assert (trained["w"].tolist(), trained["row"]) == ([1, -3], 1)


class TestKeysAndModelState:
    @staticmethod
    def loss_fn(params, batch, key, model_state):
        noise = jax.random.normal(key, batch["y"].shape)
        following = {"mean": 0.5 * model_state["mean"] + jnp.mean(batch["y"])}
        following["count"] = model_state["count"] + 1
        loss = mean_loss(params, batch | {"y": batch["y"] + noise})
        return loss, {"noise": noise, "model_state": following}

    @classmethod
    @functools.cache
    def trainer(cls, num_devices):
        return make_trainer(cls.loss_fn, jaxkv.sgd(0.1, momentum=0.5), num_devices, has_aux=True)

    def run(self, num_devices, key):
        trainer, history = self.trainer(num_devices), []
        state = trainer.init(make_params(), key=key, model_state={"mean": 0.0, "count": 0})
        for batch in make_batches():
            state, metrics = trainer.step(state, batch)
            history.append(jax.device_get(metrics))
        return state, history

    def test_the_dict_joins_the_metrics_and_the_model_state_moves_on(self):
        state, history = self.run(3, jax.random.key(0))
        assert set(history[0]) == {"loss", "skipped", "noise"}
        means = [batch["y"].mean() for batch in make_batches()]
        assert_close(state.model_state, {"mean": np.dot(means, [0.25, 0.5, 1]), "count": 3})

    def test_keys_are_fresh_and_follow_the_seed_on_any_devices(self):
        key = jax.random.key(0)
        _, history = self.run(1, key)
        assert len({metrics["noise"].tobytes() for metrics in history}) == 3
        assert_close(self.run(3, key)[1], history)
        assert self.run(1, jax.random.key(1))[1][0]["loss"] != history[0]["loss"]

    @pytest.mark.parametrize("num_devices", [1, 3])
    def test_a_skipped_step_changes_nothing(self, num_devices):
        state, history = self.run(num_devices, jax.random.key(0))
        before, batch = bits(state.replace(key=None)), make_batches()[0]  # The key moves on.
        batch["y"][-1] = np.nan
        state, metrics = self.trainer(num_devices).step(state, batch)
        assert metrics["skipped"]
        assert not history[-1]["skipped"]
        assert bits(state.replace(key=None)) == before


def test_either_a_loss_or_a_gradient_that_is_not_finite_skips():
    trainer = make_trainer(lambda w, batch: jnp.sqrt(w * batch[0]) + batch[1], jaxkv.sgd(1.0))
    state = trainer.init(1.0)
    for batch, skipped, weight in [([0, 0], True, 1), ([1, np.inf], True, 1), ([1, 0], False, 0.5)]:
        state, metrics = trainer.step(state, np.float32(batch))
        assert (metrics["skipped"], trainer.params(state)) == (skipped, weight)
    assert state.step == 1


class TestApplyGradients:
    @staticmethod
    def gradient(ids, seed):
        rng = np.random.default_rng(seed)
        values = rng.normal(size=(len(ids), WIDTH)).astype(np.float32)
        w, dense = rng.normal(size=WIDTH).astype(np.float32), np.zeros((ROWS, WIDTH), np.float32)
        for row, value in zip(ids, values, strict=True):
            dense[row] += value * (row >= 0)
        table = RowSparse(np.int32(ids), values, dense.shape)
        return {"table": table, "w": w}, {"table": dense, "w": w}

    @pytest.mark.parametrize("num_devices, count", [(1, 3), (3, 1), (3, 3)])
    def test_sums_the_list_and_divides(self, num_devices, count):
        lists = [[2, 2, 5], [], [5, -1]][:count]
        grads, dense = zip(*map(self.gradient, lists, range(count)), strict=True)
        trainer = sgd_trainer(num_devices)
        state = trainer.init(make_params())
        for _ in range(2):  # The gradients stay valid.
            state = trainer.apply_gradients(state, grads[0] if count == 1 else list(grads), 4)
        expected = jax.tree.map(lambda w, *g: w - 2 * 0.1 * sum(g) / 4, make_params(), *dense)
        assert_close(trainer.params(state), expected)
        assert state.step == 2

    def test_a_list_of_parameters_is_not_taken_for_a_list_of_devices(self):
        trainer, ones = sgd_trainer(3), [np.ones(2, np.float32)] * 3
        state = trainer.apply_gradients(trainer.init(ones), ones)
        state = trainer.apply_gradients(state, [ones] * 3)
        assert_close(trainer.params(state), [np.full(2, 0.6)] * 3)

    def test_the_caller_may_refill_one_host_array(self):
        memory = np.zeros(2**20 + 16, np.float32)
        start = -memory.ctypes.data % 64 // 4  # JAX reads an aligned array without copying it.
        trainer, buffer = sgd_trainer(1), memory[start : start + 2**20]
        state = trainer.init(buffer)
        for value in range(1, 10):
            buffer[:] = value
            state = trainer.apply_gradients(state, buffer)
        buffer[:] = 1000
        assert_close(np.unique(trainer.params(state)), np.array([-4.5]))

    def test_none_freezes_a_parameter(self):
        trainer, params = sgd_trainer(1), make_params()
        state = trainer.apply_gradients(trainer.init(params), {"table": None, "w": params["w"]})
        assert_close(trainer.params(state), params | {"w": 0.9 * params["w"]})

    @pytest.mark.parametrize("num_devices", [1, 3])
    @pytest.mark.parametrize("parts", [[1, np.nan, 1], [3e38, 3e38, 3e38]])
    def test_a_part_or_a_sum_that_is_not_finite_changes_nothing(self, num_devices, parts):
        trainer = sgd_trainer(num_devices)
        state = trainer.init(np.ones(2, np.float32))
        before = bits(state)
        assert bits(trainer.apply_gradients(state, [np.float32([x, 1]) for x in parts])) == before

    @pytest.mark.parametrize("num_devices", [1, 3])
    def test_half_precision_parts_are_summed_in_float32(self, num_devices):
        trainer = sgd_trainer(num_devices)
        state = trainer.apply_gradients(
            trainer.init(np.zeros(2, np.float16)), [np.full(2, 40000, np.float16)] * 3, 12000
        )
        assert trainer.params(state).tolist() == [-1, -1]

    @pytest.mark.parametrize(
        "grads, batch_size, message",
        [
            ({"w": np.ones(2)}, 1, "Expected gradients of the structure"),
            ([], 1, "Expected gradients of the structure"),
            ([np.ones(2)] * 2, 1, "2 gradients for 3 devices"),
            ([np.ones(2), np.ones(2), None], 1, "same kinds and shapes"),
            (np.ones(1), 1, r"has shape \(1,\)"),
            (np.ones(2), 0, "batch_size"),
            (np.ones(2), np.nan, "batch_size"),
        ],
    )
    def test_bad_input_is_refused_and_keeps_the_state(self, grads, batch_size, message):
        trainer = sgd_trainer(3)
        state = trainer.init(np.ones(2, np.float32))
        with pytest.raises(ValueError, match=message):
            trainer.apply_gradients(state, grads, batch_size)
        assert trainer.params(state).tolist() == [1, 1]


@pytest.mark.parametrize("num_devices", [1, 3])
class TestReadingAndWriting:
    def test_apply_calls_a_function_and_keeps_the_state(self, num_devices):
        trainer, (batch,) = sgd_trainer(num_devices), make_batches(1, size=7)
        state = trainer.init(make_params())
        assert_close(trainer.apply(predict, state, batch), predict(make_params(), batch))
        assert_close(trainer.params(state), make_params())

    def test_arrays_given_and_taken_outlive_later_steps(self, num_devices):
        trainer, (batch,) = sgd_trainer(num_devices), jax.device_put(make_batches(1))
        given = jax.device_put(make_params())
        state = trainer.init(given)
        taken, applied = trainer.params(state), trainer.apply(lambda p, _: p, state, batch)
        state, _ = trainer.step(state, batch)
        trainer.step(trainer.set_params(state, taken), batch)
        trainer.step(trainer.init(taken), batch)
        assert_close([given, taken, applied], [make_params()] * 3)

    def test_init_takes_a_function_and_one_array_twice(self, num_devices):
        trainer, ones = sgd_trainer(num_devices), jnp.ones(2)
        for params in ([ones] * 3, lambda: [ones] * 3):
            state = trainer.apply_gradients(trainer.init(params), [ones] * 3)
            assert_close(trainer.params(state), [np.full(2, 0.9)] * 3)
        assert ones.tolist() == [1, 1]

    def test_set_params_keeps_the_momentum_and_moves_the_master(self, num_devices):
        optimizer = jaxkv.sgd(2.0**-10, momentum=0.5)
        trainer = make_trainer(lambda w, ids: w[ids].sum(), optimizer, num_devices)
        state, _ = trainer.step(trainer.init(np.ones(2, jnp.bfloat16)), np.array([0]))
        state = trainer.set_params(state, np.float32([0, 5]))
        params = trainer.params(trainer.step(state, np.array([0]))[0])
        assert params.dtype == jnp.bfloat16
        assert params.tolist() == [-1.5 * 2.0**-10, 5]


def test_a_loss_scale_backs_off_grows_and_saves_small_gradients():
    def loss_fn(table, ids):  # The gradient, 2^-26, is zero in float16.
        return jnp.sum(table[ids].astype(jnp.float32)) * 2.0**-26

    scale = jaxkv.DynamicLossScale(2.0**42, period=2, max_loss_scale=2.0**50)
    trainer = make_trainer(loss_fn, jaxkv.sgd(2.0**24), 2, loss_scale=scale)
    state, history = trainer.fit(
        trainer.init(np.ones(3, np.float16)), [np.array([0, 2])] * 5, progress=False
    )
    assert np.log2(history["loss_scale"]).tolist() == [42, 41, 41, 42, 41]
    assert history["skipped"].tolist() == [True, False, False, True, False]
    assert history["loss"][0] == 2 * 2.0**-26
    assert trainer.params(state).tolist() == [0.25, 1, 0.25]
    assert (state.loss_scale.loss_scale, scale.loss_scale) == (2.0**41, 2.0**42)


class TestChangeOfRate:
    @pytest.mark.parametrize("num_devices, on_store", [(1, None), (2, True), (2, False)])
    def test_reaches_the_optimizer_and_keeps_its_state(self, num_devices, on_store):
        rules = {"plain": 0.0, "momentum": 0.5}

        def make(learning_rate):
            parts = {name: jaxkv.sgd(learning_rate, momentum=m) for name, m in rules.items()}
            return jaxkv.partition(parts, {name: name for name in rules})

        trainer = make_trainer(
            lambda weights, _: sum(weights.values()),
            optax.inject_hyperparams(make)(0.1),
            num_devices,
            update_on_kvstore=on_store,
        )
        state, _ = trainer.step(trainer.init(dict.fromkeys(rules, 0.0)), None)
        state, _ = trainer.step(trainer.set_learning_rate(state, 0.01), None)
        assert_close(trainer.params(state), {"plain": -0.11, "momentum": -0.115})

    def test_is_not_rounded_when_the_first_rate_was_an_int(self):
        trainer = make_trainer(lambda w, _: w, optax.inject_hyperparams(jaxkv.sgd)(1))
        state = trainer.set_learning_rate(trainer.init(0.0), 0.25)
        assert trainer.params(trainer.step(state, None)[0]) == -0.25

    @pytest.mark.parametrize(
        "optimizer, rate, message",
        [
            (jaxkv.sgd(0.1), 0.01, "inject_hyperparams"),
            (optax.inject_hyperparams(jaxkv.sgd)(optax.constant_schedule(0.1)), 0.01, "schedule"),
            (optax.inject_hyperparams(jaxkv.sgd)(0.1), -1.0, "learning_rate"),
        ],
    )
    def test_is_refused_where_it_could_not_work(self, optimizer, rate, message):
        trainer = make_trainer(mean_loss, optimizer)
        with pytest.raises(ValueError, match=message):
            trainer.set_learning_rate(trainer.init(0.0), rate)


@pytest.mark.parametrize("num_devices", [1, 4])
def test_a_step_is_compiled_once(num_devices, caplog):
    optimizer = optax.inject_hyperparams(jaxkv.sgd)(0.1)
    trainer = make_trainer(mean_loss, optimizer, num_devices, loss_scale=jaxkv.DynamicLossScale())
    state = trainer.init(make_params())
    with jax.log_compiles():
        for batch in make_batches():
            state, _ = trainer.step(state, batch)
            state = trainer.set_params(trainer.set_learning_rate(state, 0.01), make_params())
    assert sum(line.startswith("Compiling jit(_step)") for line in caplog.messages) == 1


@pytest.mark.parametrize("num_devices", [1, 4])
def test_a_step_updates_the_table_and_its_state_in_place(num_devices):
    params = make_params() | {"table": np.zeros((100_000, WIDTH), np.float32)}
    trainer = make_trainer(mean_loss, jaxkv.adam(0.1), num_devices)
    jitted, *arguments = step_program(trainer, trainer.init(params), make_batches()[0])
    step = jitted.lower(*arguments)
    memory, table_bytes = step.compile().memory_analysis(), params["table"].nbytes
    assert memory.temp_size_in_bytes < table_bytes / 20
    assert memory.alias_size_in_bytes >= 3 * table_bytes


class TestBadInput:
    @pytest.mark.parametrize(
        "options, error, message",
        [
            ({"optimizer": "sgd"}, TypeError, "optimizer must be"),
            ({"optimizer": jaxkv.sgd}, TypeError, "optimizer must be"),
            ({"loss_scale": 1024.0}, TypeError, "DynamicLossScale"),
            ({"devices": []}, ValueError, "distinct devices"),
            ({"devices": 2}, ValueError, "distinct devices"),
            ({"devices": "cpu"}, ValueError, "distinct devices"),
            ({"kvstore": "devise"}, ValueError, "devise"),
            ({"kvstore": jaxkv.create}, TypeError, "kvstore must be"),
            ({"update_on_kvstore": "no"}, ValueError, "update_on_kvstore"),
        ],
    )
    def test_arguments(self, options, error, message):
        with pytest.raises(error, match=message):
            jaxkv.Trainer(**{"loss_fn": mean_loss, "optimizer": jaxkv.sgd(0.1)} | options)

    @pytest.mark.parametrize(
        "loss_fn, has_aux, error, message",
        [
            (None, False, TypeError, "loss_fn"),
            (lambda w, _: (w.sum(), {}), False, TypeError, "has_aux"),
            (lambda w, _: w.sum(), True, TypeError, "has_aux"),
            (lambda w, _: (w.sum(), w), True, TypeError, "a dict"),
            (lambda w, _: w, False, TypeError, "scalar"),
            (lambda w, _: None, False, TypeError, "scalar"),
            (lambda w, _: (w.sum(), {"loss": w}), True, ValueError, "Rename"),
            (lambda w, _: (w.sum(), {"model_state": w}), True, ValueError, "model_state="),
        ],
    )
    def test_loss_functions(self, loss_fn, has_aux, error, message):
        trainer = make_trainer(loss_fn, jaxkv.sgd(0.1), has_aux=has_aux)
        state = trainer.init(np.ones(2, np.float32))
        with pytest.raises(error, match=message):
            trainer.step(state, None)
        assert trainer.params(state).tolist() == [1, 1]

    @pytest.mark.parametrize(
        "ids, error, message",
        [(np.array([2**32 + 1]), ValueError, "'id'"), (np.array(["a"]), TypeError, "hash_ids")],
    )
    def test_batches(self, ids, error, message):
        trainer = sgd_trainer(1)
        with pytest.raises(error, match=message):
            trainer.step(trainer.init(make_params()), {"id": ids, "y": np.zeros(1)})

    def test_states(self):
        trainer, (batch,) = sgd_trainer(1), make_batches(1)
        old = trainer.init(make_params())
        state, metrics = trainer.step(old, batch)
        assert "consumed" in repr(old)
        with pytest.raises(ValueError, match="consumed by an earlier step"):
            trainer.params(old)
        with pytest.raises(TypeError, match=r"Trainer\.init"):
            trainer.step((state, metrics), batch)
        with pytest.raises(TypeError, match="outside `jit`"):
            jax.jit(trainer.step)(state, batch)
        with pytest.raises(ValueError, match="Expected parameters of the shapes"):
            trainer.set_params(state, make_params() | {"w": np.zeros(1)})
        with pytest.raises(TypeError, match=r"jax\.random\.key"):
            trainer.init(make_params(), key=0)
