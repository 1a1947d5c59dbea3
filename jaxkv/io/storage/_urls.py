"""The URLs of objects. One may hold a secret by mistake, so no message repeats it unchecked."""

import dataclasses
import re
from typing import Self

_SCHEMES = "s3", "gs"
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{1,220}[A-Za-z0-9]")
_UNUSABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
_LONGEST_KEY = 900  # Bytes. With the name of a checkpoint's piece, it must fit in 1,024.


@dataclasses.dataclass(frozen=True, repr=False)
class Url:
    """A bucket and a key in it. The key is plain text, as for `aws s3 cp`: nothing is decoded."""

    scheme: str
    bucket: str
    key: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads what `is_url` accepts, and refuses all but S3 and Google Cloud Storage."""
        scheme, _, rest = text.partition(":/")
        if (scheme := scheme.lower()) not in _SCHEMES:
            raise ValueError(
                f"jaxkv cannot reach {scheme}:// URLs. Use s3://bucket/path, gs://bucket/path or a "
                "local path."
            )
        bucket, _, key = rest.removeprefix("/").partition("/")
        if not _BUCKET.fullmatch(bucket):
            raise ValueError(
                f"What follows {scheme}:// is not a bucket's name. Write {scheme}://bucket/path, "
                "and give credentials and the server's address through the environment."
            )
        url = cls(scheme, bucket, key.rstrip("/"))
        if _UNUSABLE.search(key) or len(key.encode()) > _LONGEST_KEY:
            raise ValueError(
                f"The path in {scheme}://{bucket} must be UTF-8 of at most {_LONGEST_KEY} bytes, "
                "without control characters. Use another name."
            )
        if url.key and {"", ".", ".."} & set(url.key.split("/")):
            raise ValueError(
                f"{url} has '//', '.' or '..' in its path, which servers read in different ways. "
                "Write the path without them."
            )
        return url

    @property
    def prefix(self) -> str:
        """The start of the keys that lie below this one."""
        return self.key and f"{self.key}/"

    def __str__(self) -> str:
        """The URL for messages, without what may have been meant as a query."""
        key = re.sub(r"\?.*=.*", "?...", self.key)
        return f"{self.scheme}://{self.bucket}/{key}".removesuffix("/")
