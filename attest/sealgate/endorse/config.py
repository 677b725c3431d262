"""Where the vendors' services are."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

import httpx2
from pydantic import AfterValidator, Field, model_validator

from sealgate.documents.model import Document
from sealgate.documents.parsing import RelativePath
from sealgate.documents.urls import is_loopback

INTEL_PCS_URL = "https://api.trustedservices.intel.com"

# The vendors' own tools are configured with these endings, so people paste them.
_API_PATH = re.compile(r"(/(sgx|tdx)/certification/v4|/v[34]/attest/gpu|/vcek/v1|/v1/rim)?/*$")


def _base_url(text: str) -> str:
    text = text.strip()
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError('must be a URL such as "https://host" or "https://host:8081"')
    if "@" in parts.netloc or not re.fullmatch(r"[!-~]+", text) or "?" in text or "#" in text:
        raise ValueError("must be plain ASCII with no spaces, user name, query or fragment")
    try:
        httpx2.URL(text).host.encode("idna")
    except (httpx2.InvalidURL, UnicodeError):
        raise ValueError("must have a valid host name or address") from None
    return _API_PATH.sub("", text, count=1)


def _proxy_url(text: str) -> str:
    """Unlike a vendor's address, it may hold a user name and password."""
    scheme, _, rest = text.strip().partition("://")
    credentials, _, address = rest.rpartition("@")
    if not re.fullmatch(r"[!-~]*", credentials) or re.search(r"[/?#\[\]]", credentials):
        raise ValueError("must have its user name and password percent-encoded")
    _base_url(f"{scheme}://{address}")
    return text.strip()


_BaseUrl = Annotated[str, AfterValidator(_base_url)]


class VendorConfig(Document):
    """The `[vendors]` table. Answers are signed, so a mirror need not be trusted."""

    nras_url: _BaseUrl = "https://nras.attestation.nvidia.com"
    nras_api: Literal["v3", "v4"] = "v4"
    rim_url: _BaseUrl = "https://rim.attestation.nvidia.com"
    ocsp_url: _BaseUrl = "https://ocsp.ndis.nvidia.com"
    pcs_url: _BaseUrl = INTEL_PCS_URL
    kds_url: _BaseUrl = "https://kdsintf.amd.com"
    nras_service_key_file: RelativePath | None = None
    cache_dir: RelativePath | None = None  # left out, the cache is in memory only
    endorsements_dir: RelativePath | None = None  # carried in: the only source, so no vendor is asked
    proxy_url: Annotated[str, AfterValidator(_proxy_url)] | None = Field(default=None, repr=False)
    ca_file: RelativePath | None = None  # PEM, trusted as well as the system's CAs

    @model_validator(mode="after")
    def _keep_the_service_key_private(self) -> Self:
        in_clear = urlsplit(self.nras_url).scheme == "http" and not is_loopback(self.nras_url)
        if self.nras_service_key_file and in_clear:
            raise ValueError("`nras_url` must use https when `nras_service_key_file` is set")
        return self
