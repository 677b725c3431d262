"""A run reduced to a few figures for each repeat, whichever client measured it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from sealgate_server.overhead.result import Load, Result, Trial
from sealgate_server.overhead.setup import Setup

OWN_CLIENT = "Sealgate"

_BUSY_CLIENT = 0.8
_CACHED_SHARE = 0.05  # a chat template's own tokens stay below this


@dataclass(frozen=True)
class Metric:
    key: str
    title: str
    is_time: bool  # then it is reported as overhead, else as the share retained


THROUGHPUT = Metric("throughput", "Output tokens/s", is_time=False)
REQUEST_RATE = Metric("request_rate", "Requests/s", is_time=False)
TOKEN_RATE = Metric("token_rate", "Tokens/s per request", is_time=False)
TTFT = Metric("ttft", "Time to first token", is_time=True)
TOKEN_TIME = Metric("token_time", "Time per output token", is_time=True)
LATENCY = Metric("latency", "End-to-end latency", is_time=True)
METRICS = (THROUGHPUT, TTFT, TOKEN_TIME, LATENCY, TOKEN_RATE, REQUEST_RATE)


@dataclass(frozen=True)
class Repeat:
    load: Load
    completed: int
    failed: int | None  # None if the file does not tell
    input_tokens: float  # means over the completed requests
    output_tokens: float
    means: Mapping[Metric, float]
    served_rate: float  # requests a second that the server kept up with
    timings: Mapping[Metric, Sequence[float]] = field(default_factory=dict)  # of each request
    percentiles: Mapping[Metric, Mapping[float, float]] = field(default_factory=dict)  # in their place


@dataclass(frozen=True)
class Run:
    client: str
    setup: Setup
    repeats: Sequence[Repeat]
    method: Mapping[str, object]  # what else must be equal in two runs; None where it is not known
    stated: tuple[str, ...] = ()
    complete: bool = True
    warnings: Sequence[str] = ()

    def by_load(self) -> dict[Load, list[Repeat]]:
        groups: dict[Load, list[Repeat]] = {}
        for repeat in sorted(self.repeats, key=lambda repeat: repeat.load.order()):
            groups.setdefault(repeat.load, []).append(repeat)
        return groups


def values(repeats: Sequence[Repeat], metric: Metric) -> list[float]:
    return [repeat.means[metric] for repeat in repeats if metric in repeat.means]


def means(
    seconds: float, completed: int, output_tokens: int, times: Mapping[Metric, float]
) -> dict[Metric, float]:
    found = {THROUGHPUT: output_tokens / seconds, REQUEST_RATE: completed / seconds}
    found |= {metric: value for metric, value in times.items() if value > 0}
    return found | ({TOKEN_RATE: 1 / found[TOKEN_TIME]} if TOKEN_TIME in found else {})


def run_of(result: Result) -> Run:
    trials = list(result.whole_trials())
    return Run(
        OWN_CLIENT,
        result.setup,
        [_repeat(trial) for trial in trials],
        {"prompts": result.prompts or "generated", "stagger": result.staggered},
        result.stated,
        result.complete,
        _warnings(result, trials),
    )


def _repeat(trial: Trial) -> Repeat:
    requests, count = trial.requests, len(trial.requests)
    timings = {
        TTFT: [request.ttft for request in requests],
        TOKEN_TIME: [each for request in requests if (each := request.token_time) is not None],
        LATENCY: [request.latency for request in requests],
    }
    output_tokens = sum(request.output_tokens for request in requests)
    times = {metric: fmean(each) for metric, each in timings.items() if each}
    return Repeat(
        trial.load,
        count,
        sum(trial.failures.values()),
        sum(request.input_tokens for request in requests) / (count or 1),
        output_tokens / (count or 1),
        means(trial.seconds, count, output_tokens, times),
        _served_rate(trial),
        timings,
    )


def _served_rate(trial: Trial) -> float:
    """At a fixed rate, the pace at which answers ended: the wait for the first one is no lack of capacity."""
    ends = [request.start + request.latency for request in trial.requests]
    if trial.load.rate is None or len(set(ends)) < 2:
        return len(ends) / trial.seconds
    return min(trial.load.rate, (len(ends) - 1) / (max(ends) - min(ends)))


def _warnings(result: Result, trials: Sequence[Trial]) -> list[str]:
    requests = [(trial.load, request) for trial in trials for request in trial.requests]
    warnings = [] if result.complete else ["It was stopped early. Only its whole trials count."]
    cached, sent = (
        sum(getattr(it, name) for _, it in requests) for name in ("cached_tokens", "input_tokens")
    )
    if cached > _CACHED_SHARE * sent:
        warnings.append(f"{cached / sent:.0%} of its input tokens came from the prefix cache.")
    for name, side in (("input_tokens", "input"), ("output_tokens", "output")):
        if inexact := sum(getattr(load, name) not in (None, getattr(it, name)) for load, it in requests):
            warnings.append(
                f"{inexact:,} of {len(requests):,} requests had another {side} length than asked."
            )
    if busy := [trial for trial in trials if trial.client_cpu > _BUSY_CLIENT]:
        warnings.append(f"The client used most of a core at {busy[0].load}, so it may have been the limit.")
    return warnings
