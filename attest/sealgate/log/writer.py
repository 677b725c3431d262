"""Appending to a log durably: one's own, or a witness's copy of someone else's."""

import json
import os
import threading
from array import array
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from sealgate.documents.files import make_folder, sync_folder, write_file
from sealgate.errors import SealgateError
from sealgate.log import checks
from sealgate.log.lines import CHECKPOINT_FILE, MAX_LINE_BYTES, RECORDS_FILE, Line
from sealgate.log.merkle import Tree
from sealgate.log.notes import Checkpoint, Signer, VerifierKey
from sealgate.log.reader import check_contains, extend, stored_checkpoint, whole_lines


class _LogFile:
    """Holds the log's lock from opening to `close`. Safe to share between threads."""

    def __init__(self, folder: Path, origin: str, key: VerifierKey) -> None:
        self.folder, self.origin, self._key = folder, origin, key
        self._lock = threading.Lock()
        self._tree = Tree()
        self._ends = array("Q", [0])  # the file's length at each size
        self.checkpoint: str | None = None  # the latest, as a signed note
        make_folder(folder)
        self._descriptor = os.open(folder / RECORDS_FILE, os.O_RDWR | os.O_CREAT, 0o644)
        try:
            self._take_lock()
            self._recover()
            sync_folder(folder)
        except BaseException:
            self.close()
            raise

    @property
    def size(self) -> int:
        return self._tree.size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            if self._descriptor >= 0:
                os.close(self._descriptor)
                self._descriptor = -1

    def _take_lock(self) -> None:
        import fcntl  # POSIX only, and only writers need it

        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SealgateError(
                f"another process is writing the log in {self.folder}",
                next_step="Stop it, or give each broker its own `replica` name.",
            ) from None

    def _recover(self) -> None:
        stored = stored_checkpoint(self.folder, self.origin, self._key)
        root_there, last = None, None
        with open(self._descriptor, "rb", closefd=False) as file:
            for line, where in whole_lines(file, self.folder / RECORDS_FILE):
                last = self._tree, line, where
                self._tree = self._tree.with_leaf(line.leaf)
                self._ends.append(file.tell())
                if stored is not None and self.size == stored.size:
                    root_there = self._tree.root
        if last is not None:
            # The last signature covers every record, so we never sign on top of a changed one.
            before, line, where = last
            _, entry = extend(before, line, self.origin, self._key, where)
            self.checkpoint = self._key.note(entry.checkpoint.text, line.signature)
        if stored is not None:
            check_contains(stored, self.size, root_there, self.folder)

    def _commit(self, tree: Tree, lines: Sequence[Line]) -> str:
        chunks = [bytes(line) for line in lines]
        data, end = b"".join(chunks), self._ends[-1]
        os.ftruncate(self._descriptor, end)  # drops what a crash or a failed write left
        written = 0
        while written < len(data):
            written += os.pwrite(self._descriptor, data[written:], end + written)
        os.fsync(self._descriptor)
        self._tree = tree
        for chunk in chunks:
            self._ends.append(self._ends[-1] + len(chunk))
        text = Checkpoint(self.origin, tree.size, tree.root).text
        self.checkpoint = self._key.note(text, lines[-1].signature)
        write_file(self.folder / CHECKPOINT_FILE, self.checkpoint.encode())
        return self.checkpoint

    def _read(self, start: int, stop: int) -> bytes:
        return os.pread(self._descriptor, self._ends[stop] - self._ends[start], self._ends[start])


class LogWriter(_LogFile):
    def __init__(self, folder: Path, origin: str, signer: Signer) -> None:
        super().__init__(folder, origin, signer.verifier)
        self._signer = signer

    def append(self, fields: Mapping[str, object]) -> str:
        """Returns the new signed checkpoint once the record is on disk."""
        with self._lock:
            leaf = json.dumps({"index": self.size, **fields}, separators=(",", ":")).encode()
            tree = self._tree.with_leaf(leaf)
            line = Line(leaf, self._signer.sign(Checkpoint(self.origin, tree.size, tree.root).text.encode()))
            if len(bytes(line)) > MAX_LINE_BYTES:
                raise SealgateError(f"a log record is larger than the limit of {MAX_LINE_BYTES:,} bytes")
            return self._commit(tree, [line])

    def lines_from(self, start: int, max_bytes: int) -> list[str]:
        """Whole lines for a witness: at least one if there is any, and no more than fit."""
        with self._lock:
            start = min(start, self.size)
            stop = min(start + 1, self.size)
            while stop < self.size and self._ends[stop + 1] - self._ends[start] <= max_bytes:
                stop += 1
            return self._read(start, stop).decode("ascii", errors="replace").splitlines(keepends=True)


class LogCopy(_LogFile):
    """A witness's copy, which takes only lines that the log's owner signed."""

    def add(self, start: int, lines: Sequence[str]) -> None:
        """Lines that are already here are harmless. After a gap nothing is taken; `size` tells the owner."""
        with self._lock:
            if start > self.size:
                return
            tree, fresh = self._tree, []
            for index, text in enumerate(lines, start):
                where = f"line {index + 1} of {self.origin}"
                line = Line.parse(text.encode(), where)
                if index >= self.size:
                    tree, _ = extend(tree, line, self.origin, self._key, where)
                    fresh.append(line)
                elif bytes(line) != self._read(index, index + 1):
                    raise checks.FORK.error("the record that was witnessed", f"another at {where}")
            if fresh:
                self._commit(tree, fresh)
