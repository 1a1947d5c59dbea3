"""`jaxkv.jit` acts as `jax.jit`, warns of a copy, and pins tables to rows."""

import inspect
import pickle
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.layout import Format, Layout

import jaxkv
from jaxkv.cost import _pins
from tests.cost import steps
from tests.cost.steps import IDS, ROWS, WIDTH

ADAM = jaxkv.adam(0.1)
BY_ROWS, BY_COLUMNS = (0, 1), (1, 0)


def add(table, ids, amount=1.0):
    """Adds to some rows."""
    return table.at[ids].add(amount)


def new_table():
    return jnp.arange(ROWS * WIDTH, dtype=jnp.float32).reshape(ROWS, WIDTH)


def added(amount):
    table = np.array(new_table())
    table[IDS] += amount
    return table


def order_of(array):
    return array.format.layout.major_to_minor


def by_columns(array):
    return jax.device_put(array, Format(Layout(BY_COLUMNS), array.sharding))


@pytest.fixture
def like_a_tpu(monkeypatch):
    """Pins on the CPU, and to another layout than its own, so that a lost pin shows."""
    monkeypatch.setattr(_pins, "_PLATFORMS_THAT_REORDER", ("cpu",))
    monkeypatch.setattr(_pins, "_by_rows", lambda leaf: Layout(BY_COLUMNS))
    with warnings.catch_warnings():  # The CPU copies what is stored so.
        warnings.filterwarnings("ignore", "Each call of .* copies a whole table")
        yield


@pytest.fixture(params=["plain", "pinned"])
def either_way(request):
    if request.param == "pinned":
        request.getfixturevalue("like_a_tpu")


@pytest.fixture
def compiled_names(monkeypatch):
    names = []

    def note(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    # Other options, as tests/conftest.py gives, would make another program.
    monkeypatch.setattr(jax.stages.Lowered, "compile", inspect.unwrap(jax.stages.Lowered.compile))
    jax.monitoring.register_event_duration_secs_listener(note)
    yield names
    jax.monitoring.unregister_event_duration_listener(note)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    "options", [{}, {"compiler_options": {"xla_embed_ir_in_executable": False}}]
)
def test_a_loop_compiles_once_and_trains_as_with_jax(compiled_names, options):
    def train(jit):
        step = jit(steps.make_step(ADAM), donate_argnums=(0, 1), **options)
        params, state, _ = steps.arguments(ADAM)
        for shift in range(3):
            params, state, _ = step(params, state, IDS + shift)
        return params, state

    trained = train(jaxkv.jit)

    assert compiled_names.count("jit(step)") == 1
    chex.assert_trees_all_close(trained, train(jax.jit), rtol=1e-6)


def test_a_copy_warns_once_at_the_callers_line():
    step = jaxkv.jit(add)
    with pytest.warns(UserWarning, match=r"(?s)`add` copies.*no donation.*table: 1 copy") as seen:
        step(new_table(), IDS), step(new_table(), IDS), step(new_table(), IDS[:5])

    assert [warning.filename for warning in seen] == [__file__]


def test_a_first_call_warns_before_anything_is_donated():
    table = new_table()
    with pytest.raises(UserWarning, match="old rows still read"):
        jaxkv.jit(steps.read_after_writing, donate_argnums=0)(table, IDS)

    assert not table.is_deleted()


@pytest.mark.parametrize(
    "place", [lambda x: x, lambda x: jax.device_put(x, steps.sharded(x).sharding)]
)
def test_a_later_program_that_copies_warns_and_compiles_once(compiled_names, place):
    def step(table, ids, measures):
        return steps.read_after_writing(table, ids) if measures else (add(table, ids), None)

    step = jaxkv.jit(step, donate_argnums=0, static_argnames="measures")
    table, _ = step(place(new_table()), IDS, False)
    with pytest.warns(UserWarning, match="old rows still read"):
        table, _ = step(table, IDS, True)

    assert compiled_names.count("jit(step)") == 2
    np.testing.assert_array_equal(table, added(2))


def test_a_dense_step_that_copies_nothing_does_not_warn():
    optimizer = optax.adam(0.1)
    step = jaxkv.jit(steps.make_step(optimizer, sparse=False), donate_argnums=(0, 1))
    params, state, _ = step(*steps.arguments(optimizer))

    assert not jaxkv.audit(step, params, state, IDS).ok


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.sgd(0.1)], ids=["adam", "sgd"])
def test_stock_optax_names_the_remedy(optimizer):
    with pytest.raises((TypeError, ValueError), match="stock optax optimizers cannot take"):
        jaxkv.jit(steps.make_step(optimizer))(*steps.arguments(optimizer))


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    "statics",
    [
        {"static_argnums": 2},
        {"static_argnames": "amount"},
        {"static_argnums": [2], "static_argnames": ["amount"]},
    ],
)
def test_arguments_may_be_static_and_named(statics):
    @jaxkv.jit(donate_argnames="table", **statics)
    def step(table, ids, amount):
        return add(table, ids, float(amount))

    table = step(step(new_table(), IDS, "1"), IDS, amount="2")

    np.testing.assert_array_equal(step(ids=IDS, amount="4", table=table), added(7))
    with pytest.raises((TypeError, ValueError), match="hashable"):
        step(new_table(), IDS, [])


@pytest.mark.parametrize(
    "trace",
    [
        lambda step, *args: step.lower(*args),
        lambda step, *args: step.eval_shape(*args),
        lambda step, *args: jax.eval_shape(step, *args),
    ],
)
def test_a_program_that_was_traced_earlier_is_still_checked(trace):
    step = jaxkv.jit(add)
    trace(step, new_table(), IDS)
    step(new_table()[:100], IDS)
    with pytest.warns(UserWarning, match="no donation"):
        step(new_table(), IDS)


def test_a_checked_call_goes_directly_to_jax(monkeypatch):
    step = jaxkv.jit(add, donate_argnums=0)
    step.lower(new_table(), IDS)
    table = step(new_table(), IDS)
    monkeypatch.delattr(step, "_statics")

    np.testing.assert_array_equal(step(table, IDS), added(2))


@pytest.mark.usefixtures("like_a_tpu")
def test_changing_numbers_share_a_plan():
    step, table = jaxkv.jit(add, donate_argnums=0), new_table()
    for amount in range(4):
        table = step(table, IDS, float(amount))

    assert len(step._plans) == 2  # The first table is not yet placed.


@pytest.mark.usefixtures("either_way")
def test_it_works_inside_other_transformations():
    step, table = jaxkv.jit(add, donate_argnums=0), new_table()
    step(new_table(), IDS)
    amounts = jnp.arange(2.0)

    def closing_over(amount):
        return jaxkv.jit(lambda table: add(table, IDS, amount))(table)

    np.testing.assert_array_equal(jax.jit(step)(table, IDS), added(1))
    np.testing.assert_array_equal(jax.jit(lambda: step(table, IDS))(), added(1))
    np.testing.assert_array_equal(jax.vmap(closing_over)(amounts)[1], added(1))
    assert jax.grad(lambda x: closing_over(x)[0, 0])(1.0) == 1
    assert jax.grad(lambda x: step(new_table(), IDS, x)[IDS].sum())(1.0) == IDS.size * WIDTH
    with jax.disable_jit():
        np.testing.assert_array_equal(jaxkv.jit(add)(table, IDS), added(1))
    np.testing.assert_array_equal(jaxkv.jit(step, donate_argnums=0)(table, IDS), added(1))


def test_it_has_what_a_jitted_function_has():
    class Adder:
        @jaxkv.jit(static_argnums=0)
        def twice(self, x):
            return 2 * x

    step = pickle.loads(pickle.dumps(jaxkv.jit(add, donate_argnums=0)))
    compiled = step.lower(new_table(), IDS).compile()

    np.testing.assert_array_equal(compiled(new_table(), IDS), added(1))
    assert step.eval_shape(new_table(), IDS).shape == (ROWS, WIDTH)
    assert step.trace(new_table(), IDS).donate_argnums == (0,)
    assert (step.__name__, step.__doc__) == ("add", add.__doc__)
    assert inspect.signature(step) == inspect.signature(add)
    assert Adder().twice(2) == 4
    with pytest.raises(TypeError, match="donate"):
        jaxkv.jit(add, donate=0)


def test_clearing_the_cache_traces_again():
    traces = []
    step = jaxkv.jit(lambda x: traces.append(x))
    step(1), step(1), step.clear_cache(), step(1)

    assert len(traces) == 2


def test_a_table_that_arrives_by_columns_is_laid_out_by_rows():
    step, table = jaxkv.jit(add, donate_argnums=0), by_columns(new_table())

    assert not jaxkv.audit(
        jax.jit(add, donate_argnums=0, out_shardings=table.format), table, IDS
    ).ok
    assert jaxkv.audit(step, table, IDS).ok
    for _ in range(2):
        result = step(table, IDS)
        assert table.is_deleted()
        assert order_of(result) == BY_ROWS
        table = by_columns(result)
    np.testing.assert_array_equal(table, added(2))


@pytest.mark.usefixtures("like_a_tpu")
@pytest.mark.parametrize(
    "place",
    [
        lambda x: x,
        lambda x: np.asarray(x, np.float64),
        by_columns,
        lambda x: jax.device_put(x, jax.devices()[2]),
        lambda x: jax.device_put(x, steps.sharded(x).sharding),
    ],
    ids=["unplaced", "numpy", "already pinned", "another device", "sharded"],
)
def test_a_table_is_pinned_wherever_it_comes_from(place):
    step, table = jaxkv.jit(add, donate_argnums=0), place(new_table())
    sharding = jnp.asarray(table).sharding
    for amount in 1, 2:
        table = step(table, IDS)

        assert (order_of(table), table.sharding) == (BY_COLUMNS, sharding)
        np.testing.assert_array_equal(jnp.copy(table), added(amount))


@pytest.mark.usefixtures("like_a_tpu")
def test_only_tables_that_are_donated_and_returned_are_pinned():
    step = jaxkv.jit(steps.make_step(ADAM), donate_argnums=1)
    compiled = step.lower(*steps.sharded(steps.arguments(ADAM))).compile()

    for _, state, _ in compiled.input_formats[0], compiled.output_formats:
        assert state.slots["mu"]["table"].layout.major_to_minor == BY_COLUMNS
        assert state.slots["mu"]["dense"].layout.major_to_minor == BY_ROWS
    assert compiled.input_formats[0][0]["table"].layout.major_to_minor == BY_ROWS


def constrained(table, ids):
    return jax.lax.with_sharding_constraint(add(table, ids), steps.sharded(table).sharding)


@pytest.mark.usefixtures("like_a_tpu")
@pytest.mark.parametrize("chosen_by", ["batch", "in_shardings", "out_shardings", "constraint"])
def test_an_unplaced_table_is_pinned_once_it_has_its_devices(chosen_by):
    split = steps.sharded(new_table()).sharding
    options = {"in_shardings": (split, None), "out_shardings": split}
    options = {name: value for name, value in options.items() if name == chosen_by}
    function = constrained if chosen_by == "constraint" else add
    step = jaxkv.jit(function, donate_argnums=0, **options)
    ids = jax.device_put(IDS, split) if chosen_by == "batch" else IDS
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers")  # As the table changes devices.
        result = step(step(new_table(), ids), ids)

    assert (order_of(result), len(result.devices())) == (BY_COLUMNS, 4)
    np.testing.assert_array_equal(result, added(2))


@pytest.mark.usefixtures("like_a_tpu")
def test_the_callers_out_shardings_are_kept():
    split = steps.sharded(new_table()).sharding
    tables = {name: jax.device_put(new_table(), split) for name in "abc"}
    wanted = {"a": jax.P("rows"), "b": None, "c": Format(Layout(BY_ROWS), split)}
    with jax.set_mesh(steps.mesh()):
        step = jaxkv.jit(
            lambda tables: (jax.tree.map(lambda x: add(x, IDS), tables), {"a": 1, "b": 2}),
            donate_argnums=0,
            out_shardings=(wanted, None),
        )
        results, _ = step(tables)

    assert list(map(order_of, results.values())) == [BY_COLUMNS, BY_COLUMNS, BY_ROWS]
    assert {result.sharding for result in results.values()} == {split}
