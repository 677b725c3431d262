"""The `[simulate]` table."""

from typing import Literal

from sealgate.documents.model import Document
from sealgate.documents.parsing import RelativePath

SimulatedFault = Literal[
    "cpu-debug",
    "tcb-outdated",
    "wrong-measurement",
    "gpu-cc-off",
    "gpu-devtools",
    "gpu-missing",
    "replay",
    "nras-down",
]


class SimulationConfig(Document):
    dir: RelativePath
    fault: SimulatedFault | None = None
