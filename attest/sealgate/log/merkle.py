"""The Merkle tree of RFC 6962, grown one leaf at a time."""

from dataclasses import dataclass
from hashlib import sha256


def _parent(left: bytes, right: bytes) -> bytes:
    return sha256(b"\x01" + left + right).digest()


@dataclass(frozen=True)
class Tree:
    """Keeps only the roots of its complete subtrees, largest first: one for each bit set in `size`."""

    size: int = 0
    peaks: tuple[bytes, ...] = ()

    def __post_init__(self) -> None:
        # Only with this shape does a root pin down every peak.
        if self.size < 0 or len(self.peaks) != self.size.bit_count() or set(map(len, self.peaks)) - {32}:
            raise ValueError("not the peaks of a tree of this size")

    def with_leaf(self, data: bytes) -> "Tree":
        return self.with_subtree(sha256(b"\x00" + data).digest(), height=0)

    def with_subtree(self, node: bytes, height: int) -> "Tree":
        """Adds 2**height leaves by their root. `size` must be a multiple of that."""
        peaks = list(self.peaks)
        carry = self.size >> height
        while carry & 1:
            node = _parent(peaks.pop(), node)
            carry >>= 1
        return Tree(self.size + (1 << height), (*peaks, node))

    @property
    def root(self) -> bytes:
        if not self.peaks:
            return sha256().digest()
        node = self.peaks[-1]
        for peak in reversed(self.peaks[:-1]):
            node = _parent(peak, node)
        return node
