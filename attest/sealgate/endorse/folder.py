"""Endorsements on disk: one JSON file for each, in a folder for each kind."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from sealgate.documents.files import make_folder, read_bytes, write_file
from sealgate.documents.model import Base64, Document, Hex32

_MAX_FILE_BYTES = 16 << 20
_LOCK_WAIT_SECONDS = 30.0
_LEFTOVER_SECONDS = 3600
_ENTRY_NAME = re.compile(r"[\w.-]*-[0-9a-f]{16}\.json")


class Entry(Document):
    """Its validity is not stored: that is read from the signed `data` each time."""

    version: Literal[1]
    name: str
    fetched_at: int = Field(ge=0, lt=1 << 40)
    sha256: Hex32
    data: Base64

    @classmethod
    def of(cls, name: str, data: bytes, fetched_at: int) -> Self:
        return cls(version=1, name=name, fetched_at=fetched_at, sha256=sha256(data).digest(), data=data)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if sha256(self.data).digest() != self.sha256:
            raise ValueError("the data does not match its checksum")
        return self


class Folder:
    """Each file is replaced whole, so any number of processes may share the folder."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def _file(self, name: str) -> Path:
        # Names come from evidence. The hash keeps them apart, and the rest is for people.
        readable = re.sub(r"[^A-Za-z0-9_-]", "_", name[:80])
        return self.path / f"{readable}-{sha256(name.encode()).hexdigest()[:16]}.json"

    def read(self, name: str) -> Entry | None:
        """Raises ValueError for a damaged file, and InputError for one that cannot be read."""
        file = self._file(name)
        if not os.path.lexists(file):
            return None
        entry = Entry.model_validate_json(read_bytes(file, _MAX_FILE_BYTES))
        if entry.name != name:
            raise ValueError("the file holds another entry")
        return entry

    def write(self, entry: Entry) -> None:
        make_folder(self.path)
        write_file(self._file(entry.name), entry.to_json())

    def mark_used(self, name: str) -> None:
        with suppress(OSError):
            os.utime(self._file(name))

    def trim(self, limit: int) -> None:
        """Keep the `limit` entries that were used last, and clear away what a killed process left."""
        entries = []
        for file in self.path.iterdir():
            with suppress(FileNotFoundError):
                used = file.stat().st_mtime
                if _ENTRY_NAME.fullmatch(file.name):
                    entries.append((used, file))
                elif file.match(".*.json.*") and time.time() - used > _LEFTOVER_SECONDS:
                    file.unlink()
        for _, file in sorted(entries)[:-limit]:
            file.unlink(missing_ok=True)

    @contextmanager
    def turn_to_fetch(self, name: str) -> Iterator[None]:
        """Waits for another process that is fetching `name`. This only saves requests, so it never fails."""
        lock = self.path / f".{self._file(name).name}.lock"
        with ExitStack() as stack:
            with suppress(OSError, ImportError):
                import fcntl  # not on Windows

                make_folder(self.path)
                file = stack.enter_context(lock.open("ab"))
                stack.callback(_remove, lock)
                deadline = time.monotonic() + _LOCK_WAIT_SECONDS
                while time.monotonic() < deadline:
                    with suppress(BlockingIOError):
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        break
                    time.sleep(0.05)
            yield


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
