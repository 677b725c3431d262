"""Where a model's files lie in a sealed folder, and how to open them without trusting that folder."""

import os
import re
import stat
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import FileIO
from itertools import pairwise
from pathlib import Path

from sealgate.sealed import checks

MANIFEST_NAME = "manifest.json"
SEALED_SUFFIX = ".sealed"

_MAX_PATH_BYTES = 512
_MAX_NAME_BYTES = 240
# A model that is sealed on one system must be the same model on the others.
_NOT_ON_WINDOWS = re.compile(r'[<>:"|?*\\]|[. ]$|^(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$)', re.IGNORECASE)


def path_problem(paths: Sequence[str]) -> str | None:
    """Why these cannot be the paths of one model's files, if they cannot."""
    for path in paths:
        if problem := _single_path_problem(path):
            return f"{path} {problem}"
    stored = [MANIFEST_NAME, *(path + SEALED_SUFFIX for path in paths)]
    return _clash(paths) or _clash(stored)


def _single_path_problem(path: str) -> str | None:
    names = path.split("/")
    if not path.isprintable():
        return "has a character that is not printable"
    if path.startswith("/") or ".." in names:
        return "leaves the folder"
    if "" in names or "." in names:
        return "is not a plain relative path"
    if len(path.encode()) > _MAX_PATH_BYTES or any(len(name.encode()) > _MAX_NAME_BYTES for name in names):
        return f"is longer than {_MAX_PATH_BYTES} bytes, or {_MAX_NAME_BYTES} for one name"
    if any(_NOT_ON_WINDOWS.search(name) for name in names):
        return "has a name that Windows does not allow"
    return None


def _clash(paths: Sequence[str]) -> str | None:
    """Two paths that are one file where case is ignored, or a file that is also a folder."""
    folded = sorted((unicodedata.normalize("NFC", path).casefold() + "/", path) for path in paths)
    for (prefix, first), (following, second) in pairwise(folded):
        if following.startswith(prefix):
            return f"{second} clashes with {first}"
    return None


@contextmanager
def open_stored(folder: Path, name: str) -> Iterator[FileIO]:
    """A regular file inside the folder."""
    with reading(name):
        path = Path(os.path.realpath(folder / name))
        if not path.is_relative_to(os.path.realpath(folder)):
            raise checks.PATH.error("a file inside the folder", f"{name} is a link that leaves the folder")
        # Before opening, since that alone can act on a device; and after, in case it was exchanged.
        _require_regular(path.stat(), name)
        file = FileIO(path, opener=lambda name, flags: os.open(name, flags | getattr(os, "O_NONBLOCK", 0)))
    with file:
        _require_regular(os.fstat(file.fileno()), name)
        yield file


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns the system's errors about a stored file into failed checks."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise checks.MISSING_FILE.error(name, "no such file") from None
    except OSError as error:
        raise checks.UNREADABLE.error(f"to read {name}", error.strerror) from None


def _require_regular(status: os.stat_result, name: str) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise checks.PATH.error("a regular file", f"{name} is a folder, pipe, socket or device")
