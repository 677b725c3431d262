"""Where a sealed model's files are read from: a folder, or object storage."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from io import FileIO
from pathlib import Path
from typing import Protocol

from sealgate.sealed.layout import open_stored, reading
from sealgate.sealed.workers import default_threads

KeepGoing = Callable[[], None]  # raises to end a wait


class StoredFile(Protocol):
    def size(self) -> int: ...

    def fill(self, buffer: memoryview) -> int:
        """The next bytes. Fewer than fit only at the end of the file."""


class Store(Protocol):
    """Its failures are failed checks. As text it is its address, without secrets."""

    def threads(self) -> int: ...

    def open(
        self, name: str, keep_going: KeepGoing, *, first_bytes: int | None = None
    ) -> AbstractContextManager[StoredFile]:
        """With `first_bytes`, the caller will read no more than those."""


class _LocalFile:
    def __init__(self, file: FileIO, name: str) -> None:
        self._file, self._name = file, name

    def size(self) -> int:
        with reading(self._name):
            return os.fstat(self._file.fileno()).st_size

    def fill(self, buffer: memoryview) -> int:
        filled = 0
        with reading(self._name):
            while filled < len(buffer) and (count := self._file.readinto(buffer[filled:])):
                filled += count
        return filled


class _Folder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __str__(self) -> str:
        return str(self._folder)

    def threads(self) -> int:
        return default_threads()

    @contextmanager
    def open(
        self, name: str, keep_going: KeepGoing, *, first_bytes: int | None = None
    ) -> Iterator[StoredFile]:
        with open_stored(self._folder, name) as file:
            yield _LocalFile(file, name)


def as_store(place: Path | Store) -> Store:
    return _Folder(place) if isinstance(place, Path) else place


def read_up_to(file: StoredFile, count: int) -> bytes:
    buffer = memoryview(bytearray(count))
    return bytes(buffer[: file.fill(buffer)])
