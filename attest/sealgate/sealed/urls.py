"""The address of a sealed model in object storage. No error quotes one, since it may hold a secret."""

import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import SplitResult, urlsplit

_MAX_URL_CHARS = 8192


def is_url(text: str) -> bool:
    return re.match(r"\s*[A-Za-z][A-Za-z0-9+.-]+://", text) is not None


def _split(text: str) -> SplitResult:
    if len(text) > _MAX_URL_CHARS or not text.strip().isprintable():
        raise ValueError(f"must be one line of at most {_MAX_URL_CHARS:,} characters")
    try:
        parts = urlsplit(text.strip())
        is_whole = parts.port != 0 and re.fullmatch(r"[A-Za-z0-9_.:-]+", parts.hostname or "")
    except ValueError:
        is_whole = None
    if not is_whole:
        raise ValueError("must have a valid bucket, or host and port")
    if "@" in parts.netloc:
        raise ValueError("must have no user name or password")
    return parts


def checked_endpoint(text: str) -> str:
    parts = _split(text) if is_url(text) else None
    if (
        parts is None
        or parts.scheme not in ("http", "https")
        or re.search(r"[^\w.:/\[\]%~-]", text.strip(), re.A)
    ):
        raise ValueError('must be a URL such as "https://s3.example.com:9000", with no query')
    return parts.geturl().rstrip("/")


@dataclass(frozen=True)
class ModelUrl:
    scheme: str
    host: str  # or bucket
    path: str  # with no slash at either end
    query: str = field(default="", repr=False)  # sent with every request; it may be a signature

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = _split(text)
        if parts.scheme not in ("s3", "https"):
            raise ValueError("must be a folder, s3://BUCKET/PREFIX or https://HOST/PATH")
        if "#" in text or (parts.scheme == "s3" and ("?" in text or ":" in parts.netloc)):
            raise ValueError("must have no fragment and, for s3://, no query or port")
        path = parts.path.strip("/")
        if path and {"", ".", ".."} & set(path.split("/")):
            raise ValueError("must have no empty, `.` or `..` part in its path")
        return cls(parts.scheme, parts.netloc, path, parts.query)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}/{self.path}".rstrip("/")
