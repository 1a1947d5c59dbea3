import os
import secrets
import socket

import pytest

from jaxkv.distributed import _chunks

from .trees import PIECE_BYTES


@pytest.fixture(scope="session")
def running():
    names = [name for _, name in socket.if_nameindex()]
    assert names == ["lo"], "Run these through test_buckets.py, which isolates them."
    from .server import Server

    server = Server()
    yield server
    server.http.shutdown()
    server.http.server_close()


@pytest.fixture
def server(running, monkeypatch, tmp_path_factory):
    """The server, and an environment that knows no other, and no real credentials."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "GOOGLE_", "XDG_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("home")
    variables = {"HOME": str(home), "AWS_EC2_METADATA_DISABLED": "true", **running.variables()}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(_chunks, "_CHUNK_BYTES", PIECE_BYTES)
    return running


@pytest.fixture
def key():
    return f"runs/{secrets.token_hex(4)}"


@pytest.fixture
def url(server, key):
    return server.url(key)
