from pathlib import Path

import pytest

from jaxkv.io.model_file import relative, resolved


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
    assert relative(base, place) == name
    assert name is None or resolved(place, name) == base
