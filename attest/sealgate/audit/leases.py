"""Was a lease in force when requests were counted? All in uptime, which the host cannot set."""

import math
import sys

from sealgate.audit.events import Coverage
from sealgate.protocol.answer import Lease
from sealgate.protocol.records import Served

_ROUNDING_SECONDS = 0.01
# A server takes up a grant only once its record is on disk, and not if it has run out by then.
_WRITE_SECONDS = 5


class LeaseClock:
    """Follows one server's records in order."""

    def __init__(self) -> None:
        self._ends = -math.inf
        self._lapsed = -math.inf  # the end of the latest lease that no other followed at once
        self._renews = True

    def granted(self, lease: Lease, *, asked_at: float, uptime: float) -> None:
        ends = asked_at + min(lease.seconds or math.inf, sys.float_info.max)
        if ends <= uptime:
            return
        if self._ends < uptime:
            self._lapsed = self._ends
        self._ends = max(ends, self._ends) if ends <= uptime + _WRITE_SECONDS else ends
        self._renews = lease.renew_every is not None

    def stopped(self, uptime: float) -> None:
        self._ends = min(self._ends, uptime)

    def skipped_records(self) -> None:
        """They may hold a revocation, unless the server never asks again."""
        if self._renews:
            self._ends = -math.inf

    def coverage(self, served: Served) -> Coverage:
        if served.since > self._ends + _ROUNDING_SECONDS:
            return "unleased"
        return "lease-ended" if served.uptime > self._ends or served.since < self._lapsed else "leased"
