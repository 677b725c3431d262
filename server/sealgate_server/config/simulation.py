"""The `[simulate]` table."""

from sealgate.documents.model import Document
from sealgate.documents.parsing import RelativePath
from sealgate_server.config.faults import SimulatedFault


class SimulationConfig(Document):
    dir: RelativePath
    fault: SimulatedFault | None = None
