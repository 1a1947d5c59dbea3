"""What goes wrong with a bucket is said clearly and in time, and no credential is repeated."""

import contextlib
import importlib.metadata
import json
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest
from moto.core import DEFAULT_ACCOUNT_ID, enable_iam_authentication
from moto.iam.models import iam_backends
from werkzeug import Response

from jaxkv import save
from jaxkv.io.storage import Url, fetched, uploading
from tests.hosts import jobs

from . import trees
from .server import KEY, SECRET
from .trees import INDEX, assert_no_leftovers, saved_step, tree_at

TIMEOUT = 1.0
SLACK = 5.0  # For a busy machine. The default timeout is far beyond it.


def fetch(url):
    return fetched(Url.parse(url))


def upload(url):
    with uploading(Url.parse(url)) as path:
        path.write_bytes(b"content")


CALLS = [lambda url: save(url, tree_at(1)), saved_step, upload, fetch]


@pytest.fixture
def impatient(server, monkeypatch):
    monkeypatch.setenv("JAXKV_BUCKET_TIMEOUT", str(TIMEOUT))


@pytest.fixture
def fails(capfd, caplog):
    """`pytest.raises` for exactly one type, which also looks for secrets in all that is said."""

    @contextlib.contextmanager
    def check(kind, message, secrets=(KEY, SECRET)):
        start = time.monotonic()
        with pytest.raises(kind, match=message) as caught:
            yield
        assert time.monotonic() - start < TIMEOUT + SLACK
        assert caught.type is kind
        said, error = [*capfd.readouterr(), caplog.text], caught.value
        while error:
            said += traceback.format_exception_only(error)
            error = error.__cause__ or error.__context__
        assert not [secret for secret in secrets if secret in "".join(said)]

    return check


@pytest.mark.parametrize("call", CALLS)
def test_a_missing_bucket_is_not_a_missing_checkpoint(server, fails, call):
    with fails(OSError, "has no bucket 'missing'. Create it"):
        call(f"{server.scheme}://missing/run")


def test_credentials_are_found_checked_and_never_repeated(server, url, fails, monkeypatch):
    iam = iam_backends[DEFAULT_ACCOUNT_ID]["global"]
    iam.create_user("us-east-1", "trainer")
    statement = {"Effect": "Allow", "Action": "s3:*", "Resource": "*"}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    iam.put_user_policy("trainer", "buckets", policy)
    known = iam.create_access_key("trainer")
    secrets = KEY, SECRET, known.access_key_id, known.secret_access_key
    server.put(url.split("/", 3)[3] + "-file", b"content")
    monkeypatch.setenv("AWS_REGION", "us-east-1")

    def refuse_unsigned(request, serve):  # Moto lets anyone list a bucket.
        return serve() if "Authorization" in request.headers else Response(status=403)

    with enable_iam_authentication(), server.gated(refuse_unsigned):
        for key_id in KEY, known.access_key_id, "":
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", key_id)
            for call in CALLS:
                with fails(PermissionError, "refused access.*Set AWS_ACCESS_KEY_ID", secrets):
                    call(url)
        (Path.home() / ".aws").mkdir()
        (Path.home() / ".aws" / "credentials").write_text(
            f"[work]\naws_access_key_id = {secrets[2]}\naws_secret_access_key = {secrets[3]}\n"
        )
        monkeypatch.setenv("AWS_PROFILE", "work")
        assert fetch(f"{url}-file").read_bytes() == b"content"


def test_what_a_server_says_is_not_repeated(server, url, fails):
    text = f"<Error><Code>AccessDenied</Code><Message>{KEY} {SECRET}</Message></Error>"

    def refuse(request, serve):
        return Response(text, 403) if server.writes(request, "/0/c") else serve()

    with server.gated(refuse), fails(PermissionError, r"\(AccessDenied, HTTP 403\)"):
        save(url, tree_at(1))


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        (f"s3://{KEY}:{SECRET}@bucket/run", ValueError, "not a bucket's name"),
        (f"s3://{KEY}:a/{SECRET}@bucket/run", ValueError, "not a bucket's name"),
        (f"gs://bucket?token={SECRET}", ValueError, "not a bucket's name"),
        (f"HTTPS://{KEY}:{SECRET}@host/run", ValueError, "cannot reach https://"),
        (f"s3://missing/run?signature={SECRET}", OSError, r"s3://missing/run\?\.\.\."),
        (f"s3://bucket/a//b?signature={SECRET}", ValueError, "Write the path without them"),
        ("s3://bucket/a/../b", ValueError, "Write the path without them"),
        ("s3://bucket/a\nb", ValueError, "without control characters"),
    ],
    ids=range(8),
)
def test_a_bad_url_is_refused_without_its_secrets(server, fails, text, kind, message):
    for call in CALLS:
        with fails(kind, message):
            call(text)


def test_bad_settings_are_refused(server, url, fails, monkeypatch):
    monkeypatch.setenv("JAXKV_BUCKET_TIMEOUT", "nan")
    with fails(ValueError, "number of seconds above 0"):
        saved_step(url)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", server.endpoint.replace("//", f"//{KEY}:{SECRET}@"))
    with fails(ValueError, "AWS_ENDPOINT_URL_S3 must be like"):
        saved_step(url)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.1.85")
    with fails(ImportError, "need TensorStore 0.1.87"):
        saved_step(url)


@pytest.mark.parametrize("header", ["HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH"])
def test_a_server_that_ignores_a_condition_is_refused(server, key, url, fails, header):
    def ignore(request, serve):
        request.environ.pop(header, None)
        return serve()

    with server.gated(ignore), fails(OSError, "ignores conditional writes"):
        save(url, tree_at(1))
    assert not server.keys(key)


def test_google_is_asked_through_its_own_driver(server, fails, monkeypatch):
    """The server only refuses, as Google's does: with a status, and a message in JSON."""
    monkeypatch.setenv("TENSORSTORE_GCS_HTTP_URL", server.endpoint)
    monkeypatch.setenv("GOOGLE_AUTH_TOKEN_FOR_TESTING", SECRET)
    monkeypatch.setenv("GCE_METADATA_ROOT", server.endpoint.removeprefix("http://"))

    def refusing(status):
        text = json.dumps({"error": {"code": status, "message": SECRET}})
        return server.gated(lambda request, serve: Response(text, status))

    for call in CALLS:
        with refusing(403), fails(PermissionError, "Set GOOGLE_APPLICATION_CREDENTIALS"):
            call("gs://bucket/run")
    for write, read in CALLS[:2], CALLS[2:]:
        with refusing(404), fails(OSError, "has no bucket 'missing'"):
            write("gs://missing/run")
        with refusing(404), fails(FileNotFoundError, "or there is no such bucket"):
            read("gs://missing/run")


def test_a_server_that_lists_nothing_is_refused(server, key, url, fails):
    def hide(request, serve):
        return Response("<ListBucketResult/>") if "list-type" in request.args else serve()

    with server.gated(hide), fails(PermissionError, "does not list what is written"):
        save(url, tree_at(1))
    assert not server.keys(key)


def test_a_server_that_refuses_every_condition_keeps_its_checkpoint(server, url, fails):
    def refuse(request, serve):
        return Response(status=412) if "If-Match" in request.headers else serve()

    save(url, tree_at(1))
    with server.gated(refuse), fails(OSError, "refuses conditional writes"):
        save(url, tree_at(2))
    assert saved_step(url) == 1


@pytest.mark.usefixtures("impatient")
def test_a_server_that_refuses_connections_is_given_up(url, fails, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with fails(TimeoutError, "it refuses connections. Check the network"):
            save(url, tree_at(1))


def from_then_on(matches):
    seen = []
    return lambda request: bool(seen or (matches(request) and not seen.append(request)))


@pytest.mark.parametrize(
    ("call", "ending"),
    [
        (CALLS[0], "/1/c.0.0"),
        pytest.param(CALLS[0], INDEX, marks=pytest.mark.slow),
        pytest.param(saved_step, "/1/c.0.0", marks=pytest.mark.slow),
    ],
)
def test_a_server_that_stops_answering_is_given_up(
    server, key, url, fails, monkeypatch, call, ending
):
    save(url, tree_at(0))
    stops = from_then_on(lambda request: request.path.endswith(ending))
    with monkeypatch.context() as patch, server.holding(stops, count=1000):
        patch.setenv("JAXKV_BUCKET_TIMEOUT", str(TIMEOUT))
        with fails(TimeoutError, "it does not answer.*JAXKV_BUCKET_TIMEOUT"):
            call(url)
    assert saved_step(url) == 0
    save(url, tree_at(2))
    assert_no_leftovers(server, key)


@pytest.mark.slow
def test_a_process_ends_though_its_requests_hang(server, url):
    command, env = [sys.executable, trees.__file__, url, "1"], jobs.environment()
    env["JAXKV_BUCKET_TIMEOUT"] = str(TIMEOUT)
    with server.holding(from_then_on(lambda x: server.writes(x, "/1/c.0.0")), count=1000):
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "TimeoutError: Could not reach" in done.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("impatient")
def test_a_slow_transfer_and_a_short_outage_are_waited_for(server, url):
    outage = [Response(status=503) for _ in range(3)]

    def slow(request, serve):
        if server.writes(request, "/1/c.0.0"):
            time.sleep(3 * TIMEOUT)
        return outage.pop() if outage else serve()

    with server.gated(slow):
        save(url, tree_at(1))
    assert saved_step(url) == 1
