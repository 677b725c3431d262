"""Bounds-checked reading of binary structures."""

from typing import Literal

from sealgate.errors import Check


class Reader:
    """Reads fields in order. Running past the end fails the given check."""

    def __init__(self, data: bytes, malformed: Check, order: Literal["little", "big"] = "little") -> None:
        self._data = data
        self._malformed = malformed
        self._order = order
        self.offset = 0

    @property
    def remaining(self) -> int:
        return len(self._data) - self.offset

    def take(self, size: int, field: str) -> bytes:
        if size > self.remaining:
            raise self._malformed.error(f"{size} bytes of {field}", f"only {self.remaining} left")
        self.offset += size
        return self._data[self.offset - size : self.offset]

    def number(self, size: int, field: str) -> int:
        return int.from_bytes(self.take(size, field), self._order)

    def sized(self, length_size: int, field: str) -> bytes:
        """A field behind its length."""
        return self.take(self.number(length_size, f"the length of {field}"), field)
