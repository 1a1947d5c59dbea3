"""One file goes to a bucket whole, and comes back through a cache."""

import dataclasses
import re
import stat
from pathlib import Path

import numpy as np
import pytest

from jaxkv.io.storage import Url, _bucket, fetched, uploading

from .trees import PIECE_BYTES as RANGE


def fetch(url):
    return fetched(Url.parse(url))


def upload(url, content):
    with uploading(Url.parse(url)) as path:
        path.write_bytes(content)
    assert not path.parent.exists()


@pytest.mark.parametrize("size", [0, 1, RANGE - 1, RANGE, RANGE + 1, 11 * RANGE, 11 * RANGE + 7])
def test_the_object_is_the_file_and_comes_back_in_ranges(server, key, url, size):
    content, sizes = np.random.default_rng(size).bytes(size), []
    upload(url, content)
    assert server.get(key) == content

    def measure(request, serve):
        if (response := serve()).status_code == 206:
            sizes.append(len(response.data))
        return response

    with server.gated(measure):
        assert fetch(url).read_bytes() == content
    assert max(sizes, default=0) <= RANGE <= RANGE * len(sizes) + max(RANGE - size, 0)


def test_zeros_are_sent_too(server, key, url):
    upload(url, bytes(100))
    assert server.get(key) == bytes(100)


def test_a_failed_or_oversized_upload_changes_nothing(server, key, url, monkeypatch):
    upload(url, b"old")
    with pytest.raises(KeyError), uploading(Url.parse(url)) as path:
        path.write_bytes(b"half")
        raise KeyError
    assert not path.parent.exists()
    real = _bucket.service_of
    monkeypatch.setattr(_bucket, "service_of", lambda x: dataclasses.replace(real(x), most_bytes=3))
    with pytest.raises(ValueError, match=r"would take 4 bytes.*Write a local file"):
        upload(url, b"more")
    assert server.get(key) == b"old"


def test_a_copy_is_reused_until_the_object_changes_and_is_never_rewritten(server, key, url):
    server.put(key, b"first")
    first = fetch(url)
    before = first.stat().st_ino, first.stat().st_mtime_ns
    assert fetch(url) == first and (first.stat().st_ino, first.stat().st_mtime_ns) == before
    assert first.parents[1] == Path.home() / ".cache" / "jaxkv-downloads"
    assert stat.S_IMODE(first.parents[1].stat().st_mode) == 0o700

    mapped = np.memmap(first, np.uint8, "r")
    server.put(key, b"later")
    second = fetch(url)
    assert (mapped.tobytes(), second.read_bytes()) == (b"first", b"later")
    assert list(second.parent.iterdir()) == [second]

    server.delete(key)
    with pytest.raises(FileNotFoundError, match=re.escape(f"no object at {url}")):
        fetch(url)


def test_a_cache_that_others_can_write_is_not_used(server, key, url):
    shared = Path.home() / ".cache" / "jaxkv-downloads"
    shared.mkdir(parents=True)
    shared.chmod(0o777)
    server.put(key, b"content")
    assert fetch(url).read_bytes() == b"content"
    assert not list(shared.iterdir())


@pytest.mark.parametrize("size", [RANGE // 2, 3 * RANGE, 5 * RANGE + 1, 9 * RANGE])
def test_a_download_that_an_upload_overlaps_is_of_one_generation(server, key, url, size):
    server.put(key, b"a" * (5 * RANGE + 1))
    pending = [b"b" * size]

    def replace(request, serve):
        response = serve()
        if response.status_code == 206 and pending:
            server.put(key, pending.pop())
        return response

    with server.gated(replace):
        assert (path := fetch(url)).read_bytes() == b"b" * size
    assert list(path.parent.iterdir()) == [path]
