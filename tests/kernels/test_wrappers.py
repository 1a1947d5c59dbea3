"""Wrappers and catching up go through the kernels, and give what XLA gives."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkv
from jaxkv import RowSparse
from tests.kernels.helpers import both, launches_in, lowered_for_gpu, paths
from tests.kernels.test_agreement import draw_ids, eighths, pick

RATE, STEPS = 0.125, 6


def changing_eps(count):
    """It cuts the history's spans, so that some rows need several turns to catch up."""
    return 1e-3 * 2.0 ** (count // 2)


def catching_up(name, **options):
    return getattr(jaxkv, name)(RATE, sparse_mode="catch_up", **options)


def clipped(optimizer):
    return optax.chain(jaxkv.clip_by_global_norm(2.0), optimizer)


WRAPPED = {
    "clipping": lambda: clipped(jaxkv.adam(RATE)),
    "lazy": lambda: jaxkv.lazy(optax.adamw(optax.linear_schedule(RATE, 0, 9))),
    "ema": lambda: jaxkv.ema(jaxkv.adam(RATE), 0.75),
    "accumulate": lambda: jaxkv.accumulate(jaxkv.adam(RATE), 3),
    "catching up": lambda: catching_up("adamw", weight_decay=0.25),
}
NESTED = {
    "cuts": lambda: optax.inject_hyperparams(lambda eps: catching_up("adam", eps=eps))(
        changing_eps
    ),
    "momentum": lambda: catching_up("sgd", momentum=0.5, weight_decay=0.25),
    "by row": lambda: catching_up("rowwise_adam"),
    "by entry": lambda: jaxkv.accumulate(jaxkv.sgd(RATE, weight_decay=0.25, decay_per="entry"), 2),
    "all": lambda: jaxkv.accumulate(clipped(jaxkv.ema(jaxkv.lazy(optax.rmsprop(RATE)), 0.5)), 2),
    "late": lambda: jaxkv.accumulate(catching_up("adamw", weight_decay=0.25), 2),
}
# Each kind in float32, and then again with some in bfloat16.
SEEDS = [
    pytest.param(x, marks=[] if x < 5 else pytest.mark.slow if x < 7 else pytest.mark.exhaustive)
    for x in range(2 * len(WRAPPED | NESTED))
]


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_has_the_weights_and_the_state_of_xla(seed):
    rng, makers = np.random.default_rng(seed), [*WRAPPED.values(), *NESTED.values()]
    optimizer, size = makers[seed % len(makers)](), pick(rng, [3, 40, 300])
    dtype = "bfloat16" if seed >= len(makers) and seed % 3 == 0 else "float32"
    row = pick(rng, [(), (3,), (13,), (16,), (37,)])
    params = {"few": eighths(rng, (7, *row), dtype), "many": eighths(rng, (5000, *row), dtype)}
    ids = draw_ids(rng, (STEPS, size), 60)
    values = eighths(rng, (STEPS, size, *row), dtype)

    def run(params, state, ids, values):
        def step(carry, batch):
            params, state = carry
            grads = {name: RowSparse(*batch, table.shape) for name, table in params.items()}
            updates, state = optimizer.update(grads, state, params)
            params = optax.apply_updates(params, updates)
            return (params, state), jaxkv.current(params, state)["many"][batch[0] % 60]

        return jax.lax.scan(step, (params, state), (ids, values))

    arguments = params, jax.jit(optimizer.init)(params), ids, values
    native, reference = both(run, *arguments)

    assert set(paths(run, *arguments).values()) == {None}
    for found, expected in zip(*map(jax.tree.leaves, (native, reference)), strict=True):
        if jnp.issubdtype(found.dtype, jnp.integer):
            assert_array_equal(found, expected)
        elif dtype == "float32":
            assert_allclose(found, expected, rtol=1e-5, atol=1e-6)
        else:  # The last bit of a float32 decides which way a tie is rounded.
            assert np.mean(~np.isclose(np.float32(found), np.float32(expected), 1e-5, 1e-6)) < 0.01


@pytest.mark.parametrize(
    ("name", "visits"), [("clipping", 2), ("lazy", 1), ("ema", 2), ("catching up", 1)]
)
def test_like_tables_share_each_kernel_of_a_wrapper(name, visits):
    optimizer = WRAPPED[name]()

    def step(params, state, ids):
        grads = [RowSparse(ids + i, x[:40], x.shape) for i, x in enumerate(params)]
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = [jax.ShapeDtypeStruct((1000, 8), "float32")] * 3
    given = params, jax.eval_shape(optimizer.init, params), np.arange(40)

    assert launches_in(lowered_for_gpu(step, *given)).count("visit") == visits


@pytest.mark.usefixtures("backend")
def test_accumulating_counts_the_lookups_of_each_row_and_lists_it_once():
    ids = np.random.default_rng(0).zipf(1.3, (2, 333)).astype("int32") % 500
    optimizer, table = jaxkv.accumulate(jaxkv.sgd(RATE), 3), jnp.ones((500, 3))

    def gather(state, ids):
        grad = jaxkv.grad(lambda table: jnp.sum(table[ids]))(table)
        return optimizer.update(grad, state, table)[1]

    state = optimizer.init(table)
    for own in ids:
        state, reference = both(gather, state, own)
        jax.tree.map(assert_array_equal, state, reference)

    pending, (rows, firsts) = state.pending, np.unique(ids, return_index=True)
    assert "finding repeated ids" not in paths(gather, state, ids[0])
    assert_array_equal(pending.listings, np.bincount(ids.ravel(), minlength=500))
    assert_array_equal(pending.touched[: pending.num_touched], rows[np.argsort(firsts)])


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in WRAPPED),
        ("lazy", {"vocabularies": {"ids": jaxkv.Vocabulary(5000)}}),
        ("clipping", {"offload": True}),
        ("catching up", {"offload": True, "cache": 100}),
    ],
)
def test_kernels_do_all_of_a_trainers_work_on_rows(name, options):
    def loss_fn(table, batch):
        return jnp.sum(table[batch["ids"]] ** 2)

    trainer = jaxkv.Trainer(loss_fn, WRAPPED[name](), devices=jax.devices()[:1], **options)
    state = trainer.init(jnp.ones((5000, 32)))

    report = jaxkv.explain_kernels(trainer, state, {"ids": np.arange(40)})

    assert report.native and "stepping rows" in dict(report.paths), report


def test_an_average_of_accumulated_steps_copies_no_table():
    optimizer = jaxkv.accumulate(WRAPPED["ema"](), 2)
    trainer = jaxkv.Trainer(
        lambda x, ids: jnp.sum(x[ids] ** 2), optimizer, devices=jax.devices()[:1]
    )
    state = trainer.template(lambda: jnp.ones((200_000, 16)))

    assert jaxkv.audit(trainer.lower(state, np.arange(24))).ok


def test_a_transformation_with_an_effect_has_it_once():
    calls = []

    def rate(count):
        jax.debug.callback(calls.append, count)
        return RATE

    optimizer, params = jaxkv.lazy(optax.sgd(rate)), [jnp.zeros((9, 2))] * 2

    @jax.jit
    def step(state, values):
        return optimizer.update([RowSparse([4], values, (9, 2))] * 2, state, params)[0]

    updates = step(optimizer.init(params), jnp.ones((1, 2)))

    jax.effects_barrier()
    assert [x.todense()[4, 0] for x in updates] == [-RATE] * 2 and len(calls) == 1
