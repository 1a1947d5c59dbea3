"""The store's calls, made eagerly."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkv
from jaxkv import KVStoreError, RowSparse
from jaxkv.store import _eager
from tests.store.helpers import SHAPE, TYPES, densified, draw, mesh_of, rows_of, spread

W, A, B = draw(0, 3)
ZEROS, ONES = np.zeros(SHAPE, np.float32), np.ones(SHAPE, np.float32)
ROWS = rows_of([0, 2], 9.0)


@pytest.mark.parametrize("arguments", [(), ("device",)])
@pytest.mark.parametrize("pushed", [[jnp.asarray(ONES)] * 4, spread([ONES] * 4)])
def test_push_sums_and_a_key_may_be_added_afterwards(arguments, pushed):
    kv = jaxkv.create(*arguments).init("1", ZEROS).push("1", pushed)
    assert_array_equal(kv.pull("1"), 4 * ONES)
    kv = kv.init("2", ZEROS)
    assert_array_equal(kv.pull(["2", "1"]), [ZEROS, 4 * ONES])


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("keys", [[3, 5], ["a", "b"]])
def test_templates_of_the_other_kind(kind, keys):
    kv = jaxkv.create(kind).init(keys, [A, B])
    assert kv.pull(keys[0], out=ROWS) is ROWS
    assert [out is ROWS for out in kv.pull(keys, out=[ROWS, ROWS])] == [True, True]
    assert_array_equal(densified(kv.pull(keys[0], out=ROWS, ignore_sparse=False)), A)
    with pytest.raises(KVStoreError, match="use `pull`"):
        kv.row_sparse_pull(keys[0], [1], out=ONES)
    with pytest.raises(KVStoreError, match="use `pull`"):
        kv.row_sparse_pull(keys, [[1], [2]], out=[ROWS, ONES])


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize(("own", "other"), [(3, "3"), ("3", 3)])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x]], ids=["single", "list"])
@pytest.mark.parametrize(
    ("method", "argument"),
    [("init", A), ("push", A), ("pull", A), ("row_sparse_pull", np.array([1]))],
)
def test_int_and_string_keys_do_not_mix(kind, own, other, wrap, method, argument):
    kv = jaxkv.create(kind).init(own, W)
    with pytest.raises(KVStoreError, match="all ints or all strings"):
        getattr(kv, method)(wrap(other), wrap(argument))


MISUSES = {
    "Choose from .*'local', 'device', 'dist_sync', 'dist_async'": lambda kv: jaxkv.create("nccl"),
    "int or str, but got True": lambda kv: kv.init(True, A),
    "already in the store": lambda kv: kv.init(["x", "x"], [A, A]),
    "empty list": lambda kv: kv.push("w", []),
    "its own key": lambda kv: kv.init("x", {"a": A}),
    "got NoneType": lambda kv: kv.push("w", [A, None]),
    "boolean": lambda kv: kv.init("x", A > 0),
    "silently wrap": lambda kv: kv.init("x", np.array([2**40])),
    "does not fit": lambda kv: kv.row_sparse_pull("w", np.array([2**32 + 1])),
    "not in one stacked": lambda kv: kv.push("w", np.stack([A, B])),
    "stacked several": lambda kv: kv.push("w", jax.tree.map(lambda x: x[None], ROWS)),
    "one entry for each": lambda kv: kv.push(["w", "w"], A),
    "2 arrays of row ids for 1": lambda kv: kv.row_sparse_pull("w", [[0], [1]], out=[ROWS]),
    "has no rows": lambda kv: kv.init("x", 1.0).row_sparse_pull("x", [0]),
    "ShapeDtypeStruct": lambda kv: kv.pull("w", out="a"),
    "`out` has shape": lambda kv: kv.pushpull("w", A, out=A[:1]),
    "No mapped axis": lambda kv: kv.push("w", A, axis_name="i"),
    "use `set_updater`": lambda kv: kv.set_optimizer(jaxkv.sgd),
    "use `set_optimizer`": lambda kv: kv.set_updater(jaxkv.sgd(0.1)),
    "must return the new value": lambda kv: kv.set_updater(lambda *_: None).push("w", A),
    "cannot train": lambda kv: kv.init("n", 1).set_optimizer(jaxkv.sgd(0.1)).push("n", 1),
    "positive int": lambda kv: kv.set_gradient_compression("2bit", num_devices=0),
    "finite Python number": lambda kv: kv.set_gradient_compression("1bit", float("nan")),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_explained_and_changes_nothing(message):
    kv = jaxkv.create("device", donate=True).init("w", W)
    with pytest.raises(KVStoreError, match=message):
        MISUSES[message](kv)
    assert kv.keys() == ["w"]
    assert_array_equal(kv.pull("w"), W)


def test_calls_leave_the_old_store_as_it_was():
    old = jaxkv.create().init("w", W)
    new = old.push("w", A).init("x", B).barrier()
    assert (old.keys(), new.keys()) == (["w"], ["w", "x"])
    assert_array_equal([old.pull("w"), new.pull("w")], [W, A])


@pytest.mark.parametrize(("kind", "collectives"), [("local", 0), ("device", 1)])
@pytest.mark.parametrize("count", [3, 4])
def test_only_the_device_store_sums_with_a_collective(kind, collectives, count, monkeypatch):
    monkeypatch.setattr(_eager, "_SMALL_BYTES", 0)
    used, original = [], _eager.collective_sum
    monkeypatch.setattr(_eager, "collective_sum", lambda *a: used.append(a[0]) or original(*a))
    parts, home = draw(1, count), jax.devices()[3]
    kv = jaxkv.create(kind).init("w", jax.device_put(W, home)).push("w", spread(parts))
    assert used == [tuple(jax.devices()[:count])] * collectives
    assert_array_equal(kv.pull("w"), parts.sum(0))
    assert kv.pull("w").devices() == {home}


@pytest.mark.parametrize("value", [np.float32(2), np.zeros((0, 2), np.float32), np.int32([2, 3])])
def test_scalars_empty_arrays_and_integers_cross_devices(value):
    total = jaxkv.create("device").init(0, value).push(0, spread([value] * 3)).pull(0)
    assert_array_equal(total, 3 * value, strict=True)


@pytest.mark.parametrize("kind", TYPES)
def test_narrow_floats_are_summed_in_float32(kind):
    parts = [np.array([x], jnp.bfloat16) for x in (256, 1, 1, -256)]
    total = jaxkv.create(kind).init(0, parts[0]).push(0, spread(parts)).pull(0)
    assert (total.dtype, total.tolist()) == (jnp.bfloat16, [2])


@pytest.mark.parametrize(("optimizer", "sign"), [(None, 1), (jaxkv.sgd(1.0), -1)])
def test_a_sharded_value_stays_sharded(optimizer, sign):
    sharding = jax.NamedSharding(mesh_of(2), jax.P(None, "i"))
    kv = jaxkv.create("device", optimizer=optimizer).init("w", jax.device_put(ZEROS, sharding))
    kv = kv.push("w", [*spread([A, B, W]), ROWS])
    assert_array_equal(kv.pull("w"), sign * (A + B + W + densified(ROWS)))
    assert kv.pull("w").sharding.is_equivalent_to(sharding, 2)
    assert_array_equal(kv.row_sparse_pull("w", jax.device_put(1)).values, [sign * (A + B + W)[1]])


def test_the_forms_of_row_ids():
    kv = jaxkv.create().init(["a", "b"], [A, B])

    def ids(rows):
        return [ids(one) for one in rows] if isinstance(rows, list) else rows.indices.tolist()

    assert ids(kv.row_sparse_pull("a", [[3, 0], [3, 1]])) == [0, 1, 3, 5]
    assert ids(kv.row_sparse_pull("a", np.uint8([4, 4]))) == [4, 5]
    assert ids(kv.row_sparse_pull("a", [])) == []
    assert ids(kv.row_sparse_pull("a", [np.array([2]), jnp.array([1])])) == [[2], [1]]
    assert ids(kv.row_sparse_pull(["a", "b"], [2, 1])) == [[1, 2], [1, 2]]
    assert ids(kv.row_sparse_pull(["a", "b"], [[2], [1]])) == [[2], [1]]


def test_each_key_has_its_own_state_and_step_count():
    optimizer = optax.adam(optax.linear_schedule(0.1, 0.0, 4))
    kv = jaxkv.create(optimizer=optimizer).init("a", W).push("a", A).init("b", W)
    kv = kv.push(["a", "b"], [B, A]).push("b", B)

    @jax.jit
    def two_steps(weight):
        state = optimizer.init(weight)
        for grad in (A, B):
            update, state = optimizer.update(grad, state)
            weight += update
        return weight

    assert_allclose(kv.pull(["a", "b"]), [two_steps(W)] * 2, rtol=1e-6)


def test_keys_draw_different_noise():
    kv = jaxkv.create(optimizer=jaxkv.sgld(0.1)).init([0, 1], [W, W]).push([0, 1], [A, A])
    assert np.all(kv.pull(0) != kv.pull(1))


def test_a_stock_optimizer_keeps_the_types_of_its_state():
    kv = jaxkv.create(optimizer=optax.adam(0.1)).init("w", W.astype(jnp.bfloat16))
    after = jax.eval_shape(lambda kv: kv.push("w", A), kv)
    assert [x.dtype for x in jax.tree.leaves(after)] == [x.dtype for x in jax.tree.leaves(kv)]


def test_an_updater_gets_each_row_once():
    def squares(key, merged, stored):
        return stored + RowSparse(merged.indices, merged.values**2, merged.shape)

    kv = jaxkv.create().init("w", ZEROS).set_updater(squares)
    kv = kv.push("w", [rows_of([2, 0]), rows_of([2, 2])])
    assert kv.pull("w")[:, 0].tolist() == [1, 0, 9, 0, 0]


def test_optimizer_and_updater_replace_each_other():
    kv = jaxkv.create(optimizer=jaxkv.sgd(1.0, momentum=0.5)).init("w", W)
    kv = kv.set_updater(lambda key, merged, stored: 2 * merged).push("w", A)
    assert len(jax.tree.leaves(kv)) == 1
    assert_array_equal(kv.set_optimizer(jaxkv.sgd(1.0)).push("w", B).pull("w"), 2 * A - B)


@pytest.mark.parametrize("make", [jaxkv.adam, jaxkv.dcasgd])
def test_a_donated_sparse_push_is_in_place(make):
    shape = (50_000, 8)
    table, grad = jnp.ones(shape), rows_of([7, 7, 9], shape=shape)
    old = jaxkv.create("device", optimizer=make(0.5), donate=True).init("w", table)
    pulled = old.pull("w")

    def addresses(kv):
        return {x.unsafe_buffer_pointer() for x in jax.tree.leaves(kv) if x.shape == shape}

    old.pull("w", out=spread([table] * 2))  # No view of the table may be left to block donation.
    before = addresses(old)
    new = old.push("w", spread([grad, grad]))

    assert addresses(new) == before
    assert np.flatnonzero(np.asarray(new.pull("w"))[:, 0] != 1).tolist() == [7, 9]
    assert_array_equal([table, pulled], np.ones((2, *shape)))
    with pytest.raises(KVStoreError, match="donated"):
        old.pull("w")
    step = jax.jit(lambda kv: kv.push("w", grad), donate_argnums=0).lower(new).compile()
    assert step.memory_analysis().temp_size_in_bytes < table.nbytes / 100


def test_pulled_values_outlive_donating_pushes():
    kv = jaxkv.create("device", optimizer=jaxkv.sgd(1.0), donate=True).init("w", W)
    kv, pulled = kv.pushpull("w", A, out=spread([ZEROS] * 4))
    kv.push("w", B).barrier()
    assert_array_equal(pulled, [W - A] * 4)


def test_rows_pulled_to_other_devices_outlive_donating_pushes():
    kv = jaxkv.create("device", optimizer=jaxkv.sgd(1.0), donate=True).init("w", W)
    pulled = kv.row_sparse_pull("w", [3], out=spread([ROWS] * 2))
    kv.push("w", B).barrier()
    assert [rows.values.devices() for rows in pulled] == [{d} for d in jax.devices()[:2]]
    assert_array_equal([rows.values for rows in pulled], [[W[3]]] * 2)


def test_eager_calls_compile_once(caplog):
    def train(steps):
        kv = jaxkv.create("device", optimizer=jaxkv.adam(0.123), donate=True).init("w", W)
        for step in range(steps):
            kv = kv.push("w", spread(draw(step, 4))).push("w", rows_of([step, 1]))
            kv.pull("w"), kv.row_sparse_pull("w", [step, 1])

    train(2)
    with jax.log_compiles():
        train(4)
    assert not [line for line in caplog.messages if "Compiling" in line]


def full_store(kind="device", keys=("w", "b")):
    kv = jaxkv.create(kind, optimizer=jaxkv.sgd(0.5, momentum=0.5), donate=True)
    return kv.init(list(keys), [W] * len(keys))


def test_the_names_of_leaves_are_fixed():
    def names(kv):
        return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(kv)]

    assert names(full_store("local", "bw")) == names(full_store("device", "wb"))
    assert names(full_store(keys="w").set_gradient_compression("2bit")) == [
        "['w'].value",
        "['w'].optimizer_state.count",
        "['w'].optimizer_state.slots['trace']['w']",
        "['w'].residual",
    ]


@pytest.mark.parametrize("copy", [lambda kv: pickle.loads(pickle.dumps(kv)), jax.device_get])
def test_a_copy_goes_on_as_the_original(copy):
    kv = full_store().set_gradient_compression("2bit", 0.25, num_devices=2).push("w", [A, B])
    twin = copy(kv)
    assert jax.tree.structure(twin) == jax.tree.structure(kv)
    assert twin.keys() == ["w", "b"]
    assert_array_equal(twin.push("w", [A, B]).pull("w"), kv.push("w", [A, B]).pull("w"))


def test_printing_shows_keys_shapes_and_optimizer():
    assert repr(full_store()) == (
        "KVStore('device', {'w': float32[5, 2], 'b': float32[5, 2]}, "
        "optimizer=sgd(learning_rate=0.5, momentum=0.5), donate=True)"
    )


def test_a_custom_store_needs_two_methods_and_declares_the_rest():
    class Incomplete(jaxkv.KVStoreBase):
        def broadcast(self, key, value):
            return self, value

    class Summing(Incomplete):
        def pushpull(self, key, value):
            return self, sum(value)

    with pytest.raises(TypeError, match="pushpull"):
        Incomplete()
    with pytest.raises(KVStoreError, match="Summing cannot hold an optimizer"):
        Summing().set_optimizer(jaxkv.sgd(0.1))
    assert (Summing.supports_sparse, Summing.supports_optimizer) == (False, False)
    assert isinstance(jaxkv.create(), jaxkv.KVStoreBase)
    assert (jaxkv.KVStore.supports_sparse, jaxkv.KVStore.supports_optimizer) == (True, True)
