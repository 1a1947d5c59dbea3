"""A model that has taken deltas is the one that a whole export gives, bit for bit."""

import concurrent.futures
import gc
import shutil
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxkv
from jaxkv import export, load
from jaxkv.distributed import _chunks
from jaxkv.io.serving import _stored

KINDS = None, "float16", "int8", "int4"
ROWS, WIDTH = 301, 9
RNG = np.random.default_rng(0)


def assert_same_bits(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for new, old in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        new, old = np.asarray(new), np.asarray(old)
        assert (new.dtype, new.shape, new.tobytes()) == (old.dtype, old.shape, old.tobytes())


def table_of(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def look_up(params, ids):
    return params["table"][ids]


@pytest.fixture
def small_tables_are_large(monkeypatch):
    monkeypatch.setattr(_stored, "LARGE_TABLE", 200)
    monkeypatch.setattr(_stored, "_FIRST_APPENDIX_BYTES", 4000)
    monkeypatch.setattr(_chunks, "_CHUNK_BYTES", 3000)


def predict(params, batch):
    history = jaxkv.embedding_bag(params["items"], batch["history"], combiner="mean")
    hidden = (params["users"][batch["user"]] + history) @ params["mix"]
    item = params["items"][batch["item"]] * params["gain"][batch["item"]][:, None]
    return jnp.sum(hidden * item, -1) + params["fields"][np.arange(2)[None], batch["codes"]].sum(
        (1, 2)
    )


def loss_fn(params, batch):
    return jnp.mean((predict(params, batch) - 1) ** 2)


def batch_of(rng, day, size=48):
    """The catalogue moves on, and some of the old items come back."""
    items = (rng.integers(60 * day - 120, 60 * day + 60, (size, 4)) << 35) + 5
    users = np.array([f"名{k}" for k in rng.integers(20 * day + 20, size=size)])
    history = np.where(rng.random((size, 3)) < 0.2, -1, items[:, 1:])
    codes = rng.integers(100, size=(size, 2))
    return {"user": users, "item": items[:, 0], "history": history, "codes": codes}


def make_params():
    tables = {name: np.zeros((ROWS, WIDTH), "f") for name in ("users", "items")}
    others = {"mix": np.eye(WIDTH, dtype="f"), "fields": np.full((2, 100, WIDTH), 0.01, "f")}
    return tables | others | {"gain": np.ones(ROWS, "f")}


OPTIMIZERS = {
    "lazy": lambda: jaxkv.adam(0.05),
    "catch_up": lambda: jaxkv.sgd(0.05, weight_decay=0.1, sparse_mode="catch_up"),
    "dense": lambda: jaxkv.sgd(0.05, weight_decay=0.1, sparse_mode="dense"),
}
PLACEMENTS = {
    "one device": lambda folder: {"devices": jax.devices()[:1]},
    "sharded": lambda folder: {"devices": jax.devices()[:3], "shard": True, "pack": True},
    "in files": lambda folder: {"devices": jax.devices()[:1], "offload": folder / "rows"},
    "cached": lambda folder: {"devices": jax.devices()[:1], "offload": True, "cache": 0.5},
}


@pytest.mark.filterwarnings("ignore:.*(whole table|every row|cache)")
@pytest.mark.parametrize(
    ("seed", "mode", "placement"),
    [
        (0, "lazy", "one device"),
        pytest.param(1, "catch_up", "one device", marks=pytest.mark.slow),
        pytest.param(2, "lazy", "sharded", marks=pytest.mark.slow),
        pytest.param(3, "catch_up", "in files", marks=pytest.mark.slow),
        *(
            pytest.param(4 + seed, mode, placement, marks=pytest.mark.exhaustive)
            for seed, mode in enumerate(OPTIMIZERS)
            for placement in PLACEMENTS
        ),
    ],
)
def test_after_any_run_it_scores_as_a_whole_export(
    tmp_path, small_tables_are_large, seed, mode, placement
):
    rng = np.random.default_rng(seed)
    own = {"user": jaxkv.Vocabulary(ROWS, min_count=2), ("item", "history"): jaxkv.Vocabulary(ROWS)}
    options = PLACEMENTS[placement](tmp_path)
    trainer = jaxkv.Trainer(loss_fn, OPTIMIZERS[mode](), vocabularies=own, **options)
    state, _ = trainer.step(trainer.init(make_params()), batch_of(rng, 0))
    models = {}
    for kind in KINDS:
        trainer.export(tmp_path / f"{kind}-0", state, kind)
        models[kind] = load(tmp_path / f"{kind}-0")
    for day in range(1, 9):
        if day == 4:
            params = jax.tree.map(np.array, trainer.params(state))
            params["users"][rng.integers(ROWS - 2, size=3)] += 1  # Some belong to no id.
            state = trainer.set_params(state, params)
        for _ in range(rng.integers(4)):
            state, _ = trainer.step(state, batch_of(rng, day))
        for kind, old in models.items():
            path, before = tmp_path / f"{kind}-{day}", old.params()
            trainer.export(path, state, kind, since=tmp_path / f"{kind}-{day - 1}")
            trainer.export(tmp_path / "whole", state, kind)
            models[kind], whole = old.updated(path), load(tmp_path / "whole")

            assert_same_bits(models[kind].params(), whole.params())
            assert_same_bits(old.params(), before)
            if day % 4 == 0:
                request, queries = batch_of(rng, day - 2, 200), table_of(3, WIDTH)
                assert_same_bits(*(x.apply(predict, request) for x in (models[kind], whole)))
                assert_same_bits(*(x.top_k(queries, "items", 9) for x in (models[kind], whole)))
    assert state.vocabularies["item"].counts["evicted"] > 50
    assert_same_bits(models[None].params(), jax.device_get(trainer.params(state)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_any_arrays_and_keys_come_through(tmp_path, small_tables_are_large, kind, seed):
    """Keys come, go and move, tables shrink and grow, and a base may be folded or whole."""
    rng, shapes = (
        np.random.default_rng(seed),
        [(), (0, 3), (4, 0), (2, 5000), (3, 50, 6), (3, 3, 9, 4)],
    )
    params = {"table": np.zeros((60, 24), "f"), "others": [table_of(*shape) for shape in shapes]}
    params["flags"], catalogue = np.zeros(70, bool), rng.integers(-(2**63), 2**63, 80)
    tables = {"table": True, "others": True, "flags": False}
    vocabulary = jaxkv.Vocabulary.from_keys(catalogue[:1], 60, tables=["table"])
    for day in range(12):
        for array in jax.tree.leaves(params):
            array[rng.random(array.shape) < rng.choice([0, 0.01, 1])] = rng.choice(
                [0, -0.0, 1, day]
            )
        if size := rng.choice([0, 0, 30, 59]):
            vocabulary = jaxkv.Vocabulary.from_keys(
                rng.permutation(catalogue)[:size], 60, tables=["table"]
            )
        options = {"tables": tables, "vocabularies": {"id": vocabulary}}
        options["model_state"] = {"day": day, "key": jax.random.key(day // 2)}
        export(tmp_path / f"whole-{day}", params, kind, **options)
        whole = load(tmp_path / f"whole-{day}")
        if not day:
            model = whole
            continue
        since = tmp_path / f"{rng.choice(['whole', 'delta']) if day > 1 else 'whole'}-{day - 1}"
        export(tmp_path / f"delta-{day}", params, kind, since=since, **options)
        model = model.updated(tmp_path / f"delta-{day}")
        if rng.random() < 0.25:
            export(tmp_path / "folded", model)
            model = load(tmp_path / "folded")

        assert_same_bits(model.params(), whole.params())
        assert model.model_state == options["model_state"]
        expected = vocabulary.find(jaxkv.to_keys(catalogue))
        np.testing.assert_array_equal(model.vocabularies["id"].find(catalogue), expected)
        assert_same_bits(model.vocabularies["id"].items()[0].array, vocabulary.items()[0].array)


@pytest.fixture
def days(tmp_path):
    """The table of each of three days, of which the first is exported whole."""
    tables = [table_of(20_000, 8)]
    export(tmp_path / "0", {"table": tables[0]})
    for day in 1, 2:
        tables.append(table := tables[-1].copy())
        table[day::100] += 1
        export(tmp_path / str(day), {"table": table}, since=tmp_path / str(day - 1))
    return tables


def test_a_delta_is_a_safetensors_file_of_the_changed_rows(tmp_path, days):
    tensors = safetensors.numpy.load_file(tmp_path / "2")

    assert tensors["table:gaps"].cumsum().tolist() == list(range(2, 20_000, 100))
    np.testing.assert_array_equal(tensors["table"], days[2][2::100])
    assert (tmp_path / "2").stat().st_size < 200 * (8 * 4 + 1) + 1200  # With a header.
    assert str(tmp_path).encode() not in (tmp_path / "2").read_bytes()


def test_a_wrong_delta_is_refused_by_name(tmp_path, days):
    first = load(tmp_path / "0")
    second = first.updated(tmp_path / "1")
    export(tmp_path / "other", {"table": -days[0]})
    export(tmp_path / "empty", {"table": days[1]}, since=tmp_path / "1")
    export(tmp_path / "folded", second)
    content = bytearray((tmp_path / "1").read_bytes())
    (tmp_path / "cut").write_bytes(content[:-1])
    content[-9] ^= 1
    (tmp_path / "flipped").write_bytes(content)
    for model, name, fault in [
        (first, "2", "is out of order"),
        (second, "1", "is repeated"),
        (second.updated(tmp_path / "2"), "1", "is repeated"),
        (second.updated(tmp_path / "empty"), "empty", "is repeated"),
        (load(tmp_path / "folded"), "1", "is repeated"),
        (load(tmp_path / "other"), "1", "is for another model"),
        (first, "cut", "is damaged"),
        (first, "flipped", "is damaged"),
        (first, "other", "is a whole export"),
    ]:
        with pytest.raises(ValueError, match=f"{tmp_path / name} {fault}"):
            model.updated(tmp_path / name)
    with pytest.raises(ValueError, match=r"1 is a delta.*`updated`"):
        load(tmp_path / "1")
    with pytest.raises(ValueError, match="export of another model"):
        first.updated([tmp_path / "other", tmp_path / "1"])
    np.testing.assert_array_equal(first.params()["table"], days[0])


def test_lists_and_loaded_models_serve_as_bases(tmp_path, days):
    paths = [tmp_path / str(day) for day in range(3)]
    first = load(paths[0])
    for model in first.updated(paths[1:]), first.updated(paths[1]).updated(paths), load(paths):
        np.testing.assert_array_equal(model.params()["table"], days[2])
    (tmp_path / "moved").mkdir()
    moved = shutil.move(paths[0], tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match=r"files that .*2 follows.*give `since` a list"):
        export(tmp_path / "3", {"table": days[0]}, since=paths[2])
    for since in [moved, *paths[1:]], model:
        export(tmp_path / "3", {"table": days[0]}, since=since)
        np.testing.assert_array_equal(model.updated(tmp_path / "3").params()["table"], days[0])
    export(tmp_path / "both", model, since=moved)
    np.testing.assert_array_equal(first.updated(tmp_path / "both").params()["table"], days[2])


@pytest.mark.parametrize(
    ("name", "rows", "options", "message"),
    [
        ("0", 20_000, {}, "cannot replace"),
        ("3", 20_001, {}, r"was float32\[20000, 8\].*is float32\[20001, 8\]"),
        ("3", 20_000, {"quantize": "int8"}, "was .*quantize=None, and is .*quantize='int8'"),
        ("3", 20_000, {"model_state": np.ones(1)}, "model_state was absent"),
        ("3", 20_000, {"vocabularies": {"id": jaxkv.Vocabulary(5)}}, "vocabulary 0 was absent"),
    ],
)
def test_what_no_delta_can_hold_is_refused(tmp_path, days, name, rows, options, message):
    with pytest.raises(ValueError, match=message):
        export(tmp_path / name, {"table": table_of(rows, 8)}, since=tmp_path / "2", **options)

    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "2"]
    np.testing.assert_array_equal(load(tmp_path / "0").params()["table"], days[0])


def test_a_base_that_was_replaced_is_named_unless_the_deltas_were_folded_into_it(tmp_path, days):
    server = load([tmp_path / str(day) for day in range(3)])
    export(tmp_path / "0", load([tmp_path / "0", tmp_path / "1"]))
    export(tmp_path / "3", {"table": days[0]}, since=tmp_path / "2")
    np.testing.assert_array_equal(server.updated(tmp_path / "3").params()["table"], days[0])

    export(tmp_path / "0", {"table": -days[0]})
    with pytest.raises(ValueError, match=r"1 is for another model.*has been replaced"):
        export(tmp_path / "4", {"table": days[0]}, since=tmp_path / "3")


def test_a_delta_follows_an_export_of_format_1(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "exports/version_1.safetensors", old := tmp_path / "1")
    params = {"table": load(old).params()["table"] + 1}
    vocabulary = jaxkv.Vocabulary.from_keys(["c"], len(params["table"]))
    export(tmp_path / "2", params, "int4", since=old, vocabularies={"id": vocabulary})
    export(tmp_path / "folded", load(old))

    for model in load([old, tmp_path / "2"]), load([tmp_path / "folded", tmp_path / "2"]):
        assert_same_bits(model.params(), params)
        assert model.vocabularies["id"].find(["b", "c"]).tolist() == [-1, 0]


def test_no_request_sees_half_of_a_delta(tmp_path, small_tables_are_large):
    tree = lambda day: {"table": np.full((500, 4), day, "f"), "dense": np.float32(day)}  # noqa: E731
    export(tmp_path / "0", tree(0))
    for day in range(1, 30):
        export(tmp_path / str(day), tree(day), since=tmp_path / str(day - 1))
    served = [(0, load(tmp_path / "0"))]

    def both(params, ids):
        return jnp.append(params["table"][ids], params["dense"])

    def serve():
        while True:
            for day, model in served[-1], served[len(served) // 2]:
                assert (np.asarray(model.apply(both, np.arange(500))) == day).all()
            if len(served) == 30:
                return

    with concurrent.futures.ThreadPoolExecutor() as pool:
        servers = [pool.submit(serve) for _ in range(2)]
        try:
            for day in range(1, 30):
                served.append((day, served[-1][1].updated(tmp_path / str(day))))
                served[-1][1].apply(both, np.arange(500))
        finally:
            served += served[-1:] * (30 - len(served))
        assert [server.result() for server in servers] == [None] * 2


def test_two_deltas_may_follow_one_model(tmp_path, days):
    export(tmp_path / "other", {"table": days[1] * 2}, since=tmp_path / "1")
    model = load([tmp_path / "0", tmp_path / "1"])
    models = [model, model.updated(tmp_path / "2"), model.updated(tmp_path / "other")]

    for own, table in zip(models, [days[1], days[2], days[1] * 2], strict=True):
        np.testing.assert_array_equal(own.apply(look_up, np.arange(200)), table[:200])


def test_an_updated_model_compiles_nothing_and_keeps_no_older_one(tmp_path, days):
    traces = []

    def counted(params, ids):
        traces.append(None)
        return look_up(params, ids)

    model = load(tmp_path / "0")
    model.apply(counted, np.array([1]))
    old, count = weakref.ref(model._snapshot), len(traces)
    model = model.updated(tmp_path / "1")
    (tmp_path / "1").unlink()
    gc.collect()

    np.testing.assert_array_equal(model.apply(counted, np.array([1])), days[1][[1]])
    assert len(traces) == count and old() is None


@pytest.mark.parametrize("source", ["model_state", "number", "params", "vocabulary"])
def test_a_function_that_reads_its_model_sees_the_new_one(tmp_path, source):
    for day in range(3):
        value = day // 2  # The first delta changes nothing, and so passes the program on.
        options = {"model_state": {"array": np.float32(value), "number": value}}
        options["vocabularies"] = {
            "id": jaxkv.Vocabulary.from_keys(np.roll([7, 8], value), tables=[])
        }
        since = tmp_path / str(day - 1) if day else None
        export(tmp_path / str(day), np.float32(value), since=since, **options)
    read = {
        "model_state": lambda: model.model_state["array"],
        "number": lambda: model.model_state["number"],
        "params": lambda: model.params(),
        "vocabulary": lambda: model.vocabularies["id"].find(7),
    }[source]

    def closing_over(params, batch):
        return batch + read()

    for day in range(3):
        model = model.updated(tmp_path / str(day)) if day else load(tmp_path / "0")  # noqa: F821
        assert model.apply(closing_over, np.int32(0)) == day // 2
    model = load(tmp_path / "0")
    with pytest.raises(ValueError, match="would mix the two"):
        model.updated([tmp_path / "1", tmp_path / "2"]).apply(closing_over, np.int32(0))


def test_rows_that_change_every_day_do_not_pile_up(tmp_path, monkeypatch, days):
    monkeypatch.setattr(_chunks, "_CHUNK_BYTES", 3200)
    model, table = load(tmp_path / "0"), days[0]
    for day in range(12):
        table[:100] += 1
        export(tmp_path / f"hot-{day}", {"table": table}, since=model)
        model = model.updated(tmp_path / f"hot-{day}")

    assert model._snapshot.trees["params"]["['table']"]._appendix.used <= 500
    np.testing.assert_array_equal(model.params()["table"], table)
