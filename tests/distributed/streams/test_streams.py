"""Every kind of stream can be read in any pieces, and can fill every other kind."""

import jax
import numpy as np
import pytest

from jaxkv.distributed import _chunks, meshes, split
from jaxkv.distributed.streams import (
    DeviceStream,
    HostStream,
    Reshaped,
    RowStream,
    boxes,
    stream_of,
)
from jaxkv.tables.mesh._shards import Shards
from jaxkv.tables.offload import Folder
from jaxkv.tables.offload._files import FileArray

VALUES = np.arange(12 * 6, dtype=np.float32).reshape(12, 6)


def computed(values, folder):
    return RowStream(values, lambda rows: values[rows])


def on_devices(values, folder):
    return DeviceStream(jax.device_put(values, split(meshes.mesh_over(jax.devices()[:2]))))


def in_shards(values, folder):
    plan = Shards.planned(values, "table", meshes.mesh_over(jax.devices()[:3]), True, True)
    return plan.filled(HostStream(values))


def in_a_file(values, folder):
    return FileArray(folder, values).filled(HostStream(values))


def reshaped(values, folder):
    return Reshaped(in_shards(values.reshape(-1, 4), folder), values.shape)


PLACES = [on_devices, in_shards, in_a_file]


@pytest.fixture(params=[16, 130], ids=["parts of rows", "whole rows"], autouse=True)
def small_pieces(request, monkeypatch):
    monkeypatch.setattr(_chunks, "_CHUNK_BYTES", request.param)


@pytest.mark.parametrize("make", [computed, reshaped, *PLACES])
def test_the_workers_shares_hold_each_piece_once(make, tmp_path):
    stream = make(VALUES, Folder(tmp_path))
    shares = stream.shares(stream.pieces(), 3)
    read = [values for rank in range(3) for values in stream.read_share(shares, rank)]

    assert [box for share in shares for box in share] == stream.pieces()
    for box, values in zip(stream.pieces(), read, strict=True):
        assert values.nbytes <= _chunks.chunk_bytes()
        np.testing.assert_array_equal(values, VALUES[boxes.index_of(box)], strict=True)
    np.testing.assert_array_equal(np.concatenate(list(stream.whole_rows())), VALUES)


@pytest.mark.parametrize("make", PLACES)
def test_filling_keeps_the_rows_that_the_source_lacks(make, tmp_path):
    folder = Folder(tmp_path)
    target = make(-VALUES, folder)
    for make_source in computed, *PLACES:
        result = stream_of(target.filled(make_source(VALUES[:8], folder))).to_host()
        np.testing.assert_array_equal(result, np.concatenate([VALUES[:8], -VALUES[8:]]))
    np.testing.assert_array_equal(target.to_host(), -VALUES)


def test_a_row_is_computed_once_for_all_of_its_pieces():
    asked = []
    RowStream(VALUES, lambda rows: asked.extend(rows) or VALUES[rows]).to_host()

    assert asked == list(range(len(VALUES)))
