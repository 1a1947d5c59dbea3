"""Runs drawn from a seed match stock optax on dense float32 gradients, or are refused."""

import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv

ROWS, WIDTH, STEPS = 9001, 2, 7  # More rows than `accumulate` takes in a round.
RATE = optax.linear_schedule(0.05, 0.02, STEPS)
RULES = {
    "sgd": {},
    "sgd with momentum": {"momentum": 0.8},
    "adam": {},
    "adamw": {"weight_decay": 0.2},
    "adagrad": {},
    "rmsprop": {"momentum": 0.5},
    "lion": {},
}
LINKS = {
    "clip": optax.clip(1.5),
    "decay": optax.add_decayed_weights(0.1),
    "momentum": optax.trace(0.5),
    "scale": optax.scale(0.7),
    "zero_nans": optax.stateless_with_tree_map(lambda u, _: jnp.where(jnp.isnan(u), 0, u)),
}
WRAPPERS = [
    *["accumulate"] * 4,
    *["norm", "finite", "partition", "after scale", "after zero_nans"],
    *["before clip", "before decay", "before momentum", "before scale"],
]


@dataclasses.dataclass
class Draw:
    rule: str
    mode: str
    dtype: str
    wrappers: list
    sizes: list
    layouts: list
    saved_at: int
    spoilt: int

    @classmethod
    def of(cls, seed):
        draw = random.Random(seed)
        sizes = draw.sample([1, 12, 700, 6000], 2)
        return cls(
            rule=draw.choice(list(RULES)),
            mode=draw.choice(["lazy", "dense", "catch_up"]),
            dtype=draw.choice(["float32", "float32", "float16", "bfloat16"]),
            wrappers=draw.sample(WRAPPERS, draw.randint(1, 3)),
            sizes=draw.choices(sizes, k=STEPS),
            layouts=draw.choices([(1, False), (1, False), (2, False), (3, True)], k=2),
            saved_at=draw.randrange(STEPS),
            spoilt=draw.randrange(2 * STEPS),
        )

    def may_be_refused(self):
        changed_after = "after scale" in self.wrappers
        if self.mode != "catch_up":
            return changed_after and self.dtype != "float32"
        inexact = {"before decay", "before momentum", "after scale", "after zero_nans"}
        return self.rule == "lion" or bool(inexact & set(self.wrappers))


def lazily(tx):
    """Keeps the weights and state of the table's rows whose gradient is zero."""

    def update(grads, state, params):
        updates, new = tx.update(grads, state, params)
        if jnp.shape(jax.tree.leaves(grads)[-1]) != (ROWS, WIDTH):
            return updates, new
        touched = jnp.any(grads["table"] != 0, axis=1, keepdims=True)
        keep = lambda x, old: jnp.where(touched, x, old) if x.shape[:1] == (ROWS,) else x  # noqa: E731
        return jax.tree.map(lambda u: keep(u, 0), updates), jax.tree.map(keep, new, state)

    return optax.GradientTransformation(tx.init, update)


def optimizers(draw):
    """Ours, and the oracle. With "catch_up", all of the oracle is dense."""
    name, settings = draw.rule.split()[0], RULES[draw.rule]
    ours = getattr(jaxkv, name)(RATE, **settings, sparse_mode=draw.mode)
    stock = getattr(optax, name)(RATE, **settings)
    stock = lazily(stock) if draw.mode == "lazy" else stock
    for wrapper in draw.wrappers:
        place, _, link = wrapper.partition(" ")
        if wrapper == "accumulate":
            ours, stock = jaxkv.accumulate(ours, 2), optax.MultiSteps(stock, 2)
        elif wrapper == "norm":
            ours = optax.chain(jaxkv.clip_by_global_norm(9.0), ours)
            stock = optax.chain(optax.clip_by_global_norm(9.0), stock)
        elif wrapper == "finite":
            ours = jaxkv.apply_if_finite(ours, 3)
        elif wrapper == "partition":
            labels = {"table": 0, "bias": 1}
            ours = jaxkv.partition({0: ours, 1: optax.sgd(0.01)}, labels)
            stock = optax.partition({0: stock, 1: optax.sgd(0.01)}, labels)
        elif place == "after":
            ours, stock = (
                optax.chain(ours, jaxkv.lazy(LINKS[link])),
                optax.chain(stock, LINKS[link]),
            )
        else:
            ours = optax.chain(jaxkv.lazy(LINKS[link]), ours)
            stock = optax.chain(
                LINKS[link] if draw.mode == "catch_up" else lazily(LINKS[link]), stock
            )
    return ours, stock


def outcome(seed, directory):
    draw, rng = Draw.of(seed), np.random.default_rng(seed)
    # With narrow weights the loss is linear, so that their rounding does not reach the gradient.
    curvature = 0.05 if draw.dtype == "float32" else 0

    def loss_fn(params, batch):
        rows = params["table"][batch["ids"]].astype(jnp.float32)
        return jnp.sum(rows * batch["slopes"] + curvature * rows**2) + params["bias"] ** 2

    batches = [
        {"ids": rng.integers(ROWS, size=n), "slopes": rng.integers(4, 16, (n, WIDTH)) / 8}
        for n in draw.sizes
    ]
    table = jnp.asarray(rng.uniform(-1, 1, (ROWS, WIDTH)), draw.dtype)
    params = {"table": table, "bias": jnp.float32(3)}

    def trainer_on(devices, shard):
        return jaxkv.Trainer(loss_fn, ours, devices=jax.devices()[:devices], shard=shard)

    try:
        ours, stock = optimizers(draw)
        trainer = trainer_on(*draw.layouts[0])
        state = trainer.init(params)
        for number, batch in enumerate(batches):
            if number == draw.saved_at:
                jaxkv.save(directory / "run", state)
                trainer = trainer_on(*draw.layouts[1])
                state = jaxkv.restore(directory / "run", trainer.init(params))
            if number == draw.spoilt:
                state, _ = trainer.step(state, batch | {"slopes": batch["slopes"] * np.nan})
            state, _ = trainer.step(state, batch)
    except ValueError as error:
        assert draw.may_be_refused(), draw
        assert any(x in str(error) for x in ("no exact form", "update_scale", "must come last"))
        return "refused"

    weights = jax.tree.map(jnp.float32, params)
    oracle_state, update = stock.init(weights), jax.jit(stock.update)
    for batch in batches:
        updates, oracle_state = update(jax.grad(loss_fn)(weights, batch), oracle_state, weights)
        weights = optax.apply_updates(weights, updates)
    found, rounding = trainer.params(state), float(jnp.finfo(draw.dtype).eps)
    for name, expected in weights.items():
        np.testing.assert_allclose(
            np.float32(found[name]), expected, rounding, 2e-5 + rounding / 16, err_msg=str(draw)
        )
    return "matched"


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(4), marks=pytest.mark.slow),
        pytest.param(range(4, 14), marks=pytest.mark.exhaustive),
    ],
)
def test_each_draw_matches_or_is_refused(seeds, tmp_path):
    outcomes = [outcome(seed, tmp_path) for seed in seeds]
    assert outcomes.count("matched") >= len(seeds) / 2
