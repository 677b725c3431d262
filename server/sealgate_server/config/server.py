"""The server's config file."""

import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from sealgate.collect.hardware import EVENT_LOG, METADATA_URL, TPM_DEVICE, TSM_DIR, GpuCollector
from sealgate.collect.sdk import IMAGE_PYTHON
from sealgate.documents.model import Document
from sealgate.documents.parsing import RelativePath
from sealgate.documents.urls import is_loopback
from sealgate.evidence.types import Tee
from sealgate.protocol.identity import KeyText
from sealgate_server.config.engine import EngineConfig
from sealgate_server.config.gateway import GatewayConfig
from sealgate_server.config.overhead import OverheadConfig
from sealgate_server.config.simulation import SimulationConfig


def _is_host(name: str | None) -> bool:
    try:
        return bool(name and re.fullmatch(rb"[\w.:-]+", name.encode("idna")))
    except UnicodeError:
        return False


def checked_broker_url(url: str) -> str:
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not _is_host(parts.hostname) or parts.port == 0:
        raise ValueError("must be a URL such as https://broker.example.com:8444")
    if parts.username is not None or parts.query or parts.fragment:
        raise ValueError("must have no user name, query or fragment")
    if parts.scheme == "http" and not is_loopback(url.strip()):
        raise ValueError("must be https, as requests carry the customer's token")
    return url.strip().rstrip("/")


class BrokerLink(Document):
    url: Annotated[str, AfterValidator(checked_broker_url)]
    public_key: KeyText
    token_file: RelativePath
    certificate: RelativePath | None = None  # the broker's own, or its CA's; else the system's CAs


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
