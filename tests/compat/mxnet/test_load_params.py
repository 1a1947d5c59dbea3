"""`load_params` on files that MXNet 1.9.1 wrote, on generated ones, and on damaged ones."""

import gzip
import os
import pickle
import struct
import tracemalloc
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkv import RowSparse
from jaxkv.compat.mxnet import load_params

SAMPLES = Path(__file__).parent / "params"
READABLE = ["dense", "unnamed", "row_sparse", "gluon", "numpy_shapes"]
GRID = np.arange(6).reshape(2, 3)
CODES = ["f4", "f8", "f2", "u1", "i4", "i1", "i8", "?", "i2", "u2", "u4", "u8"]


def sample(name):
    return SAMPLES / f"{name}.params"


def shape_bytes(shape):
    return struct.pack(f"<i{len(shape)}q", len(shape), *shape)


def dense(values, shape=None, code=None, storage=0, device=1):
    code = CODES.index(values.dtype) if code is None else code
    header = struct.pack("<Ii", 0xF993FAC9, storage) + shape_bytes(shape or values.shape)
    return header + struct.pack("<iii", device, 0, code) + values.tobytes()


def row_sparse(ids, values, shape, id_code=6, stored_shape=None):
    header = struct.pack("<Ii", 0xF993FAC9, 1)
    header += shape_bytes(stored_shape or values.shape) + shape_bytes(shape)
    header += struct.pack("<iiii", 1, 0, CODES.index(values.dtype), id_code)
    return header + shape_bytes([len(ids)]) + values.tobytes() + np.array(ids, "i8").tobytes()


def file_of(*arrays, names=(), count=None):
    header = struct.pack("<QQQ", 0x112, 0, len(arrays) if count is None else count)
    listed = [struct.pack("<Q", len(name)) + name for name in names]
    return b"".join([header, *arrays, struct.pack("<Q", len(names)), *listed])


@pytest.fixture
def load(tmp_path):
    def load_bytes(data):
        (tmp_path / "model.params").write_bytes(data)
        return load_params(tmp_path / "model.params")

    return load_bytes


def assert_same(actual, expected, dtype):
    assert type(actual) is np.ndarray and actual.flags.writeable
    np.testing.assert_array_equal(actual, np.asarray(expected, dtype), strict=True)


def test_dense_arrays_keep_their_names_order_and_types():
    arrays = load_params(str(sample("dense")))

    assert " ".join(arrays) == "float32 float64 float16 uint8 int32 int8 int64 bfloat16"
    for name, array in arrays.items():
        assert_same(array, GRID, jnp.dtype(name))


def test_unnamed_arrays_are_a_list():
    on_second_cpu, no_rows = load_params(sample("unnamed"))

    assert_same(on_second_cpu, [1.5, -2], "f4")
    assert_same(no_rows, np.zeros((0, 3)), "f4")


def test_under_numpy_shape_rules_rank_zero_is_a_scalar():
    scalar, no_rows, flags = load_params(sample("numpy_shapes"))

    assert_same(scalar, 2.5, "f4")
    assert_same(no_rows, np.zeros((0, 3)), "f4")
    assert_same(flags, [True, False], bool)


def test_row_sparse_arrays():
    arrays = load_params(sample("row_sparse"))

    table, empty = arrays["arg:table"], arrays["empty"]
    assert (table.shape, table.dtype, table.indices.tolist()) == ((5, 3), "float32", [1, 4])
    assert table.values.tolist() == GRID.tolist()
    assert (empty.shape, empty.values.shape) == ((5, 3), (0, 3))
    assert_same(arrays["aux:größe"], [7], "f4")


@pytest.mark.parametrize("stale_rows", [0, 5])
def test_a_row_sparse_array_saved_while_mxnet_was_still_computing_it(load, stale_rows):
    stored = row_sparse([1, 4], GRID.astype("f4"), (5, 3), stored_shape=(stale_rows, 3))

    (table,) = load(file_of(stored))

    assert (table.indices.tolist(), table.values.tolist()) == ([1, 4], GRID.tolist())


def test_a_gluon_network():
    arrays = load_params(sample("gluon"))

    assert {name: array.tolist() for name, array in arrays.items()} == {
        "0.weight": GRID.tolist(),
        "1.weight": (GRID - 2).tolist(),
        "1.bias": [1, -1],
    }


OLD_SHAPES = [struct.pack("<I", 0xF993FAC8) + shape_bytes((2, 3)), struct.pack("<III", 2, 2, 3)]


@pytest.mark.parametrize("start", OLD_SHAPES, ids=["without storage", "without a mark"])
def test_older_layouts_saved_from_a_gpu(load, start):
    (array,) = load(file_of(start + struct.pack("<iii", 2, 3, 0) + GRID.astype("f4").tobytes()))

    assert_same(array, GRID, "f4")


@pytest.mark.parametrize(
    "placeholder",
    [
        struct.pack("<Iii", 0xF993FAC9, 0, 0),
        struct.pack("<Iii", 0xF993FACA, -1, -1),
        struct.pack("<Ii", 0xF993FAC8, 0),
        struct.pack("<I", 0),
    ],
    ids=["present", "numpy shapes", "without storage", "without a mark"],
)
def test_an_uninitialised_array_is_none(load, placeholder):
    first, array, last = load(file_of(placeholder, dense(GRID), placeholder))

    assert first is None and last is None
    assert_same(array, GRID, "i8")


def test_generated_files_come_back_bit_for_bit(load):
    rng = np.random.default_rng(0)
    for _ in range(100):
        arrays = []
        for code in rng.choice(CODES, rng.integers(1, 5)):
            shape = tuple(rng.integers(0, 4, rng.integers(1, 5)))
            size = np.prod(shape) * np.dtype(code).itemsize
            bits = rng.integers(0, 2 if code == "?" else 256, size, dtype="u1")
            arrays.append(bits.view(code).reshape(shape))
        names = [f"{i}{chr(rng.integers(1, 0x3000))}" for i in range(len(arrays))]

        loaded = load(file_of(*map(dense, arrays), names=[name.encode() for name in names]))

        assert list(loaded) == names
        for ours, written in zip(loaded.values(), arrays, strict=True):
            assert (ours.dtype, ours.shape) == (written.dtype, written.shape)
            assert ours.tobytes() == written.tobytes()


def test_wide_row_sparse_values_are_never_changed_quietly(load):
    floats, integers = (file_of(row_sparse([1], np.array([x]), (2,))) for x in (0.1, 2**40))

    with pytest.raises(ValueError, match=r"float32 changes its values.*enable_x64"):
        load(floats)
    with pytest.raises(ValueError, match=r"int32 changes its values.*enable_x64"):
        load(integers)
    assert load(file_of(row_sparse([1], np.array([0.5]), (2,))))[0].values[0] == 0.5
    with jax.enable_x64(True):
        assert [load(data)[0].values.item() for data in (floats, integers)] == [0.1, 2**40]


ONE, ROWS = np.ones(1, "f4"), np.ones((2, 3), "f4")
REFUSED = {
    "zip archive": b"PK\x03\x04" + bytes(30),
    "gzip": gzip.compress(file_of(dense(ONE))),
    "NumPy file": b"\x93NUMPY\x01\x00",
    "pickle": pickle.dumps({"weight": [1.0]}),
    "symbol.json": b'{\n  "nodes": []}',
    "web page": b"<!DOCTYPE html>",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "starts with b'weight,b'": b"weight,bias\n",
    "CSR matrix": sample("csr").read_bytes(),
    "list of names needs": sample("old_style_scalar").read_bytes(),
    "marks no known layout": file_of(b"\xff" + dense(ONE)[1:]),
    "unknown storage type 3": file_of(dense(ONE, storage=3)),
    "no storage type": file_of(dense(ONE, storage=-1)),
    "unknown device type 0": file_of(dense(ONE, device=0)),
    "unknown dtype 13": file_of(dense(ONE, code=13)),
    "unknown dtype -1": file_of(dense(ONE, code=-1)),
    "booleans other than": file_of(dense(np.array([2], "u1"), code=7)),
    "has 33 axes": file_of(dense(ONE, shape=(1,) * 33)),
    r"impossible shape \(-1, -1\)": file_of(dense(ONE, shape=(-1, -1))),
    r"impossible shape \(0, ": file_of(dense(ONE[:0], shape=(0, 2**62, 4))),
    "1 names for 2 arrays": file_of(dense(ONE), dense(ONE), names=[b"a"]),
    "'a' more than once": file_of(dense(ONE), dense(ONE), names=[b"a", b"a"]),
    "not UTF-8": file_of(dense(ONE), names=[b"\xff"]),
    "1 bytes follow": file_of(dense(ONE)) + b"\n",
    "lists row 5 of 5": file_of(row_sparse([0, 5], ROWS, (5, 3))),
    "lists row -1": file_of(row_sparse([-1, 2], ROWS, (5, 3))),
    "a row more than once": file_of(row_sparse([2, 2], ROWS, (5, 3))),
    "lists 2 of 1 rows": file_of(row_sparse([0, 1], ROWS, (1, 3))),
    "but rows of shape": file_of(row_sparse([0, 1], ROWS, (5, 4))),
    "ids of type float64": file_of(row_sparse([0, 1], ROWS, (5, 3), id_code=1)),
    "2,147,483,648 rows": file_of(row_sparse([0, 1], ROWS, (2**31, 3))),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(load, cause):
    with pytest.raises(ValueError, match=f"model.params.*{cause}"):
        load(REFUSED[cause])


def test_a_pipe_is_refused():
    reading, writing = os.pipe()
    with open(reading), open(writing, "w"), pytest.raises(ValueError, match="Save it to a file"):
        load_params(f"/dev/fd/{reading}")


@pytest.mark.parametrize(
    "data",
    [
        file_of(count=2**28),
        file_of(dense(ONE, shape=(2**14, 2**14))),
        file_of(dense(ONE), names=[b""])[:-8] + struct.pack("<Q", 2**30),
        file_of(row_sparse([0], np.ones((1, 77), "f4"), (5, 77))).replace(
            struct.pack("<q", 77), struct.pack("<q", 2**28)
        ),
    ],
    ids=["arrays", "elements", "name", "rows"],
)
def test_a_claim_beyond_the_end_of_the_file_allocates_nothing(load, data):
    tracemalloc.start()  # NumPy reports to it, even memory that is never touched.
    try:
        with pytest.raises(ValueError, match=r"only \d+ (bytes )?are left"):
            load(data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak < 2**20


@pytest.mark.parametrize("name", READABLE)
def test_a_file_cut_at_any_byte_is_refused(load, name):
    data = sample(name).read_bytes()
    for length in range(len(data)):
        with pytest.raises(ValueError, match=r"truncated.* left"):
            load(data[:length])


MISHAPS = {
    "line ends": lambda data: data.replace(b"\n", b"\r\n"),
    "UTF-8": lambda data: data.decode("latin-1").encode(),
    "UTF-8 with a mark": lambda data: b"\xef\xbb\xbf" + data,
    "UTF-16": lambda data: data.decode("latin-1").encode("utf-16"),
    "half of it still zeros": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_file_spoilt_in_transfer_is_refused(load, mishap):
    data = file_of(dense(np.arange(32, dtype="u1")), dense(ROWS), names=[b"bytes", b"rows"])

    with pytest.raises(ValueError, match=r"model\.params is (truncated or corrupt|not an MXNet)"):
        load(MISHAPS[mishap](data))


def damaged(data, rng):
    """`data` with a bit flipped, an extreme number written, or bytes removed or inserted."""
    at, length = rng.integers(len(data)), rng.integers(1, 9)
    extreme = struct.pack("<q", rng.choice([-1, 0, 1, 2**31 - 1, 2**31, 2**62, -(2**63)]))
    new, replaced = [
        (bytes([data[at] ^ 1 << rng.integers(8)]), 1),
        (extreme, 8),
        (b"", length),
        (rng.bytes(length), 0),
    ][rng.integers(4)]
    return data[:at] + new + data[at + replaced :]


@pytest.mark.parametrize("seed, name", list(enumerate(READABLE)))
def test_a_damaged_file_is_refused_by_name_or_gives_no_more_than_it_holds(load, seed, name):
    rng, original, refusals = np.random.default_rng(seed), sample(name).read_bytes(), 0
    for _ in range(400):
        data = damaged(original, rng)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*changes its values")
                loaded = load(data)
        except ValueError as error:
            assert "model.params" in str(error)
            refusals += 1
            continue
        for array in loaded.values() if isinstance(loaded, dict) else loaded:
            if isinstance(array, RowSparse):
                assert all(0 <= row < array.shape[0] for row in array.indices.tolist())
                array = np.asarray(array.values)
            assert array is None or array.tobytes() in data

    assert 200 < refusals < 400  # Damage to the values alone cannot be seen.
