"""What the vendors say about evidence: NVIDIA's NRAS, Intel's PCS and AMD's KDS. Nothing here is trusted."""

from sealgate.endorse.config import VendorConfig
from sealgate.endorse.endorser import Endorser

__all__ = ["Endorser", "VendorConfig"]
