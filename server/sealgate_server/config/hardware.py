"""The `[hardware]` table, whose defaults also fit a container."""

import ctypes
import os
import sys
from pathlib import Path
from typing import Annotated

from pydantic import Field

from sealgate.collect.hardware import EVENT_LOG, METADATA_URL, TPM_DEVICE, TSM_DIR, GpuCollector
from sealgate.collect.sdk import IMAGE_PYTHON
from sealgate.documents.model import Document
from sealgate.documents.parsing import RelativePath

# Docker hides /sys/firmware, and its AppArmor profile forbids writing below /sys/kernel.
MOUNTED_TSM_DIR = Path("/run/tsm/report")
MOUNTED_EVENT_LOG = Path("/run/ccel")

# From linux/magic.h.
CONFIGFS = 0x62656570
_SYSFS = 0x62656572
_TMPFS = 0x01021994


def file_system_type(path: Path) -> int | None:
    if sys.platform != "linux":
        return None
    statfs = (ctypes.c_long * 32)()  # larger than the structure, whose first member is the type
    return None if ctypes.CDLL(None).statfs(os.fsencode(path), statfs) else int(statfs[0])


def is_configfs(folder: Path) -> bool:
    """And will stay so: the way to it has no link, and crosses no volume that the host could rearrange."""
    try:
        root = Path("/").stat().st_dev
        return file_system_type(folder) == CONFIGFS and all(
            not step.is_symlink()
            and (step.stat().st_dev == root or file_system_type(step) in (CONFIGFS, _SYSFS, _TMPFS))
            for step in (folder, *folder.parents)
        )
    except OSError:
        return False


def _tsm_dir() -> Path:
    return MOUNTED_TSM_DIR if is_configfs(MOUNTED_TSM_DIR) and not os.access(TSM_DIR, os.W_OK) else TSM_DIR


def _event_log() -> Path:
    is_mounted = os.access(MOUNTED_EVENT_LOG, os.R_OK) and not os.access(EVENT_LOG, os.R_OK)
    return MOUNTED_EVENT_LOG if is_mounted else EVENT_LOG


class HardwareConfig(Document):
    tsm_dir: RelativePath = Field(default_factory=_tsm_dir)
    event_log: RelativePath = Field(default_factory=_event_log)
    tpm_device: RelativePath = TPM_DEVICE
    metadata_url: Annotated[str, Field(pattern=r"^https?://[^\s/@?#]+/?$", max_length=256)] = METADATA_URL
    gpu_collector: GpuCollector = "nvml"
    sdk_python: RelativePath = IMAGE_PYTHON

    def unsafe(self) -> dict[str, str]:
        """With a path or address of their own, an operator could have us read, overwrite or run anything."""
        harmless = {
            "tsm_dir": self.tsm_dir == TSM_DIR or is_configfs(self.tsm_dir),
            "event_log": self.event_log in (EVENT_LOG, MOUNTED_EVENT_LOG),
            "gpu_collector": True,
        }
        return {
            name: str(setting)
            for name, setting in self
            if not harmless.get(name, setting == HardwareConfig.model_fields[name].default)
        }
