"""Moto's S3 server, behind a gate at which a check can watch, change or hold up each request."""

import contextlib
import functools
import io
import logging
import threading
from urllib.parse import quote

from moto.s3.models import s3_backends
from moto.server import create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import make_server
from werkzeug.test import Client

KEY, SECRET = "AKIAMADEUP0123456789", "made-up-secret-0123456789"


class Server:
    """Serves one bucket."""

    scheme, bucket = "s3", "bucket"

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.app, self._lock = create_backend_app("s3"), threading.Lock()
        self._gates = []
        self.http = make_server("127.0.0.1", 0, Request.application(self._answer), threaded=True)
        threading.Thread(target=self.http.serve_forever, daemon=True).start()
        self.endpoint = f"http://127.0.0.1:{self.http.port}"
        self._call("PUT", "")

    def variables(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }

    def url(self, key):
        return f"{self.scheme}://{self.bucket}/{key}"

    def keys(self, prefix):
        """The keys below a prefix, without it. Like the next three, it avoids TensorStore."""
        (backend,) = (x["aws"] for x in s3_backends.values())
        keys = list(backend.get_bucket(self.bucket).keys)
        return sorted(x.removeprefix(f"{prefix}/") for x in keys if x.startswith(f"{prefix}/"))

    def get(self, key):
        return self._call("GET", key)

    def put(self, key, value):
        self._call("PUT", key, value)

    def delete(self, key):
        self._call("DELETE", key)

    def writes(self, request, ending=""):
        """Whether a request writes an object whose key has this ending."""
        return request.method == "PUT" and request.path.endswith(ending)

    @contextlib.contextmanager
    def gated(self, gate):
        """Gives each request to `gate`, with a function that serves it, for its response."""
        self._gates.append(gate)
        try:
            yield
        finally:
            self._gates.remove(gate)

    @contextlib.contextmanager
    def holding(self, matches, count=1):
        """Holds up the first requests that match, until the end. Yields a wait for the first."""
        arrived, released, left = threading.Event(), threading.Event(), iter(range(count))
        served = []

        def gate(request, serve):
            if not matches(request) or next(left, None) is None:
                return serve()
            served.append(done := threading.Event())
            arrived.set()
            released.wait()
            try:
                return serve()
            finally:
                done.set()

        def wait():
            assert arrived.wait(120), "No request matched."

        with self.gated(gate):
            try:
                yield wait
            finally:
                released.set()
                for done in served:
                    done.wait()

    def _answer(self, request):
        request.environ["wsgi.input"] = io.BytesIO(request.get_data())
        serve = functools.partial(self._serve, request)
        for gate in list(self._gates):
            serve = functools.partial(gate, request, serve)
        return serve()

    def _serve(self, request):
        with self._lock:  # Moto checks a condition, and then writes.
            return Response.from_app(self.app, request.environ, buffered=True)

    def _call(self, method, key, value=None):
        headers = {"Authorization": f"AWS {KEY}:unchecked"}
        with self._lock:
            path = quote(f"/{self.bucket}/{key}".removesuffix("/" * (not key)))
            response = Client(self.app).open(path, method=method, data=value, headers=headers)
        assert response.status_code < 300, response.text
        return response.data
