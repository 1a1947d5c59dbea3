"""What goes into a checkpoint comes back, laid out like the template."""

import collections
import dataclasses
import re
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkv
from jaxkv import restore, save
from jaxkv.distributed import _chunks
from jaxkv.distributed.streams import HostLeaf, Portable
from tests.io.checkpoint import format_1

Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture(params=[2**24, 12], ids=["whole", "in pieces"])
def any_size(request, monkeypatch):
    monkeypatch.setattr(_chunks, "_CHUNK_BYTES", request.param)


def over(count, *axes, axis_type=AxisType.Auto):
    return NamedSharding(Mesh(jax.devices()[:count], "x", axis_types=(axis_type,)), P(*axes))


def bits(leaf):
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return str(leaf.dtype), *bits(jax.random.key_data(leaf))
    array = np.asarray(leaf)
    return type(leaf), array.dtype, array.shape, array.tobytes()


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert [*map(bits, jax.tree.leaves(actual))] == [*map(bits, jax.tree.leaves(expected))]


def pointers(tree):
    shards = [shard for leaf in jax.tree.leaves(tree) for shard in leaf.addressable_shards]
    return [shard.data.unsafe_buffer_pointer() for shard in shards]


def every_kind(n):
    table = np.arange(6).reshape(3, 2) + n
    dtypes = [jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.int4, bool, jnp.complex64]
    return {
        "python": [bool(n), 2**40 + n, 0.1 * n, 1j * n],
        "numpy": Pair(table * 2**40, (np.float64(n / 3), np.array(n, np.uint8))),
        "strided": [table.T, table[::2, 0]],
        "words": np.array(["ab", "é" * n]),
        "dates": np.array([n], "datetime64[s]"),
        "jax": [jax.device_put(table.astype(dtype)) for dtype in dtypes],
        "special": jax.device_put(np.array([np.nan, -0.0, np.inf, n], np.float32)),
        "keys": [jax.random.key(n), jax.random.split(jax.random.key(n, impl="rbg"))],
        "rows": jaxkv.RowSparse([n, -1], np.full((2, 2), n, np.float32), (4, 2)),
        "empty": [np.zeros((0, 3)), jaxkv.RowSparse([], [], (4, 2)), None, {}],
        "odd/na.me\n": {3: n},
    }


def test_every_kind_of_leaf_comes_back_bit_for_bit(path):
    save(path, every_kind(1))
    assert_identical(restore(path, like=every_kind(0)), every_kind(1))


@pytest.mark.parametrize("tree", [np.arange(3), 2.5, None, {}, [np.zeros(0)]], ids=repr)
def test_bare_leaves_and_trees_without_data(path, tree):
    save(path, tree)
    assert_identical(restore(path, like=jax.tree.map(lambda x: x * 0, tree)), tree)


def test_every_kind_of_leaf_comes_back_from_many_pieces(path, monkeypatch):
    monkeypatch.setattr(_chunks, "_CHUNK_BYTES", 7)
    save(path, every_kind(1))
    assert_identical(restore(path, like=every_kind(0)), every_kind(1))


@pytest.mark.parametrize("shape", [(101,), (2, 7, 5), (1, 1, 101)])
def test_pieces_are_small_and_even_whatever_the_shape(path, monkeypatch, shape):
    monkeypatch.setattr(_chunks, "_CHUNK_BYTES", 64)
    array = jnp.arange(np.prod(shape), dtype=jnp.int32).reshape(shape)
    save(path, array)
    sizes = [file.stat().st_size - 4 for file in path.glob("*/0/c.*")]
    assert max(sizes) <= 64 and sum(sizes) < 1.3 * array.nbytes
    assert_identical(restore(path, like=jnp.zeros_like(array)), array)


def test_big_endian_values_are_kept(path):
    save(path, np.array([1, 2], ">i4"))
    assert restore(path, like=np.zeros(2, ">i4")).tolist() == [1, 2]


def test_other_leaves_come_from_the_template(path):
    save(path, [jnp.tanh, "old", np.float32, 1])
    assert restore(path, like=[jax.nn.relu, "new", int, 0]) == [jax.nn.relu, "new", int, 1]


def test_a_template_of_shapes(path):
    tree = {name: every_kind(1)[name] for name in ["jax", "keys", "rows"]}
    save(path, tree)
    assert_identical(restore(path, like=jax.eval_shape(lambda: tree)), tree)


def test_a_python_number_matches_a_scalar_array_of_its_kind(path):
    save(path, [3, jnp.int32(4), 0.5])
    restored = restore(path, like=[jnp.int32(0), 0, jnp.float32(0)])
    assert_identical(restored, [jnp.int32(3), 4, jnp.float32(0.5)])
    with pytest.raises(ValueError, match="saved as int32, but the template has float64"):
        restore(path, like=[0, 0.0, 0.0])
    save(path, [2**40])
    with pytest.raises(OverflowError, match="out of bounds for int32"):
        restore(path, like=[jnp.int32(0)])


def test_weak_types_follow_the_saved_arrays(path):
    weak, strong = jax.device_put(jnp.full(4, 0.1), over(2, "x")), jnp.ones(4)
    save(path, [weak, strong, jnp.asarray(3)])
    restored = restore(path, like=[jax.device_put(strong, over(4, "x")), weak, jnp.int32(0)])
    assert [leaf.weak_type for leaf in restored] == [True, False, True]
    assert restored[0].sharding.is_equivalent_to(over(4, "x"), 1)
    assert_identical(restored, [weak, strong, jnp.asarray(3)])


@pytest.mark.parametrize(
    "sharding",
    [
        over(1, "x"),
        over(3, "x"),
        over(4),
        over(2, None, "x"),
        over(3, "x", axis_type=AxisType.Explicit),
        jax.sharding.make_single_device_sharding(jax.devices()[2]),
    ],
)
@pytest.mark.parametrize("abstract", [False, True])
def test_arrays_take_the_sharding_of_the_template(path, sharding, abstract, any_size):
    tree = [
        np.arange(24.0, dtype="f4").reshape(12, 2),
        jax.random.split(jax.random.key(0), (12, 2)),
    ]
    tree = jax.device_put(tree, over(4, "x"))
    save(path, tree)
    like = jax.device_put(tree, sharding)
    if abstract:
        like = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in tree]
    restored = restore(path, like=like)
    assert all(leaf.sharding.is_equivalent_to(sharding, 2) for leaf in restored)
    assert_identical(restored, tree)


def test_a_table_is_never_whole_on_one_device(path, monkeypatch):
    save(path, np.ones((8, 2), np.float32))
    like = jax.device_put(np.zeros((12, 2), np.float32), over(4, "x"))
    shapes, device_put = set(), jax.device_put

    def recording(value, *args, **kwargs):
        shapes.add(value.shape)
        return device_put(value, *args, **kwargs)

    monkeypatch.setattr(jax, "device_put", recording)
    with jax.transfer_guard_host_to_device("disallow"):  # Any transfer but device_put raises.
        restored = restore(path, like=like, grow="append")
    assert shapes == {(3, 2)}
    np.testing.assert_array_equal(np.asarray(restored)[:, 0], [1] * 8 + [0] * 4)


def test_an_uncommitted_array_can_still_join_a_mesh(path, any_size):
    tree = [jnp.ones(4), jax.device_put(np.ones(4, "f4"), over(4, "x")), jax.random.key(0)]
    save(path, tree)
    added = jax.jit(lambda a, b, key: (a + b, key))(*restore(path, like=tree))[0]
    np.testing.assert_array_equal(added, [2] * 4)


@pytest.mark.parametrize("sharding", [None, over(4), over(4, "x")])
def test_restored_arrays_are_updated_in_place_when_donated(path, sharding, any_size):
    like = [jax.device_put(np.ones((8, 2), np.float32), sharding)] * 2
    save(path, like)
    restored = restore(path, like=like)
    before = pointers(restored)
    assert len(set(before)) == len(before)
    assert not set(before) & set(pointers(like))
    stepped = jax.jit(lambda tree: [tree[0] + 1, tree[1] + 2], donate_argnums=0)(restored)
    assert set(pointers(stepped)) == set(before)
    assert [np.unique(leaf).tolist() for leaf in [*stepped, like[0]]] == [[2], [3], [1]]


def test_a_donated_tree_is_a_template_but_cannot_be_saved(path):
    tree = {"w": jnp.ones(3), "key": jax.random.key(1)}
    save(path, tree)
    jax.tree.map(lambda leaf: leaf.delete(), tree)
    with pytest.raises(ValueError, match=r"\['key'\] was deleted"):
        save(path, tree)
    assert_identical(restore(path, like=tree), {"w": jnp.ones(3), "key": jax.random.key(1)})


def test_a_resumed_run_is_bit_identical(path):
    optimizer = jaxkv.adam(optax.piecewise_constant_schedule(0.1, {5: 0.1}))

    def start():
        table = jnp.ones((6, 2), jnp.bfloat16)
        return table, optimizer.init(table), jax.random.key(0)

    @jax.jit
    def step(table, state, key):
        key, subkey = jax.random.split(key)
        ids = jax.random.randint(subkey, (3,), 0, 6)
        updates, state = optimizer.update(jaxkv.RowSparse(ids, table[ids], (6, 2)), state, table)
        return optax.apply_updates(table, updates), state, key

    unbroken = start()
    for count in range(8):
        if count == 3:
            save(path, unbroken)
        unbroken = step(*unbroken)
    resumed = restore(path, like=start())
    for _ in range(5):
        resumed = step(*resumed)
    assert_identical(resumed, unbroken)


def test_a_wrong_template_gets_every_difference_listed(path):
    save(path, {"gone": 1, "table": np.zeros((3, 2)), "w": np.zeros(2, "f4"), "fine": 1})
    with pytest.raises(ValueError, match="template does not match") as caught:
        restore(path, like={"new": 1, "table": np.zeros((4, 2)), "w": np.zeros(1, "i4"), "fine": 0})
    assert str(caught.value).splitlines()[1:] == [
        "  ['gone']: in the checkpoint, but not in the template",
        "  ['new']: in the template, but not in the checkpoint",
        "  ['table']: saved with shape (3, 2), but the template has (4, 2) (it is no vocabulary's"
        ' table, so say grow="append" or grow="repeat" for it)',
        "  ['w']: saved as float32, but the template has int32; saved with shape (2,), but the"
        " template has (1,)",
    ]


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (np.zeros((2, 2)), r"has \(2, 2\)$"),
        (np.zeros((4, 3)), r"has \(4, 3\)$"),
        (np.zeros(()), r"has \(\)$"),
        (jax.ShapeDtypeStruct((4, 2), np.float64), "needs jax_enable_x64.*no new rows to give"),
    ],
)
def test_growing_only_adds_rows_that_the_template_has(path, like, message):
    save(path, np.zeros((3, 2)))
    with pytest.raises(ValueError, match=message):
        restore(path, like=like, grow="append")


def test_keys_of_another_kind_are_refused(path):
    save(path, jax.random.key(0))
    with pytest.raises(ValueError, match="saved as key<fry>, but the template has uint32"):
        restore(path, like=jax.random.PRNGKey(0))


@dataclasses.dataclass
class Unregistered:
    weights: dict


@dataclasses.dataclass(slots=True)
class Slotted:
    weights: np.ndarray


class Config(dict):
    pass


@pytest.mark.parametrize(
    ("leaf", "message"),
    [
        (np.array([{}]), "holds Python objects"),
        (2**70, "beyond 64 bits"),
        (np.ma.array([1], mask=[True]), "a mask"),
        (Unregistered({"w": np.ones(2)}), "register it as a pytree"),
        (Unregistered({"inner": Unregistered({"w": np.ones(2)})}), "register it as a pytree"),
        (Slotted(np.ones(2)), "register it as a pytree"),
        (Config(w=np.ones(2)), "register it as a pytree"),
        (collections.deque([np.ones(2)]), "register it as a pytree"),
        (jax.ShapeDtypeStruct((2,), np.float32), "no values to save"),
    ],
)
def test_data_that_cannot_be_saved_is_refused(path, leaf, message):
    with pytest.raises(TypeError, match=r"\['x'\].*" + message):
        save(path, {"x": leaf})
    assert not list(path.parent.iterdir())


def test_an_object_without_arrays_is_left_out_even_if_it_holds_itself(path):
    config = Config(name="run", dtype=np.float32, backend=np, folder=path)
    config["itself"] = config
    save(path, [config, 1])
    assert restore(path, like=["other", 0]) == ["other", 1]


def test_saving_under_jit_is_refused(path):
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: save(path, x))(1.0)


def test_without_tensorstore_the_error_names_the_extra(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    for call in [save, restore]:
        with pytest.raises(ImportError, match=re.escape("jaxkv[checkpoint]")):
            call(path, 1)


@dataclasses.dataclass
class Reversed(HostLeaf):
    stored: np.ndarray
    shape = property(lambda self: self.stored.shape)
    dtype = property(lambda self: self.stored.dtype)

    def to_host(self):
        return self.stored[::-1]

    def from_host(self, saved):
        return saved[::-1]


class Residual(Reversed):
    any_shape = optional = True

    def missing(self, checkpoint_id):
        return "missing"


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Table(Portable):
    stored: np.ndarray
    inner: object = None

    def to_portable(self):
        return {"rows": Reversed(self.stored), "inner": self.inner}

    def from_portable(self, tree):
        return Table(tree["rows"], tree["inner"])


def test_portable_nodes_are_saved_as_their_pytrees_at_any_depth(path):
    save(path, [Table(np.array([2, 1]), Table(np.array([4, 3])))])
    plain = [{"rows": np.zeros(2, int), "inner": {"rows": np.zeros(2, int), "inner": None}}]
    assert [x.tolist() for x in jax.tree.leaves(restore(path, like=plain))] == [[3, 4], [1, 2]]
    grown = restore(path, like=[Table(np.array([9, 8, 7]), Table(np.array([0, 0])))], grow="append")
    assert_identical(grown, [Table(np.array([9, 2, 1]), Table(np.array([4, 3])))])


def test_optional_leaves_of_any_shape(path):
    like = {"step": 0, "residual": Residual(np.zeros(5))}
    save(path, {"step": 1})
    assert restore(path, like=like) == {"step": 1, "residual": "missing"}
    save(path, {"step": 2, "residual": Residual(np.array([1.0, 2.0]))})
    assert restore(path, like=like, grow="append")["residual"].tolist() == [1, 2]
    assert restore(path, like={"step": 0}) == {"step": 2}


def test_a_host_leaf_must_give_what_it_declares(path):
    class Padded(Reversed):
        shape = (3,)

    with pytest.raises(ValueError, match=r"declares float64 of shape \(3,\)"):
        save(path, [Padded(np.zeros(4))])


def test_two_leaves_cannot_share_a_name(path):
    class Twins:
        pass

    key = jax.tree_util.GetAttrKey("x")
    jax.tree_util.register_pytree_with_keys(
        Twins, lambda _: ([(key, 1), (key, 2)], None), lambda *_: Twins()
    )
    with pytest.raises(ValueError, match=r"Two leaves have the path \.x"):
        save(path, Twins())


def version_1_tree():
    return {
        "table": jnp.array([[1.5, -2.0], [0.25, 8.0]], jnp.bfloat16),
        "state": Pair(7, [np.array([0.1, 2.0]), jax.random.key(42)]),
        "rows": jaxkv.RowSparse([2, -1], [3.0, 0.0], (4,)),
        "empty": np.zeros((0, 2), np.int8),
    }


def test_version_1_stays_readable():
    # Users have such files: if this fails, mend the reader and never the checkpoint.
    like = jax.tree.map(lambda x: x * 0 if isinstance(x, int | np.ndarray) else x, version_1_tree())
    like = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.Array) else x, like
    )
    restored = restore(Path(__file__).parent / "checkpoints" / "version_1", like=like)
    assert_identical(restored, version_1_tree())
    assert restored["rows"].todense().tolist() == [0, 0, 3, 0]


def test_a_run_goes_on_from_version_1_and_replaces_it(path):
    shutil.copytree(Path(__file__).parent / "checkpoints" / "version_1_trainer", path)
    trainer = format_1.trainer_on(3)
    like = trainer.template(format_1.PARAMS)
    for file in path.glob("*/*/bytes/c/0"):
        content = file.read_bytes()
        for damaged in content[:-1], content + bytes(2000), bytes([content[0] ^ 1]) + content[1:]:
            file.write_bytes(damaged)
            with pytest.raises(ValueError, match="is damaged"):
                restore(path, like=like)
        file.write_bytes(content)
    save(path, restore(path, like=like))
    resumed = format_1.trained(trainer, restore(path, like=like), format_1.BATCHES[5:])
    unbroken = format_1.trained(trainer, trainer.init(format_1.PARAMS), format_1.BATCHES)

    assert not list(path.rglob("bytes"))
    for name, weights in trainer.params(unbroken).items():
        np.testing.assert_allclose(trainer.params(resumed)[name], weights, rtol=1e-5, atol=1e-7)


def test_a_vocabulary_of_version_1_grows_though_no_record_names_its_table():
    old, trainer = (
        Path(__file__).parent / "checkpoints" / "version_1_trainer",
        format_1.trainer_on(1),
    )
    larger = format_1.trainer_on(1, rows=15)
    like = larger.template(format_1.PARAMS | {"table": np.zeros((15, 3), "f")})

    grown = larger.params(restore(old, like, grow=True))["table"]

    saved = trainer.params(restore(old, trainer.template(format_1.PARAMS)))["table"]
    assert saved[-1].any()
    np.testing.assert_array_equal(np.asarray(grown)[[*range(10), -1]], saved)


def test_an_array_in_pinned_memory_travels_whole(path, monkeypatch):
    monkeypatch.setattr(_chunks, "_CHUNK_BYTES", 8)
    pinned = over(2, "x").with_memory_kind("pinned_host")
    save(path, array := jax.device_put(np.arange(8.0, dtype="f4"), pinned))
    restored = restore(path, like=array)
    assert restored.sharding == pinned
    assert_identical(restored, array)
