"""`top_k` gives what a plain NumPy search does. Small integers give exact scores, and ties."""

import os
import tracemalloc
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxkv
from jaxkv.io.model_file import _safetensors
from jaxkv.retrieval import _search

WIDTH = 6


def plain_search(queries, ids, rows, k, exclude=None):
    found, scores = np.full((len(queries), k), -1, object), np.full((len(queries), k), -np.inf, "f")
    for n, own in enumerate(np.float64(queries) @ np.float64(rows).T):
        unwanted = set(() if exclude is None else exclude[n])
        best = [i for i in np.argsort(-own, kind="stable") if ids[i] not in unwanted][:k]
        found[n, : len(best)], scores[n, : len(best)] = [ids[i] for i in best], own[best]
    return found, scores


def assert_found(found, expected):
    assert found[0].tolist() == expected[0].tolist()
    np.testing.assert_array_equal(found[1], expected[1], strict=True)


def whole_numbers(rng, *shape):
    return rng.integers(-3, 4, shape).astype(np.float32)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(_search, "_MOST_NUMBERS", 2048)
    monkeypatch.setattr(_search, "_MOST_QUERIES", 4)


def requests(rng, ids, strangers):
    """Yields the options of a search, and the ids among which it chooses, in order."""
    for count in 1, 11, 0:
        for k in 1, 7, len(ids) + 3:
            candidates = rng.choice([*ids, *strangers], rng.choice([0, 5, len(ids)])).tolist()
            sizes = rng.choice([0, 3, len(ids)], count)
            exclude = [rng.choice([*ids, *strangers], size).tolist() for size in sizes]
            own = {"queries": whole_numbers(rng, count, WIDTH), "k": k}
            own["queries"][1:2] = 0
            yield own | {"exclude": exclude if rng.random() < 0.7 else None}, ids
            known = [x for x in dict.fromkeys(candidates) if x not in strangers]
            yield own | {"exclude": exclude, "candidates": candidates}, known


def assert_searches(top_k, ids, table, strangers, seed=0):
    row_of = {x: row for row, x in enumerate(ids)}
    for own, among in requests(np.random.default_rng(seed), ids, strangers):
        rows = table[np.array([row_of[x] for x in among], int)]
        expected = plain_search(own["queries"], among, rows, own["k"], own["exclude"])
        assert_found(top_k(table="items", **own), expected)


@pytest.mark.parametrize("order", ["drawn", "rising"])
@pytest.mark.parametrize("on_host", [{"cpu"}, set()], ids=["as on a CPU", "as on an accelerator"])
def test_without_a_vocabulary_the_ids_are_row_numbers(
    tmp_path, monkeypatch, small_blocks, order, on_host
):
    monkeypatch.setattr(_search, "_ON_HOST", on_host)
    table = whole_numbers(np.random.default_rng(0), 1500, WIDTH)
    table += (order == "rising") * np.arange(1500)[:, None]
    jaxkv.export(tmp_path, {"items": table})

    assert_searches(jaxkv.load(tmp_path).top_k, list(range(1500)), table, [-1, -7, 1500, 2**40])


@pytest.mark.parametrize("kind", ["float16", "int8", "int4"])
def test_quantized_rows_give_raw_ids_and_never_a_row_without_one(tmp_path, small_blocks, kind):
    rng, top = np.random.default_rng(0), 15 if kind == "int4" else 255
    table, ids = rng.integers(4, size=(700, WIDTH)).astype("f"), rng.integers(-(2**63), 2**63, 600)
    table[:, :2], table[600:] = (0, top), 1000  # Each row then has whole steps.
    vocabularies = {"id": jaxkv.Vocabulary.from_keys(ids, 700, tables=["items"])}
    jaxkv.export(tmp_path, {"items": table}, kind, vocabularies=vocabularies)
    model = jaxkv.load(tmp_path)

    assert model.quantized == {"['items']": kind}
    assert_searches(model.top_k, ids.tolist(), table, [-1, 3])


def test_real_numbers_are_ranked_as_in_float64_and_copies_tie(tmp_path):
    rng = np.random.default_rng(0)
    table, queries = (
        np.tile(rng.normal(size=(7001, 33)).astype("f"), (3, 1)),
        rng.normal(size=(70, 33)),
    )
    jaxkv.export(tmp_path, {"items": table})

    ids, scores = jaxkv.load(tmp_path).top_k(queries, "items", 12)

    exact = queries @ np.float64(table[:7001]).T
    best = np.argsort(-exact)[:, :4].repeat(3, axis=1)
    np.testing.assert_array_equal(ids, best + 7001 * (np.arange(12) % 3)[None])
    np.testing.assert_allclose(scores, np.take_along_axis(exact, best, 1), rtol=1e-5)


PLACEMENTS = {
    "one device": lambda folder: {"devices": jax.devices()[:1]},
    "replicated": lambda folder: {"devices": jax.devices()[:2]},
    "sharded": lambda folder: {"devices": jax.devices()[:3], "shard": True, "pack": True},
    "another device": lambda folder: {"devices": jax.devices()[2:3]},
    "offloaded": lambda folder: {"offload": True},
    "in files": lambda folder: {"offload": folder},
    "cached": lambda folder: {"offload": True, "cache": 0.5, "devices": jax.devices()[:1]},
}


@pytest.mark.parametrize(
    ("placement", "mode"),
    [
        ("one device", "lazy"),
        *(pytest.param(x, "catch_up", marks=pytest.mark.slow) for x in PLACEMENTS),
    ],
)
def test_a_trainer_searches_its_present_weights_wherever_they_are(
    tmp_path, small_blocks, placement, mode
):
    rng, ids = np.random.default_rng(0), (np.arange(600) << 36).tolist()
    vocabularies = {"id": jaxkv.Vocabulary.from_keys(ids, 20_000)}
    trainer = jaxkv.Trainer(
        lambda params, batch: params["items"][batch["id"]].sum(),
        jaxkv.sgd(1.0, weight_decay=0.5, sparse_mode=mode),
        vocabularies=vocabularies,
        **PLACEMENTS[placement](tmp_path),
    )
    state = trainer.init({"items": whole_numbers(rng, 20_000, WIDTH)})
    for _ in range(3):
        state, _ = trainer.step(state, {"id": rng.choice(ids, 60)})

    def top_k(**options):
        return trainer.top_k(state, **options)

    found = top_k(queries=np.ones((1, WIDTH)), table="items")
    table = np.asarray(trainer.params(state)["items"])
    assert_found(found, plain_search(np.ones((1, WIDTH)), ids, table[:600], 10))
    assert_searches(top_k, ids, table, [-1, 3])


@pytest.fixture
def words(tmp_path):
    tables = {"words": np.float32([[1, 0], [0, 1], [1, 1], [9, 9]]), "bias": np.ones(4, "f")}
    tables["plain"] = np.float32([[1, 0], [np.nan, 0]])
    vocabulary = jaxkv.Vocabulary.from_keys(["a", "é", "c"], tables=["words"])
    jaxkv.export(tmp_path, tables, vocabularies={"word": vocabulary})
    return jaxkv.load(tmp_path)


@pytest.mark.parametrize("container", [list, set, iter, np.array, pd.Series, pa.array])
def test_texts_come_back_from_the_candidates(words, container):
    candidates, exclude = container(["c", "new", "é", "a"]), [container(["c", "old"]), []]

    ids, scores = words.top_k(jnp.array([[1, 2], [2, 1]]), "words", 3, candidates, exclude)

    assert ids.tolist() == [["é", "a", None], ["c", "a", "é"]]
    assert scores.tolist() == [[2, 1, -np.inf], [3, 2, 1]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"candidates": None}, ValueError, "are text.*`candidates`"),
        ({"table": "word"}, ValueError, r"one of \['bias', 'plain', 'words'\], but got 'word'"),
        ({"table": "bias"}, ValueError, "matrix of floats"),
        ({"table": "plain"}, TypeError, "holds text.*no vocabulary"),
        ({"table": "plain", "candidates": None}, ValueError, "A score is NaN"),
        ({"queries": [1, 2]}, ValueError, r"shape \(n, 2\).*query\[None\]"),
        ({"queries": [[1, np.inf]]}, ValueError, "Query 0"),
        ({"k": 0}, ValueError, "k must be"),
        ({"candidates": [1]}, TypeError, "In `candidates`.*integers"),
        ({"candidates": [["a"]]}, ValueError, "one vector"),
        ({"exclude": ["a"]}, ValueError, "for each of the 1 queries"),
        ({"exclude": [[], []]}, ValueError, "for each of the 1 queries"),
    ],
)
def test_a_bad_request_names_its_fault(words, options, error, message):
    with pytest.raises(error, match=message):
        words.top_k(**{"queries": [[1, 2]], "table": "words", "candidates": ["a"]} | options)


@pytest.mark.parametrize(
    ("tables", "message"), [(None, "cannot tell.*tables="), (["items"], "not recorded to be int")]
)
def test_what_is_not_on_record_is_not_guessed(tmp_path, tables, message):
    vocabulary, *_ = jaxkv.Vocabulary(4, tables=tables).assign(jaxkv.to_keys([5, 6]))
    jaxkv.export(tmp_path, {"items": np.ones((4, 2), "f")}, vocabularies={"id": vocabulary})
    with pytest.raises(ValueError, match=message):
        jaxkv.load(tmp_path).top_k([[1, 2]], "items")


def test_its_memory_does_not_follow_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr(_search, "_MOST_NUMBERS", 2**16)
    table = np.random.default_rng(0).random((300_000, 32), np.float32)
    jaxkv.export(tmp_path, {"items": table}, "int8")
    model = jaxkv.load(tmp_path)
    model.top_k(table[:16], "items")
    tracemalloc.start()
    try:
        model.top_k(table[:16], "items")
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 40
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "container",
    [list, lambda x: pa.array(x, pa.uint64()), lambda x: pd.Series(x, dtype="UInt64")],
)
def test_unsigned_candidates_come_back_as_they_were_given(tmp_path, container):
    ids = [3, 2**63 + 5, 2**64 - 2]
    vocabularies = {"id": jaxkv.Vocabulary.from_keys(ids, tables=["items"])}
    jaxkv.export(tmp_path, {"items": np.arange(4.0)[:, None]}, vocabularies=vocabularies)
    exclude = pd.Series([{3}, {ids[2]}], [7, 0])

    found, _ = jaxkv.load(tmp_path).top_k([[1], [1]], "items", 2, container(ids), exclude)

    assert found.tolist() == [[ids[2], ids[1]], [ids[1], 3]]


def test_one_long_list_to_exclude_does_not_pad_all_the_others(tmp_path):
    jaxkv.export(tmp_path, {"items": np.arange(9.0)[:, None]})
    model, exclude = jaxkv.load(tmp_path), [[8]] * 2999 + [list(range(3, 10_000))]
    tracemalloc.start()
    try:
        ids, _ = model.top_k(np.ones((3000, 1)), "items", 1, exclude=exclude)
        assert tracemalloc.get_traced_memory()[1] < 3000 * 10_000
    finally:
        tracemalloc.stop()
    assert ids[:, 0].tolist() == [7] * 2999 + [2]


def test_an_array_that_may_be_made_from_a_vocabularys_table_is_not_taken_for_a_plain_one(tmp_path):
    def loss_fn(params, batch):
        return params["items"][batch["id"]].sum() + params["hashed"][batch["code"]].sum()

    vocabularies = {"id": jaxkv.Vocabulary.from_keys([100, 200, 300])}
    trainer = jaxkv.Trainer(loss_fn, jaxkv.sgd(0.1), None, vocabularies=vocabularies)
    state = trainer.init(dict.fromkeys(["items", "hashed"], np.arange(4.0)[:, None]))
    state, _ = trainer.step(state, {"id": [100], "code": np.array([0])})
    trainer.export(tmp_path / "trainer", state)
    derived = dict.fromkeys(["items", "doubled"], 2 * trainer.params(state)["items"])
    jaxkv.export(tmp_path / "own", derived, vocabularies=dict(state.vocabularies))

    assert jaxkv.load(tmp_path / "trainer").top_k([[1]], "hashed", 1)[0] == 3
    assert jaxkv.load(tmp_path / "own").top_k([[1]], "items", 1)[0] == 300
    with pytest.raises(ValueError, match="cannot tell"):
        jaxkv.load(tmp_path / "own").top_k([[1]], "doubled")


@pytest.mark.parametrize("kind", ["candidates", "exclude", "each list to exclude"])
def test_iterators_are_read_once_though_the_file_is_touched_during_the_call(tmp_path, kind):
    jaxkv.export(path := tmp_path / "model", {"items": np.arange(4.0)[:, None]})

    def touching(items):
        os.utime(path, (0, 0))
        yield from items

    options = {
        "candidates": {"candidates": touching([0, 2])},
        "exclude": {"exclude": touching([[1, 3]])},
        "each list to exclude": {"exclude": [touching([1, 3])]},
    }
    assert jaxkv.load(path).top_k([[1.0]], "items", 2, **options[kind])[0].tolist() == [[2, 0]]


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_rows_that_change_after_they_were_verified_are_not_ranked(
    tmp_path, monkeypatch, is_rewritten
):
    monkeypatch.setattr(_safetensors, "_VERIFIED_AT_ONCE", 0)
    jaxkv.export(path := tmp_path / "model", {"items": np.arange(512, dtype="f")[:, None]})
    model, add, old = jaxkv.load(path), _search.Search.add, path.read_bytes()
    new = old.replace(np.float32(300).tobytes(), np.float32(999).tobytes())

    def changing(*arguments):
        with path.open("r+b") as file:
            file.write(new if is_rewritten else old)
        os.utime(path, (0, 0))
        add(*arguments)

    monkeypatch.setattr(_search.Search, "add", changing)
    with pytest.raises(ValueError, match="overwritten") if is_rewritten else nullcontext():
        assert model.top_k([[1.0]], "items", 1, exclude=[iter([511])])[0].tolist() == [[510]]
