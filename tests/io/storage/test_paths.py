"""A path round-trips, or is refused before anything is written."""

import os

import pytest

from jaxkv import restore, save
from jaxkv.io.checkpoint import checked_location

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX names")


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("runs\\7", "holds a backslash"),
        ("runs\\7/latest", "holds a backslash"),
        ("run.__lock", "ends in '.__lock'"),
        ("caf\udce9/latest", "not valid UTF-8"),
    ],
    ids=ascii,
)
def test_a_name_that_would_be_misread_is_refused(tmp_path, name, fault):
    for call in [save, restore, lambda path, _: checked_location(path)]:
        with pytest.raises(ValueError, match=f"{fault}.*Use another name"):
            call(tmp_path / name, 1)
    assert not list(tmp_path.iterdir())


def test_it_is_the_resolved_path_that_counts(tmp_path, monkeypatch):
    odd, plain = tmp_path / "a\\b", tmp_path / "plain"
    odd.mkdir()
    plain.mkdir()
    (plain / "link").symlink_to(odd)
    (odd / "link").symlink_to(plain)
    monkeypatch.chdir(odd)
    for path in ["latest", plain / "link" / "latest"]:
        with pytest.raises(ValueError, match="holds a backslash"):
            save(path, 1)
    save(odd / "link" / "latest", 2)
    assert restore(plain / "latest", like=0) == 2


@pytest.mark.parametrize(
    "name",
    [" !\"#$%&'()*+,-.:;<=>?@[]^_`{|}~\t\n😀.", "x" * 255, "logs:/a.__lock\n"],
    ids=["punctuation", "longest", "near misses"],
)
def test_other_odd_names_round_trip(tmp_path, name):
    for step in (1, 2):
        save(tmp_path / name, step)
        assert restore(tmp_path / name, like=0) == step
    assert os.listdir(tmp_path) == [name.split("/")[0]]
