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

    def with_leaf(self, data: bytes) -> "Tree":
        peaks = list(self.peaks)
        node = sha256(b"\x00" + data).digest()
        carry = self.size
        while carry & 1:
            node = _parent(peaks.pop(), node)
            carry >>= 1
        return Tree(self.size + 1, (*peaks, node))

    @property
    def root(self) -> bytes:
        if not self.peaks:
            return sha256().digest()
        node = self.peaks[-1]
        for peak in reversed(self.peaks[:-1]):
            node = _parent(peak, node)
        return node
