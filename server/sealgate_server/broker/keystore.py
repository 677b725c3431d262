"""Where the broker keeps each model's key."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, Protocol, Self

from pydantic import Field

from sealgate.documents.files import make_folder, read_text, sync_folder, write_file
from sealgate.documents.model import Base64, Document, Hex, ModelDigest, of_length
from sealgate.documents.parsing import parse_json
from sealgate.errors import InputError, printable
from sealgate.sealed.cipher import KEY_BYTES, new_key

_MAX_KEY_FILE_BYTES = 4096


class KeyStore(Protocol):
    def get(self, digest: str) -> bytes | None:
        """The model's key, or None if there is none. A store that cannot tell raises."""

    def add(self, digest: str, key: bytes) -> bytes:
        """Store `key` unless the model has one, and return the one that it has now."""

    def probe(self) -> None:
        """Raises if no key could be read now."""


class StoredKey(Document):
    version: Literal[1]
    model: ModelDigest
    key: Annotated[Base64, of_length(KEY_BYTES), Field(repr=False)]
    checksum: Hex

    @classmethod
    def of(cls, digest: str, key: bytes) -> Self:
        return cls(version=1, model=digest, key=key, checksum=_checksum(key))


def _checksum(key: bytes) -> bytes:
    return hashlib.sha256(b"sealgate key checksum v1\n" + key).digest()[:4]


def key_name(digest: str) -> str:
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
        raise InputError(f"{printable(digest)} is not a model digest")
    return digest.removeprefix("sha256:")


class FolderKeyStore:
    """One file for each model digest. A file is written once, and never changed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, digest: str) -> Path:
        return self.folder / f"{key_name(digest)}.key"

    def probe(self) -> None:
        if not (self.folder.is_dir() and os.access(self.folder, os.X_OK)):
            raise InputError(f"cannot read the key folder {self.folder}")

    def get(self, digest: str) -> bytes | None:
        path = self.path(digest)
        try:
            path.lstat()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise InputError(f"cannot read the key folder {self.folder}: {error.strerror}") from None
        return _read_key(path, digest)

    def get_or_create(self, digest: str) -> bytes:
        """The model's key, on disk before it is returned. Callers that race all get the same one."""
        return self.add(digest, new_key())

    def add(self, digest: str, key: bytes) -> bytes:
        path = self.path(digest)
        try:
            if not os.path.lexists(path):
                stored = StoredKey.of(digest, key)
                make_folder(self.folder, 0o700)
                with suppress(FileExistsError):
                    write_file(path, stored.to_json() + b"\n", secret=True, replace=False)
            # The winner of a race may not have got this far yet.
            sync_folder(self.folder)
        except OSError as error:
            raise InputError(f"cannot store a key in {self.folder}: {error.strerror}") from None
        return _read_key(path, digest)


def _read_key(path: Path, digest: str) -> bytes:
    if not path.is_file():
        raise _damaged(f"the key file {path}", "it is not a regular file")
    return parse_key(read_text(path, _MAX_KEY_FILE_BYTES), digest, f"the key file {path}")


def parse_key(text: str, digest: str, source: str) -> bytes:
    try:
        stored = parse_json(StoredKey, text, source)
    except InputError:
        # The parser names unknown fields, and damage can turn part of the key into one.
        raise _damaged(source, "it is not a key file of format 1") from None
    if stored.model != digest:
        raise _damaged(source, f"it is for another model, {stored.model}")
    if stored.checksum != _checksum(stored.key):
        raise _damaged(source, "its checksum does not match")
    return stored.key


def _damaged(source: str, cause: str) -> InputError:
    return InputError(
        f"{source} is damaged: {cause}",
        next_step="Restore it from a backup. If there is none, move it away and seal the model again; "
        "copies sealed with the old key will not open.",
    )
