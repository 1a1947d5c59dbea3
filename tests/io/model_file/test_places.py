from pathlib import Path

import pytest

from jaxkv.io.model_file import place_of, relative, resolved


@pytest.mark.parametrize(
    ("base", "place", "name"),
    [
        (Path("/a/b/day 1"), Path("/a/b/day 2"), "day 1"),
        (Path("/a/1/model.safetensors"), Path("/a/2/model.safetensors"), "../1/model.safetensors"),
        ("s3://bucket/run/day#1", "s3://bucket/run/deltas/2", "../day#1"),
        ("gs://bucket/1", "gs://bucket/2", "1"),
        ("s3://bucket/1", "s3://other/2", None),
        (Path("/a/1"), "s3://bucket/2", None),
    ],
)
def test_a_delta_names_its_base_only_by_the_way_there(base, place, name):
    base, place = place_of(base), place_of(place)
    assert relative(base, place) == name
    assert name is None or resolved(place, name) == base


@pytest.mark.parametrize("folder", ["s3://bucket", "s3://bucket/", "gs://bucket/runs/"])
def test_a_folder_stands_for_the_file_in_it(folder):
    assert str(place_of(folder)) == f"{folder.rstrip('/')}/model.safetensors"
