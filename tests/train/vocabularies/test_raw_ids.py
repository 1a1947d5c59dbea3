"""A trainer on raw ids gives each key the weights that it would have with a row of its own."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxkv
from jaxkv import Vocabulary
from tests.tables.mesh.runs import assert_close
from tests.train.test_stores import Wrapping
from tests.train.vocabularies import stream
from tests.train.vocabularies.stream import ROWS, make_batches, make_params, make_trainer, trained

BATCHES, ADAM, slow = make_batches(), jaxkv.adam(0.01), pytest.mark.slow


def momentum(mode):
    return jaxkv.sgd(0.01, momentum=0.9, weight_decay=0.1, sparse_mode=mode)


def run(optimizer, oracle=None, dtype="float32", **options):
    trainer = make_trainer(optimizer, **options)
    state, known = trained(trainer, trainer.init(make_params(dtype=dtype)), BATCHES)
    stream.assert_matches_oracle(trainer.params(state), known, oracle or optimizer, BATCHES, dtype)
    return trainer, state


@pytest.fixture(scope="module")
def alone():
    return run(ADAM)


LAYOUTS = [
    {"offload": True},
    {"devices": 4, "shard": True},
    pytest.param({"devices": 4}, marks=slow),
    pytest.param({"devices": 2, "shard": True, "pack": True}, marks=slow),
]


def on_host(state):
    return jax.tree.map(
        lambda x: x.to_host() if hasattr(x, "to_host") else np.array(x),
        state.to_portable(),
        is_leaf=lambda x: hasattr(x, "to_host"),
    )


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
@pytest.mark.slow
def test_each_layout_trains_skips_and_resumes_alike(options, alone, tmp_path):
    trainer = make_trainer(ADAM, **options)
    state, _ = trained(trainer, trainer.init(make_params()), BATCHES[:5])
    before = on_host(state)

    state, metrics = trainer.step(state, BATCHES[6] | {"y": BATCHES[6]["y"] * np.nan})

    assert metrics["skipped"] and not metrics["item/admitted"]
    chex.assert_trees_all_equal(on_host(state), before)
    jaxkv.save(tmp_path / "run", state)
    for own in trainer, alone[0]:
        state, known = trained(
            own, jaxkv.restore(tmp_path / "run", own.template(make_params)), BATCHES[5:]
        )
        assert known[-1] == stream.rows_by_key(alone[1])
        assert_close(own.params(state), alone[0].params(alone[1]))
        assert_close(*(x.apply(stream.predict, y, BATCHES[0]) for x, y in [(own, state), alone]))


CASES = {
    "catching up": (momentum("catch_up"), momentum("dense")),
    "accumulating": (jaxkv.accumulate(jaxkv.sgd(0.01, weight_decay=0.1, decay_per="entry"), 3),),
    "master": (jaxkv.rowwise_adagrad(0.01, initial_accumulator_value=0.5), None, jnp.bfloat16),
    "stock": (jaxkv.lazy(optax.yogi(0.01)),),
}


@slow
@pytest.mark.parametrize("options", [{}, {"devices": 2, "shard": True}], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_a_reused_row_starts_afresh(case, options):
    run(*CASES[case], **options)


def test_a_reused_row_has_no_average_of_the_old_key():
    vocabularies = {"id": Vocabulary(2, initializer=jax.nn.initializers.ones)}
    optimizer = jaxkv.ema(jaxkv.sgd(1.0), 0.75)
    trainer = jaxkv.Trainer(
        lambda t, x: t[x["id"]].sum(),
        optimizer,
        devices=jax.devices()[:1],
        vocabularies=vocabularies,
    )

    state, history = trainer.fit(
        trainer.init(np.zeros(2, "f")), [{"id": [x]} for x in "aab"], progress=False
    )

    assert jaxkv.averaged(trainer.params(state), state).tolist() == [0.75, 0]
    counts = [
        history[f"id/{kind}"].tolist() for kind in ("rows_in_use", "admitted", "evicted", "refused")
    ]
    assert counts == [[1, 1, 1], [1, 0, 1], [0, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize("options", [{"offload": True}, {"devices": 4, "shard": True}], ids=str)
def test_growing_keeps_every_keys_weights(alone, options, tmp_path):
    jaxkv.save(tmp_path / "run", alone[1])
    larger = make_trainer(ADAM, rows=100, **options)

    state = jaxkv.restore(tmp_path / "run", larger.template(make_params(100)), grow=True)

    found, expected = (
        stream.weights_by_key(x.params(y), stream.rows_by_key(y))
        for x, y in [(larger, state), alone]
    )
    chex.assert_trees_all_equal(found, expected)
    assert state.vocabularies["item", "history"].num_rows == 100


def reading(read, rows=9, **vocabularies):
    vocabularies = vocabularies or {"a": Vocabulary(rows, initializer=jax.nn.initializers.ones)}
    options = {"vocabularies": vocabularies, "devices": jax.devices()[:1]}
    trainer = jaxkv.Trainer(lambda p, x: jnp.sum(read(p, x)), jaxkv.sgd(0.0), **options)
    return trainer, trainer.init({"t": np.zeros((9, 9), "f"), "w": np.zeros((9, 9), "f")})


FRAME = pd.DataFrame({"a": ["x", "y", "x"], "b": [1, 2, 3]})


def joined(x):
    return jnp.stack([x["a"], x["b"]], 1)


@pytest.mark.parametrize(
    "read",
    [
        lambda p, x: (jnp.tanh(p["t"]) @ p["w"])[x["a"]],
        lambda p, x: jax.lax.map(lambda i: p["t"][i], x["a"]) + p["w"][x["b"]],
        lambda p, x: jnp.take_along_axis(p["w"][:3] @ p["t"].T, x["a"][:, None], axis=1),
        lambda p, x: p["t"][x["a"], x["b"]] + p["w"][jnp.sum(x["a"] >= 0)].sum(),
        lambda p, x: jax.nn.one_hot(x["a"], 9) @ p["t"] @ p["w"],
        lambda p, x: optax.softmax_cross_entropy(p["w"][:3] @ p["t"].T, jax.nn.one_hot(x["a"], 9)),
        lambda p, x: p["t"][joined(x)[:, 0]] + p["w"][joined(x)[:, 1]],
        lambda p, x: p["t"][joined(x).astype(float)[:, 0].astype(int)],
        lambda p, x: p["t"][jnp.concatenate([x["a"], x["a"]])] + p["w"][jnp.argmin(x["a"]), 0],
    ],
)
def test_only_the_tables_that_are_read_by_the_rows_start_afresh(read):
    trainer, state = reading(read)

    params = trainer.params(trainer.step(state, FRAME)[0])

    assert params["t"][:, 0].tolist() == [1, 1] + [0] * 7 and not params["w"].any()


def plain(p, x):
    return p["t"][x["a"]]


@pytest.mark.parametrize(
    ("make", "batch", "error", "words"),
    [
        (lambda: reading(plain), {"a": np.ones(2, "f")}, TypeError, r"\['a'\].*float32"),
        (lambda: reading(plain), {"b": np.arange(2)}, ValueError, r"columns \['a'\].*has \['b'\]"),
        (lambda: reading(plain, rows=10), FRAME, ValueError, "'t'.*needs 10 rows"),
        (lambda: reading(lambda p, x: p["t"][x["a"] + 1]), FRAME, ValueError, "tables="),
        (lambda: reading(lambda p, x: p["t"][::-1][x["a"]]), FRAME, ValueError, "tables="),
        *[
            (lambda read=read: reading(read), FRAME, ValueError, "tables=")
            for read in (
                lambda p, x: p["t"][jnp.stack([x["a"], x["a"] + 4])],
                lambda p, x: p["t"][x["b"], x["a"]],
                lambda p, x: p["t"][0, x["a"]],
                lambda p, x: p["t"].reshape(27, 3)[x["a"]],
                lambda p, x: jax.lax.map(lambda layer: layer[x["a"]], p["t"]),
                lambda p, x: p["t"][joined(x).reshape(-1)[1::2]],
            )
        ],
        (lambda: reading(plain), {"a": np.uint32([1, 2])}, TypeError, "keys or pairs of ids"),
        (lambda: reading(lambda p, x: p["t"][x["b"]]), FRAME, ValueError, "looks up no parameter"),
        (
            lambda: reading(
                lambda p, x: plain(p, x) + p["t"][x["b"]], a=Vocabulary(9), b=Vocabulary(9)
            ),
            FRAME,
            ValueError,
            "two vocabularies",
        ),
    ],
)
def test_bad_input_is_refused_and_the_state_stays(make, batch, error, words):
    trainer, state = make()

    with pytest.raises(error, match=words):
        trainer.step(state, batch)

    assert not state.is_consumed and state.vocabularies["a"].size == 0


def test_growth_goes_by_which_tables_were_looked_up_and_not_by_their_sizes(tmp_path):
    def start(rows):
        trainer = jaxkv.Trainer(
            lambda p, x: plain(p, x).sum(), jaxkv.sgd(1.0), vocabularies={"a": Vocabulary(rows, 2)}
        )
        return trainer, trainer.init({"t": np.zeros(rows + 3), "w": np.arange(rows, dtype="f")})

    trainer, state = start(4)
    jaxkv.save(tmp_path, trainer.step(state, {"a": ["unknown"]})[0])
    trainer, state = start(6)
    params = trainer.params(jaxkv.restore(tmp_path, state, grow={"t": True, "w": "append"}))

    assert (params["t"][-1], params["w"].tolist()) == (-1, [0, 1, 2, 3, 4, 5])


@pytest.mark.slow
def test_a_bad_batch_leaves_an_offloaded_run_where_it_was():
    trainer = make_trainer(ADAM, offload=True)
    good, _ = trainer.fit(trainer.init(make_params()), BATCHES[:3], progress=False)
    bad = {name: x[:-1] if name == "user" else x for name, x in BATCHES[3].items()}

    with pytest.raises((TypeError, ValueError)) as caught:
        trainer.fit(trainer.init(make_params()), [*BATCHES[:3], bad], progress=False)

    assert caught.value.state.step == good.step
    chex.assert_trees_all_equal(trainer.params(caught.value.state), trainer.params(good))


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="must be a dict"):
        make_trainer(ADAM, vocabularies=Vocabulary(9))
    with pytest.raises(ValueError, match="each column once"):
        make_trainer(ADAM, vocabularies={"a": Vocabulary(9), ("a", "b"): Vocabulary(9)})
    with pytest.raises(jaxkv.KVStoreError, match="hash_ids"):
        make_trainer(ADAM, kvstore=Wrapping())


def test_the_step_that_first_refuses_a_key_warns():
    trainer, state = reading(plain, a=Vocabulary(9, evict=None))
    for start in 0, 2, 5:
        state, _ = trainer.step(state, {"a": np.arange(start, start + 3)})

    with pytest.warns(UserWarning, match="'a' of 9 rows refuses new keys.*evict=None"):
        state, metrics = trainer.step(state, {"a": np.arange(7, 10)})

    assert (metrics["a/refused"], metrics["a/rows_in_use"]) == (2, 8)


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"devices": 4, "shard": True}, marks=slow)], ids=str
)
@pytest.mark.parametrize(
    "optimizer", [ADAM, pytest.param(momentum("catch_up"), marks=slow)], ids=["lazy", "catch_up"]
)
def test_a_step_costs_only_its_rows(optimizer, options):
    trainer = make_trainer(optimizer, rows=ROWS * 20_000, **options)

    report = jaxkv.audit(trainer.lower(trainer.template(make_params(ROWS * 20_000)), BATCHES[0]))

    assert report.ok and report.scratch_bytes < 2_000_000
