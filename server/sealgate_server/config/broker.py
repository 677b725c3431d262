"""The broker's config file."""

from typing import Literal, Self

from pydantic import model_validator

from sealgate.documents.model import Document, Name
from sealgate.documents.parsing import RelativePath
from sealgate.endorse import VendorConfig
from sealgate_server.config.gateway import Port
from sealgate_server.config.simulation import SimulationConfig


class TlsFiles(Document):
    certificate: RelativePath
    key: RelativePath


class BrokerConfig(Document):
    version: Literal[1]
    replica: Name = "main"
    host: str = "127.0.0.1"
    port: Port = 8444
    metrics_host: str = "127.0.0.1"
    metrics_port: Port | None = None
    signing_key: RelativePath
    policy: RelativePath
    revocations: RelativePath
    customers: RelativePath
    keys: RelativePath
    log_dir: RelativePath
    tls: TlsFiles | None = None  # left out behind a proxy that ends TLS
    vendors: VendorConfig = VendorConfig()
    simulate: SimulationConfig | None = None

    @model_validator(mode="after")
    def _has_one_set_of_vendors(self) -> Self:
        if self.simulate is not None and "vendors" in self.model_fields_set:
            raise ValueError("`simulate` replaces `vendors`: keep one of the two")
        return self
