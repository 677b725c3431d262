"""Large parts of records, compressed and stored once under their SHA-256."""

import gzip
import re
import zlib
from hashlib import sha256
from pathlib import Path

from sealgate.documents.files import make_folder, sync_folder, write_file
from sealgate.errors import NotGenuine
from sealgate.log import checks

MAX_BLOB_BYTES = 32 << 20


class BlobStore:
    def __init__(self, log_folder: Path) -> None:
        self._folder = log_folder / "blobs"

    def _path(self, digest: str) -> Path:
        return self._folder / digest[:2] / f"{digest}.gz"

    def put(self, data: bytes) -> str:
        """Returns the digest once the blob would survive a power cut."""
        digest = sha256(data).hexdigest()
        path = self._path(digest)
        try:
            self.get(digest)
        except NotGenuine:  # absent, or damaged: a new record must not rest on either
            make_folder(path.parent)
            write_file(path, gzip.compress(data, compresslevel=6, mtime=0))
        else:
            sync_folder(path.parent)  # another thread, or a killed process, may not have got that far
        sync_folder(self._folder)
        return digest

    def get(self, digest: str) -> bytes:
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise checks.BLOB.error("a SHA-256 digest", digest)
        path = self._path(digest)
        if not path.is_file():  # a pipe would block
            raise checks.BLOB.error(path, "no such file")
        try:
            with gzip.open(path) as file:
                data = file.read(MAX_BLOB_BYTES)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise checks.BLOB.error(f"gzip data in {path}", "a damaged file") from None
        if sha256(data).hexdigest() != digest:
            raise checks.BLOB.error(f"SHA-256 {digest}", f"other content in {path}")
        return data
