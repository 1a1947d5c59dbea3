"""What is exported comes back, within what quantizing allows, and other programs can read it."""

import collections
import os
import shutil
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import safetensors
import safetensors.numpy

import jaxkv
from jaxkv import export, load
from jaxkv.distributed import _chunks
from jaxkv.io.model_file import _safetensors

Model = collections.namedtuple("Model", "table activation")
RNG = np.random.default_rng(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def table_of(*shape, dtype=np.float32):
    """Its rows are of very different sizes, and are off centre."""
    scales = 10.0 ** RNG.uniform(-3, 2, (*shape[:-1], 1))
    return ((RNG.normal(size=shape) + RNG.normal(size=scales.shape)) * scales).astype(dtype)


def look_up(params, ids):
    return params["table"][ids]


def test_a_plain_tree_comes_back_bit_for_bit(path, monkeypatch):
    monkeypatch.setattr(_chunks, "_CHUNK_BYTES", 16)
    tree = {
        "layers": [(jnp.arange(15.0).reshape(5, 3), None), {2: np.int64([2**40, 1])}],
        "layers.0.0": jnp.ones(3, jnp.bfloat16),
        "others": [np.bool_(True), np.zeros((0, 2)), np.zeros((2, 0)), 0.5, "name", {}],
    }
    export(path, tree | {"key": jax.random.key(3, impl="rbg")}, model_state=(jnp.ones(2), 3))
    found = (model := load(path)).params()

    assert found.pop("key") == jax.random.key(3, impl="rbg")
    assert jax.tree.structure(found) == jax.tree.structure(tree)
    for new, old in zip(*map(jax.tree.leaves, (found, tree)), strict=True):
        np.testing.assert_array_equal(new, old, strict=True)
    np.testing.assert_equal(model.model_state, (np.ones(2), 3))


@pytest.mark.parametrize("shape", [(1001, 7), (2, 1000, 5)])
@pytest.mark.parametrize(("kind", "levels"), [("int8", 255), ("int4", 15)])
def test_each_number_is_within_half_a_step_of_its_row(path, monkeypatch, kind, levels, shape):
    monkeypatch.setattr(_chunks, "_CHUNK_BYTES", 5000)
    table, dense = table_of(*shape), table_of(64, 32)
    table[..., 0, :], table[..., 1, :] = 0, 0.1
    export(path, {"table": table, "dense": dense}, kind)
    found = load(path).params()

    step = np.ptp(table, axis=-1, keepdims=True) / levels
    rounding = 4e-7 * np.abs(table).max(axis=-1, keepdims=True) * (step > 0)
    assert (np.abs(found["table"] - table) <= step / 2 + rounding).all()
    assert load(path).quantized == {"['table']": kind}
    np.testing.assert_array_equal(found["dense"], dense)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, jnp.bfloat16])
def test_the_errors_that_the_manual_states_hold(path, dtype):
    rng, kind_of = np.random.default_rng(0), jnp.finfo(dtype)
    least, most = max(kind_of.minexp - kind_of.nmant, -160), min(kind_of.maxexp - 16, 110)
    # From subnormal rows to huge ones, some of which are far off centre.
    centres = rng.normal(size=(2000, 1)) * 2.0 ** rng.integers(-10, 12, (2000, 1))
    scales = 2.0 ** rng.integers(least, most + 1, (2000, 1))
    table = ((rng.normal(size=(2000, 16)) + centres) * scales).astype(dtype)
    exact = np.float64(table)

    def errors(kind, rows):
        export(path, table[rows], kind, tables=True)
        return abs(np.float64(load(path).params()) - exact[rows])

    sizes = abs(exact).max(axis=1, keepdims=True)
    for kind, parts in ("int8", 510), ("int4", 30):
        bound = np.ptp(exact, axis=1, keepdims=True) / parts + 1e-6 * sizes + 1e-42
        assert (errors(kind, ...) <= bound * (2 if kind_of.bits < 32 else 1)).all()
    if kind_of.bits >= 32:
        fits = sizes[:, 0] <= 65504
        assert (errors("float16", fits) <= np.maximum(abs(exact[fits]) / 2048, 3e-8)).all()


def test_float16_rounds_to_the_nearest(path):
    export(path, {"table": (table := table_of(1000, 3))}, "float16")
    expected = table.astype(np.float16).astype(np.float32)
    np.testing.assert_array_equal(load(path).params()["table"], expected, strict=True)


def test_the_safetensors_package_reads_it_and_int8_is_under_three_tenths(path):
    table = table_of(5000, 64)
    export(path, {"table": table, "mlp": [{"w": np.ones(2)}]}, "int8")
    tensors = safetensors.numpy.load_file(path)

    scale, offset = np.split(tensors["table:scale_offset"], 2, axis=1)
    np.testing.assert_array_equal(tensors["table"] * scale + offset, load(path).params()["table"])
    assert tensors["mlp.0.w"].tolist() == [1, 1]
    assert path.stat().st_size < 0.3 * table.nbytes


def test_tables_can_be_picked_and_narrow_ones_stay_exact(path):
    params = {"a": table_of(9, 8), "b": table_of(1000, 8), "narrow": table_of(1000, 2)}
    export(path, params, "int8")
    assert list(load(path).quantized) == ["['b']"]
    export(path, params, "int8", tables={"a": True, "b": False, "narrow": True})
    assert list(load(path).quantized) == ["['a']"]
    with pytest.warns(UserWarning, match="changes nothing.*tables="):
        export(path, params["a"], "int8")


@pytest.mark.parametrize("kind", [None, "int4"])
@pytest.mark.parametrize(
    ("shape", "read"),
    [
        ((20_000, 7), lambda table, ids: jnp.tanh(table)[ids]),
        ((20_000, 7), lambda table, ids: jaxkv.embedding_bag(table, ids)),
        ((20_000, 7), lambda table, ids: jax.vmap(lambda own: table[own])(ids)),
        ((2, 20_000, 5), lambda table, ids: table[jnp.arange(2)[None], ids]),
        ((2, 60_000), lambda table, ids: table[jnp.arange(2)[None], ids]),
    ],
)
def test_apply_reads_only_the_rows_that_it_looks_up(path, monkeypatch, kind, shape, read):
    monkeypatch.setattr(_safetensors, "_VERIFIED_AT_ONCE", 0)
    export(path, table_of(*shape), kind, tables=True)
    model, ids = load(path), np.array([[3, 19_999], [-1, 3]])

    found = model.apply(read, ids)

    assert shape[-1] > 7 or model._snapshot.file._is_verified.sum() <= 8
    np.testing.assert_allclose(found, read(jnp.asarray(model.params()), ids), rtol=1e-6)


def test_a_table_that_is_read_whole_is_loaded_once_with_a_warning(path):
    export(path, {"table": (table := table_of(20_000, 5))})
    model, score = load(path), lambda params, ids: params["table"] @ params["table"][ids[0]]
    with pytest.warns(UserWarning, match=r"All of params\['table'\]"):
        model.apply(score, np.array([3]))
    np.testing.assert_array_equal(model.apply(look_up, np.array([4, 5])), table[4:6])
    expected = jax.jit(score)({"table": table}, np.array([2, 0]))
    np.testing.assert_array_equal(model.apply(score, np.array([2, 0])), expected)


def test_other_trees_need_a_template(path):
    export(path, Model(table := table_of(5, 2), jnp.tanh))
    with pytest.raises(ValueError, match=r"not plain dicts.*like="):
        load(path)
    with pytest.raises(ValueError, match=r"\.table has shape \(4, 2\).*\.activation is not in the"):
        load(path, like=Model(table[:4], np.ones(1)))
    model = load(path, like=Model(jax.ShapeDtypeStruct((5, 2), np.float32), jnp.tanh))
    found = model.apply(lambda own, ids: own.activation(own.table[ids]), np.array([1]))
    np.testing.assert_allclose(found, np.tanh(table[1:2]), rtol=1e-6)


@pytest.mark.parametrize("size", [0, 1, 300])
def test_a_vocabulary_finds_what_it_found_before(path, monkeypatch, size):
    monkeypatch.setattr(_chunks, "_CHUNK_BYTES", 400)
    ids = np.random.default_rng(1).integers(-(2**63), 2**63, 350)
    vocabulary, *_ = jaxkv.Vocabulary(400).assign(jaxkv.to_keys(ids[:size]))
    export(path, {"table": np.arange(400.0)}, vocabularies={("a", "b"): vocabulary})
    model, expected = load(path), np.asarray(vocabulary.find(jaxkv.to_keys(ids)))

    found = model.apply(lambda params, x: params["table"][x["b"]], pd.DataFrame({"b": ids}))

    np.testing.assert_array_equal(found, expected % 400)
    np.testing.assert_array_equal(model.vocabularies["a"].find(ids), expected)
    assert model.vocabularies["a"].find(ids[0]) == expected[0]
    for exported, own in zip(model.vocabularies["a"].items(), vocabulary.items(), strict=True):
        np.testing.assert_array_equal(exported, own)


def test_a_model_state_of_another_kind_needs_its_own_template(path):
    export(path, np.ones(2), model_state=Model(np.arange(2), 0.5))
    with pytest.raises(ValueError, match="model_state_like="):
        _ = load(path).model_state
    found = load(path, model_state_like=Model(np.zeros(2), 0.0)).model_state
    assert (found.table.tolist(), found.activation) == ([0, 1], 0.5)


def test_a_request_may_have_lists_but_is_not_traced(path):
    export(f"{path}/", {"table": np.arange(4.0)})
    model = load(path / "model.safetensors")
    found = model.apply(
        lambda p, x: p["table"][x["id"]] * x["w"] * 2, {"id": [3, 1], "w": [1, 0.5]}
    )
    assert found.tolist() == [6, 1]
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(lambda ids: model.apply(look_up, ids))(np.array([1]))


def test_a_request_may_hold_a_random_key(path):
    export(path, logits := jnp.arange(4.0))
    key = jax.random.key(0)
    drawn = load(path).apply(lambda own, key: jax.random.categorical(key, own), key)
    assert drawn == jax.random.categorical(key, logits)


def test_a_loop_of_ones_own_passes_the_state_that_catches_up(path):
    optimizer, table = jaxkv.sgd(0.5, weight_decay=1.0, sparse_mode="catch_up"), jnp.ones(3)
    updates, state = optimizer.update(
        jaxkv.RowSparse([0], [1.0], (3,)), optimizer.init(table), table
    )
    export(path, jaxkv.apply_updates(table, updates), opt_state=state)
    assert load(path).params().tolist() == [0, 0.5, 0.5]


@pytest.mark.parametrize(
    ("params", "kind", "error", "message"),
    [
        (np.full((1000, 8), np.nan, "f"), "int8", ValueError, "not finite"),
        (np.full((1000, 8), 1e6, "f"), "float16", ValueError, "too large"),
        (np.ones(2), "int2", ValueError, "quantize must be"),
        (np.array(["a"]), None, TypeError, "safetensors lacks"),
        (jax.ShapeDtypeStruct((2,), "f"), None, TypeError, "no values"),
        ({"v": jaxkv.Vocabulary(3)}, None, TypeError, "vocabularies="),
        ([pd.Series([1.0])], None, TypeError, "neither an array nor a pytree"),
    ],
)
def test_what_cannot_be_exported_leaves_the_old_file(path, params, kind, error, message):
    export(path, np.arange(2))
    with pytest.raises(error, match=message):
        export(path, params, kind)
    assert list(path.parent.iterdir()) == [path]
    assert load(path).params().tolist() == [0, 1]


def test_any_cut_or_changed_byte_is_refused_by_name_or_harmless(path):
    export(path, {"table": np.arange(9.0)})
    whole = path.read_bytes()
    cut = [whole[:size] for size in range(0, len(whole), 7)] + [whole + b"\0"]
    changed = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    for content in cut + changed:
        path.write_bytes(content)
        try:
            assert load(path).params()["table"].tolist() == list(range(9))
        except ValueError as error:
            assert str(path) in str(error) and "damaged" in str(error)


def test_in_a_large_file_damage_is_found_when_it_is_read(path, monkeypatch):
    monkeypatch.setattr(_safetensors, "_VERIFIED_AT_ONCE", 0)
    export(path, {"table": (table := table_of(20_000, 8))})
    content = bytearray(path.read_bytes())
    content[content.index(table[777].tobytes())] ^= 1
    path.write_bytes(content)
    model = load(path)

    np.testing.assert_array_equal(model.apply(look_up, np.array([9])), table[[9]])
    for call in model.verify, model.params, lambda: model.apply(look_up, np.array([777])):
        with pytest.raises(ValueError, match=r"model\.safetensors is damaged: a block of table"):
            call()


def test_a_loaded_model_outlasts_a_new_export_but_not_a_copy_over_it(path):
    export(path, {"table": np.arange(200_000.0)})
    old = load(path)
    export(path, {"table": np.zeros(200_000)})
    assert old.apply(look_up, np.array([7])).tolist() == [7]
    new = load(path)
    path.write_bytes(b"shorter")
    with pytest.raises(ValueError, match="overwritten or damaged since"):
        new.apply(look_up, np.array([7]))


@pytest.fixture(params=[0, 2**23], ids=["large", "small"])
def any_size(request, monkeypatch):
    monkeypatch.setattr(_safetensors, "_VERIFIED_AT_ONCE", request.param)


def test_a_loaded_model_outlasts_what_changes_no_byte(path, any_size):
    export(path, {"table": np.arange(200_000.0)})
    model = load(path)
    for change in os.utime, lambda x: x.chmod(0o600), lambda x: x.write_bytes(x.read_bytes()):
        change(path)
        assert model.apply(look_up, np.array([7])).tolist() == [7]
    model.verify()

    shutil.copy(Path(__file__).with_name("version_1.safetensors"), path)
    model = load(path)
    os.utime(path, (0, 0))
    assert model.vocabularies["id"].find(["c"]).tolist() == [-1]


@pytest.mark.parametrize("moment", ["before", "after a touch", "during the call"])
@pytest.mark.parametrize("part", ["all", "one row"])
def test_a_file_that_is_rewritten_in_place_gives_no_other_numbers(path, any_size, moment, part):
    export(other := path.with_name("other"), {"table": -np.arange(200_000.0)})
    export(path, {"table": np.arange(200_000.0)})
    model, old, times = load(path), path.read_bytes(), path.stat()
    assert model.apply(look_up, np.array([7])).tolist() == [7]
    row = old.replace(np.float64(7).tobytes(), np.float64(-7).tobytes())

    def rewrite():
        with path.open("r+b") as file:
            file.write(other.read_bytes() if part == "all" else row)
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))  # As `cp -p` may.

    def rewriting(params, ids):
        rewrite()
        return look_up(params, ids)

    if moment == "after a touch":
        os.utime(path)
        model.verify()
    if moment != "during the call":
        rewrite()
    try:
        found = model.apply(rewriting if moment == "during the call" else look_up, np.array([7]))
    except ValueError as error:
        assert "overwritten" in str(error)
    else:
        assert found.tolist() == [7]


def test_a_stream_is_read_once_though_the_file_is_touched_during_the_call(path):
    export(path, {"table": np.arange(9.0)})

    def touching(params, batch):
        os.utime(path, (0, 0))
        return look_up(params, batch["id"])

    assert load(path).apply(touching, pa.table({"id": [7, 2]}).to_reader()).tolist() == [7, 2]


@pytest.mark.parametrize("length", [2**26, 2**27])
def test_a_header_that_has_grown_is_refused_unread(path, length):
    export(path, np.ones(2))
    path.write_bytes(length.to_bytes(8, "little") + path.read_bytes()[8:])
    os.truncate(path, 2**28)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="damaged"):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_other_files_are_told_apart(path):
    with pytest.raises(FileNotFoundError, match="no export"):
        load(path)
    jaxkv.save(path.parent / "run", 1)
    with pytest.raises(FileNotFoundError, match=r"jaxkv\.restore"):
        load(path.parent / "run")
    safetensors.numpy.save_file({"w": np.ones(2)}, path)
    with pytest.raises(ValueError, match="not written by"):
        load(path)
    safetensors.numpy.save_file({"w": np.ones(2)}, path, {"jaxkv_version": "3"})
    with pytest.raises(ValueError, match="Upgrade jaxkv"):
        load(path)


def test_version_1_stays_readable():
    # Users have such files: if this fails, mend the reader and never the file.
    model = load(Path(__file__).with_name("version_1.safetensors"))
    found = model.apply(lambda params, x: params["table"][x["id"]], {"id": np.array(["b", "c"])})
    assert found.tolist() == [[15, 17, 45], [0, 0, 0]]
    assert model.quantized == {"['table']": "int4"}


def test_version_2_and_its_deltas_stay_readable():
    # Users have such files: if this fails, mend the reader and never the files.
    first = load(Path(__file__).with_name("version_2.safetensors"))
    second = first.updated(Path(__file__).with_name("version_2_delta.safetensors"))
    for model, rows, starts in [
        (first, [0, 1, -1, -1], [[0, 15, 0], [15, 0, 7], [0, 0, 0]]),
        (second, [0, -1, 1, 2], [[0, 15, 0], [15, 0, 9], [30, 0, 0]]),
    ]:
        assert model.vocabularies["id"].find([5, 6, 7, 8]).tolist() == rows
        assert model.params()["table"][:, :3].tolist() == [*starts, *[[0, 0, 0]] * 5, [2, 2, 2]]
    assert np.flatnonzero(second.params()["stack"]).tolist() == [10, 11]
