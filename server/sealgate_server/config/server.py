"""The server's config file."""

from typing import Annotated, Literal, Self

from pydantic import Field, PlainValidator, model_validator

from sealgate.documents.model import Document
from sealgate.documents.parsing import RelativePath
from sealgate.endorse.config import VendorConfig
from sealgate.evidence.types import Tee
from sealgate.sealed.urls import ModelUrl
from sealgate_server.config.broker_link import BrokerLink
from sealgate_server.config.engine import EngineConfig
from sealgate_server.config.gateway import GatewayConfig
from sealgate_server.config.hardware import HardwareConfig
from sealgate_server.config.model import ModelLocation, PublicConfig, StorageConfig, model_location
from sealgate_server.config.overhead import OverheadConfig
from sealgate_server.config.simulation import SimulationConfig


class SimulatedMachine(SimulationConfig):
    tee: Tee = "tdx"
    gpus: Annotated[int, Field(ge=0, le=8)] = 1
    protected_pcie: bool = False


class ServerConfig(Document):
    version: Literal[1]
    public: PublicConfig | None = None  # before `model`, whose meaning depends on it
    model: Annotated[ModelLocation, PlainValidator(model_location)]
    state_dir: RelativePath
    broker: BrokerLink | None = None
    storage: StorageConfig = StorageConfig()
    vendors: VendorConfig = VendorConfig()
    gateway: GatewayConfig
    engine: EngineConfig
    hardware: HardwareConfig = Field(default_factory=HardwareConfig)
    simulate: SimulatedMachine | None = None
    overhead: OverheadConfig | None = None

    @model_validator(mode="after")
    def _is_sealed_or_public(self) -> Self:
        if self.broker is None and self.public is None:
            raise ValueError("`broker` is missing: a sealed model needs [broker], and a plain one [public]")
        if self.broker is not None and self.public is not None:
            raise ValueError("[broker] is for a sealed model and [public] for a plain one: keep one")
        return self

    @model_validator(mode="after")
    def _has_no_idle_table(self) -> Self:
        if "vendors" in self.model_fields_set and self.public is None:
            raise ValueError("[vendors] is for a public model: for a sealed one, the broker asks the vendors")
        if "vendors" in self.model_fields_set and self.simulate is not None:
            raise ValueError("`simulate` replaces `vendors`: keep one of the two")
        if "storage" in self.model_fields_set and not isinstance(self.model, ModelUrl):
            raise ValueError("[storage] is for a `model` that is an s3:// or https:// URL")
        return self
