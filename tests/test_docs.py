"""The Python blocks of each page run top to bottom, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests import manual

ROOT = Path(__file__).resolve().parent.parent
PAGES = manual.pages_under(ROOT)


@pytest.mark.parametrize("page", [*filter(manual.blocks_of, PAGES)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    assert "jaxkv" in manual.run(page.name, manual.blocks_of(page))


def test_links_lead_to_files():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\(([\w./-]+\.\w+)(?:#[\w-]+)?\)", page.read_text())
    ]

    assert len(links) >= len(PAGES) - 1
    assert [link for link in links if not link.exists()] == []
