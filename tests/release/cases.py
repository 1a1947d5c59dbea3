"""The runs that the releases saved half way, and that today's code must take up.

The releases run this module too, so it uses only the public names of all. What is in the fixtures
depends on every number here: add a case in place of changing one.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkv
from jaxkv.compat import mindspore, mxnet

STEPS_AFTER = 3
RATE = 0.05
FIELDS = 2


def wave(shape, phase):
    """Uneven numbers in [-1, 1] that depend on no random generator, and that compress well."""
    counts = np.arange(np.prod(shape)).reshape(shape)
    return np.float32(((counts + phase) * 37 % 101 - 50.3) / 51)


def loss_fn(params, batch):
    table, ids = params["table"], batch["ids"]
    rows = table[np.arange(FIELDS), ids].sum(1) if ids.ndim == 2 else table[ids]
    rows = rows.astype(jnp.float32)
    return jnp.mean(((rows @ params["out"].astype(jnp.float32))[:, 0] - batch["labels"]) ** 2)


def noisy_loss_fn(params, batch, key, model_state):
    noise = jax.random.uniform(key, batch["labels"].shape)
    loss = loss_fn(params, batch | {"labels": batch["labels"] + noise - model_state})
    return loss, {"model_state": 0.5 * model_state + 0.1 * loss}


@dataclasses.dataclass(frozen=True)
class Case:
    """A run. Each kind has `start()`, `step(state, number)` and `outcome(state)`."""

    make_optimizer: Callable[[], Any]
    dtype: Any = np.float32
    rows: int = 11  # No number of devices or servers divides it.
    wide_batch: int = 0  # If given, each batch has this many ids, which the last ones did not.
    steps_before: int = 3
    bad_steps: tuple[int, ...] = ()
    is_stack: bool = False

    @functools.cached_property
    def optimizer(self):
        return self.make_optimizer()

    def params(self):
        shape = (FIELDS, self.rows, 3) if self.is_stack else (self.rows, 3)
        arrays = {"table": wave(shape, 0), "out": wave((3, 1), 1)}
        return {name: jnp.asarray(array.astype(self.dtype)) for name, array in arrays.items()}

    def batch(self, number):
        # One id repeats, rows come back after gaps, one is read only at first, and some never.
        ids = np.array([number % 2, 2 + number % 4, number % 2, self.rows - 1 if number else 7])
        if self.wide_batch:
            ids = (number * self.wide_batch + np.arange(self.wide_batch)) % self.rows
        labels = wave(ids.shape, number) * (np.nan if number in self.bad_steps else 1)
        if self.is_stack:
            ids = np.stack([ids, (ids + 3) % self.rows], axis=1)
        return {"ids": ids.astype(np.int32), "labels": labels}

    def placed(self, state, folder):
        """An unpickled state, where this run can take it up."""
        return state

    def begin(self):
        """The state that the release saved."""
        return functools.reduce(self.step, range(self.steps_before), self.start())

    def finish(self, state):
        """The named arrays that the saved state leads to."""
        numbers = range(self.steps_before, self.steps_before + STEPS_AFTER)
        return self.arrays(functools.reduce(self.step, numbers, state))

    def arrays(self, state):
        return {name: np.array(array, np.float32) for name, array in self.outcome(state).items()}


@functools.partial(jax.jit, static_argnums=0)  # An equal optimizer is not compiled again.
def _step(optimizer, params, opt_state, batch):
    # By default the releases gave a stack a dense gradient.
    options = {"sparse": "rewrite"} if params["table"].ndim == 3 else {}
    grads = jaxkv.grad(loss_fn, **options)(jaxkv.current(params, opt_state), batch)
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return {"params": optax.apply_updates(params, updates), "opt_state": opt_state}


_settle = jax.jit(jaxkv.settle)


@dataclasses.dataclass(frozen=True)
class Loop(Case):
    """A user's own loop."""

    lags: bool = False
    averages: bool = False

    def start(self):
        params = self.params()
        return {"params": params, "opt_state": self.optimizer.init(params)}

    def step(self, state, number):
        return _step(self.optimizer, state["params"], state["opt_state"], self.batch(number))

    def outcome(self, state):
        params, opt_state = state["params"], state["opt_state"]
        if self.bad_steps:
            return params | {"total_notfinite": opt_state.total_notfinite}
        if self.averages:
            return jaxkv.averaged(params, opt_state)
        return _settle(params, opt_state)[0] if self.lags else params


@dataclasses.dataclass(frozen=True)
class Training(Case):
    """A `Trainer`."""

    devices: int = 1
    make_store: Callable[[], Any] = lambda: "device"
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_noisy: bool = False

    @functools.cached_property
    def trainer(self):
        return jaxkv.Trainer(
            noisy_loss_fn if self.is_noisy else loss_fn,
            self.optimizer,
            self.make_store(),
            devices=jax.devices()[: self.devices],
            has_aux=self.is_noisy,
            **self.options,
        )

    def start(self):
        more = {"key": jax.random.key(5), "model_state": np.float32(1)} if self.is_noisy else {}
        return self.trainer.init(self.params(), **more)

    def placed(self, state, folder):
        if self.devices == 1:
            return state
        jaxkv.save(folder, state)
        return jaxkv.restore(folder, self.start())

    def step(self, state, number):
        return self.trainer.step(state, self.batch(number))[0]

    def outcome(self, state):
        found = self.trainer.params(state) | {"step": state.step}
        if state.loss_scale is not None:
            found |= {"scale": state.loss_scale.loss_scale, "counter": state.loss_scale.counter}
        return found | ({"model_state": state.model_state} if self.is_noisy else {})


@dataclasses.dataclass(frozen=True)
class Store(Case):
    """A store that two devices push to."""

    make_store: Callable[[], Any] = lambda: jaxkv.create("device")

    def start(self):
        params = self.params()
        store = self.make_store().set_optimizer(self.optimizer)
        return store.init(list(params), list(params.values()))

    def step(self, store, number):
        ids, phases = self.batch(number)["ids"], (2 * number, 2 * number + 1)
        rows = [jaxkv.RowSparse(ids, wave((4, 3), phase), (self.rows, 3)) for phase in phases]
        return store.push("table", rows).push("out", [wave((3, 1), phase) for phase in phases])

    def outcome(self, store):
        return {key: store.pull(key) for key in ("table", "out")}


def rule(name, **options):
    return lambda: getattr(jaxkv, name)(RATE, **options)


def of_mxnet(name, **options):
    return lambda: mxnet.create_optimizer(name, **{"learning_rate": RATE} | options)


def of_mindspore(name, **options):
    return lambda: mindspore.create_optimizer(name, learning_rate=RATE, **options)


def compressing(kind, devices):
    return lambda: jaxkv.create("device").set_gradient_compression(
        kind, threshold=0.4, num_devices=devices
    )


def accumulating(make_optimizer):
    return lambda: jaxkv.accumulate(make_optimizer(), 2)


def partitioned():
    rules = {"rows": jaxkv.rowwise_adagrad(RATE), "dense": optax.adam(RATE)}
    return jaxkv.partition(rules, {"table": "rows", "out": "dense"})


def scheduled_sgd():
    schedule = mxnet.create_schedule("FactorScheduler", step=1, factor=0.8, base_lr=RATE)
    return mxnet.create_optimizer("sgd", momentum=0.9, wd=0.1, lr_scheduler=schedule)


MOMENTUM = {"momentum": 0.9}
ADAM, SGD = rule("adam"), rule("sgd", **MOMENTUM)
RULES = {
    "adabelief": {},
    "adadelta": {},
    "adagrad": {},
    "adam": {},
    "adamax": {},
    "adamw": {"weight_decay": 0.1},
    "dcasgd": {"compensation": 20.0, **MOMENTUM},
    "ftml": {},
    "ftrl": {"l1": 0.01, "l2": 0.1},
    "lamb": {},
    "lars": {"trust_coefficient": 0.5},
    "lion": {},
    "nadam": {},
    "proximal_adagrad": {"l1": 0.01},
    "rmsprop": {"centered": True, **MOMENTUM},
    "rowwise_adagrad": {},
    "rowwise_adam": {},
    "sgd": {},
    "sgld": {"seed": 3},
    "signum": {},
}
MXNET_RULES = {
    **{name: {} for name in ("adadelta", "adagrad", "adam", "adamax", "ftml", "ftrl")},
    **{name: {} for name in ("groupadagrad", "lamb", "nadam", "sgld", "signum")},
    **dict.fromkeys(["lars", "nag"], MOMENTUM),
    "dcasgd": {"lamda": 20.0, **MOMENTUM},
    "lbsgd": {"batch_scale": 2, **MOMENTUM},
    "rmsprop": {"centered": True},
}

LOOPS = {
    **{name: Loop(rule(name, **options)) for name, options in RULES.items()},
    **{f"mxnet_{name}": Loop(of_mxnet(name, **options)) for name, options in MXNET_RULES.items()},
    "mxnet_sgd": Loop(scheduled_sgd),
    **{
        f"mindspore_{name}": Loop(of_mindspore(name, weight_decay=0.1))
        for name in ("ftrl", "lazyadam", "proximaladagrad")
    },
    "sgd_momentum": Loop(SGD),
    "ftrl_warm_start": Loop(rule("ftrl", keep_warm_start=True)),
    "dense_mode": Loop(rule("adam", sparse_mode="dense")),
    "narrow_slot": Loop(rule("adam", mu_dtype=jnp.bfloat16)),
    "schedule": Loop(lambda: jaxkv.adam(optax.linear_schedule(RATE, 0.0, 8))),
    "injected": Loop(lambda: optax.inject_hyperparams(jaxkv.adagrad)(RATE)),
    "chain": Loop(lambda: optax.chain(jaxkv.clip_by_global_norm(0.1), SGD())),
    "lazy": Loop(lambda: jaxkv.lazy(optax.amsgrad(RATE))),
    "partition": Loop(partitioned),
    "apply_if_finite": Loop(lambda: jaxkv.apply_if_finite(ADAM(), 5), bad_steps=(2, 3)),
    "accumulate": Loop(lambda: jaxkv.accumulate(ADAM(), 2)),
    # Beyond 4096 rows, the release's accumulated step had room for only a part of the table.
    "accumulate_large_table": Loop(lambda: jaxkv.accumulate(SGD(), 4), rows=5000),
    "accumulate_many_rows": Loop(
        lambda: jaxkv.accumulate(jaxkv.sgd(5.0), 4), rows=7000, wide_batch=1500
    ),
    # These have filled several blocks of the history, and momentum has died out in the oldest.
    "catch_up_sgd": Loop(
        rule("sgd", weight_decay=0.002, sparse_mode="catch_up", **MOMENTUM),
        steps_before=800,
        lags=True,
    ),
    "catch_up_adamw": Loop(
        rule("adamw", weight_decay=0.05, sparse_mode="catch_up"), steps_before=800, lags=True
    ),
    # Steps are smaller than the weights' last place, so the masters decide how they round.
    "master_bfloat16": Loop(lambda: jaxkv.adam(1e-3), jnp.bfloat16),
    "master_float16": Loop(lambda: jaxkv.sgd(1e-3), np.float16),
    "stochastic_rounding": Loop(rule("adagrad", multi_precision="stochastic"), jnp.bfloat16),
}
# These are made of stock optax's closures, so only their states pickle.
HOLD_CLOSURES = {"schedule", "injected", "chain", "lazy", "partition"}

# The release wrote these from two servers. As they stand here, they have none.
ON_SERVERS = {
    "servers_trainer": Training(ADAM),
    "servers_store": Store(ADAM),
}

CASES = {
    **LOOPS,
    "trainer": Training(rule("adagrad"), is_noisy=True),
    "trainer_loss_scale": Training(
        SGD,
        np.float16,
        bad_steps=(1,),
        options={"loss_scale": jaxkv.DynamicLossScale(64.0, period=3)},
    ),
    "trainer_sharded": Training(ADAM, devices=4, options={"shard": True}),
    "trainer_sharded_accumulate": Training(accumulating(ADAM), devices=4, options={"shard": True}),
    "trainer_compressed": Training(
        SGD, devices=2, make_store=compressing("2bit", 2), options={"sparse": False}
    ),
    "store": Store(ADAM),
    "store_2bit": Store(rule("sgd"), make_store=compressing("2bit", 2)),
    "store_1bit": Store(rule("sgd"), make_store=compressing("1bit", 2)),
    **ON_SERVERS,
}


def stack_loop(make_optimizer, **options):
    def declared():  # The releases needed no declaration, since they kept a value for each field.
        stacked = getattr(jaxkv, "stacked", lambda optimizer, _: optimizer)
        return stacked(make_optimizer(), {"table": True, "out": False})

    return Loop(make_optimizer if make_optimizer is ADAM else declared, is_stack=True, **options)


def stack_training(make_optimizer, devices=1, **options):
    options |= {"sparse": "rewrite"}
    return Training(make_optimizer, is_stack=True, devices=devices, options=options)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class SummingStore(jaxkv.KVStoreBase):
    """A store of the user's own, which only sums."""

    def broadcast(self, key, value):
        return self, value

    def pushpull(self, key, value):
        return self, sum(value[1:], value[0])


def averaging():
    return jaxkv.ema(ADAM(), decay=0.75)


CATCHING_UP = rule("adamw", weight_decay=0.05, sparse_mode="catch_up")
# 81e6be5 kept one value of their state for each field, and so stepped these to other weights.
BY_FIELD = {
    "stack_rowwise_adagrad": stack_loop(rule("rowwise_adagrad")),
    "trainer_stack_rowwise_adam": stack_training(rule("rowwise_adam")),
    "trainer_stack_sharded_rowwise": stack_training(rule("rowwise_adagrad"), 2, shard=True),
}
# Only 81e6be5 wrote these.
LATER_CASES = {
    "ema": Loop(averaging, averages=True),
    "max_norm": Loop(rule("sgd", max_norm=0.9)),
    "trainer_untrained": Training(ADAM, steps_before=0),
    "trainer_untrained_sharded": Training(ADAM, steps_before=0, devices=4, options={"shard": True}),
    "trainer_replicated": Training(ADAM, devices=2),
    "trainer_on_store": Training(
        ADAM, make_store=lambda: jaxkv.create("device"), options={"update_on_kvstore": True}
    ),
    "trainer_custom_store": Training(ADAM, make_store=SummingStore, options={"sparse": False}),
    "trainer_without_store": Training(ADAM, make_store=lambda: None),
    "trainer_dense": Training(ADAM, options={"sparse": False}),
    "trainer_ema": Training(averaging),
    "trainer_catch_up": Training(CATCHING_UP),
    "trainer_packed": Training(ADAM, options={"pack": True}),
    "trainer_sharded_packed": Training(ADAM, devices=4, options={"shard": True, "pack": True}),
    "trainer_sharded_catch_up": Training(CATCHING_UP, devices=4, options={"shard": True}),
    "trainer_offloaded": Training(ADAM, options={"offload": True}),
    "store_catch_up": Store(CATCHING_UP),
    "store_donating": Store(ADAM, make_store=lambda: jaxkv.create("local", donate=True)),
    "stack_adam": stack_loop(ADAM),
    "stack_accumulate": stack_loop(accumulating(rule("adagrad"))),
    "stack_catch_up": stack_loop(CATCHING_UP, lags=True),
    "trainer_stack_accumulate": stack_training(accumulating(rule("adagrad"))),
    "trainer_stack_catch_up": stack_training(CATCHING_UP),
    "trainer_stack_packed": stack_training(ADAM, pack=True),
    "trainer_stack_sharded": stack_training(ADAM, 2, shard=True),
    **BY_FIELD,
}
RELEASES = {"6a60baa": CASES, "81e6be5": CASES | LATER_CASES}


def on_servers(name, num_servers):
    make_store = functools.partial(jaxkv.create, "dist_async", num_servers=num_servers)
    return dataclasses.replace(ON_SERVERS[name], make_store=make_store)


def small_objects():
    """What pickles and is neither an optimizer nor the state of a run."""
    rows = jaxkv.RowSparse([4, 1, 4], wave((3, 2), 0), (6, 2))
    schedules = {
        "FactorScheduler": {"step": 2, "factor": 0.5},
        "MultiFactorScheduler": {"step": [2, 5], "factor": 0.5},
        "PolyScheduler": {"max_update": 9, "warmup_steps": 2},
        "CosineScheduler": {"max_update": 9},
    }
    return {
        "rows": rows,
        "merged_rows": rows.coalesce(),
        "loss_scale": jaxkv.DynamicLossScale(64.0, period=2, factor=4.0).adjust(True),
        "schedules": {name: mxnet.create_schedule(name, **o) for name, o in schedules.items()},
        "errors": [jaxkv.KVStoreError("store"), jaxkv.WorkerError("worker")],
    }


def use_small_objects(objects):
    # Decay by entry shows whether merged rows still know how often each was listed.
    optimizer, table = jaxkv.sgd(RATE, weight_decay=0.5, decay_per="entry"), jnp.ones((6, 2))

    @jax.jit
    def use(objects):
        found = {"loss_scale": objects["loss_scale"].adjust(True).scale(1.0)}
        for name in "rows", "merged_rows":
            updates, _ = optimizer.update(objects[name], optimizer.init(table), table)
            found[name] = optax.apply_updates(table, updates)
        return found

    found = use({name: objects[name] for name in ("rows", "merged_rows", "loss_scale")})
    for name, schedule in objects["schedules"].items():
        found[name] = jax.jit(jax.vmap(schedule.__call__))(np.arange(1, 9))
    return {name: np.asarray(array) for name, array in found.items()}
