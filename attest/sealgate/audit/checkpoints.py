"""Checkpoints that an auditor keeps from one audit for the next."""

import base64
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from sealgate.documents.files import read_text, write_file
from sealgate.errors import InputError
from sealgate.log.notes import Checkpoint

_TEXT = r"(\S+)\n([1-9][0-9]{0,17})\n([A-Za-z0-9+/]{43}=)\n"
_NOTE = re.compile(_TEXT + r"\n(?:\u2014 \S+ \S+\n)+\n*")


@dataclass(frozen=True)
class SavedCheckpoint:
    note: str
    checkpoint: Checkpoint  # as the note claims
    file: Path
    line: int


def claimed_checkpoint(note: str) -> Checkpoint | None:
    """Without checking the note's own signature."""
    match = re.match(_TEXT, note)
    return Checkpoint(match[1], int(match[2]), base64.b64decode(match[3])) if match else None


def load_checkpoints(path: Path) -> Iterator[SavedCheckpoint]:
    """One signed note, such as a log's `checkpoint` file, or several in a row."""
    text = "".join(line.strip() + "\n" for line in read_text(path).strip().split("\n"))
    position, line = 0, 1
    while position < len(text):
        match = _NOTE.match(text, position)
        if match is None or (checkpoint := claimed_checkpoint(match[0])) is None:
            raise InputError(
                f"{path}: line {line} does not begin a signed checkpoint",
                next_step="Give a log's `checkpoint` file, or one that --save-checkpoints wrote.",
            )
        yield SavedCheckpoint(match[0].rstrip("\n") + "\n", checkpoint, path, line)
        position, line = match.end(), line + match[0].count("\n")


def latest_notes(notes: Iterable[str]) -> tuple[str, ...]:
    """The largest of each log."""
    latest: dict[str, tuple[int, str]] = {}
    for note in notes:
        if claimed := claimed_checkpoint(note):
            latest[claimed.origin] = max(latest.get(claimed.origin, (0, "")), (claimed.size, note))
    return tuple(note for _, note in latest.values())


def save_checkpoints(path: Path, notes: Iterable[str]) -> None:
    try:
        write_file(path, "\n".join(notes).encode())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
