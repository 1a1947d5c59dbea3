"""Moving lookups gives `jax.grad`'s gradient, as rows wherever the work keeps rows apart."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkv
from tests.autodiff import programs
from tests.autodiff.programs import FIELDS, MIXING, ROW_WISE, STACKINGS, WIDTH, normalize
from tests.sparse.helpers import checked_grad, is_sparse, listed, normal

ROWS = 40


def slow_after(count, cases):
    marks = [() if i < count else pytest.mark.slow for i in range(len(cases))]
    return [pytest.param(case, marks=mark) for case, mark in zip(cases, marks, strict=True)]


def scratch_of(loss, rows, is_stack):
    optimizer = jaxkv.adagrad(0.1)

    def step(params, state, ids):
        updates, state = optimizer.update(jaxkv.grad(loss)(params, ids), state)
        return optax.apply_updates(params, updates), state

    table = jax.ShapeDtypeStruct((*[FIELDS] * is_stack, rows, WIDTH), np.float32)
    params = programs.params_of(1) | {"table": table}
    arguments = params, jax.eval_shape(optimizer.init, params), programs.ids_of(rows)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(*arguments).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def has_single_rows(gradient):
    return is_sparse(gradient) and gradient.values.shape[1:] == (WIDTH,)


def check(works, read="index", nesting="plain", stacking=None):
    loss = programs.loss_of(works, read, nesting, stacking)
    params = programs.params_of(ROWS, stacking is not None)
    gradient = checked_grad(loss, params, programs.ids_of(ROWS))["table"]
    assert has_single_rows(gradient) == MIXING.keys().isdisjoint(works)
    return loss


@pytest.mark.parametrize("seed", slow_after(4, range(20)))
def test_drawn_programs(seed):
    works, *_, stacking = drawn = programs.drawn(seed)
    loss = check(*drawn)
    if MIXING.keys().isdisjoint(works):  # One column of the table would take 16 MB.
        assert scratch_of(loss, 4_000_000, stacking is not None) < 100_000


@pytest.mark.parametrize("work", [*ROW_WISE, *MIXING])
def test_each_piece_of_work(work):
    check([work])


@pytest.mark.parametrize("stacking", slow_after(4, list(STACKINGS)))
def test_each_way_to_read_a_stack(stacking):
    check(["set", "add", "update"] if "vmap" in stacking else ["scale"], stacking=stacking)


@pytest.mark.parametrize("stacking", ["index", "vmap", "vmap, same ids"])
def test_tables_that_a_reshape_cuts_from_one(stacking):
    def loss(table, ids):
        stack = table.reshape(FIELDS, ROWS, WIDTH)
        return jnp.sum(jnp.sin(STACKINGS[stacking](lambda own, ids: own[ids], stack, ids)))

    ids = np.array([3, ROWS - 3, 3])

    gradient = checked_grad(loss, normal(FIELDS * ROWS, WIDTH), ids)

    assert has_single_rows(gradient) and len(gradient.values) <= FIELDS * len(ids)


def test_a_low_rank_change_of_a_frozen_table():
    frozen, params = normal(ROWS, 6), {"a": normal(ROWS, 2, seed=1), "b": normal(2, 6, seed=2)}

    def loss(params, ids):
        return jnp.sum((frozen + params["a"] @ params["b"])[ids] ** 2)

    gradients = checked_grad(loss, params, np.array([3, 9, 3]))

    assert listed(gradients["a"]) == [3, 3, 9] and not is_sparse(gradients["b"])


@pytest.mark.parametrize(("work", "rows"), [("zeros first", [1, 4]), ("set", [2, 5])])
def test_a_padding_row_touches_nothing(work, rows):
    gradient = jaxkv.grad(programs.loss_of([work]))

    assert listed(gradient(programs.params_of(ROWS), np.array([0, 2, 0, 5]))["table"]) == rows


@pytest.mark.parametrize(
    ("sparse", "expected"),
    [(False, False), (True, True), ("rewrite", True), (lambda p: {"a": "auto", "b": False}, True)],
)
def test_a_lookup_is_moved_unless_its_leaf_is_to_be_dense(sparse, expected):
    params = {"a": normal(ROWS, 2), "b": normal(ROWS, 2)}

    gradients = checked_grad(lambda p: normalize(p["a"])[np.arange(3)].sum(), params, sparse=sparse)

    assert is_sparse(gradients["a"]) == expected


def test_labels_are_ready_for_partition():
    params = {"table": normal(ROWS, 2), "layer": {"w": normal(2)}}

    def loss(p):
        return jnp.sum((2 * p["table"])[np.arange(3)] @ p["layer"]["w"])

    assert jaxkv.explain(loss, params).labels == {"table": "sparse", "layer": {"w": "dense"}}


LARGE = jax.ShapeDtypeStruct((100_000, 4), np.float32)
STACK = jax.ShapeDtypeStruct((8, 100_000, 4), np.float32)
IDS = np.arange(8)


def over_a_graph(table):
    edges = jnp.arange(3 * len(table)) % len(table)
    return jax.ops.segment_sum(table[edges], edges[::-1], len(table))


MOVABLE = {
    "frozen": (LARGE, lambda t: (jnp.ones(t.shape) + t)[IDS]),
    "low rank": (LARGE, lambda t: (jnp.ones((len(t), 32)) + t @ jnp.ones((4, 32)))[IDS]),
    "cut up": (LARGE, lambda t: sum(t[x : x + 25_000][IDS] for x in range(0, len(t), 25_000))),
    "reshaped": (LARGE, lambda t: sum(t.reshape(4, -1, 4)[f][IDS] for f in range(4))),
    "by field": (STACK, lambda s: sum(s[f][IDS] for f in range(8))),
    "vmap": (STACK, lambda s: jax.vmap(lambda t: t[IDS])(s)),
}
FIXED = {
    "complex": (LARGE.update(dtype=np.complex64), lambda t: t[IDS].real),
    "penalised": (LARGE, lambda t: (jnp.ones(t.shape) + t)[IDS] + jnp.sum(t**2)),
    "mixed": (LARGE, lambda t: (1 + jnp.cumsum(t, 0) @ jnp.ones((4, 32)))[IDS]),
    "pooled": (LARGE, lambda t: jax.ops.segment_sum(t, jnp.arange(len(t)) // 5, 20_000)[IDS]),
    "graph": (LARGE, lambda t: over_a_graph(t)[IDS]),
}


def differentiate(like, read, sparse="auto"):
    return jax.eval_shape(jaxkv.grad(lambda x: jnp.sum(read(x) ** 2), sparse=sparse), like)


@pytest.mark.parametrize("case", MOVABLE.values(), ids=MOVABLE.keys())
def test_a_lookup_that_is_moved_lists_few_rows_and_gets_no_warning(case):
    assert differentiate(*case).values.size < 300
    assert differentiate(*case, True).values.size < 300
    assert not is_sparse(differentiate(*case, False))


@pytest.mark.parametrize("case", FIXED.values(), ids=FIXED.keys())
def test_what_rewriting_cannot_help_warns_of_another_remedy(case):
    with pytest.warns(UserWarning, match=r"whole table.*test_rewriting.py:\d+.*Look up"):
        differentiate(*case)


NO_TABLES = {
    "classifier": ((64, 5000), lambda w: jax.nn.log_softmax(jnp.ones((8, 64)) @ w)[IDS, IDS]),
    "all positions": ((512, 768), lambda w: w[np.arange(512)]),
    "a large batch": ((1030, 100), lambda w: w[np.arange(1024)]),
    "a graph's layer": ((5000, 32), lambda w: jnp.tanh(jnp.ones((3000, 5000)) @ w)[IDS]),
}


@pytest.mark.parametrize(("shape", "read"), NO_TABLES.values(), ids=NO_TABLES.keys())
def test_a_weight_that_is_needed_whole_gets_no_warning(shape, read):
    assert differentiate(jax.ShapeDtypeStruct(shape, np.float32), read).shape == shape


FIELD_READS = {
    "index": lambda s, ids: s[3][ids[:, 3]] + s[7, ids[:, 7]],
    "arange": lambda s, ids: s[jnp.arange(len(s)), ids],
    "vmap": lambda s, ids: jax.vmap(lambda t, i: t[i])(s, ids.T),
    "vmap of examples": lambda s, ids: jax.vmap(lambda i: s[jnp.arange(len(s)), i])(ids),
    "scan": lambda s, ids: jax.lax.map(lambda x: x[0][x[1]], (s, ids.T)),
    "scan of numbers": lambda s, ids: jax.lax.map(lambda f: s[f][ids[:, f]], jnp.arange(len(s))),
}


def row_of_gradient(read, shape):
    """The shape of a listed row, which `jit` must not change. None for a dense gradient."""
    ids = np.random.default_rng(0).integers(0, min(shape[:2]), (2, shape[0]), np.int32)

    def loss(table, ids):
        return jnp.sum(jnp.sin(read(table, ids)))

    eager = checked_grad(loss, normal(*shape), ids)
    traced = jax.eval_shape(jaxkv.grad(loss), normal(*shape), ids)
    assert jax.tree.structure(eager) == jax.tree.structure(traced)
    return eager.values.shape[1:] if is_sparse(eager) else None


@pytest.mark.parametrize("row", [(WIDTH,), ()])
@pytest.mark.parametrize("read", FIELD_READS)
def test_fields_that_constants_pick_are_a_stack_at_any_shape(read, row):
    assert row_of_gradient(FIELD_READS[read], (20, 6, *row)) == row


@pytest.mark.parametrize(
    ("read", "shape", "row"),
    [
        (lambda s, ids: s[:, ids[0]], (20, 6, WIDTH), (WIDTH,)),
        (lambda t, ids: t[ids[0], 2], (6, 20, WIDTH), (20, WIDTH)),
        (lambda t, ids: t[ids[0]][:, jnp.arange(2)], (6, 20, WIDTH), (20, WIDTH)),
        (lambda w, ids: w[:, ids[0]], (3, 40), None),
        (lambda w, ids: w[0, ids[0]] + w[ids[0], ids[1]], (6, 6), (6,)),
        (lambda b, ids: (b[0][None] + jnp.ones((6, 1)))[jnp.arange(6), ids[0, :6]], (8, 7), (7,)),
        (lambda s, ids: s[ids[0], ids[1]], (6, 20, WIDTH), (WIDTH,)),
        (lambda t, ids: t[ids[0], ids[1]], (20, 6, WIDTH), (6, WIDTH)),
    ],
    ids=["all fields", "part", "parts", "layer", "transitions", "bias", "long", "short"],
)
def test_what_else_is_a_stack(read, shape, row):
    assert row_of_gradient(read, shape) == row
