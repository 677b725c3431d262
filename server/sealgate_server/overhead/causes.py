"""Which of CC's two costs, kernel launches or copies, adds more, by the probes of two servers."""

from dataclasses import dataclass
from typing import Literal

from sealgate_server.overhead.setup import GRAPH_KERNELS, ProbeTimings, Setup

_COPIES_IN_A_PASS = 10  # each way. With GRAPH_KERNELS launches, this is a rough model of one pass.
_NOISE = 1.1
_DOMINANT = 2

Cause = Literal["launches", "copies", "both", "neither"]

_VERDICTS = {
    "launches": "Slower kernel launches dominate.",
    "copies": "Slower copies between host and GPU dominate.",
    "both": "Kernel launches and copies add about as much.",
    "neither": "Neither kernel launches nor small copies are slower.",
}


@dataclass(frozen=True)
class Causes:
    probes: dict[str, tuple[float, float]]  # seconds in OFF and in ON
    added: tuple[float, float] | None  # seconds more for one pass, from launches and from copies

    @property
    def dominant(self) -> Cause | None:
        if self.added is None:
            return None
        launches, copies = self.added
        if not launches and not copies:
            return "neither"
        return (
            "launches"
            if launches > _DOMINANT * copies
            else "copies"
            if copies > _DOMINANT * launches
            else "both"
        )

    def verdict(self) -> str:
        if self.added is None or self.dominant is None:
            return "Some probes are missing, so the causes cannot be ranked."
        return (
            f"{_VERDICTS[self.dominant]} In a pass of {GRAPH_KERNELS:,} kernels and {_COPIES_IN_A_PASS} "
            f"small copies each way, launches would add {self.added[0] * 1e3:.2f} ms and copies "
            f"{self.added[1] * 1e3:.2f} ms."
        )


def causes(off: Setup, on: Setup) -> Causes | None:
    pairs = {
        name: (getattr(off.probes, name), getattr(on.probes, name)) for name in ProbeTimings.model_fields
    }
    if not (probes := {name: pair for name, pair in pairs.items() if None not in pair}):
        return None
    eager = on.adaptations.get("piecewise_graphs") is False
    costs = [
        (_launches(off.probes, eager), _launches(on.probes, eager)),
        (_copies(off), _copies(on)),
    ]
    added = [after - before if after > _NOISE * before else 0 for before, after in costs if before and after]
    return Causes(probes, (added[0], added[1]) if len(added) == 2 else None)


def _launches(probes: ProbeTimings, eager: bool) -> float | None:
    return probes.kernel_launch and probes.kernel_launch * GRAPH_KERNELS if eager else probes.graph_replay


def _copies(setup: Setup) -> float | None:
    """SGLang copies from pinned memory, and under CC from pageable memory."""
    memory = "pageable" if setup.cc == "on" else "pinned"
    there, back = (getattr(setup.probes, f"small_{way}_gpu_{memory}") for way in ("to", "from"))
    return _COPIES_IN_A_PASS * (there + back) if there and back else None
