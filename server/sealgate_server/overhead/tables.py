"""Runs, comparisons and plans as plain text."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from sealgate_server.overhead import wording
from sealgate_server.overhead.capacity import Capacity, Plan
from sealgate_server.overhead.comparison import Comparison, Ratios
from sealgate_server.overhead.pairing import run_warnings
from sealgate_server.overhead.result import Load
from sealgate_server.overhead.runs import (
    LATENCY,
    METRICS,
    REQUEST_RATE,
    THROUGHPUT,
    TOKEN_TIME,
    TTFT,
    Metric,
    Repeat,
    Run,
    values,
)

_RUN_COLUMNS = {
    THROUGHPUT: "Tokens/s",
    REQUEST_RATE: "Requests/s",
    TTFT: "TTFT",
    TOKEN_TIME: "Per token",
    LATENCY: "Latency",
}
_LIMITS = {metric.key: metric.title.lower() for metric in METRICS} | {"failures": "failed requests"}


def run_text(run: Run) -> str:
    def row(load: Load, repeats: Sequence[Repeat]) -> list[str]:
        found = {metric: values(repeats, metric) for metric in _RUN_COLUMNS}
        cells = [wording.amount(key, fmean(each)) if each else wording.MISSING for key, each in found.items()]
        return [str(load), *cells, f"{sum(repeat.failed or 0 for repeat in repeats):,}"]

    rows = [row(load, repeats) for load, repeats in run.by_load().items()]
    facts = wording.setup_facts(run)
    return _paragraphs(
        [
            f"{name}: {facts[name]}"
            for name in ("CC", "Model", "GPUs", "Engine")
            if facts[name] != wording.MISSING
        ],
        _table(["Load", *_RUN_COLUMNS.values(), "Failed"], rows) if rows else [],
        _warnings(run_warnings(run)),
    )


def comparison_text(comparison: Comparison) -> str:
    causes, pairing = comparison.causes, comparison.pairing
    return _paragraphs(
        pairing.notices(),
        *(_metric_table(comparison, metric) for metric in (THROUGHPUT, TTFT, TOKEN_TIME, LATENCY)),
        [*_table(["Probe", "OFF", "ON", "ON / OFF"], wording.probe_rows(causes)), causes.verdict()]
        if causes
        else [],
        [f"Advice: {each.problem}\n  next: {each.next_step}" for each in comparison.advice],
        _warnings(pairing.warnings()),
        filter(None, [comparison.verdict(), comparison.gate_verdict()]),
    )


def plan_text(plan: Plan) -> str:
    goal = plan.goal
    limits = " and ".join(
        f"{key.title.lower()} within {wording.duration(it)}" for key, it in goal.limits.items()
    )
    tables = [
        _table(
            [sweep.lengths + (", fixed rates" if sweep.by_rate else ""), "OFF", "ON"],
            zip(
                ["Requests/s per replica", "Saturates at concurrency", "Limited by", "Replicas"],
                _capacity_cells(sweep.off),
                _capacity_cells(sweep.on),
                strict=True,
            ),
        )
        for sweep in plan.sweeps
    ]
    sides = [side for sweep in plan.sweeps for side in (sweep.off, sweep.on)]
    hints = {
        "A run met the targets at its highest load. Measure higher loads to find where it saturates.": any(
            side and side.limited_by is None for side in sides
        ),
        "A run missed a target even at its lightest load. Ease the target, or measure lighter loads.": None
        in sides,
    }
    return _paragraphs(
        plan.pairing.notices(),
        [f"For {goal.demand:g} requests/s, with {limits} at percentile {goal.percentile:g}:"],
        *tables,
        [hint for hint, applies in hints.items() if applies],
        _warnings(plan.pairing.warnings()),
    )


def _capacity_cells(capacity: Capacity | None) -> list[str]:
    if capacity is None:
        return [wording.MISSING, wording.MISSING, "never met", wording.MISSING]
    rate, replicas = wording.number(capacity.request_rate), f"{capacity.replicas:,}"
    concurrency = f"{capacity.concurrency:.1f}" if capacity.concurrency else wording.MISSING
    if capacity.limited_by is None:
        return [f"at least {rate}", "not reached", wording.MISSING, f"at most {replicas}"]
    return [rate, concurrency, _LIMITS[capacity.limited_by], replicas]


def _metric_table(comparison: Comparison, metric: Metric) -> list[str]:
    def row(name: str, ratios: Ratios, *, amounts: bool = True) -> list[str]:
        if (ratio := ratios.get(metric)) is None:
            return [name, *[wording.MISSING] * 4]
        sides = [wording.amount(metric, side) if amounts else "" for side in (ratio.off, ratio.on)]
        return [name, *sides, wording.change(metric, ratio), wording.interval(metric, ratio)]

    if metric not in comparison.overall:
        return []
    rows = [row(str(load), ratios) for load, ratios in comparison.loads.items()]
    rows += [row("All loads", comparison.overall, amounts=False)] if len(rows) > 1 else []
    return _table([metric.title, "OFF", "ON", wording.change_title(metric), "95% interval"], rows)


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    lines = [head, *([f"  {name}", *cells] for name, *cells in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return [
        "  ".join(
            [name.ljust(first), *(cell.rjust(max(9, it)) for cell, it in zip(cells, widths, strict=True))]
        )
        for name, *cells in lines
    ]


def _warnings(warnings: Iterable[str]) -> list[str]:
    return [f"Warning: {warning}" for warning in warnings]


def _paragraphs(*paragraphs: Iterable[str]) -> str:
    return "\n\n".join(filter(None, map("\n".join, paragraphs)))
