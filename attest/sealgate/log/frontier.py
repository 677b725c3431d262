"""Where a writer resumes, so that opening a log does not read all of it.

The file is a hint and is never trusted: it counts only if it leads to the root that the last line signs.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sealgate.documents.files import open_no_link
from sealgate.log.merkle import Tree

FRONTIER_FILE = "frontier"
_VERSION = 1
_MAX_BYTES = 8192


@dataclass(frozen=True)
class Frontier:
    tree: Tree  # of the records before a line
    offset: int  # where that line begins

    @classmethod
    def load(cls, folder: Path) -> "Frontier | None":
        with suppress(OSError, ValueError, TypeError, RecursionError):
            with (folder / FRONTIER_FILE).open("rb") as file:
                fields = json.loads(file.read(_MAX_BYTES))
            match fields:
                case {"version": version, "size": int(size), "offset": int(offset), "peaks": list(peaks)}:
                    if version == _VERSION and offset >= 0:
                        return cls(Tree(size, tuple(map(bytes.fromhex, peaks))), offset)
        return None

    def save(self, folder: Path) -> None:
        """Neither synced nor atomic: losing it costs one full read."""
        peaks = [peak.hex() for peak in self.tree.peaks]
        fields = {"version": _VERSION, "size": self.tree.size, "offset": self.offset, "peaks": peaks}
        with suppress(OSError):
            # Not emptied first, which would give up its block on a full disk and makes ext4 flush it.
            descriptor = open_no_link(folder / FRONTIER_FILE, os.O_WRONLY | os.O_CREAT)
            with os.fdopen(descriptor, "wb") as file:
                file.write(json.dumps(fields).encode() + b"\n")
                file.truncate()
