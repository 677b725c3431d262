"""Tuning that a server lacks, and that matters under CC."""

from dataclasses import dataclass

from sealgate_server.overhead.setup import Setup


@dataclass(frozen=True)
class Advice:
    adaptation: str  # the one that is not in force
    problem: str
    next_step: str


_GRAPHS = Advice(
    "piecewise_graphs",
    "Prefill runs eagerly, without piecewise CUDA graphs, so each kernel pays for CC's slower launch.",
    "Remove any flag that turns graphs off, and raise engine.graph_max_prefill_tokens if it is small. "
    "SGLang itself turns them off for some models.",
)
_OVERLAP = Advice(
    "overlap_scheduling",
    "Overlap scheduling is off, so the GPU idles while each step's results are copied and decrypted.",
    "Remove --disable-overlap-schedule and pipeline parallelism from the engine's arguments.",
)
_MULTICAST = Advice(
    "no_multicast",
    "An option that needs NVLink multicast is on, and CC has no multicast.",
    "Remove --enable-symm-mem, --enable-torch-symm-mem and --enable-nccl-nvls, and use the trtllm "
    "backend for all-reduce fusion.",
)
_COPY_WORKER = Advice(
    "cc_copy_worker",
    "SGLang has no copy worker, so under CC each copy from the GPU blocks its scheduler.",
    "Use SGLang 1.0.1 or later, with overlap scheduling on.",
)


def advice(setup: Setup) -> list[Advice]:
    """Only for adaptations that are known not to be in force, and none for an engine on a CPU."""
    if setup.is_on_cpu():
        return []
    wanted = [_GRAPHS, _OVERLAP, _MULTICAST, *([_COPY_WORKER] if setup.cc == "on" else [])]
    return [each for each in wanted if setup.adaptations.get(each.adaptation) is False]
