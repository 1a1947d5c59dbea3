"""The Python blocks of release 81e6be5's manual run unchanged."""

import json

import pytest

from tests import manual
from tests.release.stored import FIXTURES
from tests.test_docs import PAGES

RELEASED = json.loads((FIXTURES / "manual.json").read_text())
PRESENT = {page.name: manual.blocks_of(page) for page in PAGES}


def untested_part(name):
    """A page up to its last block that today's page lacks. `test_docs.py` runs the others."""
    blocks = list(RELEASED[name])
    while blocks and blocks[-1] in PRESENT.get(name, []):
        blocks.pop()
    return blocks


@pytest.mark.parametrize("name", [*filter(untested_part, RELEASED)])
def test_a_page_that_has_changed_still_runs_as_it_was(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    assert "jaxkv" in manual.run(name, untested_part(name))
