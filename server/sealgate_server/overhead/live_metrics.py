"""The live overhead as Prometheus metrics. Where there is no figure, there is no series."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import get_args

from prometheus_client import Metric

from sealgate_server.overhead.live import LiveOverhead, Outcome, State
from sealgate_server.overhead.setup import Setup
from sealgate_server.status import Status

_PASSES = re.compile(
    rb'\nsglang:cuda_graph_passes_total\{[^}\n]*\bmode="(prefill|decode)_(cuda_graph|none)"[^}\n]*\} '
    rb"(\d+(?:\.\d+)?(?:e\+?\d+)?)(?=\n)"
)
_BASIS = "A measurement of confidential computing only where basis is cc or approximate."

_Series = Iterable[tuple[Mapping[str, str], float]]


def overhead_metrics(live: LiveOverhead, status: Status, now: float) -> Iterator[Metric]:
    yield _gauge(
        "gpu_cc_mode",
        "Always 1: each GPU's confidential computing mode.",
        (({"gpu": str(index), "mode": mode}, 1) for index, mode in enumerate(status.gpu_modes)),
    )
    yield _gauge("probe_seconds", "One GPU operation, timed before serving.", _probes(live.setup))
    yield _gauge(
        "overhead_baseline",
        "1 for the state of the baseline file.",
        (({"state": state}, state == live.state) for state in get_args(State)),
    )
    yield _gauge(
        "overhead_baseline_difference",
        "Always 1: a field in which the baseline does not match this server.",
        (({"field": each.field}, 1) for each in live.mismatches),
    )
    matching = live.baseline.setup if live.baseline and live.basis else None
    yield _gauge("overhead_baseline_probe_seconds", "The baseline's probes.", _probes(matching))
    yield _counter(
        "overhead_observed_seconds", f"Time that requests took. {_BASIS}", _by_phase(live.observed.items())
    )
    yield _counter(
        "overhead_expected_seconds", "The baseline's time for them.", _by_phase(live.expected.items())
    )
    yield _counter(
        "overhead_requests",
        "Successful requests, by whether the baseline covers them.",
        (({"outcome": outcome}, live.outcomes[outcome]) for outcome in get_args(Outcome) if matching),
    )
    yield _gauge(
        "overhead_ratio",
        f"Observed / expected - 1, over five minutes. {_BASIS}",
        _by_phase(live.recent_overhead(now).items()),
    )
    coverage = live.recent_coverage(now)
    yield _gauge(
        "overhead_coverage_ratio",
        "The share of covered requests, over five minutes.",
        [] if coverage is None else [({}, coverage)],
    )


def graph_share(engine_metrics: bytes) -> Metric:
    passes: defaultdict[bytes, float] = defaultdict(float)
    graphed: defaultdict[bytes, float] = defaultdict(float)
    for phase, mode, count in _PASSES.findall(engine_metrics):
        passes[phase] += float(count)
        graphed[phase] += float(count) * (mode == b"cuda_graph")
    return _gauge(
        "graph_pass_ratio",
        "The share of forward passes that ran in a CUDA graph, since the engine started.",
        (({"phase": phase.decode()}, graphed[phase] / count) for phase, count in passes.items() if count),
    )


def _probes(setup: Setup | None) -> _Series:
    if setup is None:
        return []
    timings = setup.probes.model_dump(exclude_none=True)
    return [({"probe": name, "cc": setup.cc}, seconds) for name, seconds in timings.items()]


def _by_phase(values: Iterable[tuple[tuple[str, str], float]]) -> _Series:
    return (({"phase": phase, "basis": basis}, value) for (phase, basis), value in values)


def _gauge(name: str, summary: str, series: _Series) -> Metric:
    return _filled(Metric(f"sealgate_{name}", summary, "gauge"), "", series)


def _counter(name: str, summary: str, series: _Series) -> Metric:
    return _filled(Metric(f"sealgate_{name}", summary, "counter"), "_total", series)


def _filled(family: Metric, suffix: str, series: _Series) -> Metric:
    for labels, value in series:
        family.add_sample(family.name + suffix, dict(labels), value)
    return family
