"""`Trainer.apply` gives what plain JAX does, and never builds a sharded table without a word."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxkv
from jaxkv.autodiff import call_on_views
from tests.store.helpers import bytes_sent
from tests.tables.file_table import FileTable

ROWS, WIDTH = 4003, 32  # Large enough to warn, and with padding on four devices.
# Small whole numbers make every sum exact, and give many ties. No row is like padding.
TABLE = np.random.default_rng(0).integers(1, 4, (ROWS, WIDTH)).astype(np.float32)
BIAS = np.arange(ROWS, dtype=np.float32) % 3
PARAMS = {"table": TABLE, "bias": BIAS}
IDS = np.int32([5, ROWS - 1, 0, 5])
WILD_IDS = np.int32([2, -1, ROWS, -ROWS - 1, 2**31 - 1, -(2**31), ROWS - 2, 7])
QUERIES = np.random.default_rng(1).integers(-1, 2, (4, WIDTH)).astype(np.float32)


def sharded(params=PARAMS, loss=lambda p, i: p["table"][i].sum(), **options):
    shard = jax.tree.map(lambda _: True, params)
    trainer = jaxkv.Trainer(loss, jaxkv.sgd(0.5), shard=shard, **options)
    return trainer, trainer.init(params)


def applied(fn, batch, params=PARAMS):
    trainer, state = sharded(params)
    return trainer.apply(fn, state, batch)


def each(functions):
    """One function for all, which compiles much faster than one for each."""
    return lambda p, batch: {name: f(p["table"], batch) for name, f in functions.items()}


def check(fn, batch, params=PARAMS, rtol=0):
    found, expected = applied(fn, batch, params), jax.jit(fn)(params, batch)
    chex.assert_trees_all_equal_shapes_and_dtypes(found, expected)
    chex.assert_trees_all_close(*jax.device_get((found, expected)), rtol=rtol)


def costs(fn, batch, rows):
    """A device's bytes of scratch, and the bytes that it sends."""
    trainer, state = sharded({"table": np.zeros((rows, WIDTH), np.float32)})
    table = state.table
    arguments = table, trainer._workers.place(batch, "", state.step)
    program = jax.jit(lambda table, batch: call_on_views(fn, table.views(), batch))
    scratch = program.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
    return scratch, bytes_sent(program, *arguments)


@jax.custom_jvp
def doubled_jvp(table, ids, scale):
    return scale * table[ids]


doubled_jvp.defjvp(lambda x, dx: (doubled_jvp(*x), 2 * dx[2] * x[0][x[1]]))


@jax.custom_vjp
def reversed_vjp(table, ids, scale):
    return scale * table[ids]


reversed_vjp.defvjp(
    lambda table, ids, scale: (scale * table[ids], table[ids]),
    lambda rows, g: (None, None, -(g * rows).sum()),
)


def walk(table, start, read=lambda table, i: table[i]):
    """The condition reads rows too, and decides on the number of turns."""

    def body(carry):
        return carry[0] + 1, carry[1] + read(table, carry[0]).sum()

    return lax.while_loop(lambda c: c[1] + table[c[0], 0] < 260, body, (start, 0.0))


def windows(table, ids, mode):
    numbers = lax.GatherDimensionNumbers((1, 2), (), (0,))
    return lax.gather(table, ids[:, None], numbers, (3, 5), mode=mode, fill_value=-7)


def branch_of_each(table, ids, read):
    return jax.vmap(lambda i: lax.cond(i > 0, read, lambda t, i: -read(t, i), table, i))(ids)


LOOKUPS = {
    "while": lambda t, i: walk(t, i[0]),
    "while for each id": lambda t, i: jax.vmap(lambda one: walk(t, one))(i),
    "carried": lambda t, i: lax.while_loop(
        lambda c: c[0] < 9, lambda c: (c[0] + c[1][i[0], 0], c[1]), (0.0, t)
    )[0],
    "custom_jvp": lambda t, i: doubled_jvp(t, i, 3.0),
    "custom_vjp": lambda t, i: reversed_vjp(t, i, 3.0),
    "nested": lambda t, i: lax.map(
        jax.checkpoint(lambda one: walk(t, one, lambda t, k: reversed_vjp(t, k, 1.0))), i
    ),
    "branch for each id": lambda t, i: branch_of_each(t, i, lambda t, k: doubled_jvp(t, k, 1.0)),
    "columns": lambda t, i: (t[i, :8], t[i, 3], t[i, i % WIDTH], t[:, 2:9][i], t.T[:, i]),
    "constants": lambda t, i: (t[3], t[:5], t[3, 4], t[-9::4, 1::2], t[:0, :2], t[i[:0], :2]),
    "traced": lambda t, i: (t[i[1], 4:], lax.dynamic_slice(t, (i[2], i[0]), (3, 4))),
    "filled": lambda t, i: t.at[i, 2:4].get(mode="fill", fill_value=-7),
    "windows": lambda t, i: (windows(t, i, "fill"), windows(t, i, "clip")),
    "narrow ids": lambda t, i: jnp.take(t.T, i.astype(np.uint8), axis=1),
    "changed first": lambda t, i: (2 * t + 1).astype(jnp.int8)[1:][i],
    "changed, then in a loop": lambda t, i: lax.map(functools.partial(jnp.take, -t, axis=0), i),
}


def test_lookups_anywhere_and_of_parts_of_rows():
    check(each(LOOKUPS), WILD_IDS)


@pytest.mark.slow
def test_the_cost_of_lookups_does_not_grow_with_the_table():
    assert costs(each(LOOKUPS), IDS, ROWS) == costs(each(LOOKUPS), IDS, 10 * ROWS)


def test_an_external_table_gives_only_the_rows_whose_parts_are_read(tmp_path):
    optimizer = jaxkv.sgd(0.5)
    table = FileTable(tmp_path, optimizer, {"table": TABLE})
    trainer = jaxkv.Trainer(lambda p, i: p["table"][i].sum(), optimizer, devices=jax.devices()[:1])
    fn = each({"columns": LOOKUPS["columns"]})

    found = trainer.apply(fn, trainer.init(table), IDS)

    chex.assert_trees_all_equal(found, fn(PARAMS, IDS))
    assert [list(ids) for pull in table.pulls for ids in pull.values()] == [[0, 5, ROWS - 1]]


def test_a_derivative_of_apply_follows_custom_rules():
    trainer, state = sharded()

    def fn(params, scale):
        rows = doubled_jvp(params["table"], IDS, scale) + 5 * reversed_vjp(TABLE, IDS, scale)
        return rows.sum() + jax.nn.relu((scale * QUERIES) @ params["table"].T).sum()

    with pytest.warns(UserWarning, match="doubled_jvp|custom_jvp"):
        found = jax.grad(lambda x: trainer.apply(fn, state, x))(jnp.float32(1))
    assert found == jax.grad(fn, 1)(jax.device_put(PARAMS), jnp.float32(1))


def top(scores):
    return lax.top_k(scores, 20)


def unit(table):
    return table / jnp.linalg.norm(table, axis=1, keepdims=True)


SCORES = {
    "top": lambda t, q: top(q @ t.T),
    "below zero": lambda t, q: (top(-(abs(q) @ t.T)), top(t @ q[0]), top(q[:3] @ t.T)),
    "other axes": lambda t, q: lax.top_k(
        jnp.einsum("nd,abd->anb", t, q.reshape(2, 2, -1)), 5, axis=1
    ),
    "cast": lambda t, q: top(q.astype(jnp.bfloat16) @ t.astype(jnp.bfloat16).T),
    "tower": lambda t, q: top(q[:, :4] @ (jax.nn.relu(t - 2) @ QUERIES.T).T),
    "some rows": lambda t, q: top(q @ t[1:].T),
    "some columns": lambda t, q: (q[:, 1:] @ t[2:-1, 1:].T).argmin(1),
    "masked": lambda t, q: top(jnp.where(jnp.arange(len(t))[None] % 3 > 0, q @ t.T, -jnp.inf)),
    "seen": lambda t, q: top((q @ t.T).at[jnp.arange(4), IDS].set(99)),
    "first of equals": lambda t, q: ((q @ t.T).argmax(1), (-t).argmax(0), (t > 2).argmin(0)),
    "picked": lambda t, q: jnp.take_along_axis(q @ t.T, WILD_IDS.reshape(4, 2), axis=1),
    "returned": lambda t, q: (q @ t.T, t.sum(axis=1), t[:, 0].argsort()),
    "reduced": lambda t, q: ((t + 1).sum(), t.min(0), (-t).max(), (t > 0).all(), (t < 1).any()),
    "no infinity": lambda t, q: t.astype(jnp.float8_e4m3fn).argmin(0),
    "integers": lambda t, q: (t.astype(np.int32).prod(0), t.astype(np.uint8).min()),
    "summed over rows": lambda t, q: ((q @ t.T) + 1) @ (t + 1),
    "in a loop": lambda t, q: lax.map(lambda one: top(t @ one), q),
}


@pytest.mark.slow
def test_work_on_every_row_is_exact_with_its_ties():
    check(each(SCORES), QUERIES)


def test_padding_that_becomes_nan_is_left_out():
    functions = {
        "attention": lambda t, q: jax.nn.softmax(q @ unit(t).T) @ unit(t),
        "logsumexp": lambda t, q: jax.nn.logsumexp(q @ unit(t).T + 9, axis=1),
        "looked up": lambda t, q: unit(t)[IDS],
        "mean": lambda t, q: unit(t).mean(0),
    }
    check(each(functions), QUERIES, rtol=1e-5)


def test_padding_stays_out_of_a_derivative_of_apply():
    trainer, state = sharded()

    def fn(params, queries):
        scores = queries @ unit(params["table"]).T
        return jnp.log(top(queries @ params["table"].T)[0]).sum() + jnp.log(scores).mean()

    found = jax.grad(lambda x: trainer.apply(fn, state, x))(1 + abs(jnp.asarray(QUERIES)))

    expected = jax.grad(fn, 1)(jax.device_put(PARAMS), 1 + abs(QUERIES))
    np.testing.assert_allclose(found, expected, rtol=1e-5, equal_nan=False)


@pytest.mark.parametrize("row", [1, 2, ROWS - 1])
def test_a_nan_in_any_shard_is_the_maximum(row):
    table = TABLE.copy()
    table[row, 0] = np.nan

    def fn(params, _):
        return params["table"].max(0), params["table"].argmin(0)

    # NumPy is the oracle, as JAX 0.10's own maximum loses a NaN on a CPU.
    np.testing.assert_array_equal(applied(fn, IDS, {"table": table}), fn({"table": table}, IDS))


def test_a_score_that_is_looked_up_equals_itself_among_all_scores():
    def is_among(params, queries):
        scores = queries @ unit(params["table"]).T
        return (scores == scores[jnp.arange(4), IDS][:, None]).any(axis=1)

    assert applied(is_among, np.random.default_rng(2).normal(size=(4, WIDTH))).all()


@pytest.mark.parametrize("rows", [ROWS, 100_003])
def test_a_bias_for_each_row_joins_the_scores(rows):
    params = {"table": np.resize(TABLE, (rows, WIDTH)), "bias": np.resize(BIAS, rows)}

    check(lambda p, q: top(q @ p["table"].T + p["bias"][None]), QUERIES, params)


@pytest.mark.parametrize("name", ["top", "some rows", "masked", "picked"])
def test_scoring_every_row_takes_about_the_scores(name):
    rows = 40_003
    scratch, sent = costs(each({name: SCORES[name]}), QUERIES, rows)

    assert max(scratch, sent) <= 1.5 * len(QUERIES) * rows * 4


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda t, q: (jnp.cumsum(t, axis=0)[-1], t[::-1][0]), r"table of shape \(4003, 32\)"),
        (lambda t, q: jnp.sort(2 * t, axis=0)[0], "`sort` at .*test_apply_reads_rows.py"),
        (lambda t, q: t, "the function's result"),
        (lambda t, q: top(jnp.tile(q, (8, 1)) @ t.T), "as large as .*fewer queries"),
    ],
)
def test_what_must_be_put_together_warns_once(fn, words):
    with pytest.warns(UserWarning, match=words) as caught:
        check(each({"only": fn}), QUERIES)

    assert [warning.filename for warning in caught] == [__file__]


def test_a_small_table_and_a_result_that_is_dropped_do_not_warn():
    check(lambda p, _: (p["bias"][::-1], p["table"][::-1])[0], IDS)


def tied(params, ids):
    return (params["table"][ids] @ params["table"].T).mean()


def projected(params, ids):
    return (QUERIES @ params["table"].T).mean()


def with_a_whole_metric(params, ids):
    return params["table"][ids].sum() + lax.stop_gradient(jnp.sort(params["table"], 0)[0, 0])


@pytest.mark.parametrize("loss", [tied, projected, with_a_whole_metric])
def test_a_step_that_puts_a_table_together_warns_once(loss):
    trainer, state = sharded({"table": TABLE}, loss)

    with pytest.warns(UserWarning, match="test_apply_reads_rows.py") as caught:
        trainer.step(state, IDS)

    assert len({str(warning.message) for warning in caught}) == 1


@pytest.mark.parametrize("options", [{"shard": True}, {"shard": {"table": True}, "sparse": False}])
def test_a_dense_leaf_that_ends_up_unsplit_or_was_asked_for_does_not_warn(options):
    trainer = jaxkv.Trainer(projected, jaxkv.sgd(0.5), **options)

    _, metrics = trainer.step(trainer.init({"table": TABLE}), IDS)

    np.testing.assert_allclose(metrics["loss"], projected(PARAMS, IDS), rtol=1e-6)


def test_a_step_reads_frozen_parts_and_scores_for_metrics_in_place():
    def loss(params, ids):
        table = params["table"]
        weights = lax.stop_gradient(table)[ids, :1]
        return (weights * table[ids]).sum(), {"nearest": (table[ids] @ table.T).argmax(axis=1)}

    trainer, state = sharded({"table": TABLE}, loss, has_aux=True)
    state, metrics = trainer.step(state, IDS)

    gradient, expected = jax.grad(loss, has_aux=True)({"table": jnp.asarray(TABLE)}, IDS)
    np.testing.assert_array_equal(metrics["nearest"], expected["nearest"])
    np.testing.assert_array_equal(trainer.params(state)["table"], TABLE - 0.5 * gradient["table"])
