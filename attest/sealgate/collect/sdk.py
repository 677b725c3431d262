"""Evidence through nv-attestation-sdk. Its pins clash with ours, so it runs as a process of its own."""

import os
import subprocess
from importlib import resources
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from sealgate.collect import checks
from sealgate.documents.model import Document
from sealgate.evidence.types import MAX_GPUS, DeviceEvidence

IMAGE_PREFIX = Path("/opt/sealgate")
FOLDER = "nvidia-sdk"
IMAGE_PYTHON = IMAGE_PREFIX / FOLDER / ".venv" / "bin" / "python"

TIMEOUT_SECONDS = 90  # the SDK waits 30 s for each call that the driver refuses
_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"  # it finds the switches' library through ldconfig or ld


class _Result(Document):
    devices: Annotated[tuple[DeviceEvidence, ...], Field(max_length=MAX_GPUS)]
    error: str


def shipped(name: str) -> bytes:
    return (resources.files("sealgate.collect") / "nvidia_sdk" / name).read_bytes()


def collect(python: Path, kind: Literal["gpus", "switches"], nonce: bytes) -> tuple[DeviceEvidence, ...]:
    """At least one device. If the SDK logged an error, what it returned may be incomplete and is dropped."""
    # The library path is ours too, and so is stated in the identity.
    environment = {"PATH": _SYSTEM_PATH, "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
    try:
        done = subprocess.run(
            [python, "-I", "-B", "-", kind, nonce.hex()],
            input=shipped("collector.py"),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/proc",  # the SDK deletes and makes files in its working directory, but cannot here
            env={name: value for name, value in environment.items() if value},
            timeout=TIMEOUT_SECONDS,
        )
        result = _Result.model_validate_json(done.stdout)
    except OSError as error:
        raise checks.SDK_MISSING.error(f"an interpreter at {python}", error.strerror) from None
    except subprocess.TimeoutExpired:
        raise checks.SDK_FAILED.error(f"evidence of the {kind}", f"none in {TIMEOUT_SECONDS} s") from None
    except ValidationError:
        raise checks.SDK_FAILED.error(f"evidence of the {kind}", f"exit status {done.returncode}") from None
    if result.error.startswith("ModuleNotFoundError"):
        raise checks.SDK_MISSING.error(f"the SDK in the environment of {python}", result.error)
    if result.error or not result.devices:
        raise checks.SDK_FAILED.error(f"evidence of the {kind}", result.error or "none")
    return result.devices
