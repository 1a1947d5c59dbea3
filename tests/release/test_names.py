"""Code that follows a released manual finds the same names, signatures, flags and hashes."""

import json
import re
import runpy
import sys

import numpy as np
import pytest

import jaxkv
from tests.release import names
from tests.release.stored import FIXTURES

PINNED = json.loads((FIXTURES / "names.json").read_text())
HASHES = json.loads((FIXTURES / "hash_ids.json").read_text())


def test_every_name_that_the_manual_showed_takes_the_calls_that_it_took():
    # The changelog covers this default. The other optimizers keep theirs of the same name.
    rowwise = PINNED["jaxkv.rowwise_adagrad"].replace("_value=0.1", "_value=0.0")

    assert names.breaches(PINNED | {"jaxkv.rowwise_adagrad": rowwise}) == {}
    assert jaxkv.lazy_adam is jaxkv.adam
    assert issubclass(jaxkv.KVStore, jaxkv.KVStoreBase)


def test_a_custom_store_has_no_more_methods_to_write():
    assert jaxkv.KVStoreBase.__abstractmethods__ <= {"broadcast", "pushpull"}


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [
        ("(a, b=1, *, c=2, d=3)", True),
        ("(a, b=1, new=0, *, newer=0, d=3, c=2, **more)", True),
        ("(a=0, b=1, c=2, d=3)", True),
        ("(a, *, c=2, d=3)", False),
        ("(a, b=1, *, c=2)", False),
        ("(z, b=1, *, c=2, d=3)", False),
        ("(b=1, a=0, *, c=2, d=3)", False),
        ("(a, new=0, b=1, *, c=2, d=3)", False),
        ("(a, b=0, *, c=2, d=3)", False),
        ("(a, b=1, *, c, d=3)", False),
        ("(a, b=1, *, c=2, d=3, new)", False),
        ("(a, *, b=1, c=2, d=3)", False),
        ("(a, /, b=1, *, c=2, d=3)", False),
        ("attribute", False),
        ("gone", False),
    ],
)
def test_a_signature_may_only_grow(now, is_kept):
    assert names.is_kept("(a, b=1, *, c=2, d=3)", now) == is_kept


def test_the_launcher_keeps_its_flags(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["launch", "--help"])

    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("jaxkv.launch", run_name="__main__")

    usage, _, options = capsys.readouterr().out.partition("\n\n")
    required = re.sub(r"\[.*?\]", "", usage, flags=re.DOTALL).split()
    assert required[required.index("jaxkv.launch") + 1 :] == ["-n", "N", "script", "..."]
    assert re.search(r"-n( N)?, --num-workers N", options)


@pytest.mark.parametrize("options", HASHES)
def test_ids_hash_to_the_same_rows(options):
    num_rows, salt = map(int, options.split())
    rows = dict(HASHES[options])
    texts = [value for value in rows if isinstance(value, str)]
    integers = [value for value in rows if isinstance(value, int) and value < 2**63]

    assert {value: int(jaxkv.hash_ids(value, num_rows, salt, padding=())) for value in rows} == rows
    for values, batch in [
        (texts, texts),
        (texts, np.array(texts)),
        (texts, [text.encode() for text in texts]),
        (integers, np.array(integers)),
    ]:
        assert jaxkv.hash_ids(batch, num_rows, salt, padding=()).tolist() == [
            rows[x] for x in values
        ]
