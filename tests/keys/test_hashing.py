"""`hash_ids` against a plain Python twin and values that must never change."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from jaxkv import hash_ids

ROWS = 2**31 - 1
TEXTS = [
    "",
    "a",
    "12345678",
    "123456789",
    "naïve",
    "東京",
    "🙂" * 5,
    "a" + "\0" * 20 + "b",
    "x" * 999,
]


def mix(x):
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def twin(value, num_rows=ROWS, salt=0):
    def key(k):
        return mix(mix(salt + 0x9E3779B97F4A7C15) + k * 0x9E3779B97F4A7C15)

    if isinstance(value, int):
        return mix(mix(value ^ key(0))) % num_rows
    data = value.encode("utf-8", "surrogatepass") if isinstance(value, str) else value
    words = [int.from_bytes(data[i : i + 8], "little") for i in range(0, len(data), 8)]
    return mix(key(0) + sum(mix(w ^ key(k)) for k, w in enumerate(words, 1) if w)) % num_rows


def test_the_mapping_is_frozen():
    values = [0, 1, -1, 2**63, "", "a", "user:123456789", "東京", b"\xff\x00\x01"]
    assert hash_ids(values, ROWS, padding=()).tolist() == [
        13672505,
        1548593844,
        458347598,
        348504006,
        1640140813,
        1719197628,
        1522506173,
        585475824,
        1808684002,
    ]
    assert hash_ids(values, 1000, salt=7, padding=()).tolist() == [
        671,
        890,
        921,
        641,
        176,
        287,
        309,
        606,
        484,
    ]


@pytest.mark.parametrize(("num_rows", "salt"), [(ROWS, 0), (1024, 1), (1, 5), (77, 2**64 - 1)])
def test_matches_the_twin_on_a_mixed_batch(num_rows, salt):
    rng = np.random.default_rng(0)
    values = [*TEXTS, "\ud800", 0, -(2**63), 2**64 - 1, *rng.integers(-(2**63), 2**63, 50).tolist()]
    values += [rng.bytes(size) for size in range(40)]
    values += ["".join(map(chr, rng.integers(0, 0x11000, size))) for size in range(20)]
    expected = [twin(value, num_rows, salt) for value in values]
    assert hash_ids(values, num_rows, salt).tolist() == expected
    assert [int(hash_ids(value, num_rows, salt)) for value in values] == expected


@pytest.mark.parametrize(
    "container",
    [
        tuple,
        np.array,
        lambda texts: np.array(texts, ">U1200"),
        lambda texts: np.array(texts, object),
        lambda texts: np.array(texts, np.dtypes.StringDType()),
        lambda texts: np.array([text.encode() for text in texts]),
        lambda texts: list(np.array(texts)),
        pd.Series,
        pd.Index,
        lambda texts: pd.Series(texts, dtype="string"),
        lambda texts: pd.Series(texts, dtype="category"),
    ],
)
def test_a_text_has_one_row_in_every_container(container):
    assert hash_ids(container(TEXTS), ROWS).tolist() == [twin(text) for text in TEXTS]


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", ">i8", "u1", "u2", "u4", "u8"])
def test_an_integer_has_one_row_at_every_width(dtype):
    values = [np.iinfo(dtype).min, 5, np.iinfo(dtype).max]
    expected = [twin(value) for value in values]
    assert hash_ids(np.array(values, dtype), ROWS).tolist() == expected
    assert hash_ids(list(np.array(values, dtype)), ROWS).tolist() == expected


@pytest.mark.parametrize("dtype", ["int64", "Int64", "UInt64", "category", object])
def test_pandas_integers_keep_every_bit(dtype):
    values = [2**62 + 1, 2**62 + 2, 3]
    assert hash_ids(pd.Series(values, dtype=dtype), ROWS).tolist() == [twin(v) for v in values]


def test_jax_arrays_and_ranges():
    expected = [twin(value) for value in range(3, 8)]
    assert hash_ids(jnp.arange(3, 8), ROWS).tolist() == expected
    assert hash_ids(range(3, 8), ROWS).tolist() == expected


def test_trailing_nuls_are_ignored_because_numpy_drops_them():
    assert hash_ids(["a\0", b"a" + bytes(30)], ROWS).tolist() == [twin("a")] * 2


@pytest.mark.parametrize(
    "values", ["a", 3, [], [[], []], [["a", "b"], ["c", 4]], np.array([]), np.ones((2, 3), int)]
)
def test_result_is_int32_of_the_same_shape(values):
    rows = hash_ids(values, 10)
    assert (type(rows), rows.dtype, rows.shape) == (np.ndarray, np.int32, np.shape(values))


def test_a_transposed_array_keeps_its_order():
    values = np.arange(6).reshape(2, 3)
    np.testing.assert_array_equal(hash_ids(values.T, ROWS), hash_ids(values, ROWS).T)


@pytest.mark.parametrize(
    "make",
    [
        lambda i: i,
        lambda i: i << 10,
        lambda i: i << 47,
        lambda i: np.strings.add("user_", i.astype(str)),
        lambda i: [f"{n % 256:08}{n // 256:08}" for n in i],
    ],
)
def test_regular_ids_spread_evenly_and_salts_are_unrelated(make):
    values = make(np.arange(2**16))
    one_salt = hash_ids(values, 1024)
    two_salts = 32 * hash_ids(values, 32, salt=1) + hash_ids(values, 32, salt=2)
    for rows in (one_salt, two_salts):
        chi_square = np.sum((np.bincount(rows, minlength=1024) - 64) ** 2 / 64)
        assert abs(chi_square - 1023) < 5 * np.sqrt(2 * 1023)
    # One pair is expected to collide by chance.
    assert len(np.unique(hash_ids(values, ROWS))) > 2**16 - 8


@pytest.mark.parametrize(
    ("values", "named"),
    [
        (1.5, "float 1.5"),
        (np.array([2.0**53]), "float 9007"),
        ([1, np.inf], "inf"),
        (np.ones(2, "f"), "float32"),
        ([np.ones(1, "f"), [1, 2]], "float32"),
        ([True, 2], "True"),
        (np.ones(2, bool), "bool"),
        ([[1, 2], 3], "lists beside"),
        ({1, 2}, "set"),
        (np.array(["2020-01-01"], "datetime64[ns]"), "datetime64"),
    ],
)
def test_refuses_what_is_not_an_id(values, named):
    with pytest.raises(TypeError, match=named):
        hash_ids(values, 10)


@pytest.mark.parametrize("value", [2**64, -(2**63) - 1])
def test_refuses_more_than_64_bits(value):
    with pytest.raises(ValueError, match=f"64 bits.*{value}"):
        hash_ids([1, value], 10)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x, x]])
def test_refuses_traced_values(wrap):
    with pytest.raises(TypeError, match="before jit"):
        jax.jit(lambda x: hash_ids(wrap(x), 10))(1)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("num_rows", 0, ValueError),
        ("num_rows", 2**31, ValueError),
        ("num_rows", 1e6, TypeError),
        ("num_rows", True, TypeError),
        ("salt", -1, ValueError),
        ("salt", 2**64, ValueError),
        ("salt", "user", TypeError),
    ],
)
def test_refuses_bad_options(name, value, error):
    with pytest.raises(error, match=f"{name}.*{value}"):
        hash_ids([1], **{"num_rows": 10, name: value})


@pytest.mark.parametrize(
    ("values", "padding"),
    [
        ([5, -1, 7], -1),
        (np.array([5, 0, 7]), [0, 9]),
        ([5, None, 7], None),
        ([5, np.nan, 7], [None, ""]),
        (pd.Series([5, None, 7], dtype="Int64"), None),
        (np.ma.array([5, 6, 7], mask=[0, 1, 0]), None),
    ],
)
def test_padding_becomes_minus_one(values, padding):
    first, last = hash_ids([5, 7], ROWS).tolist()

    assert hash_ids(values, ROWS, padding=padding).tolist() == [first, -1, last]


def test_ragged_lists_are_padded():
    a, b = hash_ids(["a", "b"], ROWS).tolist()
    lists = [["a", "b"], [], np.array(["b"])]

    assert hash_ids(lists, ROWS).tolist() == [[a, b], [-1, -1], [b, -1]]
    assert hash_ids(pd.Series(lists), ROWS, length=3)[:, 1:].tolist() == [[b, -1], *[[-1, -1]] * 2]
    assert hash_ids(pd.Series([None, None]), ROWS, padding=None, length=3).shape == (2, 3)
    masked = [np.ma.array(["a", "b"], mask=[0, 1])]
    assert hash_ids(masked, ROWS, padding=None).tolist() == [[a, -1]]
    with pytest.raises(ValueError, match="length=1, but got a list of 2"):
        hash_ids(lists, ROWS, length=1)


GAPS = [
    [5, None, 7],
    [5, np.nan, 7.0],
    np.array([5, np.nan, 7]),
    np.ma.array([5, 6, 7], mask=[0, 1, 0]),
    pd.Series([5, None, 7], dtype="Int64"),
    pd.Series([5, None, 7], dtype="category"),
    pd.Series([5, pd.NA, 7], dtype=object),
]


@pytest.mark.parametrize("values", [*GAPS, [5, -1, 7], np.int8([5, -1, 7]), [5.0, -1.0, 7.0]])
def test_minus_one_and_missing_values_are_padding_by_default(values):
    assert hash_ids(values, ROWS).tolist() == [twin(5), -1, twin(7)]


@pytest.mark.parametrize("values", GAPS)
def test_missing_values_are_refused_unless_they_are_padding(values):
    with pytest.raises(TypeError, match=r"missing values.*lacks None"):
        hash_ids(values, ROWS, padding=-1)


def test_minus_one_can_be_an_id_and_its_unsigned_twin_always_was():
    assert hash_ids([-1, 2**64 - 1], ROWS).tolist() == [-1, twin(-1)]
    for padding in (), None, "a":
        assert hash_ids([-1], ROWS, padding=padding).tolist() == [twin(-1)]
    assert hash_ids(["a", "b"], ROWS, salt=5, padding="a").tolist() == [-1, twin("b", salt=5)]
