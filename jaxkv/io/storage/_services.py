"""What differs between S3 and Google Cloud Storage, and what their refusals mean."""

import dataclasses
import importlib.metadata
import os
import re
from typing import Any

from jaxkv.core import TENSORSTORE

from ._urls import Url

# Some earlier releases send an S3 key unescaped, so that a "#" or "?" cuts it short.
_OLDEST_TENSORSTORE = 0, 1, 87
_CURL_FAULTS = {
    "5": "the proxy's name is unknown",
    "6": "its name is unknown",
    "7": "it refuses connections",
    "28": "the transfer stalled",
    "35": "the TLS handshake failed",
    "60": "its certificate is not trusted; TENSORSTORE_CA_BUNDLE names those that are",
}


@dataclasses.dataclass(frozen=True)
class Fault:
    """The codes in an error of TensorStore. Its text is dropped: servers quote credentials."""

    status: str
    name: str
    http: int | None
    curl: str | None
    is_exhausted: bool

    @classmethod
    def of(cls, error: BaseException) -> "Fault":
        def found(pattern: str) -> str:
            return match[1] if (match := re.search(pattern, str(error))) else ""

        # Amazon names the region of every bucket that exists.
        is_unknown = found("(Failed to resolve aws_region)")
        return cls(
            found(r"\A([A-Z_]+): "),
            found(r"<Code>([A-Z][a-z][A-Za-z]*)</Code>"),
            404 if is_unknown else int(found(r"http_response_code='(\d+)'") or 0) or None,
            found(r"curl_code='(\d+)'") or None,
            bool(found(r"(retry attempts failed)")),
        )

    @property
    def is_about_content(self) -> bool:
        """Whether the server did its part, and the object is not as the caller expected."""
        statuses = "NOT_FOUND", "DATA_LOSS", "INVALID_ARGUMENT", "FAILED_PRECONDITION"
        is_own = self.http is None and self.curl is None and self.status in statuses
        return is_own or self.status == "OUT_OF_RANGE"

    def __str__(self) -> str:
        if self.curl:
            return _CURL_FAULTS.get(self.curl, f"libcurl's error {self.curl}")
        codes = self.name or self.status, f"HTTP {self.http}" if self.http else ""
        return ", ".join(filter(None, codes))


@dataclasses.dataclass(frozen=True)
class Service:
    """The server of a bucket, as the environment names it.

    Attributes:
        spec: TensorStore's description of the bucket.
        credentials: The remedy if they are refused.
        setting: The variable that names another server.
        most_bytes: The size of the largest object that one request can write.
        reports_failed_listings: If not, the driver takes a refusal for an empty list.
    """

    spec: dict[str, Any]
    server: str
    credentials: str
    setting: str
    most_bytes: int
    reports_failed_listings: bool

    def explained(self, fault: Fault, url: Url) -> OSError:
        """The error for the user. It is never `FileNotFoundError`, which means "not saved yet"."""
        if fault.http in (401, 403) or re.search("Token|Grant|Authorization", fault.name):
            return PermissionError(
                f"{self.server} refused access to {url} ({fault}): the credentials are missing, "
                f"wrong or expired, or lack a permission. {self.credentials}"
            )
        if fault.http == 404:
            return OSError(
                f"Could not use {url}: {self.server} has no bucket {url.bucket!r}. Create it, or "
                f"check its name and {self.setting}."
            )
        if fault.curl or fault.is_exhausted:
            return ConnectionError(
                f"Could not reach {url} at {self.server}: {fault}. Check the network and "
                f"{self.setting}, and try again."
            )
        return OSError(
            f"A request for {url} to {self.server} failed ({fault}). Check the bucket's name, "
            f"{self.setting} and the credentials. {self.credentials}"
        )


def service_of(url: Url) -> Service:
    TENSORSTORE.load()
    version = importlib.metadata.version(TENSORSTORE.distribution)
    if tuple(map(int, re.findall(r"\d+", version))) < _OLDEST_TENSORSTORE:
        raise ImportError(
            f"Object stores need TensorStore {'.'.join(map(str, _OLDEST_TENSORSTORE))} or later, "
            f"and {version} is installed. Run: pip install 'jaxkv[{TENSORSTORE.name}]'"
        )
    return _s3(url.bucket) if url.scheme == "s3" else _gcs(url.bucket)


def _s3(bucket: str) -> Service:
    # Otherwise the driver may check a write's condition itself, which is not atomic.
    spec: dict[str, Any] = {"driver": "s3", "bucket": bucket, "use_conditional_write": True}
    setting = "AWS_ENDPOINT_URL_S3" if os.getenv("AWS_ENDPOINT_URL_S3") else "AWS_ENDPOINT_URL"
    if endpoint := _endpoint(setting):
        spec["endpoint"] = endpoint
        # Amazon tells the driver a bucket's region, which need not be the one that these name.
        spec["aws_region"] = os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION", "")
    if os.getenv("AWS_ACCESS_KEY_ID") and os.getenv("AWS_SECRET_ACCESS_KEY"):
        # They come first in the default chain too, but that logs each file that it does not find.
        spec["aws_credentials"] = {"type": "environment"}
    credentials = (
        "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the machine a "
        "role. Reading needs s3:GetObject and s3:ListBucket, and saving also needs s3:PutObject "
        "and s3:DeleteObject."
    )
    return Service(
        spec, endpoint or "Amazon S3", credentials, setting, 5 * 2**30, reports_failed_listings=True
    )


def _gcs(bucket: str) -> Service:
    setting = "TENSORSTORE_GCS_HTTP_URL"  # The driver reads it.
    credentials = (
        "Set GOOGLE_APPLICATION_CREDENTIALS, run `gcloud auth application-default login`, or give "
        "the machine a service account. Reading needs the role Storage Object Viewer, and saving "
        "needs Storage Object User."
    )
    server = _endpoint(setting) or "Google Cloud Storage"
    spec = {"driver": "gcs", "bucket": bucket}
    return Service(spec, server, credentials, setting, 5 * 2**40, reports_failed_listings=False)


def _endpoint(variable: str) -> str:
    endpoint = os.getenv(variable, "").rstrip("/")
    if endpoint and not re.fullmatch(r"https?://[^@?#\s]+", endpoint):
        raise ValueError(
            f"{variable} must be like https://host:port, with no user, password or query."
        )
    return endpoint
