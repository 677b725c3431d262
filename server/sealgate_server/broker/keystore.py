"""Where the broker keeps each model's key."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, Protocol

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


class _KeyFile(Document):
    version: Literal[1]
    model: ModelDigest
    key: Annotated[Base64, of_length(KEY_BYTES), Field(repr=False)]
    checksum: Hex


def _checksum(key: bytes) -> bytes:
    return hashlib.sha256(b"sealgate key checksum v1\n" + key).digest()[:4]


class FolderKeyStore:
    """One file for each model digest. A file is written once, and never changed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, digest: str) -> Path:
        if not re.fullmatch(r"sha256:[0-9a-f]{64}", digest):
            raise InputError(f"{printable(digest)} is not a model digest")
        return self.folder / f"{digest.removeprefix('sha256:')}.key"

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
        path = self.path(digest)
        try:
            if not os.path.lexists(path):
                key = new_key()
                stored = _KeyFile(version=1, model=digest, key=key, checksum=_checksum(key))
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
        raise _damaged(path, "it is not a regular file")
    text = read_text(path, _MAX_KEY_FILE_BYTES)
    try:
        stored = parse_json(_KeyFile, text, path)
    except InputError:
        # The parser names unknown fields, and damage can turn part of the key into one.
        raise _damaged(path, "it is not a key file of format 1") from None
    if stored.model != digest:
        raise _damaged(path, f"it is for another model, {stored.model}")
    if stored.checksum != _checksum(stored.key):
        raise _damaged(path, "its checksum does not match")
    return stored.key


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(
        f"the key file {path} is damaged: {cause}",
        next_step="Restore it from a backup. If there is none, move it away and seal the model again; "
        "copies sealed with the old key will not open.",
    )
