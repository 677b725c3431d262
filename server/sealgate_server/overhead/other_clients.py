"""The result files of `sglang.benchmark.server_traffic` and `vllm bench serve`. Each object is one repeat."""

import math
import re
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from sealgate.documents.parsing import describe
from sealgate.errors import InputError
from sealgate_server.overhead.discovery import sglang_setup
from sealgate_server.overhead.result import Count, Load
from sealgate_server.overhead.runs import LATENCY, TOKEN_TIME, TTFT, Metric, Repeat, Run, means
from sealgate_server.overhead.setup import Setup, Text

_NAMES = {"ttft": TTFT, "tpot": TOKEN_TIME, "e2el": LATENCY, "e2e_latency": LATENCY}
_FIGURE = re.compile(rf"(mean|median|p\d\d?(?:\.\d+)?)_({'|'.join(_NAMES)})_ms")


class _Record(BaseModel):
    duration: Annotated[float, Field(ge=1e-6, le=1e8)]
    completed: Count
    total_input_tokens: Count
    total_output_tokens: Count
    request_rate: Annotated[float, Field(ge=1e-6)] | None = None  # "inf" or Infinity without a rate
    max_concurrency: Annotated[int, Field(ge=0, le=10**9)] | None = None
    backend: Text | None = None
    # SGLang's
    dataset_name: Text | None = None
    random_range_ratio: float | None = None
    server_info: dict[str, Any] | None = None
    errors: list[str | None] | None = None  # only with --output-details
    # vLLM's
    model_id: Text | None = None
    num_prompts: Count | None = None
    burstiness: float | None = None


def other_run(place: str, document: dict[str, object], earlier: Sequence[Load]) -> Run:
    """Its load is one of the `earlier` ones if its lengths are close to theirs."""
    client = "vLLM" if "model_id" in document else "SGLang" if "dataset_name" in document else None
    if client is None:
        raise InputError(f"{place} is not a result of `sealgate bench run`, or of SGLang's or vLLM's client")
    if document.get("request_rate") == "trace" or document.get("ramp_up_strategy"):
        raise InputError(f"{place} follows a trace or a ramp, so it has no one load to compare")
    try:
        record = _Record.model_validate(document)
        if not record.completed:
            raise InputError(
                f"{place}: no request succeeded", next_step="Remove that result, and run it again."
            )
        repeat = _repeat(record, _figures(place, document), earlier)
    except ValidationError as error:
        raise InputError(f"{place}: {describe(_Record, error)}") from None
    setup = sglang_setup(record.server_info) if record.server_info else Setup(model=record.model_id)
    method = {"prompts": record.dataset_name, "backend": record.backend}
    spread = {"random_range_ratio": record.random_range_ratio, "burstiness": record.burstiness}
    return Run(client, setup, [repeat], method | {name: it for name, it in spread.items() if it is not None})


def _figures(place: str, document: dict[str, object]) -> dict[Metric, dict[str, float]]:
    figures: dict[Metric, dict[str, float]] = {metric: {} for metric in _NAMES.values()}
    for key, value in document.items():
        if (match := _FIGURE.fullmatch(key)) and value is not None:
            if not isinstance(value, int | float) or not (value == 0 or 1e-9 < value < 1e11):
                raise InputError(f"{place}: `{key}` is not a number of milliseconds")
            figures[_NAMES[match[2]]][match[1].replace("median", "p50")] = value / 1000
    return figures


def _repeat(record: _Record, figures: dict[Metric, dict[str, float]], earlier: Sequence[Load]) -> Repeat:
    count = record.completed
    tokens_in, tokens_out = (
        record.total_input_tokens / count,
        record.total_output_tokens / count,
    )
    times = {metric: each["mean"] for metric, each in figures.items() if "mean" in each}
    if LATENCY not in times and times.keys() >= {TTFT, TOKEN_TIME}:  # vLLM leaves it out by default
        times[LATENCY] = times[TTFT] + times[TOKEN_TIME] * (tokens_out - 1)
    sent = record.num_prompts or (None if record.errors is None else len(record.errors))
    load = Load(
        concurrency=record.max_concurrency or None,
        rate=None if record.request_rate == math.inf else record.request_rate,
        input_tokens=round(tokens_in) or 1,
        output_tokens=round(tokens_out) or 1,
    )
    return Repeat(
        next((each for each in earlier if each.is_like(load)), load),
        count,
        None if sent is None else max(0, sent - count),
        tokens_in,
        tokens_out,
        means(record.duration, count, record.total_output_tokens, times),
        count / record.duration,
        percentiles={
            metric: {float(name[1:]): value for name, value in each.items() if name != "mean"}
            for metric, each in figures.items()
        },
    )
