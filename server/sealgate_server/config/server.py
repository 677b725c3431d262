"""The server's config file."""

from typing import Annotated, Literal

from pydantic import Field

from sealgate.collect.hardware import EVENT_LOG, METADATA_URL, TPM_DEVICE, TSM_DIR, GpuCollector
from sealgate.collect.sdk import IMAGE_PYTHON
from sealgate.documents.model import Document
from sealgate.documents.parsing import RelativePath
from sealgate.evidence.types import Tee
from sealgate_server.config.broker_link import BrokerLink
from sealgate_server.config.engine import EngineConfig
from sealgate_server.config.gateway import GatewayConfig
from sealgate_server.config.overhead import OverheadConfig
from sealgate_server.config.simulation import SimulationConfig


class HardwareConfig(Document):
    tsm_dir: RelativePath = TSM_DIR
    event_log: RelativePath = EVENT_LOG
    tpm_device: RelativePath = TPM_DEVICE
    metadata_url: Annotated[str, Field(pattern=r"^https?://[^\s/@?#]+/?$", max_length=256)] = METADATA_URL
    gpu_collector: GpuCollector = "nvml"
    sdk_python: RelativePath = IMAGE_PYTHON


class SimulatedMachine(SimulationConfig):
    tee: Tee = "tdx"
    gpus: Annotated[int, Field(ge=0, le=8)] = 1
    protected_pcie: bool = False


class ServerConfig(Document):
    version: Literal[1]
    model: RelativePath
    state_dir: RelativePath
    broker: BrokerLink
    gateway: GatewayConfig
    engine: EngineConfig
    hardware: HardwareConfig = HardwareConfig()
    simulate: SimulatedMachine | None = None
    overhead: OverheadConfig | None = None
