"""The `[gateway]` table."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from sealgate.documents.model import Document, Seconds
from sealgate.documents.parsing import RelativePath

Port = Annotated[int, Field(ge=1, le=65535)]


class GatewayConfig(Document):
    api_keys: RelativePath
    host: str = "0.0.0.0"
    port: Port = 8443
    metrics_host: str = "0.0.0.0"
    metrics_port: Port = 9464
    hostnames: tuple[Annotated[str, Field(pattern=r"^[A-Za-z0-9*:][A-Za-z0-9.:-]{0,252}$")], ...] = ()
    tls: Literal["attested", "off"] = "attested"  # "off" is unsafe
    max_active_requests: PositiveInt = 1024  # at the engine, over all tenants
    max_queued_requests: NonNegativeInt = 1024
    queue_timeout: Seconds = 60
    drain_timeout: Seconds = 20  # leaves time to stop the engine within Kubernetes' 30 s
