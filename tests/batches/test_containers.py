"""One table of ratings gives the same weights and scores in every container, or a clear error."""

import collections
import io
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest

import jaxkv
from jaxkv.batches import read_batch, read_column
from jaxkv.batches._containers import opened
from tests.keys.test_hashing import ROWS, twin

BIG = 2**53 + 1
RATINGS = {
    "user": [BIG, BIG + 1, None, 7, 7, BIG, -1, 2**63 - 1],
    "shop": [3, None, 4, 3, None, None, 4, 5],
    "zip": ["00501", "501", None, "Besançon", "東京", "00501", "", "a text of over twelve bytes"],
    "tags": [["é", "b"], [], None, ["b", None], ["c", "b", "é"], ["d"], [], []],
    "age": [31, None, 20, 55, None, 18, 40, 41],
    "rating": [1.0, 2.0, 3.0, 4.0, 5.0, 1.5, 2.5, 3.5],
}
IDS = "user", "shop", "zip", "tags"
TABLE = pa.table(RATINGS)


class Tensor:
    """Stands for one of PyTorch's, of which only `__array__` is needed."""

    def __init__(self, values):
        self._values = np.array(values, np.int64)

    def __array__(self, dtype=None, copy=None):
        return self._values


def rechunked(table):
    return pa.concat_tables([table.slice(0, 1), table.slice(1, 0), table.slice(1)])


def with_type(table, name, kind):
    return table.set_column(table.column_names.index(name), name, table[name].cast(kind))


def pandas_of(table, **options):
    return table.to_pandas(**options).assign(user=pd.array(table["user"].to_pylist(), "Int64"))


def categorical(table):
    return pandas_of(table).astype({"user": "category", "zip": "category"})


def encoded(table):
    return pa.table(
        {k: table[k].dictionary_encode() if k in IDS[:3] else table[k] for k in RATINGS}
    )


def large(table):
    return with_type(with_type(table, "zip", pa.large_string()), "tags", pa.large_list(pa.binary()))


# Each takes a slice of the Arrow table.
CONTAINERS = {
    "arrow": lambda x: x,
    "record batch": lambda x: x.to_batches()[0],
    "chunks": rechunked,
    "dictionaries": encoded,
    "large": large,
    "views": lambda x: with_type(x, "zip", pa.string_view()),
    "arrow columns": lambda x: {k: x[k] for k in RATINGS},
    "struct": lambda x: x.to_struct_array(),
    "polars": pl.from_arrow,
    "polars categories": lambda x: pl.from_arrow(x).cast({"zip": pl.Categorical}),
    "polars columns": lambda x: pl.from_arrow(x).to_dict(),
    "pandas": pandas_of,
    "pandas objects": lambda x: pd.DataFrame(x.to_pydict(), dtype=object),
    "pandas on arrow": lambda x: x.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas categories": categorical,
    "pandas strings": lambda x: pandas_of(x).astype({"zip": "string[python]", "age": "Int64"}),
    "lists": lambda x: x.to_pydict(),
    "mapping": lambda x: collections.UserDict(x.to_pydict()),
    "numpy": lambda x: {k: np.fromiter(own, object) for k, own in x.to_pydict().items()},
}


def predict(params, batch):
    rows = [jaxkv.lookup(params[name], batch[name]) for name in IDS[:3]]
    tags = jaxkv.embedding_bag(params["tags"], batch["tags"], combiner="mean")
    return sum(rows) + tags + params["age"] * jnp.nan_to_num(batch["age"] / 100)


def loss_fn(params, batch):
    return jnp.mean((predict(params, batch) - batch["rating"]) ** 2)


@pytest.fixture(scope="module")
def trainer():
    vocabularies = {name: jaxkv.Vocabulary(9) for name in IDS}
    return jaxkv.Trainer(
        loss_fn, jaxkv.sgd(0.3), devices=jax.devices()[:1], vocabularies=vocabularies
    )


def trained(trainer, batches):
    params = dict.fromkeys(IDS, np.full(9, 0.25, np.float32)) | {"age": np.float32(0.5)}
    return trainer.fit(trainer.init(params), batches, progress=False)[0]


def by_hand(spans):
    """The scores of the whole table after these steps, from a dict of weights for each column."""
    weights, factor = {name: collections.defaultdict(lambda: 0.25) for name in IDS}, 0.5

    def shares(i):
        ids = [(k, RATINGS[k][i], 1) for k in IDS[:3] if RATINGS[k][i] not in (None, -1)]
        tags = [tag for tag in RATINGS["tags"][i] or () if tag is not None]
        return ids + [("tags", tag, 1 / len(tags)) for tag in tags]

    def score(i):
        own = sum(weights[name][key] * share for name, key, share in shares(i))
        return own + factor * (RATINGS["age"][i] or 0) / 100

    for span in spans:
        steps = {i: 0.3 * 2 * (score(i) - RATINGS["rating"][i]) / len(span) for i in span}
        for i, step in steps.items():
            factor -= step * (RATINGS["age"][i] or 0) / 100
            for name, key, share in shares(i):
                weights[name][key] -= step * share
    return list(map(score, range(8)))


@pytest.fixture(scope="module", params=[[range(8)], [range(3), range(3, 6), range(6, 8)]], ids=len)
def run(request, trainer, tmp_path_factory):
    path, spans = tmp_path_factory.mktemp("model"), request.param
    state = trained(trainer, [TABLE.slice(x.start, len(x)) for x in spans])
    trainer.export(path, state)
    return spans, trainer.params(state), jaxkv.load(path)


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same_weights_and_scores(container, trainer, run):
    (spans, weights, model), make = run, CONTAINERS[container]

    state = trained(trainer, [make(TABLE.slice(x.start, len(x))) for x in spans])

    jax.tree.map(np.testing.assert_array_equal, trainer.params(state), weights)
    for scores in trainer.apply(predict, state, make(TABLE)), model.apply(predict, make(TABLE)):
        np.testing.assert_allclose(scores, by_hand(spans), rtol=1e-5)
    report = jaxkv.explain(loss_fn, weights, make(TABLE), vocabularies=IDS)
    assert report.labels == dict.fromkeys(IDS, "sparse") | {"age": "dense"}


CSV = "user,shop,zip,age,rating\n1,3,00501,,1\n2,,501,9,2\n3,4,T8H1N,8,3\n4,4,,7,4\n"


def with_tags(batch):
    return {"ids": batch, "more": {"tags": [["a"]] * 2}}


@pytest.mark.parametrize(
    ("batches", "words"),
    [
        (lambda: [TABLE.to_pandas()], r"batch\['user'\].*9007199254740992.*Int64"),
        (lambda: [RATINGS | {"shop": np.ones(8, "f")}], r"batch\['shop'\].*float32"),
        (lambda: [RATINGS | {"shop": [0.5] * 8}], r"batch\['shop'\].*0.5"),
        (lambda: [RATINGS | {"shop": [1, "1"] * 4}], "'shop'.*both integers and text"),
        (lambda: [RATINGS | {"shop": np.ones((8, 2), "u4")}], r"'shop'.*Keys\(array\).*int64"),
        (lambda: [RATINGS | {"shop": pa.array([1] * 8, pa.timestamp("s"))}], "'shop'.*timestamp"),
        (lambda: [RATINGS | {"shop": pl.Series(np.ones((8, 2), "u4"))}], r"Keys\(array\)"),
        (lambda: [pl.DataFrame(RATINGS).lazy()], "a LazyFrame"),
        (lambda: [RATINGS | {"title": ["a"] * 8}], r"batch\['title'\].*text.*leave out"),
        (lambda: [RATINGS | {"age": [[1], [1, 2]]}], r"batch\['age'\].*different lengths"),
        (lambda: [(RATINGS, {"zip": ["a"]})], r"'zip' also stands at batch\[0\]"),
        (lambda: [TABLE.append_column("age", TABLE["age"])], r"\['age'\] repeat"),
        (lambda: [pd.concat([pandas_of(TABLE)] * 2, axis=1)], "repeat"),
        (
            lambda: (x.assign(tags="a") for x in pd.read_csv(io.StringIO(CSV), chunksize=2)),
            r"column 'zip' holds text.*are integers.*dtype=\{column: str\}",
        ),
        (
            lambda: [RATINGS, RATINGS | {"tags": jaxkv.to_keys([[17]] * 8)}],
            r"column 'tags' holds integers.*are text",
        ),
    ],
)
def test_what_could_be_misread_is_refused_by_column_and_cause(batches, words, trainer):
    with pytest.raises((TypeError, ValueError), match=words):
        trained(trainer, batches())


def test_a_file_that_is_read_as_the_error_says_is_the_same_from_every_reader():
    options = pa.csv.ConvertOptions(column_types={"zip": pa.string()}, strings_can_be_null=True)
    frames = [
        pd.read_csv(io.StringIO(CSV), dtype={"zip": str}),
        pl.read_csv(io.StringIO(CSV), schema_overrides={"zip": pl.String}),
        pa.csv.read_csv(io.BytesIO(CSV.encode()), convert_options=options),
    ]
    for frame in frames:
        assert jaxkv.hash_ids(frame["zip"], ROWS).tolist() == [
            *map(twin, ["00501", "501", "T8H1N"]),
            -1,
        ]
        assert jaxkv.hash_ids(frame["shop"], ROWS).tolist() == [twin(3), -1, twin(4), twin(4)]


def test_columns_are_found_at_any_depth():
    Pair = collections.namedtuple("Pair", ["item", "other"])
    loss = lambda table, batch: (table[batch[0]["user"]["user"]] * batch[1][0].item).sum()  # noqa: E731
    trainer = jaxkv.Trainer(loss, jaxkv.sgd(1.0), vocabularies={"user": jaxkv.Vocabulary(3)})
    batch = {"user": pl.DataFrame({"user": ["a", "b"]})}, [Pair([1.0, 2.0], None)]

    state, _ = trainer.step(trainer.init(np.ones(3, "f")), batch)

    assert trainer.params(state).tolist() == [0, -1, 1]


@pytest.mark.parametrize(
    "lists",
    [
        [Tensor([5, 6]), Tensor([]), Tensor([7])],
        [np.uint8([5, 6]), np.array([]), jnp.array([7])],
        ([5, Tensor(6)], None, range(7, 8)),
        [pd.Series([5, 6]), pl.Series([None]), pa.array([7, None])],
        pa.array([[0], [5, 6], None, [7]], pa.list_view(pa.int8()))[1:],
        pa.array([[0, 0], [5, 6], None, [7, -1]], pa.list_(pa.int8(), 2))[1:],
        pl.Series([[5.0, 6.0], [], [7.0, np.nan]]),
    ],
)
def test_lists_of_any_kind_are_padded(lists):
    assert jaxkv.hash_ids(lists, ROWS).tolist() == [[twin(5), twin(6)], [-1, -1], [twin(7), -1]]


@pytest.mark.parametrize("empty", [[[], []], jaxkv.to_keys([[], []]), pa.array([[], None])])
def test_a_batch_whose_lists_are_all_empty_trains_no_row(empty):
    def loss(params, batch):
        return jnp.sum(
            jaxkv.embedding_bag(params["t"], batch["tags"], combiner="mean") + params["w"]
        )

    trainer = jaxkv.Trainer(loss, jaxkv.sgd(1.0), vocabularies={"tags": jaxkv.Vocabulary(3)})
    state = trainer.init({"t": np.ones(3, "f"), "w": np.float32(0)})
    for tags in empty, [["a"], []], empty:
        state, _ = trainer.step(state, {"tags": tags})

    assert jax.tree.map(lambda x: x.tolist(), trainer.params(state)) == {"t": [0, 1, 1], "w": -6}


def test_ragged_weights_are_padded_with_nan_which_a_bag_skips():
    weights = read_batch({"weights": [[0.5, 2.0], [3.0]]})["weights"]

    assert jaxkv.embedding_bag(jnp.ones(2), [[0, 1], [1, -1]], weights).tolist() == [2.5, 3]


def test_a_list_of_arrays_stays_a_tree():
    batch = read_batch([np.ones(2), [np.ones(2), np.ones(2)], [[1, 2]], []])

    assert jax.tree.map(np.shape, batch) == [(2,), [(2,), (2,)], (1, 2), []]


@pytest.mark.parametrize("count", [40, 1000], ids=["numpy", "kernel"])
def test_slices_of_drawn_texts_have_the_twins_rows(count):
    rng = np.random.default_rng(count)
    texts = ["".join(map(chr, rng.integers(0, 300, rng.integers(150)))) for _ in range(count)]
    texts = [None if rng.random() < 0.1 else text for text in texts]
    expected = [-1 if text is None else twin(text, salt=3) for text in texts]
    whole, order = pa.array(texts), rng.permutation(count)
    for column in texts, whole, whole.dictionary_encode(), pl.Series(texts), pd.Series(texts):
        assert jaxkv.hash_ids(column[11:-3], ROWS, 3).tolist() == expected[11:-3]
    shuffled = pl.concat([pl.Series(texts[:9]), pl.Series(texts[9:])])[order]
    assert jaxkv.hash_ids(shuffled, ROWS, 3).tolist() == [expected[i] for i in order]


def test_what_is_read_outlives_the_table():
    texts = [f"a text that is too long for a view: {i}" for i in range(20_000)]
    columns = [
        read_column(opened(pa.table({"a": own}))["a"])
        for own in (texts, pa.array(texts, pa.string_view()), pa.array(texts).dictionary_encode())
    ]
    litter = [pa.array(["?" * 40] * 20_000) for _ in range(9)]

    for own in (column.values for column in columns):
        home = 0 if own.homes is None else own.homes[-1]
        assert bytes(own.buffers[home][own.starts[-1] :][: own.lengths[-1]]).decode() == texts[-1]
    del litter


def test_a_tensor_is_detached_and_brought_to_the_host(monkeypatch):
    class OnDevice(Tensor):
        dtype = None

        def numpy(self, *, force=False):
            assert force
            return self._values + 1

    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(Tensor=OnDevice, bfloat16=1))

    assert read_batch(OnDevice([1])).tolist() == [2]
    assert jaxkv.hash_ids([OnDevice([1]), OnDevice([])], ROWS).tolist() == [[twin(2)], [-1]]


@pytest.mark.slow
def test_no_library_is_imported_for_anothers_batch():
    script = """
import sys, jaxkv
jaxkv.to_keys([["a"], []])
assert not {"nanoarrow", "pandas", "polars", "pyarrow"} & set(sys.modules)
import polars
jaxkv.to_keys(polars.Series(["a", None]))
assert not {"pandas", "pyarrow"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
