"""Throughput retained and latency overheads, for each load and over all of them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import geometric_mean

from sealgate_server.overhead.advice import Advice, advice
from sealgate_server.overhead.causes import Causes, causes
from sealgate_server.overhead.pairing import Match, Pairing
from sealgate_server.overhead.ratios import Ratio
from sealgate_server.overhead.result import Load
from sealgate_server.overhead.runs import (
    METRICS,
    REQUEST_RATE,
    THROUGHPUT,
    TOKEN_TIME,
    TTFT,
    Metric,
    Repeat,
    values,
)

Ratios = Mapping[Metric, Ratio]

_TESTED = (THROUGHPUT, TTFT, TOKEN_TIME)
# Three tests share a 5% chance of a false alarm.
_TEST_CONFIDENCE = 1 - 0.05 / len(_TESTED)


def percent(metric: Metric, ratio: float) -> float:
    """Overhead for a time, and the share retained for a rate."""
    return 100 * (ratio - 1 if metric.is_time else ratio)


@dataclass(frozen=True)
class Comparison:
    pairing: Pairing
    loads: Mapping[Load, Ratios]
    overall: Ratios  # geometric means over the loads
    causes: Causes | None
    advice: Sequence[Advice]
    min_retained: float | None

    def significant(self) -> list[Metric] | None:
        """The metrics in which the runs differ by more than chance. None if there are too few repeats."""
        tested = {
            metric: it for metric in _TESTED if (it := self.overall.get(metric)) and it.error is not None
        }
        return (
            [key for key, it in tested.items() if it.differs_from_one(_TEST_CONFIDENCE)] if tested else None
        )

    def verdict(self) -> str:
        if (metrics := self.significant()) is None:
            return "There are too few repeats to tell a difference from chance."
        if not metrics:
            return (
                "No significant overhead: over all loads, the runs differ by no more than their repeats do."
            )
        worse = {metric: (self.overall[metric].value > 1) == metric.is_time for metric in metrics}
        sides = {side: [key.title.lower() for key in metrics if worse[key] is side] for side in (True, False)}
        parts = [
            f"{'worse' if side else 'better'} in {', '.join(them)}" for side, them in sides.items() if them
        ]
        return f"Over all loads, ON is significantly {', and '.join(parts)}."

    def gate_failures(self) -> list[str]:
        """What was not measured cleanly cannot pass."""
        if self.min_retained is None:
            return []
        retained = {
            load: percent(THROUGHPUT, ratios[THROUGHPUT].value) if THROUGHPUT in ratios else 0
            for load, ratios in self.loads.items()
        }
        failures = []
        if below := [load for load, share in retained.items() if round(share, 6) < self.min_retained]:
            worst = min(below, key=retained.__getitem__)
            failures.append(
                f"{len(below)} of {len(retained)} loads fall short, down to {retained[worst]:.2f}% at {worst}"
            )
        for name, run in (("OFF", self.pairing.off), ("ON", self.pairing.on)):
            if any(repeat.failed for repeat in run.repeats):
                failures.append(f"requests failed in the {name} run")
            if not run.complete:
                failures.append(f"the {name} run was stopped early")
        if any(match.may_hide_failures() for match in self.pairing.matches):
            failures.append("requests may have failed")
        return failures

    def gate_verdict(self) -> str | None:
        if self.min_retained is None:
            return None
        outcome = f"FAILED: {'; '.join(found)}" if (found := self.gate_failures()) else "passed"
        return f"Gate of {self.min_retained:g}% throughput retained {outcome}."

    def as_dict(self) -> dict[str, object]:
        significant, failures = self.significant(), self.gate_failures()
        gate = {"min_retained": self.min_retained, "passed": not failures, "failures": failures}
        return self.pairing.as_dict() | {
            "loads": [
                match.load.model_dump()
                | {"repeats": {"off": len(match.off), "on": len(match.on)}}
                | _as_dicts(self.loads[match.load])
                for match in self.pairing.matches
            ],
            "overall": _as_dicts(self.overall),
            "significant": None if significant is None else [metric.key for metric in significant],
            "cause": self.causes and self.causes.dominant,
            "probes": {
                name: {"off": off, "on": on}
                for name, (off, on) in (self.causes.probes if self.causes else {}).items()
            },
            "advice": [asdict(each) for each in self.advice],
            "gate": None if self.min_retained is None else gate,
        }


def compare(pairing: Pairing, min_retained: float | None = None) -> Comparison:
    matches, off, on = pairing.matches, pairing.off.setup, pairing.on.setup
    loads = {match.load: _ratios(match) for match in matches}
    overall = {metric: ratio for metric in METRICS if (ratio := _overall(matches, metric))}
    return Comparison(pairing, loads, overall, causes(off, on), advice(on), min_retained)


def _ratios(match: Match) -> Ratios:
    found = {metric: Ratio.of(values(match.off, metric), values(match.on, metric)) for metric in METRICS}
    return {metric: ratio for metric, ratio in found.items() if ratio}


def _overall(matches: Sequence[Match], metric: Metric) -> Ratio | None:
    """One figure for each pass through the loads, since a slow minute slows neighbouring loads together."""

    def passes(loads: list[list[Repeat]]) -> list[float]:
        columns = zip(*(values(repeats, metric) for repeats in loads), strict=False)
        return [geometric_mean(column) if all(column) else 0 for column in columns]

    usable = [match for match in matches if values(match.off, metric) and values(match.on, metric)]
    if metric in (THROUGHPUT, REQUEST_RATE):  # at a fixed rate the client sets these, which would hide a loss
        usable = [match for match in usable if match.load.rate is None] or usable
    return Ratio.of(passes([match.off for match in usable]), passes([match.on for match in usable]))


def _as_dicts(ratios: Ratios) -> dict[str, object]:
    return {metric.key: _as_dict(metric, ratios[metric]) if metric in ratios else None for metric in METRICS}


def _as_dict(metric: Metric, ratio: Ratio) -> dict[str, object]:
    interval = ratio.interval()
    return {
        "off": ratio.off,
        "on": ratio.on,
        "overhead_percent" if metric.is_time else "retained_percent": percent(metric, ratio.value),
        "interval": interval and [percent(metric, end) for end in interval],
    }
