"""`audit` finds each cost of a whole table, names its cause, and passes steps that have none."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.layout import Format, Layout

import jaxkv
from tests.cost import steps
from tests.cost.steps import IDS, ROWS, TABLE, TABLE_BYTES, WIDTH, fit
from tests.manual import blocks_of
from tests.test_docs import ROOT

ADAM = jaxkv.adam(0.1)
TYPE = jax.ShapeDtypeStruct((ROWS, WIDTH), jnp.float32)


@pytest.fixture(params=["kernels", "xla"])
def either_path(request, monkeypatch):
    if request.param == "xla":
        monkeypatch.setenv("JAXKV_KERNELS", "0")


def lowered_step(optimizer=ADAM, donate=(0, 1), place=lambda tree: tree, **options):
    step = jax.jit(steps.make_step(optimizer, **options), donate_argnums=donate)
    return step.lower(*place(jax.eval_shape(lambda: steps.arguments(optimizer))))


def audited(*arguments, **options):
    return jaxkv.audit(lowered_step(*arguments, **options))


def summary(report):
    return {(finding.table, finding.kind, finding.cause) for finding in report.findings}


def test_the_readme_step_passes(capsys):
    readme = {}
    exec("\n".join(blocks_of(ROOT / "README.md")), readme)
    report = jaxkv.audit(readme["step"], readme["params"], readme["state"], batch=readme["batch"])

    assert report.ok
    assert report.tables[:2] == ("params['items']", "params['users']")
    assert len(report.tables) == 6
    assert 0 < report.scratch_bytes < 100_000
    assert report.collectives == ()
    assert capsys.readouterr().out == f"{report}\n"


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize(
    "optimizer",
    [ADAM, jaxkv.rowwise_adagrad(0.1), jaxkv.apply_if_finite(ADAM, 3), jaxkv.accumulate(ADAM, 4)],
    ids=["adam", "rowwise", "in a branch", "in a loop"],
)
def test_a_sparse_step_passes_beside_a_large_dense_layer(optimizer):
    report = audited(optimizer)

    assert report.ok
    assert TABLE in report.tables
    assert [name for name in report.tables if "dense" in name] == []


def test_a_model_without_tables_passes():
    """It has all that resembles a lookup: a scan over layers, labels, and a shuffled batch."""

    def loss_fn(weights, x, labels, order):
        h, _ = jax.lax.scan(lambda h, w: (h + jnp.tanh(h @ w), None), x[order], weights)
        return -jnp.take_along_axis(jax.nn.log_softmax(h), labels, 1).mean() + h[order[:3]].sum()

    def step(weights, *batch):
        return weights - jax.grad(loss_fn)(weights, *batch)

    ids = np.arange(1024)
    batch = np.ones((1024, 400), np.float32), ids[:, None] % 400, ids
    report = jaxkv.audit(jax.jit(step), np.ones((3, 400, 400), np.float32), *batch)

    assert (report.ok, report.tables) == (True, ())
    assert "No argument is a large table" in str(report)


@pytest.mark.usefixtures("either_path")
def test_each_array_that_is_not_donated_is_named():
    report = audited(donate=0)
    slots = [f"state.slots['{slot}']['table']" for slot in ("mu", "nu")]

    assert not report.ok
    assert summary(report) == {(name, "copy", "no donation") for name in slots}
    assert [finding.bytes for finding in report.findings] == [TABLE_BYTES] * 2
    assert "donate_argnums" in report.findings[0].remedy
    assert f"{slots[0]}: 1 copy, 3.2 MB" in str(report)


def test_a_small_table_may_be_copied():
    clear = jax.jit(lambda table: table.at[IDS].set(0.0))

    assert jaxkv.audit(clear, np.ones((6249, 16), np.float32)).ok
    assert not jaxkv.audit(clear, np.ones((6250, 16), np.float32)).ok


def test_tables_that_are_returned_in_another_order_are_found():
    def step(first, second):
        return second.at[IDS].add(1.0), first.at[IDS].add(2.0)

    report = jaxkv.audit(jax.jit(step, donate_argnums=(0, 1)), TYPE, TYPE)

    assert summary(report) == {(name, "copy", "unused donation") for name in ("first", "second")}


def tied(params, ids):
    return fit(params, ids) + jnp.mean(jnp.tanh(params["table"][ids] @ params["table"].T))


def penalised(params, ids):
    return fit(params, ids) + jnp.sum(params["table"] ** 2)


def normalised(params, ids):
    table = params["table"]
    return fit(params | {"table": table / jnp.linalg.norm(table, axis=1, keepdims=True)}, ids)


@pytest.mark.parametrize("loss_fn", [fit, tied, penalised, normalised])
@pytest.mark.parametrize("optimizer", [optax.adam(0.1), jaxkv.sgd(0.1)], ids=["optax", "jaxkv"])
def test_a_dense_gradient_is_found(optimizer, loss_fn):
    report = audited(optimizer, loss_fn=loss_fn, sparse=False)

    assert (TABLE, "pass", "dense gradient") in summary(report)
    assert {finding.cause for finding in report.findings} == {"dense gradient"}
    assert [name for name in report.tables if "dense" in name] == []


def test_a_dense_gradient_that_is_only_returned_is_found():
    report = jaxkv.audit(jax.jit(jax.grad(fit)), steps.make_params(), IDS)

    assert summary(report) == {(TABLE, "pass", "dense gradient")}


@pytest.mark.usefixtures("either_path")
def test_a_dense_mode_is_found():
    report = audited(jaxkv.adam(0.1, sparse_mode="dense"))

    assert (TABLE, "pass", "dense mode") in summary(report)
    assert {finding.cause for finding in report.findings} == {"dense mode"}


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize(
    "options",
    [
        {
            "optimizer": jaxkv.partition(
                {"frozen": optax.set_to_zero(), "live": ADAM}, {"table": "frozen", "dense": "live"}
            )
        },
        {"optimizer": optax.selective_transform(ADAM, freeze_mask={"table": True, "dense": False})},
        {"optimizer": optax.chain(ADAM, optax.freeze({"table": True, "dense": False}))},
        {"optimizer": jaxkv.ema(optax.set_to_zero(), 0.9)},
        {"metric": lambda params, ids: fit(params, ids + 1)},
        {"loss_fn": lambda params, ids: jnp.sum(params["table"][ids] @ params["dense"])},
        {"loss_fn": lambda params, ids: fit(params, ids[0])},
        {
            "loss_fn": lambda params, ids: (
                jnp.take(params["table"], ids, 0).sum() ** 2
                + jnp.take(params["table"], ids + 1, 0).sum()
            )
        },
    ],
    ids=[
        "set_to_zero",
        "selective_transform",
        "freeze",
        "ema",
        "metric",
        "linear",
        "one row",
        "partly linear",
    ],
)
def test_a_table_with_a_second_reader_stays_in_place(options):
    report = audited(**options)

    assert report.ok and TABLE in report.tables


def test_a_copy_for_a_read_that_must_follow_the_write_is_found():
    report = jaxkv.audit(jax.jit(steps.read_after_writing, donate_argnums=0), TYPE, IDS)

    assert summary(report) == {("table", "copy", "old rows still read")}


@pytest.mark.usefixtures("either_path")
def test_the_remedies_for_a_second_reader_work():
    def frozen(params, ids):
        return fit(params | {"table": jax.lax.stop_gradient(params["table"])}, ids)

    def measured_after(params, state, ids):
        params, state, _ = steps.make_step(ADAM)(params, state, ids)
        return params, state, fit(params, ids + 1)

    assert audited(loss_fn=frozen).ok
    assert jaxkv.audit(jax.jit(measured_after, donate_argnums=(0, 1)), *steps.arguments(ADAM)).ok


def in_a_loop(table):
    return jax.lax.fori_loop(0, IDS[1], lambda i, x: x + jnp.sin(table * i).max(), 0.0)


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda table: jnp.sum(table**2), ("pass", "whole table used")),
        (lambda table: table @ table[0], ("pass", "whole table used")),
        (in_a_loop, ("pass", "whole table used")),
        (lambda table: table.astype(jnp.float16), ("pass", "conversion")),
        (lambda table: table[:, :1], ("copy", "whole table used")),
        (lambda table: table.T, ("copy", "layout")),
        (lambda table: table[:100], None),
        (lambda table: jnp.sin(table).astype(jnp.float16)[IDS + 1], None),
    ],
)
def test_any_use_of_all_rows_is_found(use, expected):
    report = jaxkv.audit(jax.jit(lambda table, ids: (table[ids], use(table))), TYPE, IDS)

    assert summary(report) == ({("table", *expected)} if expected else set())


def test_a_table_stored_by_columns_is_found():
    by_columns = Format(Layout((1, 0)), jax.sharding.SingleDeviceSharding(jax.devices()[0]))
    step = jax.jit(
        lambda table, ids: table.at[ids].add(1.0),
        in_shardings=(by_columns, None),
        out_shardings=by_columns,
        donate_argnums=0,
    )
    report = jaxkv.audit(step, TYPE, IDS)

    assert [(x.table, x.kind, x.cause) for x in report.findings] == [
        ("table", "copy", "layout")
    ] * 2


@pytest.mark.parametrize(("donate", "expected"), [(0, set()), ((), {"no donation"})])
def test_a_packed_table_is_followed_through_a_reshape(donate, expected):
    def step(packed, ids):
        table = packed.reshape(ROWS, WIDTH)
        return table.at[ids].add(table[ids]).reshape(packed.shape)

    packed = np.ones((ROWS * WIDTH // 128, 128), np.float32)
    report = jaxkv.audit(jax.jit(step, donate_argnums=donate), packed, IDS)

    assert report.tables == ("packed",)
    assert {finding.cause for finding in report.findings} == expected


def test_a_sharded_table_is_measured_on_one_device():
    in_place, copied = (audited(donate=x, place=steps.sharded) for x in [(0, 1), ()])

    assert in_place.ok
    assert 0 < sum(x.bytes for x in in_place.collectives) < 4 * IDS.size * WIDTH * 4
    assert [finding.bytes for finding in copied.findings] == [TABLE_BYTES // 4] * 3


@pytest.mark.parametrize("options", [{}, {"shard": True}, {"shard": True, "pack": True}], ids=str)
@pytest.mark.parametrize(("mode", "causes"), [("lazy", set()), ("dense", {"dense mode"})])
@pytest.mark.slow
def test_a_trainers_step_is_audited_in_each_layout(options, mode, causes):
    trainer = jaxkv.Trainer(fit, jaxkv.adam(0.1, sparse_mode=mode), **options)
    report = jaxkv.audit(trainer.lower(trainer.template(steps.make_params), IDS))

    assert {finding.cause for finding in report.findings} == causes
    assert ["['table']" in name for name in report.tables] == [True] * 3


def test_a_table_is_large_though_its_shards_are_not():
    table = steps.sharded(np.ones((ROWS, 4), np.float32))

    assert not jaxkv.audit(jax.jit(lambda table: table.at[IDS].set(0.0)), table).ok


def test_a_sharded_table_that_is_gathered_is_found():
    def score(table):
        whole = jax.lax.with_sharding_constraint(table, jax.NamedSharding(steps.mesh(), jax.P()))
        return jax.lax.top_k(whole @ jnp.ones(WIDTH), 5)

    report = jaxkv.audit(jax.jit(score), steps.sharded(TYPE))

    assert ("table", "transfer", "sharding") in summary(report)
    assert [(x.kind, x.bytes) for x in report.collectives] == [("all-gather", TABLE_BYTES)]


@pytest.mark.parametrize(
    ("exchange", "kind", "parts"),
    [
        (lambda x: jax.lax.psum(x, "rows"), "all-reduce", 1),
        (lambda x: jax.lax.all_gather(x, "rows")[IDS[1] % 4] * 2, "all-gather", 4),
        (lambda x: jax.lax.all_to_all(x, "rows", 0, 0, tiled=True), "all-to-all", 1),
        (lambda x: jnp.tile(jax.lax.psum_scatter(x, "rows"), (4, 1)), "reduce-scatter", 1),
        (lambda x: jax.lax.ppermute(x, "rows", [(0, 1), (1, 0)]), "collective-permute", 1),
    ],
)
@pytest.mark.parametrize("in_loop", [False, True])
def test_collectives_are_listed_with_the_bytes_that_arrive(exchange, kind, parts, in_loop):
    def repeated(x):
        return jax.lax.while_loop(lambda x: x[0, 0] < 9, exchange, x) if in_loop else exchange(x)

    split = jax.P("rows")
    mapped = jax.shard_map(
        repeated, mesh=steps.mesh(), in_specs=split, out_specs=split, check_vma=False
    )
    (found,) = jaxkv.audit(jax.jit(mapped), np.ones((16, 10), np.float32)).collectives

    assert (found.kind, found.bytes, found.in_loop) == (kind, parts * 4 * 10 * 4, in_loop)


def test_unused_and_static_arguments_and_effects_do_not_shift_the_names():
    @functools.partial(jax.jit, static_argnums=1, donate_argnames="kept")
    def step(unused, value, kept, small, *, copied):
        jax.debug.print("{}", small, ordered=True)
        return kept.at[IDS].set(value), copied.at[IDS].set(value)

    report = jaxkv.audit(step, TYPE, 2.0, TYPE, 1.0, copied=np.ones((ROWS, 8), np.float32))

    assert report.tables == ("kept", "copied")
    assert summary(report) == {("copied", "copy", "no donation")}


def test_a_lowered_or_compiled_function_gives_the_same_report():
    step, arguments = jax.jit(steps.make_step(ADAM)), steps.arguments(ADAM)
    report, lowered = jaxkv.audit(step, *arguments), step.lower(*arguments)

    assert len(report.findings) == 3
    assert jaxkv.audit(lowered) == jaxkv.audit(lowered.compile()) == report
    with pytest.raises(TypeError, match="already has its arguments"):
        jaxkv.audit(lowered, *arguments)


def test_a_plain_function_is_refused():
    with pytest.raises(TypeError, match=r"needs a jitted function.*donate_argnums"):
        jaxkv.audit(fit, steps.make_params(), IDS)


def test_a_table_that_is_read_by_a_product_is_checked_too():
    def step(table, ids):
        rows = jax.nn.one_hot(ids, len(table))
        return table - jax.grad(lambda table: jnp.sum(jnp.sin(rows @ table)))(table)

    table = jax.ShapeDtypeStruct((100_000, 16), jnp.float32)
    report = jaxkv.audit(jax.jit(step, donate_argnums=0), table, jnp.arange(4))

    assert {finding.cause for finding in report.findings} == {"whole table used"}
