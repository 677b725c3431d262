"""Live overhead: each finished request's time, beside what the baseline would have taken for it."""

import logging
from collections import Counter, defaultdict
from typing import Literal, NamedTuple

from sealgate_server.overhead.advice import advice
from sealgate_server.overhead.expectation import Expectation
from sealgate_server.overhead.live_baseline import Baseline, Basis
from sealgate_server.overhead.live_window import Window
from sealgate_server.overhead.occupancy import Mark, Occupancy
from sealgate_server.overhead.setup import Difference, Setup

Phase = Literal["ttft", "decode", "unstreamed"]
Outcome = Literal["covered", "out-of-range", "not-comparable"]
State = Literal["none", "pending", "mismatch", "match"]

_log = logging.getLogger("sealgate.overhead")


class Usage(NamedTuple):
    input_tokens: int
    cached_tokens: int
    output_tokens: int


class Life:
    """One request's moments, each with the load until then. It is in flight from creation to `end`."""

    __slots__ = ("_occupancy", "began", "ended", "first_token")

    def __init__(self, occupancy: Occupancy, now: float) -> None:
        self._occupancy = occupancy
        self.began = self.ended = occupancy.enter(now)
        self.first_token: Mark | None = None

    def note_first_token(self, now: float) -> None:
        self.first_token = self._occupancy.mark(now)

    def end(self, now: float) -> None:
        self.ended = self._occupancy.leave(now)


class LiveOverhead:
    """Used from one event loop, with times from `time.perf_counter`."""

    def __init__(self, baseline: Baseline | None = None) -> None:
        self.baseline = baseline
        self.setup: Setup | None = None  # known once an engine has started
        self.mismatches: list[Difference] = []
        self.basis: Basis | None = None  # None unless the baseline matches
        self.observed: defaultdict[tuple[Phase, Basis], float] = defaultdict(float)
        self.expected: defaultdict[tuple[Phase, Basis], float] = defaultdict(float)
        self.outcomes: Counter[Outcome] = Counter()
        self._occupancy = Occupancy()
        self._recent = Window()

    @property
    def state(self) -> State:
        if self.baseline is None:
            return "none"
        if self.setup is None:
            return "pending"
        return "mismatch" if self.mismatches else "match"

    def describe(self, setup: Setup) -> None:
        """Take the set-up of an engine that is about to serve."""
        self.setup = setup
        for each in advice(setup):
            _log.warning("tuning", extra={"fields": {"problem": each.problem, "next_step": each.next_step}})
        if self.baseline is None:
            return
        self.mismatches = self.baseline.mismatches(setup)
        self.basis = None if self.mismatches else self.baseline.basis(setup)
        if self.mismatches:
            fields = {
                "differences": [str(each) for each in self.mismatches],
                "next_step": "Record a new baseline, or name these fields in overhead.allow_different.",
            }
            _log.warning(
                "the baseline does not match, so there is no overhead figure", extra={"fields": fields}
            )
        else:
            _log.info("the baseline matches", extra={"fields": {"basis": self.basis}})

    def begin(self, now: float) -> Life:
        return Life(self._occupancy, now)

    def record(self, life: Life, usage: Usage, *, comparable: bool) -> None:
        """For a request that succeeded."""
        if self.baseline is None or self.basis is None:
            return
        recent = self._recent.sums_at(life.ended.time)
        outcome: Outcome = "not-comparable"
        if comparable and usage.input_tokens and usage.output_tokens:
            outcome = "covered"
            for phase, observed, expected in _phases(self.baseline.expectation, life, usage):
                if not expected:
                    outcome = "out-of-range"
                    continue
                key = phase, self.basis
                self.observed[key] += observed
                self.expected[key] += expected
                recent["observed", key] += observed
                recent["expected", key] += expected
        self.outcomes[outcome] += 1
        recent["requests"] += 1
        recent["covered"] += outcome == "covered"

    def recent_overhead(self, now: float) -> dict[tuple[Phase, Basis], float]:
        return {
            key: self._recent.total(("observed", key), now) / expected - 1
            for key in self.expected
            if (expected := self._recent.total(("expected", key), now))
        }

    def recent_coverage(self, now: float) -> float | None:
        requests = self._recent.total("requests", now)
        return self._recent.total("covered", now) / requests if requests else None


def _phases(expectation: Expectation, life: Life, usage: Usage) -> list[tuple[Phase, float, float | None]]:
    """Each phase's observed and expected seconds."""
    began, first, ended = life.began, life.first_token, life.ended
    ttft = expectation.ttft(
        max(1, usage.input_tokens - usage.cached_tokens), (first or ended).mean_since(began)
    )
    decoding: float | None = 0
    if later_tokens := usage.output_tokens - 1:
        each = expectation.token_time(usage.input_tokens, ended.mean_since(first or began))
        decoding = None if each is None else each * later_tokens
    if first is None:
        return [
            (
                "unstreamed",
                ended.time - began.time,
                None if ttft is None or decoding is None else ttft + decoding,
            )
        ]
    phases: list[tuple[Phase, float, float | None]] = [("ttft", first.time - began.time, ttft)]
    if later_tokens:
        phases.append(("decode", ended.time - first.time, decoding))
    return phases
