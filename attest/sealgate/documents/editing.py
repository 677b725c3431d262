"""Adding to a TOML file that people also edit."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import tomlkit
from pydantic import BaseModel

from sealgate.documents.files import read_text, write_file
from sealgate.documents.parsing import parse_toml


@contextmanager
def folder_locked(folder: Path) -> Iterator[None]:
    """A file is replaced on each write, so the lock is on its folder."""
    import fcntl  # POSIX only, like the broker and the server that own these files

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def table_text(array: str, table: Mapping[str, object]) -> str:
    return tomlkit.dumps({array: [table]})


def append_table(model: type[BaseModel], path: Path, array: str, table: Mapping[str, object]) -> None:
    """Add one `[[array]]` table. What is there stays as typed, and an invalid result is not written."""
    path = path.resolve()
    with folder_locked(path.parent):
        # TOML can add no table to an array that is written as `[]`.
        text = re.sub(rf"(?m)^{array} *= *\[\s*\]", "", read_text(path))
        text = text.rstrip("\n") + "\n\n" + table_text(array, table)
        parse_toml(model, text, path)
        write_file(path, text.encode(), like=path.stat())
