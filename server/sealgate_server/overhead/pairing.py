"""Whether two runs may be compared, and what their comparison may be called."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from statistics import fmean

from sealgate.errors import InputError, printable
from sealgate_server.overhead.loading import method_differences
from sealgate_server.overhead.result import Load
from sealgate_server.overhead.runs import Repeat, Run
from sealgate_server.overhead.setup import Difference, differences, unchecked

_SAME_LENGTH = 0.02


@dataclass(frozen=True)
class Match:
    load: Load
    off: list[Repeat]
    on: list[Repeat]

    def may_hide_failures(self) -> bool:
        """Without its details, SGLang's file tells how many requests succeeded and not how many were sent."""
        repeats = *self.off, *self.on
        return any(it.failed is None for it in repeats) and len({it.completed for it in repeats}) > 1


@dataclass(frozen=True)
class Pairing:
    off: Run
    on: Run
    matches: list[Match]
    allowed: list[Difference]

    def sweeps(self) -> list[list[Match]]:
        """Loads of the same lengths, from light to heavy, with fixed rates apart."""
        groups: list[list[Match]] = []
        for match in sorted(self.matches, key=lambda match: match.load.order()[2:]):
            if group := next((group for group in groups if _same_sweep(group[0].load, match.load)), None):
                group.append(match)
            else:
                groups.append([match])
        return sorted(groups, key=lambda group: group[0].load.order())

    def not_cc(self) -> str | None:
        """Why this is no measurement of CC, if it is none."""
        reasons = ("ON", self.on.setup.why_not_cc("on")), ("OFF", self.off.setup.why_not_cc("off"))
        return next((f"the {name} run {reason}" for name, reason in reasons if reason), None)

    def notices(self) -> list[str]:
        """What every output must say."""
        notices = [f"NOT A CC MEASUREMENT: {reason}."] if (reason := self.not_cc()) else []
        if self.allowed:
            notices.append(f"APPROXIMATE: the runs also differ in {'; '.join(map(str, self.allowed))}.")
        return notices

    def unchecked(self) -> list[str]:
        runs = self.off, self.on
        fields = ["cc"] if any(run.setup.cc == "unknown" for run in runs) else []
        fields += unchecked(self.off.setup, self.on.setup)
        fields += ["prompts"] if any(run.method["prompts"] is None for run in runs) else []
        if any(repeat.failed is None for run in runs for repeat in run.repeats):
            fields.append("failed_requests")
        return fields

    def warnings(self) -> list[str]:
        found = []
        for name, run in (("OFF", self.off), ("ON", self.on)):
            found += [f"{name}: {warning}" for warning in run_warnings(run)]
            if run.stated:
                found.append(
                    f"{name}: Stated by the user, not by the server: {printable(', '.join(run.stated))}."
                )
        found += [
            f"The number of requests that succeeded varies at {match.load}, so some may have failed."
            for match in self.matches
            if match.may_hide_failures()
        ]
        if any(match.load.rate for match in self.matches):
            found.append(
                "At a fixed rate, throughput falls only once the server saturates: read the latencies."
            )
        if any(min(len(match.off), len(match.on)) < 2 for match in self.matches):
            found.append("A load that was not repeated in both runs has no confidence interval.")
        if fields := self.unchecked():
            found.append(f"Could not check, as a run does not tell: {', '.join(fields)}.")
        return found

    def as_dict(self) -> dict[str, object]:
        return {
            "cc_measurement": self.not_cc() is None,
            "approximate": bool(self.allowed),
            "notices": self.notices(),
            "differences": [{"field": each.field, "off": each.a, "on": each.b} for each in self.allowed],
            "unchecked": self.unchecked(),
            "warnings": self.warnings(),
        }


def run_warnings(run: Run) -> list[str]:
    if not (failed := sum(repeat.failed or 0 for repeat in run.repeats)):
        return list(run.warnings)
    sent = failed + sum(repeat.completed for repeat in run.repeats)
    return [f"{failed:,} of {sent:,} requests failed. Latencies are those of the rest.", *run.warnings]


def pair(off: Run, on: Run, allow_different: Collection[str] = ()) -> Pairing:
    if (off.setup.cc, on.setup.cc) == ("on", "off"):
        raise InputError("the first run has CC on and the second has it off", next_step="Give OFF, then ON.")
    matches, unmatched = _match(off, on)
    if not matches:
        only = Difference.of("loads", *map(_listed, unmatched))
        raise InputError(
            f"the runs have no load in common: {only}", next_step="Run both with the same options."
        )
    found = [*differences(off.setup, on.setup), *method_differences(off, on), *_workload_differences(matches)]
    # A run that was stopped early lacks loads for that reason, which its warning tells.
    if (unmatched[0] and on.complete) or (unmatched[1] and off.complete):
        found.append(Difference.of("loads", *map(_listed, unmatched)))
    found = list({each.field: each for each in found}.values())
    if refused := [it for it in found if not {it.field, it.field.partition(".")[0]} & set(allow_different)]:
        flags = " ".join(dict.fromkeys(f"--allow-different {each.field}" for each in refused))
        raise InputError(
            f"the runs differ in more than CC: {'; '.join(map(str, refused))}",
            next_step=f"Measure both alike, or accept an approximate result with {flags}",
        )
    return Pairing(off, on, matches, found)


def _match(off: Run, on: Run) -> tuple[list[Match], tuple[list[Load], list[Load]]]:
    """Equal loads; then those that differ only in lengths, where that leaves no choice."""
    first, second = off.by_load(), on.by_load()
    partners = {load: load for load in first if load in second}
    left = [[load for load in side if load not in partners] for side in (first, second)]
    counts = [Counter(map(_pressure, side)) for side in left]
    by_pressure = {_pressure(load): load for load in left[1]}
    for load in left[0]:
        if counts[0][_pressure(load)] == counts[1][_pressure(load)] == 1:
            partners[load] = by_pressure[_pressure(load)]
        elif close := [it for it in left[1] if it.is_like(load)]:
            partners[load] = close[0]
    matches = [
        Match(load, repeats, second[partners[load]]) for load, repeats in first.items() if load in partners
    ]
    taken = set(partners.values())
    return matches, ([it for it in first if it not in partners], [it for it in second if it not in taken])


def _same_sweep(a: Load, b: Load) -> bool:
    return (a.rate is None) == (b.rate is None) and a.has_lengths_near(b)


def _pressure(load: Load) -> tuple[int | None, float | None]:
    return load.concurrency, load.rate


def _listed(loads: list[Load]) -> str:
    return " / ".join(map(str, loads)) or "no others"


def _workload_differences(matches: list[Match]) -> Iterator[Difference]:
    for match in matches:
        sides = match.off, match.on
        # With failures, the requests that are left are not the same ones; their own warning covers that.
        clean = not match.may_hide_failures() and not any(it.failed for side in sides for it in side)
        for name in ("input_tokens", "output_tokens"):
            asked = [getattr(side[0].load, name) or 0 for side in sides]
            a, b = (fmean(getattr(repeat, name) for repeat in side) for side in sides) if clean else asked
            if not math.isclose(a, b, rel_tol=_SAME_LENGTH):
                yield Difference.of(name, f"{a:,.0f}", f"{b:,.0f}")
        a, b = (max(repeat.completed + (repeat.failed or 0) for repeat in side) for side in sides)
        if a != b and not match.may_hide_failures():
            yield Difference.of("requests", f"{a:,}", f"{b:,}")
