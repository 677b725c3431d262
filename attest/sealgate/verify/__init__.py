"""Is it genuine. Nothing here does I/O: time, roots and endorsements are arguments."""

from sealgate.verify.machine import verify_evidence

__all__ = ["verify_evidence"]
