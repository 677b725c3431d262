"""NVIDIA's service key, which its three services share."""

import re
from urllib.parse import urlsplit

from sealgate.documents.files import read_text
from sealgate.documents.urls import is_loopback
from sealgate.endorse.config import VendorConfig
from sealgate.errors import InputError


def authorization(config: VendorConfig, url: str) -> dict[str, str]:
    """The header for requests to `url`. The key never crosses a network in the clear."""
    path = config.nras_service_key_file
    if path is None or (urlsplit(url).scheme == "http" and not is_loopback(url)):
        return {}
    key = read_text(path, limit=8192).strip()
    if not re.fullmatch(r"[!-~]+", key):
        raise InputError(f"{path} must hold the NRAS service key and nothing else, on one line")
    return {"Authorization": f"Bearer {key}"}
