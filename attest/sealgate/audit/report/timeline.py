"""What happened to one server, from its start to its last record."""

import math
from collections import Counter
from dataclasses import dataclass, field

from sealgate.audit.report.folding import Seen, Stretches
from sealgate.protocol.answer import Lease

_FIRST_STEPS, _LAST_STEPS = 4, 6


@dataclass
class Timeline:
    server: str
    first: int
    last: int
    customer: str | None = None
    requests: int = 0
    findings: int = 0
    kinds: Counter[str] = field(default_factory=Counter)  # of its steps
    steps: list[tuple[str, str, Seen]] = field(default_factory=list)  # kind, detail, and the run of them
    omitted: int = 0  # steps between the first and the last ones
    omitted_at: int = _FIRST_STEPS
    lanes: dict[str, Stretches] = field(
        default_factory=lambda: {name: Stretches() for name in ("leased", "refused", "outage")}
    )
    _lease_ends: float = -math.inf
    _revoked: bool = False

    def reach(self, time: int) -> None:
        """Its lease is drawn only as far as there are records."""
        if self._lease_ends >= self.last and time > self.last:
            self.lanes["leased"].add(self.last, int(min(time, self._lease_ends)))
        self.first, self.last = min(self.first, time), max(self.last, time)

    def granted(self, time: int, lease: Lease) -> None:
        self.step("renewed" if self._lease_ends >= time else "released", time)
        self._lease_ends, self._revoked = time + (lease.seconds or math.inf), False
        self.lanes["leased"].add(time, time)

    def served(self, time: int, count: int, *, leased_for: float | None) -> None:
        """The lease behind a count may be from before the period."""
        self.requests += count
        if leased_for is not None:
            self.lanes["leased"].add(max(self.first, time - int(leased_for)), time)

    def step(self, kind: str, time: int, detail: str = "") -> None:
        self.kinds[kind] += 1
        if kind in ("revoked", "stop-revoked", "stop-lease-expired", "stop-shutdown"):
            self._lease_ends = -math.inf
        self._revoked |= kind == "revoked"
        if lane := self.lanes.get("refused" if kind == "revoked" else kind):
            lane.add(time, time)
        if kind == "started":  # within one second, the broker's decision may be told first
            self.steps.insert(0, (kind, detail, Seen(time, time, 1)))
        elif self.steps and self.steps[-1][:2] == (kind, detail):
            self.steps[-1][2].add(time)
        else:
            self.steps.append((kind, detail, Seen(time, time, 1)))
        if len(self.steps) > _FIRST_STEPS + _LAST_STEPS:
            self.omitted += self.steps.pop(_FIRST_STEPS)[2].count

    @property
    def approvals(self) -> int:
        return self.kinds["released"] + self.kinds["renewed"]

    @property
    def ending(self) -> str:
        if self._revoked:
            return "revoked"
        if self._lease_ends >= self.last:
            return "open"
        if self.approvals or self.requests:
            return "stopped" if self.kinds["stop-shutdown"] else "lapsed" if self.approvals else "open"
        return "unapproved"

    @property
    def interest(self) -> tuple[object, ...]:
        """Orders servers by how much a reader needs to see them one by one."""
        grave = self.kinds["revoked"] + self.kinds["stop-lease-expired"]
        troubled = self.kinds["refused"] + self.kinds["outage"] + self.kinds["fault"]
        return bool(self.findings), bool(self.approvals), bool(grave), bool(troubled), self.last - self.first
