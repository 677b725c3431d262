"""Figures as people read them, for the terminal and the page alike."""

import math

from sealgate.errors import printable
from sealgate_server.overhead.causes import Causes
from sealgate_server.overhead.comparison import percent
from sealgate_server.overhead.ratios import Ratio
from sealgate_server.overhead.runs import Metric, Run

MISSING = "-"


def number(value: float) -> str:
    """At least three significant digits."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}" if value > 0 else "0"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{number(seconds)} s"
    return f"{number(seconds * 1e3)} ms" if seconds >= 1e-3 else f"{number(seconds * 1e6)} us"


def amount(metric: Metric, value: float) -> str:
    return duration(value) if metric.is_time else number(value)


def change(metric: Metric, ratio: Ratio) -> str:
    return f"{_percent(metric, ratio.value)}%"


def interval(metric: Metric, ratio: Ratio) -> str:
    ends = ratio.interval()
    return " to ".join(_percent(metric, end) for end in ends) if ends else MISSING


def change_title(metric: Metric) -> str:
    return "Overhead" if metric.is_time else "Retained"


def probe_rows(causes: Causes) -> list[list[str]]:
    return [
        [_probe_title(name), duration(off), duration(on), f"{on / off:.2f}x"]
        for name, (off, on) in causes.probes.items()
    ]


def setup_facts(run: Run) -> dict[str, str]:
    setup = run.setup
    settings = ", ".join(f"{name}={value}" for name, value in (setup.engine_settings or {}).items())
    facts = {
        "CC": setup.cc,
        "Model": setup.model,
        "Model digest": setup.model_digest,
        "Model shape": setup.model_shape,
        "GPUs": setup.gpu_summary(),
        "Driver": setup.driver,
        "Engine": " ".join(filter(None, [setup.engine, setup.engine_version])),
        "Engine settings": settings,
        "Adaptations": ", ".join(name for name, in_force in setup.adaptations.items() if in_force),
        "Sealgate": setup.sealgate_version,
        "Measured by": f"{run.client}'s client",
    }
    return {name: printable(value or MISSING) for name, value in facts.items()}


def _probe_title(name: str) -> str:
    size, way, *rest = name.split("_")
    return f"{size.title()} copy {way} GPU, {rest[1]}" if rest else f"{size.title()} {way}"


def _percent(metric: Metric, ratio: float) -> str:
    return f"{percent(metric, ratio):{'+' if metric.is_time else ''}z.1f}"
